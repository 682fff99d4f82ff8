"""What a study can settle only once its plug-ins are built: sizes, biases, and who takes part."""

import contextlib
from collections.abc import Mapping

from ffn_lab.config import precedence
from ffn_lab.config.kinds import TaskName
from ffn_lab.errors import InputError, either
from ffn_lab.plugins.checks import Passed
from ffn_lab.runs.session import Session
from ffn_lab.studies import ladders, matching
from ffn_lab.studies.spec import Arm, StudySpec
from ffn_lab.system.names import GATED

_USE_BIAS = "model.block_args.use_bias"
_UNREACHED = {
    "model.zero_branch": "{} does not start by adding nothing, as the other blocks do, because it "
    "ends in no weight that could start at zero and still learn. That may account for some of its "
    "gap. To start all blocks at random, add --set model.zero_branch=false.",
    "model.positions": "{} does not call ffn_lab.layers.rotate, so it goes without the rotary "
    "positions that attention has. That may account for some of its gap.",
}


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


def cautions(
    spec: StudySpec, arms: list[Arm], scales: ladders.Scales, passed: Mapping[str, Passed]
) -> list[str]:
    """What else the entrants differ in, and what they all go without."""
    found = [_UNREACHED[key].format(name) for name in passed for key in passed[name].unreached]
    if not (spec.challengers and arms[0].rung):
        return found
    model = arms[0].config.model
    usual = precedence.preset(model.name)
    lacking = [
        words
        for key, words in ladders.INSIDE_ATTENTION.items()
        if usual.get(f"model.{key}") and not any(getattr(arm.config.model, key) for arm in arms)
    ]
    if lacking and len({arm.config.model.token_mixing for arm in arms}) > 1:
        found.append(
            f"All models go without {either(lacking, 'and')}, which {model.name} has inside its "
            "attention, because another token mixer would not have that."
        )
    return _unequal_sizes(spec, arms, scales) + found


def _unequal_sizes(spec: StudySpec, arms: list[Arm], scales: ladders.Scales) -> list[str]:
    """Very narrow rivals may not be able to follow a block whose size is its own."""
    if len({(arm.place, arm.config.model.widths) for arm in arms}) > len(spec.rungs):
        return [
            "The models' widths differ, so that their sizes match. That may account for some of "
            "their gaps."
        ]
    rung = spec.rungs[0]
    costs = {arm.entrant: scales(arm.config)(arm.config.model) for arm in arms if not arm.place}
    own = {name: cost.own(rung.kind) for name, cost in costs.items()}
    whole = [getattr(cost, rung.kind) for cost in costs.values()]
    (least, *_, most), excess = sorted(own, key=own.__getitem__), max(whole) - min(whole)
    slack = matching.TOLERANCE * (own[most] + own[least])
    if not spec.ladder or own[most] - own[least] <= slack:
        return []
    if excess <= slack:
        return [
            f"The other parts of {least} are larger than those of {most}. So that the sizes match, "
            f"its feedforward layers are {1 - own[least] / own[most]:.0%} smaller at {rung.size}."
        ]
    return [
        f"At {rung.size}, the blocks' own sizes differ by {own[most] / own[least] - 1:.0%}, "
        "because such narrow models grow in coarse steps."
    ]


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
