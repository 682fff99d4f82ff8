"""Sizing arms to one budget."""

import pytest

from ffn_lab.config import precedence
from ffn_lab.errors import InputError
from ffn_lab.models import builder, cost
from ffn_lab.records.spec import DataSpec
from ffn_lab.studies import budget

SPEC = DataSpec(name="toy", input_shape=(28, 28, 1), classes=tuple("0123456789"))
ARMS = {
    name: (precedence.resolve({"model.name": name, "model.depth": 1}).model, SPEC)
    for name in ("mlp", "residual", "mixer")
}


@pytest.mark.parametrize("amount", [150_000, None])
def test_parameters_match_within_two_percent_at_a_fixed_depth(amount):
    models, target = budget.match(ARMS, "params", amount)
    smallest = min(builder.build_core(model, SPEC).count_params() for model, _ in ARMS.values())
    assert target == amount if amount else smallest <= target < 1.1 * smallest
    for model in models.values():
        assert builder.build_core(model, SPEC).count_params() == pytest.approx(target, rel=0.02)
    assert models["mixer"].depth == 1 and len(models["mlp"].hidden) == 2


def test_flops_match_within_two_percent():
    models, _ = budget.match(ARMS, "flops", 5_000_000)
    assert [cost.measure(m, SPEC).flops for m in models.values()] == pytest.approx(
        [5e6] * 3, rel=0.02
    )


def test_a_budget_that_cannot_be_met_says_why():
    with pytest.raises(InputError, match=r"No width brings the arm .* the nearest, 1, gives"):
        budget.match(ARMS, "params", 100)
