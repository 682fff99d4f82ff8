"""Budgets and the rate search."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ffn_lab import settings
from ffn_lab.errors import InputError
from ffn_lab.models import builder, cost
from ffn_lab.spec import DataSpec
from ffn_lab.studies import budget, pool, tuning

SPEC = DataSpec(name="toy", input_shape=(28, 28, 1), classes=tuple("0123456789"))
ARMS = {
    name: (settings.resolve({"model.name": name, "model.depth": 1}).model, SPEC)
    for name in ("mlp", "residual", "mixer")
}
RATES = [0.001, 0.003, 0.01]


@pytest.mark.parametrize("amount", [150_000, None])
def test_parameters_match_within_two_percent_at_a_fixed_depth(amount):
    models, target = budget.match(ARMS, "params", amount)
    assert target == (amount or target)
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


def finished_search(score, decays=(0.1,)):
    done = {}
    while (outcome := tuning.search(RATES, decays, done.get)).missing:
        done |= {point: score(*point) for point in outcome.missing}
    return outcome


@given(
    st.sampled_from([1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1]), st.sampled_from([0.01, 0.1, 1.0])
)
def test_the_search_widens_until_the_best_is_inside(rate, decay):
    def score(r, d):
        return tuning.Score((-abs(math.log(r / rate)) - abs(math.log(d / decay)),), learned=True)

    outcome = finished_search(score, decays=[0.03, 0.1, 0.3])
    assert outcome.best == (rate, decay) and not outcome.at_edge
    assert len(outcome.points) <= tuning.most_trials(RATES, [0.03, 0.1, 0.3])


def test_the_search_has_a_limit_and_says_when_it_met_it():
    outcome = finished_search(lambda rate, _: tuning.Score((rate,), learned=True))
    assert outcome.best == (0.3, 0.1) and outcome.at_edge


@pytest.mark.parametrize("failure", [tuning.Score(None), tuning.Score((0.1,))])
def test_an_arm_that_learns_at_no_rate_is_tried_at_lower_ones(failure):
    def score(rate, _):
        lucky = tuning.Score((0.11,)) if rate == 0.003 else failure
        return tuning.Score((0.8,), learned=True) if rate == 1e-4 else lucky

    assert finished_search(score).best == (1e-4, 0.1)


def test_each_job_gets_its_own_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert [pool.gpus_for(job, 4, 2) for job in range(3)] == ["4,5", "6,7", "4,5"]
    assert pool.gpus_for(0, 0, 1) is None
