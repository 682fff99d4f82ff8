"""Gives a study's arms their widths and, in a ladder, their lengths of training."""

import math
from collections.abc import Iterator

from ffn_lab.config import Config, ModelConfig, settings
from ffn_lab.errors import InputError
from ffn_lab.models import cost
from ffn_lab.models.cost import Cost
from ffn_lab.store.spec import DataSpec
from ffn_lab.store.study import UNITS, Rung
from ffn_lab.studies.define.definition import Arm, Study
from ffn_lab.studies.define.sizes import ladders, matching
from ffn_lab.system.console import short, warn
from ffn_lab.tools import resolve
from ffn_lab.tools.session import Session

Configs = dict[str, Config]  # By the arm's name.
Models = dict[str, tuple[ModelConfig, DataSpec]]


def sized(study: Study, configs: Configs, session: Session) -> tuple[Configs, int | None]:
    """The arms at their matched sizes, and the budget's amount unless each group has its own."""
    if not (study.budget or study.options.sizes):
        return configs, None
    if any(config.model.init_from for config in configs.values()):
        remedy = "Use --budget=none." if study.budget else "Leave it out."
        raise InputError(f"A model from --init_from cannot be resized. {remedy}")
    if not study.budget:
        return _ladder(study, configs, session), None
    amount = None
    for group in _groups(study):
        if arms := _resizable(group, configs, session):
            models, amount = matching.match(arms, *study.budget, _baselines(study))
            configs = _with_models(configs, models)
    return configs, amount if study.repeats == 1 else None


def _ladder(study: Study, configs: Configs, session: Session) -> Configs:
    met: dict[int, int] = {}  # For each size that was asked for, the one that its arms have.
    smallest: dict[str, tuple[Config, int]] = {}  # For each line, with the size that it counts as.
    for group in _groups(study):
        rung = group[0].rung
        assert rung, "each arm of a ladder has one"
        if rung.times_longer > 1:
            for arm in group:
                first = smallest[arm.line][0]
                steps = rung.times_longer * (first.train.steps or 1)
                configs = configs | {arm.name: settings.replace(first, {"train.steps": steps})}
            continue
        if study.options.ladder == "standard":
            configs = configs | _in_standard_shape(group, rung, configs, session)
        if not (arms := _resizable(group, configs, session)):
            raise InputError("None of these arms has a width, so they cannot be given sizes.")
        models, amount = _matched(study, arms, rung)
        if any(reached >= amount for asked, reached in met.items() if asked < rung.amount):
            raise InputError(
                f"The size {rung.size} gives no larger models than the one before it. "
                "Give --sizes that are further apart."
            )
        met[rung.amount] = amount
        configs = _with_models(configs, {name: models[name] for name in arms})
        (model, *_), ((_, spec), *_) = models.values(), arms.values()
        size = _counted(study, rung, cost.measure(model, spec), amount)
        for arm in group:
            config = configs[arm.name]
            first, least = smallest.get(arm.line, (config, size))
            if rung.data_per_param:
                examples = rung.data_per_param * size / (config.model.window or 1)
            else:
                shortest = resolve.steps_on(session.dataset(config)[0], first.train)
                examples = shortest * first.train.examples_per_step * size / least
            steps = math.ceil(examples / config.train.examples_per_step)
            configs[arm.name] = settings.replace(config, {"train.steps": steps})
            smallest.setdefault(arm.line, (configs[arm.name], size))
    return configs


def _counted(study: Study, rung: Rung, measured: Cost, amount: int) -> int:
    """The size that sets the length of training."""
    if study.options.ladder == "standard":  # The head is as large as the embeddings, or is those.
        return measured.blocks + measured.layers[0].params
    counts_parameters = rung.kind in ("params", "active")
    return amount if counts_parameters or not rung.data_per_param else measured.active


def _matched(study: Study, arms: Models, rung: Rung) -> tuple[dict[str, ModelConfig], int]:
    """On a fixed ladder, GELU's block sets the size even where it is no rival."""
    ladder = study.options.ladder
    if ladder:
        model, spec = next(iter(arms.values()))
        arms = {"": (_with_gelu(model), spec)} | arms
    first, *others = arms
    is_alone = len(study.challengers) == 1
    if ladder == "standard":
        return matching.match_blocks(arms, rung.kind, may_lead=is_alone)
    if ladder and not is_alone:
        width = matching.at_size(*arms[first], rung.kind, rung.amount).width
        arms = {name: (model.at_width(width), spec) for name, (model, spec) in arms.items()}
        return matching.match_blocks(arms, rung.kind, may_lead=False)
    baselines = dict.fromkeys(others, first) | ({} if ladder else _baselines(study))
    models, amount = matching.match_near(arms, rung.kind, rung.amount, baselines, bool(ladder))
    if amount > (1 + matching.NOMINAL_TOLERANCE) * rung.amount:
        warn(
            f"One block cannot shrink to {rung.size} {UNITS[rung.kind]}, so the others grow to "
            f"its {amount:,}."
        )
    return models, amount


def _in_standard_shape(
    group: tuple[Arm, ...], rung: Rung, configs: Configs, session: Session
) -> Configs:
    """The one whose size is nearest. A batch size that the user has set stays."""
    first = configs[group[0].name]
    spec = session.dataset(first)[0].spec

    def shaped(config: Config, depth: int) -> Config:
        shape = ladders.standard_shape(depth, config)
        if "train.batch_size" in group[0].fixed:
            del shape["train.batch_size"]
        return settings.replace(config, shape)

    def miss(depth: int) -> float:
        measured = cost.measure(_with_gelu(shaped(first, depth).model), spec)
        return math.log(getattr(measured, rung.kind) / rung.amount)

    misses = {}
    for depth in ladders.depths(rung, first.model.context):
        misses[depth] = miss(depth)
        if misses[depth] <= 0:
            break
    depth = min(misses, key=lambda each: abs(misses[each]))
    if abs(misses[depth]) > math.log(1.5):
        nearest = short(rung.amount * math.exp(misses[depth]))
        warn(f"The standard shape that is nearest to {rung.size} has {nearest} {UNITS[rung.kind]}.")
    return {arm.name: shaped(configs[arm.name], depth) for arm in group}


def _with_gelu(model: ModelConfig) -> ModelConfig:
    return model.model_copy(update={"block": "ffn", "block_args": {}})


def _groups(study: Study) -> Iterator[tuple[Arm, ...]]:
    size = len(study.arms) // study.repeats
    return (study.arms[at : at + size] for at in range(0, len(study.arms), size))


def _baselines(study: Study) -> dict[str, str]:
    """For each arm, the first of the earlier arms that it is compared with."""
    pairs = sorted(study.contrasts, key=lambda pair: (pair[0], -pair[1]))
    return {study.arms[i].name: study.arms[j].name for i, j in pairs if j < i}


def _resizable(group: tuple[Arm, ...], configs: Configs, session: Session) -> Models:
    return {
        arm.name: (configs[arm.name].model, session.dataset(configs[arm.name])[0].spec)
        for arm in group
        if configs[arm.name].model.widths
    }


def _with_models(configs: Configs, models: dict[str, ModelConfig]) -> Configs:
    return configs | {
        n: configs[n].model_copy(update={"model": model}) for n, model in models.items()
    }
