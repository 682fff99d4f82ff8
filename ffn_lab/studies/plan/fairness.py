"""What a study can settle only once its plug-ins are built: sizes, biases, and who takes part."""

import contextlib

from ffn_lab.config.kinds import TaskName
from ffn_lab.errors import InputError
from ffn_lab.runs.session import Session
from ffn_lab.studies.spec import Arm, StudySpec
from ffn_lab.system.names import GATED

_USE_BIAS = "model.block_args.use_bias"


def settled(spec: StudySpec, arms: list[Arm], session: Session) -> StudySpec:
    """On a fixed ladder and in a task. Any other study stays as its author wrote it."""
    if not (spec.ladder or spec.task):
        return spec
    # In a task, the widest of each.
    models = {str(arm.factors.get("arm")): arm.config.model for arm in arms if not arm.place}
    data, plugged = session.dataset(arms[0].config)[0].spec, {}
    for name, model in models.items():
        if ("block", model.block) in model.plugin_parts:
            with contextlib.suppress(InputError):  # The plan meets it again, with more to say.
                narrow = model.at_width(model.base_width) if spec.ladder else model
                plugged[name] = session.cost(narrow, data)
    if spec.budget == "none" and spec.ladder and any(c.active < c.params for c in plugged.values()):
        spec = spec.changed(budget="active")
    # The lab's own blocks follow the leaders' biases, if those all differ from theirs.
    # In the task `facts`, biases store a fifth of the facts.
    leaders = [*plugged] if spec.task else spec.challengers
    wanted = not arms[0].config.model.bias
    if not leaders or any(
        n not in plugged or plugged[n].plugin_has_biases != wanted for n in leaders
    ):
        return spec
    followers = {
        name: {_USE_BIAS: wanted} | spec.arms[name]
        for name in spec.arms.keys() & models.keys()
        if models[name].block in (*GATED, "ffn")
    }
    return spec if _USE_BIAS in spec.base else spec.changed(arms=spec.arms | followers)


def in_a_task(
    task: TaskName, arms: list[Arm], session: Session
) -> tuple[list[Arm], dict[str, str]]:
    """Without the blocks that cannot take part, and the cause for each of those."""
    data, arms = session.dataset(arms[0].config)[0].spec, [*arms]
    absent, sizes = dict[str, str](), dict[str, set[int]]()
    for at, arm in enumerate(arms):
        block = str(arm.factors["arm"])
        try:
            params = session.cost(arm.config.model, data).own("params")
        except InputError as error:
            # Its first sentence is the cause. The way out is for a single run.
            absent.setdefault(block, str(error).partition(". ")[0].rstrip("."))
            continue
        sizes.setdefault(block, set()).add(params)
        if task == "facts":  # A block of any size is then as full as the others.
            facts = round((arm.config.data.train_examples or 0) * params / 1000)
            arms[at] = arm.with_settings({"data.train_examples": facts})
    if task == "smooth":
        rigid = [block for block, seen in sizes.items() if len(seen) == 1 and block not in absent]
        absent |= dict.fromkeys(rigid, "Its size is the same at all of these values of `hidden`")
    if not (kept := [arm for arm in arms if arm.factors["arm"] not in absent]):
        raise InputError(f"No block can take part. {min(absent.values())}. Add one that can.")
    return kept, absent
