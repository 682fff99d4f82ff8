"""Norms, token mixers and residual rules in Keras get what a block gets."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import ops

from ffn_lab import layers
from ffn_lab.backend import attention, keras_private, notes
from ffn_lab.config import ModelConfig, precedence
from ffn_lab.errors import InputError
from ffn_lab.models import builder, cost, params, passes
from ffn_lab.plugins import checks, mup_check, specimen
from ffn_lab.store.spec import DataSpec
from ffn_lab.studies import ladders
from ffn_lab.studies.challenge import Challenge
from ffn_lab.studies.plan import fairness
from ffn_lab.system.plugins import Part
from ffn_lab.training import optimizers
from tests.models.plugged import TEXT
from tests.parts import FAULTS, IDS, challenged, check_every_use, losses, modern, moved, refused

IMAGES = DataSpec(name="images", input_shape=(8, 8, 1), classes=tuple("abc"))


@layers.register_norm("rms_again")
class Norm(keras.layers.Layer):
    def __init__(self, epsilon, **kwargs):
        super().__init__(**kwargs)
        self.epsilon = epsilon

    def build(self, shape):
        self.gain = self.add_weight(shape[-1:], "ones")

    def call(self, x):
        return self.gain * x * ops.rsqrt(ops.mean(x * x, -1, keepdims=True) + self.epsilon)


@layers.register_token_mixer("attention_again")
class Attention(keras.layers.Layer):
    def __init__(self, heads, causal, scale, index, **kwargs):
        super().__init__(**kwargs)
        self.heads, self.causal, self.scale, self.index = heads, causal, scale, index

    def build(self, shape):
        self.v, self.k, self.q, self.o = (keras.layers.Dense(shape[-1]) for _ in range(4))

    def split(self, x):
        return ops.reshape(x, (*ops.shape(x)[:2], self.heads, x.shape[-1] // self.heads))

    def attend(self, x, v):
        q, k = (
            ops.swapaxes(layers.rotate(ops.swapaxes(self.split(dense(x)), 1, 2)), 1, 2)
            for dense in (self.q, self.k)
        )
        y = ops.dot_product_attention(q, k, v, scale=self.scale, is_causal=self.causal)
        return self.o(ops.reshape(y, (*ops.shape(x)[:2], x.shape[-1])))

    def call(self, x):
        return self.attend(x, self.split(self.v(x)))


@layers.register_token_mixer("value_residual")
class ValueResidual(Attention):
    def build(self, shape):
        super().build(shape)
        if self.index:
            self.share = self.add_weight((), keras.initializers.Constant(0.5))

    def call(self, x, shared):
        v = self.split(self.v(x))
        first = shared.setdefault("values", v)
        return self.attend(x, (1 - self.share) * v + self.share * first if self.index else v)


@layers.register_residual("sum_again")
class Sum(keras.layers.Layer):
    def read(self, stream):
        return stream

    def write(self, stream, output):
        return stream + output


@layers.register_residual("two_streams")
class TwoStreams(keras.layers.Layer):
    streams = 2

    def build(self, shape):
        self.mixing = self.add_weight((2, 2), "identity")

    def read(self, stream):
        return stream[:, :, 0]

    def write(self, stream, output):
        return ops.einsum("btnw,nm->btmw", stream, self.mixing) + output[:, :, None]


@layers.register_residual("all_earlier")
class AllEarlier(Sum):
    """Each sublayer reads a weighted sum of all earlier streams."""

    def __init__(self, sublayer, **kwargs):
        super().__init__(**kwargs)
        self.shares = self.add_weight((sublayer + 1,), "ones")

    def read(self, stream, shared):
        shared.setdefault("streams", []).append(stream)
        return ops.einsum("sbtw,s->btw", ops.stack(shared["streams"]), self.shares)


def with_fault(fault, kind):
    """A sound part of this kind, whose result then goes wrong."""
    cls, register = {
        "norm": (Norm, layers.register_norm),
        "token_mixing": (Attention, layers.register_token_mixer),
        "residual": (TwoStreams, layers.register_residual),
    }[kind]
    spoil = {
        "leak": lambda y: y + ops.roll(y, -1, 1),
        "nan": lambda y: y + ops.log(-ops.abs(y) - 1),
    }.get(fault, lambda y: y)

    @register("faulty")
    class Faulty(cls):
        def build(self, shape):
            super().build(shape)
            self.spare = self.add_weight((3,), "ones", trainable=fault == "unused")

        def call(self, x):
            return spoil(super().call(x))

        def write(self, stream, output):
            return spoil(super().write(stream, output))

    return {kind: "faulty"}


@pytest.mark.slow
def test_the_labs_own_parts_written_again_give_its_losses(tmp_path):
    expected = losses(tmp_path)
    found = losses(tmp_path, norm="rms_again", token_mixing="attention_again", residual="sum_again")
    assert len(found) == 50 and found[-1] < 0.7 * found[0]
    assert np.abs(found - expected).max() < 1e-3


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("kind", ["norm", "token_mixing", "residual"])
def test_a_faulty_part_of_any_kind_is_refused(kind, fault):
    refused(FAULTS[fault], depth=1, **with_fault(fault, kind))


@pytest.mark.slow
@pytest.mark.parametrize(
    "part",
    [{"token_mixing": "value_residual"}, {"residual": "two_streams"}, {"residual": "all_earlier"}],
)
def test_parts_that_share_tensors_or_have_streams_work_everywhere(part, tmp_path):
    passed = challenged(**part)
    assert {"causality", "every weight reached", "saving and loading", "µP"} <= {*passed.checks}
    assert not passed.unreached
    check_every_use(moved(**part), tmp_path)


def test_a_value_residual_through_shared_is_the_labs_own():
    theirs, ours = moved(token_mixing="value_residual"), moved(value_residual=True)
    assert np.allclose(theirs(IDS), ours(IDS), atol=1e-5)
    assert not np.allclose(theirs(IDS), moved()(IDS), atol=1e-2)


def test_a_fault_that_lies_in_what_is_shared_is_found():
    @layers.register_norm("peeking")
    class Peeking(keras.layers.Layer):
        def call(self, x, shared):
            earlier, shared["next"] = shared.get("next", 0), ops.roll(x, -1, 1)
            return x + earlier

    @layers.register_norm("unread")
    class Unread(Norm):
        def call(self, x, shared):
            shared["scaled"] = self.gain * x
            return x

    refused("causality", norm="peeking", depth=1)
    refused("every weight reached", norm="unread", depth=1)


def test_a_tensor_in_a_global_is_refused_with_the_way_out():
    kept = {}

    @layers.register_norm("global")
    class Global(keras.layers.Layer):
        def call(self, x):
            kept["x"] = 2 * x
            return x

    # Only a plug-in's own lines are watched.
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(checks.plugins.IMPORTED, __file__, {})
        assert "`shared`" in refused("training as written", norm="global", depth=1)


def test_streams_are_copies_that_are_summed_before_the_head():
    core = moved(residual="two_streams", depth=1)
    names = ("stem", "stem_norm", "block_1_shortcut", "block_1", "head_norm", "head", "head_cap")
    stem, norm, shortcut, block, *head = map(core.get_layer, names)
    first = np.stack([norm(stem(IDS))] * 2, 2)
    x = (shortcut.stream + shortcut.embedding).numpy() * first
    for half in (block.tokens, block.channels):
        output = half.branch(half.norms[0](x[:, :, 0])).numpy()
        x = np.einsum("btnw,nm->btmw", x, half.rule.mixing.numpy()) + output[:, :, None]
    assert block.tokens.rule is not block.channels.rule
    assert np.allclose(core(IDS), head[2](head[1](head[0](x.sum(2)))), atol=1e-5)


@pytest.mark.parametrize("rule", ["two_streams", "all_earlier"])
def test_the_factors_that_mix_streams_do_not_decay(rule):
    core = moved(residual=rule)
    rules = (half.rule for n in "12" for half in builder.pieces(core.get_layer(f"block_{n}")))
    infos = dict(zip(map(id, core.trainable_variables), params.of(core), strict=True))
    own = [infos[id(weight)] for layer in rules for weight in layer.weights]
    assert len(own) == 4 and {weight.role for weight in own} == {params.Role.VECTOR}


def test_a_rule_gets_one_token_on_data_without_tokens():
    model = precedence.resolve({"model.name": "residual", "model.residual": "two_streams"})
    assert "µP" not in checks.run(model, IMAGES, in_a_challenge=True).checks
    assert builder.build_core(model.model, IMAGES, seed=0)(np.ones((5, 8, 8, 1))).shape == (5, 3)


@pytest.mark.parametrize(
    "conflict", [{"norm_position": "post"}, {"wiring": "parallel"}, {"skip": False}]
)
def test_a_rule_is_refused_beside_another_way_of_joining(conflict):
    with pytest.raises(InputError, match="both say how a branch joins"):
        modern(residual="sum_again", zero_branch=False, **conflict)


def test_a_rule_that_reads_all_streams_is_refused():
    @layers.register_residual("unmerged")
    class Unmerged(Sum):
        streams = 2

    assert "read must give (batch, tokens, width)" in refused("shape", residual="unmerged")


@pytest.mark.parametrize("causal", [True, False])
def test_keras_attention_starts_as_its_rival_and_takes_the_fused_kernel(causal):
    @layers.register_token_mixer("keras_own")
    class Own(keras.layers.Layer):
        def build(self, shape):
            self.inner = keras.layers.MultiHeadAttention(4, shape[-1] // 4)

        def call(self, x):
            return self.inner(x, x, use_causal_mask=causal)

    spec, stem = (TEXT, "tokens") if causal else (IMAGES, "patches")
    given = {"model.name": "transformer", "model.stem": stem, "model.zero_head": False}
    ours, theirs = (
        builder.build_core(precedence.resolve(given | changes).model, spec, seed=0)
        for changes in ({}, {"model.token_mixing": "keras_own"})
    )
    x, calls = IDS if causal else np.random.default_rng(0).normal(size=(2, 8, 8, 1)), []

    def kernel(*arguments):
        calls.append(arguments[-1])
        return attention.plain_attention(*arguments)

    with (
        notes.taking(notes.Notes(fused_attention=kernel)),
        keras_private.attending_with(attention.in_place_of_keras),
    ):
        found = theirs(x)
    assert set(calls) == {causal} and np.allclose(found, ours(x), atol=1e-4)


def test_a_mixer_without_positions_is_noted():
    @layers.register_token_mixer("running_sum")
    class RunningSum(keras.layers.Layer):
        def build(self, shape):
            self.down = keras.layers.Dense(shape[-1])

        def call(self, x):
            return self.down(ops.cumsum(x, 1))

    assert checks.run(modern(token_mixing="running_sum"), TEXT).unreached == ["model.positions"]


def test_add_loss_reaches_the_lab_and_keras_fit_even_from_a_function():
    @layers.register_activation("penalised")
    def penalised(x):
        layers.add_loss(3 + 0 * ops.mean(x))
        return ops.relu(x)

    core = moved(block="ffn", activation="penalised")
    values = (
        [v.value for v in own] for own in (core.trainable_variables, core.non_trainable_variables)
    )
    assert [*map(float, passes.run(core, *values, IDS).losses)] == [3, 3]
    core(IDS)
    assert sum(core.losses) == 6


class Masked(keras.layers.Layer):
    """Two of four experts."""

    def __init__(self, hidden, **kwargs):
        super().__init__(**kwargs)
        self.hidden = hidden

    def build(self, shape):
        self.router = keras.layers.Dense(4, use_bias=False)
        self.experts = [layers.FeedForward(self.hidden, use_bias=False) for _ in range(4)]

    def call(self, x):
        top, chosen = ops.top_k(ops.softmax(self.router(x)), 2)
        gates = ops.sum(ops.one_hot(chosen, 4, dtype=x.dtype) * top[..., None], -2)
        return sum(gates[..., at, None] * expert(x) for at, expert in enumerate(self.experts))


def declaring(count):
    @layers.register_block("masked")
    class Declaring(Masked):
        def active_parameters(self):
            return count

    return {"block": "masked", "depth": 1}


def test_a_mixture_with_masks_is_counted_by_its_declared_size():
    arguments = {"block_args.experts": 4, "block_args.expert": "ffn", "block_args.hidden": 64}
    ours = cost.measure(modern(block="moe", depth=1, **arguments).model, TEXT)
    theirs = cost.measure(modern(**declaring(4 * 16 + 2 * 2 * 16 * 64)).model, TEXT)
    assert theirs.size() == ours.size() and ours.active < ours.params


@pytest.mark.parametrize(
    ("count", "cause"),
    [
        (None, "a token does without 4 of its matrices"),
        (2 * 16 * 64, "one token's output depends on 4,160 parameters"),
        (10**6, "how many of its 8,256 parameters"),
    ],
)
def test_a_wrong_or_missing_active_size_is_refused(count, cause):
    with pytest.raises(InputError, match=cause):
        challenged(**declaring(count))


def test_experts_that_are_not_looked_up_need_an_active_size():
    @layers.register_block("stacked")
    class Stacked(Masked):
        def build(self, shape):
            self.stack = self.add_weight((4, shape[-1], shape[-1]))

        def weight_roles(self):
            return [(self.stack, "experts")]

        def call(self, x):
            return ops.einsum("btw,ewv->btv", x, self.stack)

    assert "active_parameters(self)" in refused("active parameters", block="stacked", depth=1)
    assert cost.measure(modern(block="stacked").model, TEXT).counts_all_experts


@layers.register_token_mixer("wide")
class Wide(Attention):
    def __init__(self, heads, causal, scale, index, **kwargs):
        super().__init__(heads, causal, scale, index, **kwargs)
        self.gate = layers.FeedForward(expansion=1)

    def call(self, x):
        return super().call(x) * self.gate(x)


def sized(block, part=None, spec=TEXT, **options):
    """A quick challenge's models, their costs, and its cautions."""
    registered = [Part(part, block, "")] if part else []
    asked = Challenge(block=block, quick=True, **options).knowing(registered).spec()
    measure = functools.cache(
        lambda text: cost.measure(ModelConfig.model_validate_json(text), spec)
    )

    def scales(_):
        return lambda model: measure(model.model_dump_json())

    arms, _ = ladders.of(asked).sized(asked.models(), scales, None)
    models = {arm.entrant: arm.config.model for arm in arms}
    costs = {name: scales(None)(model) for name, model in models.items()}
    return models, costs, " ".join(fairness.cautions(asked, arms, scales, {}))


@pytest.mark.parametrize(("spec", "model"), [(TEXT, "modern"), (IMAGES, "mixer")])
def test_a_parts_extra_parameters_come_out_of_the_hidden_width(spec, model):
    models, costs, cautions = sized("wide", "token_mixing", spec, model=model)
    ours, theirs = costs["wide"], costs["attention"]
    assert len({model.width for model in models.values()}) == 1
    assert all(each.params == pytest.approx(ours.params, rel=0.02) for each in costs.values())
    extra = models["wide"].depth * 2 * models["wide"].width ** 2
    assert theirs.own("params") - ours.own("params") == pytest.approx(extra, rel=0.15)
    assert "feedforward layers are" in cautions
    assert ("without QK-norm and the value residual" in cautions) == (model == "modern")


def test_a_file_that_changes_the_expansion_keeps_it(tmp_path):
    (path := tmp_path / "narrow.yaml").write_text("model.expansion: 2")
    models, costs, cautions = sized(path)
    assert models["narrow"].expansion == 2 and "widths differ" in cautions
    assert costs["narrow"].params == pytest.approx(costs["unchanged"].params, rel=0.03)


def test_a_rule_that_starts_shut_still_learns():
    @layers.register_residual("rezero")
    class ReZero(Sum):
        def build(self, shape):
            self.alpha = self.add_weight((), "zeros")

        def write(self, stream, output):
            return stream + self.alpha * output

    def last_matrices(rule):
        block = builder.build_core(modern(residual=rule).model, TEXT, seed=0).get_layer("block_2")
        return [bool(np.any(half.branch.down.kernel)) for half in builder.pieces(block)]

    assert last_matrices("rezero") == [True, True]
    assert last_matrices("two_streams") == [False, False]


def test_a_rule_that_stops_the_branches_gradient_is_refused():
    @layers.register_residual("stopping")
    class Stopping(Sum):
        def write(self, stream, output):
            return stream + ops.stop_gradient(output)

    refused("every weight reached", residual="stopping", depth=1)


def test_a_weight_may_idle_in_the_first_layer():
    @layers.register_norm("since_first")
    class SinceFirst(Norm):
        def call(self, x, shared):
            return x + self.gain * (x - shared.setdefault("first", x))

    assert "every weight reached" in challenged(norm="since_first", depth=1).checks


def test_a_stack_of_experts_without_any_declaration_is_refused():
    @layers.register_block("silent")
    class Silent(Masked):
        def build(self, shape):
            self.router = keras.layers.Dense(4)
            self.stack = self.add_weight((4, shape[-1], shape[-1]))

        def call(self, x):
            top, chosen = ops.top_k(ops.softmax(self.router(x)), 1)
            gates = ops.one_hot(chosen[..., 0], 4, dtype=x.dtype) * top
            return ops.sum(ops.einsum("btw,ewv->btev", x, self.stack) * gates[..., None], 2)

    assert "without 3 of its matrices" in refused("active parameters", block="silent", depth=1)


CUTS = {
    "side by side": lambda y, heads: [heads(x) for x in ops.split(y, 3, -1)],
    "by head": lambda y, heads: ops.split(heads(y), 3, -1),
    "in turns": lambda y, heads: [heads(y[..., at::3]) for at in range(3)],
    "turned": lambda y, heads: [
        ops.swapaxes(x, 1, 2) for x in ops.split(ops.swapaxes(heads(y), 1, 2), 3, -1)
    ],
}


@pytest.mark.parametrize("cut", CUTS)
def test_fused_matrices_start_and_move_as_they_would_apart(cut):
    @layers.register_token_mixer("fused")
    class Fused(Attention):
        def build(self, shape):
            self.qkv, self.o = keras.layers.Dense(3 * shape[-1]), keras.layers.Dense(shape[-1])

        def call(self, x):
            y = ops.dot_product_attention(*CUTS[cut](self.qkv(x), self.split), is_causal=True)
            return self.o(ops.reshape(y, ops.shape(x)))

    def after_a_step(**changes):
        chosen = modern(depth=1, zero_branch=False, zero_head=False, positions=False, **changes)
        core = builder.build_core(chosen.model, TEXT, seed=0)
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(core(IDS)))
        found = tape.gradient(loss, core.trainable_variables)
        for weight, info, gradient in zip(
            core.trainable_variables, params.of(core), found, strict=True
        ):
            if info.role is params.Role.HIDDEN:
                step = {"count": 1.0, "rate": 0.1, "decay": 0.0}
                weight.assign(
                    optimizers.update(chosen.train, info, 1 * weight, gradient, [0], **step)[0]
                )
        return core(IDS)

    assert np.allclose(after_a_step(token_mixing="fused"), after_a_step(), atol=2e-3)


@pytest.mark.slow
def test_attention_over_many_patches_keeps_its_size_and_one_that_grows_does_not():
    @layers.register_token_mixer("growing")
    class Growing(Attention):
        def call(self, x):
            return super().call(x) * x.shape[-1] ** 0.5

    def fault(mixer):
        given = {"name": "mixer", "depth": 1, "parametrization": "mup", "token_mixing": mixer}
        chosen = precedence.resolve({f"model.{k}": v for k, v in given.items()}, in_study=True)
        spec = IMAGES.model_copy(update={"input_shape": (28, 28, 1)})
        model = chosen.model.model_copy(update={"zero_branch": False}).at_width(64)
        core = builder.build_core(model, spec, seed=0)
        return mup_check.fault(
            specimen.of(core, chosen.model_copy(update={"model": model}), spec)[0]
        )

    assert fault("attention_again") is None and "grows" in fault("growing")
