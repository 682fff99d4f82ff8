"""The coordinate check: under µP, a few steps move the activations as far at any width."""

import numpy as np

from ffn_lab.config import Config, precedence, settings
from ffn_lab.config.settings import Settings
from ffn_lab.data import sources
from ffn_lab.demos.options import Options, Shown
from ffn_lab.errors import InputError
from ffn_lab.models import whole
from ffn_lab.probes.taps import Anatomy
from ffn_lab.report import figures
from ffn_lab.runs import train
from ffn_lab.runs.network import Network
from ffn_lab.runs.session import Session
from ffn_lab.store.given import gather
from ffn_lab.system.console import say, show_table
from ffn_lab.training import batches, cluster, state

FACTORS = (1, 2, 4, 8)
FLAT = 0.25  # The largest exponent of the width that counts as flat.
RECIPE: Settings = {
    "model.base_width": 64,
    "model.zero_head": False,  # Otherwise the first step would move nothing else.
    "train.steps": 4,
    "train.learning_rate": 0.001,
    "train.warmup": 0,
    "train.schedule": "constant",
    "runtime.replicas": 1,
}
_SMALL_LLAMA: Settings = {"model.name": "llama", "model.depth": 2, "model.context": 16}
_PARAMETRIZATIONS = {"standard": "standard", "mup": "µP"}

Changes = dict[str, list[float]]  # For each activation, how far it moved at each width.


def run(options: Options) -> Shown:
    chosen = gather(options.settings)
    if varied := chosen.keys() & {"model.width", "model.parametrization"}:
        raise InputError(f"The check varies {min(varied)}. It starts at model.base_width.")
    if "data.dataset" not in chosen and precedence.kind_given(_SMALL_LLAMA | chosen) == "text":
        chosen = _SMALL_LLAMA | {"data.dataset": str(sources.python_reference())} | chosen
    base = precedence.resolve(precedence.layered(RECIPE, chosen, {"seed": options.seed}))
    if not base.model.widths:
        raise InputError(f"The model {base.model.name} has no width to vary.")
    optimizers = [base.train.optimizer] if "train.optimizer" in chosen else ["adamw", "muon"]
    configs = {
        (optimizer, kind): settings.replace(
            base, {"train.optimizer": optimizer, "model.parametrization": kind}
        )
        for optimizer in optimizers
        for kind in _PARAMETRIZATIONS
    }
    widths = [base.model.base_width * factor for factor in FACTORS]
    say(f"Taking {base.train.steps} steps at the widths {', '.join(map(str, widths))}...")
    session = Session(cluster.start(base.runtime))
    found = {
        f"{optimizer}, {_PARAMETRIZATIONS[kind]}": changes(session, config, widths)
        for (optimizer, kind), config in configs.items()
    }
    slopes = {case: exponents(sizes, widths) for case, sizes in found.items()}
    say("Each activation's change grows as this power of the width. Under µP it should be near 0.")
    names = list(next(iter(slopes.values())))
    rows = [[name, *(f"{of_case[name]:+z.2f}" for of_case in slopes.values())] for name in names]
    is_flat = {case: max(map(abs, of_case.values())) <= FLAT for case, of_case in slopes.items()}
    show_table(
        ["", *slopes], [*rows, ["flat", *("yes" if flat else "no" for flat in is_flat.values())]]
    )
    record = {"widths": widths, "changes": found, "exponents": slopes, "is_flat": is_flat}
    return Shown(record, {"coordinates": _draw(found, widths)})


def changes(session: Session, config: Config, widths: list[int]) -> Changes:
    """The RMS of what the lab's own training step changes in the stem, each branch and the head.

    The logits are those of the trained blocks, through the trained head and through the first one.
    What a random head passes on of the blocks' change shrinks under µP, whatever the blocks do.
    """
    found: Changes = {}
    for width in widths:
        run = train.prepare(
            session, config.model_copy(update={"model": config.model.at_width(width)})
        )
        assert isinstance(run, Network)
        resolved, data, (core, trainer) = run.config, run.data, run.at_first_weights()
        x = np.asarray(
            whole.preprocessor(resolved, data.spec)(
                data.train.take(np.arange(min(64, len(data.train))))
            )
        )
        anatomy, first = Anatomy(core), trainer.state.weights()
        before, _ = _activations(anatomy, x)
        feed = batches.training_batches(
            data.train, resolved, session.cluster, [range(resolved.train.steps or 0)]
        )
        trainer.train(*next(feed), resolved.train.weight_decay)
        state.load_weights(core, trainer.state.weights())
        after, stream = _activations(anatomy, x)
        after["logits"] = np.asarray(anatomy.head(stream))
        state.load_weights(core, first)
        before["logits"] = np.asarray(anatomy.head(stream))
        for name, now in after.items():
            found.setdefault(name, []).append(float(np.sqrt(np.mean((now - before[name]) ** 2))))
    # A stem may have no weights.
    return {name: sizes for name, sizes in found.items() if all(sizes)}


def exponents(found: Changes, widths: list[int]) -> dict[str, float]:
    return {n: float(np.polyfit(np.log(widths), np.log(sizes), 1)[0]) for n, sizes in found.items()}


def _activations(anatomy: Anatomy, x: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Those of the stem and of each branch, and the head's input."""
    stream = anatomy.stem(x)
    found = {"stem": stream}
    for tap in anatomy.taps(stream):
        name = f"{tap.block.kind.replace('_', ' ')} {tap.block.number}"
        found[name], stream = tap.output if tap.added is None else tap.added, tap.output
    return {name: np.asarray(values) for name, values in found.items()}, np.asarray(stream)


@figures.style()
def _draw(found: dict[str, Changes], widths: list[int]) -> bytes:
    figure, panels = figures.panels(1, len(found), 2.5 * len(found) + 0.5, 3.3, sharey=True)
    for axes, (case, sizes) in zip(panels, found.items(), strict=True):
        for index, values in enumerate(sizes.values()):
            axes.plot(widths, values, **figures.line(index), markersize=3)
        axes.set(title=case, xlabel="width", yscale="log")
        figures.log_axis(axes.xaxis)
        axes.set_xticks(widths)
    figures.log_axis(panels[0].yaxis)
    panels[0].set_ylabel("change in the activations (RMS)")
    figures.legend(figure, list(sizes))
    return figures.png(figure)
