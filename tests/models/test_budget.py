"""Sizing arms to one budget."""

import functools

import keras
import pytest

from ffn_lab import layers
from ffn_lab.config import precedence
from ffn_lab.errors import InputError
from ffn_lab.models import builder, cost
from ffn_lab.store.spec import DataSpec
from ffn_lab.studies import matching

SPEC = DataSpec(name="toy", input_shape=(28, 28, 1), classes=tuple("0123456789"))
MEASURE = functools.partial(cost.measure, spec=SPEC)
ARMS = {
    name: (precedence.resolve({"model.name": name, "model.depth": 1}).model, MEASURE)
    for name in ("mlp", "residual", "mixer")
}


@pytest.mark.parametrize("amount", [150_000, None])
def test_parameters_match_within_two_percent_at_a_fixed_depth(amount):
    models, target = matching.match(ARMS, "params", amount)
    smallest = min(builder.build_core(model, SPEC).count_params() for model, _ in ARMS.values())
    assert target == amount if amount else smallest <= target < 1.1 * smallest
    for model in models.values():
        assert builder.build_core(model, SPEC).count_params() == pytest.approx(target, rel=0.02)
    assert models["mixer"].depth == 1 and len(models["mlp"].hidden) == 2


def test_flops_match_within_two_percent():
    models, _ = matching.match(ARMS, "flops", 5_000_000)
    assert [cost.measure(m, SPEC).flops for m in models.values()] == pytest.approx(
        [5e6] * 3, rel=0.02
    )


def test_a_budget_that_cannot_be_met_says_why():
    with pytest.raises(InputError, match=r"No width brings the arm .* the nearest, 1, gives"):
        matching.match(ARMS, "params", 100)


@layers.register_block("own_swiglu")
class OwnSwiglu(keras.layers.Layer):
    def __init__(self, hidden, **kwargs):
        super().__init__(**kwargs)
        self.inner = layers.GatedFeedForward(hidden)

    def call(self, x):
        return self.inner(x)


def test_an_arm_that_differs_only_in_its_block_keeps_the_baselines_width():
    shared = {"model.name": "residual", "model.width": 32, "model.depth": 4}
    changes = {"relu": {"model.activation": "relu"}}
    changes |= {block: {"model.block": block} for block in ("swiglu", "own_swiglu", "none")}
    arms = {
        name: (precedence.resolve(shared | own).model, MEASURE) for name, own in changes.items()
    }
    models, target = matching.match(arms, "params", "first", dict.fromkeys([*arms][1:], "relu"))
    widths = [model.width for model in models.values()]
    assert widths[:3] == [32] * 3 and widths[3] > 32
    built_in, own = (cost.measure(models[name], SPEC).params for name in ("swiglu", "own_swiglu"))
    assert built_in == own == pytest.approx(target, rel=0.02)


@pytest.mark.parametrize(("amount", "is_round"), [(1_000_000, True), (751_000, False)])
def test_a_wide_arm_gets_a_multiple_of_8_unless_that_misses_the_budget(amount, is_round):
    model = matching.match({"residual": ARMS["residual"]}, "params", amount)[0]["residual"]
    assert model.width > 256 and (model.width % 8 == 0) == is_round
    assert cost.measure(model, SPEC).params == pytest.approx(amount, rel=0.02)


def test_a_block_that_halves_its_units_also_builds_at_other_widths():
    @layers.register_block("in_halves")
    class InHalves(keras.layers.Layer):
        def __init__(self, hidden, **kwargs):
            super().__init__(**kwargs)
            self.up = keras.layers.Dense(hidden)

        def build(self, shape):
            self.down = keras.layers.Dense(shape[-1])

        def call(self, x):
            gate, up = keras.ops.split(self.up(x), 2, -1)
            return self.down(gate * up)

    plain = ARMS["residual"][0].at_width(44)
    arms = {
        "ffn": (plain, MEASURE),
        "mine": (plain.model_copy(update={"block": "in_halves"}), MEASURE),
    }
    mine = matching.match_blocks(arms, "params", may_lead=False)[0]["mine"]
    sizes = [cost.measure(mine.at_width(width), SPEC).params for width in range(44, 49)]
    assert sizes == sorted(sizes)
    assert sizes[0] == pytest.approx(cost.measure(plain, SPEC).params, rel=0.01)
