"""What the study of a task can settle only once its blocks are built."""

import contextlib
from dataclasses import replace

from ffn_lab.config import settings
from ffn_lab.errors import InputError
from ffn_lab.models import cost
from ffn_lab.store.spec import DataSpec
from ffn_lab.studies.define.definition import Arm, Study
from ffn_lab.tools.session import Session


def settled(study: Study, session: Session) -> tuple[Study, dict[str, str]]:
    """Without the blocks that cannot take part, and the cause for each of those."""
    if not study.options.task:
        return study, {}
    spec, absent = session.dataset(study.arms[0].config)[0].spec, dict[str, str]()
    arms, sizes = _with_the_plugins_biases(study.arms, spec), dict[str, set[int]]()
    for at, arm in enumerate(arms):
        block = str(arm.factors["arm"])
        try:
            params = cost.measure(arm.config.model, spec).own("params")
        except InputError as error:
            # Its first sentence is the cause. The way out is for a single run.
            absent.setdefault(block, str(error).partition(". ")[0].rstrip("."))
            continue
        sizes.setdefault(block, set()).add(params)
        if study.options.task == "facts":  # A block of any size is then as full as the others.
            facts = round((arm.config.data.train_examples or 0) * params / 1000)
            config = settings.replace(arm.config, {"data.train_examples": facts})
            arms[at] = replace(arm, config=config)
    if study.options.task == "smooth":
        rigid = [block for block, seen in sizes.items() if len(seen) == 1 and block not in absent]
        absent |= dict.fromkeys(rigid, "Its size is the same at all of these values of `hidden`")
    kept = [at for at, arm in enumerate(arms) if arm.factors["arm"] not in absent]
    if not kept:
        raise InputError(f"No block can take part. {min(absent.values())}. Add one that can.")
    pairs = [(kept.index(i), kept.index(j)) for i, j in study.contrasts if {i, j} <= {*kept}]
    return replace(study, arms=tuple(arms[at] for at in kept), contrasts=tuple(pairs)), absent


def _with_the_plugins_biases(arms: tuple[Arm, ...], spec: DataSpec) -> list[Arm]:
    """Biases store a fifth of the facts, so the lab's blocks lose theirs if no plug-in has any."""
    models = {arm.config.model.block: arm.config.model for arm in arms}  # The widest of each.
    plugged = [name for name, model in models.items() if ("block", name) in model.plugin_parts]
    biases = set()
    for name in plugged:
        with contextlib.suppress(InputError):  # Then it takes no part.
            biases.add(cost.measure(models[name], spec).plugin_has_biases)
    if biases != {False}:
        return list(arms)
    key, changed = "model.block_args.use_bias", []
    for arm in arms:
        if arm.config.model.block not in (*plugged, "moe") and key not in arm.fixed:
            arm = replace(arm, config=settings.replace(arm.config, {key: False}))
        changed.append(arm)
    return changed
