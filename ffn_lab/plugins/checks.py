"""The one table of checks on a model's parts. A failure names the line of the user's code."""

import contextlib
import inspect
import re
import tempfile
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from ffn_lab.config import Config, ModelConfig
from ffn_lab.errors import CheckError, InputError, first_line
from ffn_lab.layers import parts, registry
from ffn_lab.models import builder, params, whole, zero_start
from ffn_lab.plugins import active_size, against_fit, fingerprints, mup_check, specimen
from ffn_lab.plugins.peeking import Twins
from ffn_lab.plugins.specimen import Batch, Specimen
from ffn_lab.store.spec import DataSpec
from ffn_lab.system import plugins
from ffn_lab.system.names import plugged_in
from ffn_lab.system.plugins import Line

_EXAMPLES = 96  # Enough rows for a sparse block to use all of its parts.
_NOISE = 0.05
_EXAMPLE_AXIS, _TOKEN_AXIS = 0, 1


class _FailedError(Exception):
    def __init__(self, cause: str, line: Line | None = None) -> None:
        super().__init__(cause)
        self.line = line


class Check(NamedTuple):
    name: str
    run: Callable[[Specimen], None]
    guards_a_score: bool = False  # Then every command runs it, and not only a challenge.
    applies: Callable[[Specimen], object] = lambda _: True
    on_a_stack: bool = False  # Whether it also runs on all blocks together.

    def among(self, specimens: Iterable[Specimen]) -> list[Specimen]:
        return [s for s in specimens if (self.on_a_stack or not s.is_a_stack) and self.applies(s)]


class Passed(NamedTuple):
    checks: list[str]
    unreached: list[str]  # Those of model.zero_branch and model.positions that it does not follow.


def run(config: Config, spec: DataSpec, *, in_a_challenge: bool = False) -> Passed:
    """On fresh weights. Outside a challenge, the lab trusts its own parts."""
    model = config.model
    if model.is_trees or not (model.plugin_parts or in_a_challenge):
        return Passed([], [])
    found = _fresh(config, spec, in_a_challenge)
    passed = []
    kinds = {(type(s.layer), *(w.shape for w in s.layer.weights)): s for s in reversed(found)}
    first_of_a_kind = sorted(kinds.values(), key=lambda each: each.number)
    for check in ALL:
        tried = found if check.guards_a_score else first_of_a_kind if in_a_challenge else ()
        for each in check.among(tried):
            with _blaming(model, check.name):
                check.run(each)
            passed.append(check.name)
    follows = (
        zero_start.apply(each.layer, (1, *each.shape), each.vocabulary)
        for each in found
        if registry.is_plugin(each.layer) and each.layer.name in ("feedforward", "mixing")
    )
    unreached = ["model.zero_branch"] if model.zeroes_last_weights and not all(follows) else []
    mixers = [each.layer for each in found if each.layer.name == "mixing"]
    if model.positions == "rotary" and mixers and not any(m.models_rotary.is_used for m in mixers):
        unreached.append("model.positions")
    return Passed([*dict.fromkeys(passed)], unreached)


def on_trained(
    core: keras.Model,
    config: Config,
    spec: DataSpec,
    twins: Twins | None = None,
    *,
    only_leaks: bool = False,
) -> None:
    """Those that guard a score, on the weights and buffers that `core` has.

    The whole model is then tried on the `twins`, in case only real data shows a leak.
    """
    found = [replace(each, is_trained=True) for each in specimen.of(core, config, spec)]
    leaks = (_is_causal, _keeps_examples_apart)
    for check in (c for c in ALL if (c.run in leaks if only_leaks else c.guards_a_score)):
        for each in check.among(found):
            with _after_training(config.model, check.name):
                check.run(each)
    with _after_training(config.model, "causality" if spec.tokens else "independent examples"):
        if twins and twins.differ_in(core, whole.preprocessor(config, spec)):
            others = "later tokens or other examples" if spec.tokens else "the other examples"
            raise _FailedError(f"on the real data, its outputs depend on {others}")


def mixes_examples(config: Config, spec: DataSpec) -> bool:
    """In training, as a batch norm does. That is sound, unless the batch has to be split."""
    found = _fresh(config, spec, False) if config.model.plugin_parts else []
    return any(_leaks(each, _EXAMPLE_AXIS, training=True) for each in found)


def _fresh(config: Config, spec: DataSpec, is_narrow: bool) -> list[Specimen]:
    """Of a model without what only costs time, and without zeros that would hide a fault."""
    model = config.model.model_copy(update={"zero_branch": False, "zero_head": False})
    if model.token_mixing == "attention" and model.residual == "sum":
        model = model.model_copy(update={"token_mixing": "none"})
    classes = [plugged_in(kind).get(name) for kind, name in model.plugin_parts]
    if not any(isinstance(cls, type) and registry.reads_tokens(cls) for cls in classes):
        spec = spec.model_copy(update={"classes": ("a", "b")})
    model = model.at_width(model.base_width) if is_narrow else model

    def noting_the_line(create: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
        variable = create(**arguments)
        variable.made_at = specimen.in_plugin(traceback.extract_stack())
        return variable

    with _blaming(model, "shape"), tf.variable_creator_scope(noting_the_line):
        core = builder.build_core(model, spec, seed=0)
    return specimen.of(core, config.model_copy(update={"model": model}), spec)


def _agrees_with_pytorch(part: Specimen) -> None:
    from ffn_lab.plugins import against_pytorch  # It imports PyTorch.

    for layer in part.from_pytorch:
        against_pytorch.check(layer, part.vocabulary, is_trained=part.is_trained)


def _trains_as_written(part: Specimen) -> None:
    for cause, line in against_fit.faults(part):
        raise _FailedError(cause, line)


def _is_causal(part: Specimen) -> None:
    for training in (True, False):
        if _leaks(part, _TOKEN_AXIS, training):
            cause = "a token's output depends on later tokens"
            cause += "" if training else " when the model is scored"
            raise _FailedError(cause, _first_to_leak(part, _TOKEN_AXIS, training))


def _keeps_examples_apart(part: Specimen) -> None:
    if _leaks(part, _EXAMPLE_AXIS, training=False):
        raise _FailedError(
            "the examples of a batch affect each other when the model is scored. Use a batch's "
            "statistics only if training=True",
            _first_to_leak(part, _EXAMPLE_AXIS, training=False),
        )


def _leaks(part: Specimen, axis: int, training: bool) -> bool:
    """Whether an output depends on a later token, or on another example."""
    weights, batch = part.weights(2 * _NOISE), part.batch(8, longest=part.shape[0])

    def output(batch: Batch) -> np.ndarray:
        # A compiled step or a GPU would read another row for one that is outside its table.
        with tf.device("CPU" if registry.reads_tokens(part.layer) else None):
            return np.asarray(part.run(weights, batch, training)[0])

    try:
        expected = output(batch)
    except tf.errors.InvalidArgumentError as error:
        found = re.search(r"= (-?\d+) is not in \[0, (\d+)\)", error.message)
        if not (found and registry.reads_tokens(part.layer)):
            raise
        raise _FailedError(
            f"it looks up row {found[1]} of a table that has {found[2]} rows. The text has "
            f"{part.vocabulary:,} different tokens, and a constructor that names `vocabulary` "
            "gets that number",
            plugins.line_of(error),
        ) from error
    share = 1e-4 if part.is_trained else 1e-5  # Larger weights also make rounding larger.
    rounding = share * max(1.0, float(np.nan_to_num(np.abs(expected)).mean()))
    length = batch.x.shape[axis]
    prefixes = [slice(cut) for cut in {1, length // 2, length - 1} - {0}]
    for kept in prefixes if axis == _TOKEN_AXIS else (slice(1), slice(-1, None)):
        where = (*[slice(None)] * axis, kept)
        changed = output(_changed(part, batch, where))
        if not np.allclose(changed[where], expected[where], share, rounding, equal_nan=True):
            return True
    return False


def _changed(part: Specimen, batch: Batch, kept: tuple[slice, ...]) -> Batch:
    """With another value and another token everywhere else."""
    x, ids = part.batch(len(batch.x), seed=1, longest=batch.x.shape[1])
    ids = np.where(ids == batch.ids, (ids + 1) % max(1, part.vocabulary), ids)
    x[kept], ids[kept] = batch.x[kept], batch.ids[kept]
    return Batch(x, ids)


def _first_to_leak(part: Specimen, axis: int, training: bool) -> Line | None:
    """The first line whose values, in their first half, follow the input's second half."""
    weights, batch = part.weights(_NOISE), part.batch(_EXAMPLES)
    first = (*[slice(None)] * axis, slice(batch.x.shape[axis] // 2))
    runs = (part.steps(weights, each, training) for each in (batch, _changed(part, batch, first)))
    for one, two in zip(*runs, strict=True):
        is_aligned = one.output.shape[: axis + 1] in (batch.x.shape[: axis + 1], (_EXAMPLES, 1))
        if is_aligned and not np.allclose(one.output[first], two.output[first], 1e-5, 1e-5, True):
            return one.line
    return None


def _has_finite_gradients(part: Specimen) -> None:
    def are_finite(*tensors: Any) -> bool:
        return all(np.isfinite(tf.cast(values, tf.float32)).all() for values in tensors)

    weights, batch = part.weights(), part.batch(_EXAMPLES)
    if are_finite(*part.gradients(weights, batch)):
        return
    steps = part.steps(weights, batch)
    for step in steps:
        if not are_finite(step.output):
            raise _FailedError("a value is not finite", step.line)
    lines = (step.line for step in reversed(steps) if not are_finite(*step.gradients))
    raise _FailedError("a gradient is not finite", next(lines, None))


def _reaches_every_weight(part: Specimen) -> None:
    """In a stack, one that learns in some layers may idle in others, such as the first."""
    _, *gradients = part.gradients(part.weights(_NOISE), part.batch(_EXAMPLES))
    owners = filter(registry.is_plugin, parts.descendants(part.layer)) if part.is_a_stack else ()
    kinds = {
        id(weight): (type(owner), at, len(owner.trainable_variables))
        for owner in owners
        for at, weight in enumerate(owner.trainable_variables)
    }
    found = [*zip(part.layer.trainable_variables, map(np.any, gradients), strict=True)]
    learning = {kinds.get(id(weight), id(weight)) for weight, learns in found if learns}
    for weight in part.layer.trainable_variables:
        if kinds.get(id(weight), id(weight)) not in learning:
            raise _blame_on(part, weight, "{} gets no gradient, so it cannot learn")


def _has_known_roles(part: Specimen) -> None:
    infos = params.of_layer(part.layer, (1, *part.shape))
    for weight in part.layer.trainable_variables:
        if not infos[id(weight)].is_known:
            cause = "nothing tells what {} is for. Declare it in a method weight_roles(self) that "
            cause += 'returns [(weight, "matrix")], or the role "experts", "embedding" or "vector"'
            raise _blame_on(part, weight, cause)


def _blame_on(part: Specimen, weight: keras.Variable, cause: str) -> _FailedError:
    """A module's weights are made by the lab, so no line of the user's can point at one."""
    name = f"a weight of shape {tuple(weight.shape)}"
    if part.is_a_stack and not getattr(weight.value, "made_at", None):
        name = f"the weight {weight.path}"
    for owner in (layer for layer in part.from_pytorch if id(weight) in map(id, layer.weights)):
        name = f"the weight {weight.path.rpartition(f'{owner.name}/')[2]}"
    return _FailedError(cause.format(name), getattr(weight.value, "made_at", None))


def _compiles(part: Specimen) -> None:
    compiled = tf.function(part.gradients, jit_compile=True, autograph=False)
    compiled(part.weights(_NOISE), part.batch(_EXAMPLES))


def _works_in_bfloat16(part: Specimen) -> None:
    core = builder.build_core(part.config.model, part.spec, precision="bfloat16")
    _has_finite_gradients(specimen.of(core, part.config, part.spec)[part.number])


def _survives_saving(part: Specimen) -> None:
    before = part.core.get_weights()
    for weight, value in zip(part.layer.trainable_variables, part.weights(_NOISE), strict=True):
        weight.assign(value)
    with tempfile.TemporaryDirectory() as folder:
        part.core.save(path := Path(folder, "core.keras"))
        loaded = keras.saving.load_model(path)
    outputs = [fingerprints.outputs(core, part.spec) for core in (part.core, loaded)]
    part.core.set_weights(before)
    if not fingerprints.agree(*outputs):
        raise _FailedError("the loaded part gives other outputs than the saved one")


def _keeps_its_size(part: Specimen) -> None:
    if fault := mup_check.fault(part):
        hint = "If it attends, name `scale` in its constructor, and multiply the scores by that. "
        hint = hint if part.layer.name == "mixing" else ""
        raise _FailedError(
            f"{fault}. {hint}See `describe --weights`, and look for a sum or a scale that follows "
            "the width. To do without µP, add --set model.parametrization=standard"
        )


def _is_under_mup(part: Specimen) -> bool:
    return bool(part.config.model.plugin_parts) and part.config.model.parametrization == "mup"


def _knows_its_active_size(part: Specimen) -> None:
    if fault := active_size.fault(part, part.weights(_NOISE)):
        raise _FailedError(fault)


def _is_a_plugins_block(part: Specimen) -> bool:
    return registry.is_plugin(part.layer) and part.layer.name == "feedforward"


ALL = (
    Check("shape", lambda _: None, guards_a_score=True),  # The builder refuses any other.
    Check(
        "agreement with PyTorch",
        _agrees_with_pytorch,
        guards_a_score=True,
        applies=lambda part: part.from_pytorch,
    ),
    Check(
        "causality",
        _is_causal,
        guards_a_score=True,
        applies=lambda part: part.spec.tokens,
        on_a_stack=True,
    ),
    Check("independent examples", _keeps_examples_apart, guards_a_score=True, on_a_stack=True),
    Check(
        "training as written",
        _trains_as_written,
        guards_a_score=True,
        applies=lambda p: p.config.model.plugin_parts and not registry.is_from_pytorch(p.layer),
    ),
    Check("finite gradients", _has_finite_gradients, on_a_stack=True),
    Check(
        "every weight reached",
        _reaches_every_weight,
        applies=lambda part: part.is_a_stack or not parts.shares(part.layer),
        on_a_stack=True,
    ),
    Check("weights' roles", _has_known_roles, applies=lambda p: not p.config.model.guess_roles),
    Check("active parameters", _knows_its_active_size, applies=_is_a_plugins_block),
    Check("XLA", _compiles),
    Check("bfloat16", _works_in_bfloat16),
    Check("saving and loading", _survives_saving),
    Check("µP", _keeps_its_size, applies=_is_under_mup),
)


@contextlib.contextmanager
def _blaming(model: ModelConfig, check: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, InputError) and not isinstance(error, builder.BuildError):
            raise
        line = error.line if isinstance(error, _FailedError) else plugins.line_of(error)
        cause = error.__cause__ if isinstance(error, builder.BuildError) else error
        raise InputError(
            f"The {builder.plugins_named(model)} fails the check of {check}: "
            f"{first_line(cause or error)}." + plugins.pointing_at(line or _likely(model, check))
        ) from error


@contextlib.contextmanager
def _after_training(model: ModelConfig, check: str) -> Iterator[None]:
    try:
        with _blaming(model, check):
            yield
    except InputError as error:
        text = str(error)
        raise CheckError(f"With its trained weights, t{text[1:]}") from error


def _likely(model: ModelConfig, check: str) -> Line | None:
    """Where no one operation is at fault: the constructor, or the last line of the call."""
    for kind, name in model.plugin_parts:
        part, is_saving = plugged_in(kind)[name], check.startswith("saving")
        method = "forward" if registry.is_from_pytorch(part) else "call"
        method = "write" if kind == "residual" else method
        function = part = getattr(part, "module_class", part)
        if inspect.isclass(part):
            function = getattr(part, "__init__" if is_saving else method)
        if code := getattr(inspect.unwrap(function), "__code__", None):
            last = max(line or 0 for _, _, line in code.co_lines())
            return plugins.innermost(
                [(code.co_filename, code.co_firstlineno if is_saving else last)]
            )
    return None
