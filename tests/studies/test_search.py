"""The search for a learning rate."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ffn_lab.studies import search

RATES = [0.001, 0.003, 0.01]


def finished_search(score, decays=(0.1,)):
    done = {}
    while (outcome := search.search(RATES, decays, done.get)).missing:
        done |= {point: score(*point) for point in outcome.missing}
    return outcome


@given(
    st.sampled_from([1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1]), st.sampled_from([0.01, 0.1, 1.0])
)
def test_the_search_widens_until_the_best_is_inside(rate, decay):
    def score(r, d):
        return search.Score((-abs(math.log(r / rate)) - abs(math.log(d / decay)),), learned=True)

    outcome = finished_search(score, decays=[0.03, 0.1, 0.3])
    assert outcome.best == (rate, decay) and not outcome.at_edge
    assert len(outcome.points) <= search.most_trials(RATES, [0.03, 0.1, 0.3])


def test_the_search_has_a_limit_and_says_when_it_met_it():
    outcome = finished_search(lambda rate, _: search.Score((rate,), learned=True))
    assert outcome.best == (0.3, 0.1) and outcome.at_edge


@pytest.mark.parametrize("failure", [search.Score(None), search.Score((0.1,))])
def test_an_arm_that_learns_at_no_rate_is_tried_at_lower_ones(failure):
    def score(rate, _):
        lucky = search.Score((0.11,)) if rate == 0.003 else failure
        return search.Score((0.8,), learned=True) if rate == 1e-4 else lucky

    assert finished_search(score).best == (1e-4, 0.1)
