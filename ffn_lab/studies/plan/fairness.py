"""What a study can settle only once its plug-ins are built: what to match, and the biases."""

import contextlib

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
    if {name in plugged and plugged[name].plugin_has_biases == wanted for name in leaders} != {
        True
    }:
        return spec
    followers = {
        name: {_USE_BIAS: wanted} | spec.arms[name]
        for name in spec.arms.keys() & models.keys()
        if models[name].block in (*GATED, "ffn")
    }
    return spec if _USE_BIAS in spec.base else spec.changed(arms=spec.arms | followers)
