"""However a block is written, its weights get the roles, sizes and counts of what they do."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import ops

from ffn_lab import layers
from ffn_lab.config import TrainConfig
from ffn_lab.errors import InputError
from ffn_lab.models import builder, cost, params, uses
from ffn_lab.models.decoding import Decoder
from ffn_lab.models.layouts import Layout
from ffn_lab.plugins import loading
from ffn_lab.probes.taps import Anatomy
from ffn_lab.store.spec import DataSpec
from ffn_lab.training import optimizers
from ffn_lab.training.stacks import Stacks
from ffn_lab.use.describe import describe
from tests.models.plugged import SWIGLUS, TEXT, Block, config
from tests.support import ROOT

MUP = {"parametrization": "mup", "base_width": 16}


def branch_of(block, **changes):
    return builder.feedforwards(builder.build(config(block, **changes).model, TEXT, 0).core)[
        0
    ].branch


def described(block, **changes):
    found = describe(config(block, **changes), None, len(TEXT.classes), weights=True).as_json()
    inner = (row for row in found["weights"] if "feedforward/" in row["path"])
    return found, {row["path"].partition("feedforward/")[2]: row for row in inner}


def rms(values):
    return float(np.sqrt(np.mean(np.square(values))))


@pytest.mark.parametrize("block", SWIGLUS)
def test_swiglu_has_the_same_counts_roles_and_scales_however_it_is_written(block):
    found, weights = described(block, width=64, expansion=3, **MUP)
    (row,) = (layer for layer in found["layers"] if layer["name"].endswith("channels"))
    assert (row["params"], row["active_params"]) == (3 * 64 * 192 + 64,) * 2
    assert row["flops"] == 2 * 8 * 3 * 64 * 192
    fans = [(64, 384), (192, 64)] if block == "as_fused" else [(64, 192), (64, 192), (192, 64)]
    assert [(w["fan_in"], w["fan_out"]) for w in weights.values()] == fans
    kinds = {(w["role"], w["optimizer"], w["decay"], w["rate_factor"]) for w in weights.values()}
    assert kinds == {("hidden", "muon", True, 0.5)}
    sizes = map(rms, branch_of(block, width=64, expansion=3, **MUP).get_weights())
    assert list(sizes) == pytest.approx([(2 / (64 + 192)) ** 0.5] * len(fans), rel=0.05)  # Glorot


@layers.register_block("side_by_side")
class SideBySide(Block):
    def build(self, shape):
        self.both, self.out = keras.layers.Dense(2 * self.hidden), keras.layers.Dense(shape[-1])

    def call(self, x):
        gate, up = ops.split(self.both(x), 2, -1)
        return self.out(ops.silu(gate) * up)


@pytest.mark.parametrize("block", ["side_by_side", *SWIGLUS])
def test_swiglu_starts_as_the_built_in_one_however_it_is_written(block):
    x = np.random.default_rng(0).normal(size=(2, 8, 16)).astype("float32")
    ours, theirs = branch_of("swiglu", expansion=3), branch_of(block, expansion=2)
    np.testing.assert_allclose(theirs(x), ours(x), atol=1e-5)


@pytest.mark.parametrize("block", ["as_einsum", "as_bare", "as_conv"])
def test_init_and_zero_branch_reach_every_kind_of_matrix(block):
    gate, up, down = branch_of(block, init="he", zero_branch=True).get_weights()
    assert [rms(gate), rms(up), rms(down)] == pytest.approx([(2 / 16) ** 0.5] * 2 + [0], rel=0.1)


def test_a_depthwise_kernel_has_a_fan_in_of_4_at_any_width():
    for width in (16, 128):
        taps = described("short_conv", width=width, **MUP)[1]["taps/kernel"]
        assert (taps["fan_in"], taps["rate_factor"]) == (4, 1)
        kernel = branch_of("short_conv", width=width, **MUP).taps.kernel
        assert rms(kernel) == pytest.approx((2 / 5) ** 0.5, rel=0.1)


def test_muon_updates_each_factor_of_a_stack_alone():
    core = builder.build_core(config("diagonal").model, TEXT)
    first, second = (i for i in params.of(core) if i.path.endswith(("first", "second")))
    assert (first.experts, first.matrix, second.experts, second.matrix) == (4, (4, 16), 4, (16, 4))
    gradient = np.random.default_rng(0).normal(size=(2, 16, 4, 4)).astype("float32")
    zeros = tf.zeros_like(gradient)
    new, _ = optimizers.update(
        TrainConfig(optimizer="muon"),
        second,
        zeros,
        gradient,
        [zeros],
        count=1,
        rate=1.0,
        decay=0.0,
    )
    for member, group in np.ndindex(2, 4):
        alone = optimizers.orthogonalized(gradient[member, :, group])
        np.testing.assert_allclose(new[member, :, group], -0.2 * 16**0.5 * alone, atol=1e-4)


def test_any_layout_gives_its_matrices_and_takes_them_back():
    random = np.random.default_rng(0)
    for _ in range(20):
        sizes, axes = tuple(random.integers(1, 4, 4)), "".join(random.choice(list("sio"), 4))
        layout, weight = Layout(sizes, axes), random.normal(size=sizes)
        order = [at for kind in "sio" for at in range(4) if axes[at] == kind]
        expected = weight.transpose(order).reshape(layout.count, *layout.matrix)
        np.testing.assert_array_equal(layout.matrices(weight), expected)
        np.testing.assert_array_equal(layout.weights(expected, sizes), weight)


def _chosen(x):
    return ops.argmax(x[..., :3], -1)


def _in_groups(x, w):
    return ops.conv(x, w, padding="same")


# For x of shape (1, 5, 6): the weight's shape, its use, and its role, matrices, fan-in and fan-out.
USES = {
    "flat": ((24,), lambda x, w: x @ ops.reshape(w, (6, 4)), ("HIDDEN", 1, 6, 4)),
    "on the left": ((4, 6), lambda x, w: w @ ops.transpose(x[0]), ("HIDDEN", 1, 6, 4)),
    "indexed": ((2, 6, 4), lambda x, w: (x @ w[0]) * (x @ w[1]), ("HIDDEN", 2, 6, 4)),
    "last index": ((6, 4, 2), lambda x, w: x @ w[..., 1], ("HIDDEN", 2, 6, 4)),
    "sliced": ((6, 8), lambda x, w: ops.matmul(x, w[:, :4]), ("HIDDEN", 1, 6, 8)),
    "normed": ((4, 6), lambda x, w: x @ ops.transpose(w / ops.norm(w)), ("HIDDEN", 1, 6, 4)),
    "heads": ((6, 2, 3), lambda x, w: ops.tensordot(x, w, 1), ("HIDDEN", 1, 6, 6)),
    "first factor": ((6, 2), lambda x, w: x @ (w @ ops.ones((2, 4))), ("HIDDEN", 1, 6, 2)),
    "last factor": ((2, 4), lambda x, w: x @ (ops.ones((6, 2)) @ w), ("HIDDEN", 1, 2, 4)),
    "summed": ((4, 6), lambda x, w: ops.sum(x[..., None, :] * w, -1), ("HIDDEN", 1, 6, 4)),
    "convolution": ((3, 6, 4), _in_groups, ("HIDDEN", 1, 18, 4)),
    "groups": ((3, 2, 12), _in_groups, ("HIDDEN", 3, 6, 4)),
    "depthwise": ((3, 6, 1), ops.depthwise_conv, ("HIDDEN", 6, 3, 1)),
    "transposed": ((3, 4, 6), ops.conv_transpose, ("HIDDEN", 1, 18, 4)),
    "experts": (
        (3, 6, 4),
        lambda x, w: ops.einsum("bti,btio->bto", x, ops.take(w, _chosen(x), 0)),
        ("HIDDEN", 3, 6, 4),
    ),
    "table": ((3, 6), lambda x, w: x * ops.take(w, _chosen(x), 0), ("EMBEDDING", 1, 3, 6)),
    "scales": ((2, 6), lambda x, w: x * w[0] + w[1], ("VECTOR", 1, 1, 12)),
    "positions": ((5, 6), lambda x, w: x + w, ("VECTOR", 1, 1, 30)),
}


class Using(keras.layers.Layer):
    def __init__(self, case):
        super().__init__()
        self.w, self.use = self.add_weight(USES[case][0]), USES[case][1]
        self.built = True

    def call(self, x):
        return self.use(x, self.w)


@pytest.mark.parametrize("case", USES)
def test_a_bare_weight_has_the_role_of_its_first_use(case):
    (info,) = params.of_layer(Using(case), (1, 5, 6)).values()
    assert info.is_known and (info.role.name, info.experts, *info.matrix) == USES[case][2]


@pytest.mark.parametrize(
    ("case", "positions"), [("convolution", 5), ("groups", 5), ("depthwise", 3), ("transposed", 5)]
)
def test_a_convolution_costs_its_kernel_at_each_position(case, positions):
    assert uses.of(Using(case), (1, 5, 6)).multiply_adds == positions * np.prod(USES[case][0])


def test_a_table_counts_whole_in_the_total_and_by_its_rows_that_are_read_in_the_active_size():
    none = cost.measure(config("none").model, TEXT).params + 16  # And the block's norm.
    memory, by_token = (cost.measure(config(b).model, TEXT) for b in ("memory", "by_token"))
    assert (memory.params - none, memory.active - none) == (16 * (32 + 64), 16 * (32 + 2))
    assert (by_token.params - none, by_token.active - none) == (64 * (32 + 11), 64 * (32 + 1))


def test_a_table_keeps_its_size_and_its_own_rate_and_keys_are_scaled_as_a_matrix_is():
    weights = described("memory", width=64, **MUP)[1]
    found = [[weights[w][k] for k in ("role", "decay", "rate_factor")] for w in ("values", "keys")]
    assert found == [["embedding", False, 4], ["embedding", False, 1 / 4]]
    narrow, wide = (rms(branch_of("memory", width=w, **MUP).values) for w in (16, 64))
    assert wide == pytest.approx(narrow)


def test_a_rate_factor_scales_the_step_of_that_weight_alone():
    core = builder.build_core(config("memory", **{"block_args.slots": 16}).model, TEXT)
    steps = {}
    for stack in Stacks(params.of(core)).stacks:
        zeros, adamw = tf.zeros(stack.info.shape), TrainConfig(optimizer="adamw")
        new, _ = optimizers.update(
            adamw, stack.info, zeros, zeros + 1, [zeros] * 2, count=1.0, rate=0.1, decay=0.0
        )
        steps |= {core.trainable_variables[at].name: rms(new) for at in stack.members}
    assert [steps["values"], steps["keys"]] == pytest.approx([0.4, 0.1], rel=1e-4)


@pytest.mark.parametrize("pairs", [lambda w: [(w, -1)], lambda w: [(2, w)], lambda w: [w], id])
def test_wrong_rate_factors_are_refused(pairs):
    layer = Using("flat")
    layer.rate_factors = lambda: pairs(layer.w)
    with pytest.raises(InputError, match=r"Using\.rate_factors\(\) should return"):
        params.of_layer(layer, (1, 5, 6))


@layers.register_block("own_biases")
class OwnBiases(Block):
    def build(self, shape):
        self.asked = keras.layers.Dense(shape[-1], use_bias=True, name="asked")
        self.open = keras.layers.Dense(shape[-1], bias_initializer="ones", name="open")
        self.inner = layers.FeedForward(self.hidden, name="inner")
        self.fixed = self.add_weight((shape[-1], shape[-1]), trainable=False)

    def call(self, x):
        return self.inner(self.asked(x) * self.open(x @ self.fixed))


def test_a_plugin_keeps_the_biases_that_it_asks_for_and_a_fixed_weight_is_no_parameter():
    found, weights = described("own_biases")
    assert [path for path in weights if "bias" in path] == ["asked/bias", "open/bias"]
    none = cost.measure(config("none").model, TEXT).params + 16
    assert found["params"] - none == 2 * 17 * 16 + 2 * 16 * 64
    assert keras.layers.Dense(1).use_bias is True


def test_a_plugin_has_biases_where_the_built_in_block_has():
    for bias in (True, False):
        ours = cost.measure(config("swiglu", bias=bias, expansion=6).model, TEXT)
        assert cost.measure(config("as_dense", bias=bias).model, TEXT).params == ours.params


def test_the_example_block_has_two_parameters_more_than_its_rival():
    loading.load([ROOT / "examples" / "star_block.py"])
    star, plain = (cost.measure(config(block).model, TEXT).params for block in ("star", "ffn"))
    assert star == plain + 2


def test_a_bias_that_is_asked_for_with_a_1_stays():
    assert "up/bias" in described("ffn", **{"block_args.use_bias": 1})[1]


def test_the_settings_of_a_stored_run_keep_its_biases_and_the_roles_by_shape():
    weights = described("as_fused", earlier_rules=["guess_roles", "keep_plugin_biases"])[1]
    fans = [(w["role"], w["fan_in"], w["fan_out"]) for w in weights.values()]
    assert fans == [("hidden", 16 * 64, 2), ("hidden", 64, 16), ("vector", 1, 16)]


@pytest.mark.parametrize("wiring", ["serial", "parallel"])
def test_a_block_gets_the_token_ids_in_the_model_its_file_the_probes_and_decoding(tmp_path, wiring):
    model = config("by_token", zero_head=False, wiring=wiring).model
    core, ids = builder.build_core(model, TEXT, seed=0), np.array([[3, 10, 0, 3]], np.int32)
    anatomy, block = Anatomy(core), builder.feedforwards(core)[0].branch
    *_, tap = anatomy.taps(anatomy.stem(ids))
    rows, up, down = block.get_weights()
    np.testing.assert_allclose(
        tap.written, np.maximum(tap.read @ up, 0) * rows[ids] @ down, atol=1e-6
    )
    core.save(tmp_path / "model.keras")
    for logits in (
        keras.saving.load_model(tmp_path / "model.keras")(ids)[0, -1],
        anatomy.head(tap.output)[0, -1],
        anatomy.rest(anatomy.stem(ids), 0)[0, -1],
        Decoder(core, model).logits(ids[0].tolist()),
    ):
        np.testing.assert_allclose(logits, core(ids)[0, -1], atol=1e-5)


def test_a_block_that_reads_tokens_is_refused_on_other_data():
    model = config("by_token", name="residual").model
    with pytest.raises(InputError, match="reads the token ids, and rows is not a text"):
        cost.measure(model, DataSpec(name="rows", input_shape=(5,), classes=("a", "b")))
