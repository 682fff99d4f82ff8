import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from ffn_lab.studies import stats


@given(st.integers(0, 999), st.integers(2, 12), st.integers(1, 10))
def test_intervals_match_scipy(seed, seeds, contrasts):
    a, b = np.random.default_rng(seed).normal(size=(2, seeds)).tolist()
    level = 1 - 0.05 / contrasts
    paired = stats.paired_difference(a, b, margin=0, contrasts=contrasts)
    assert paired.interval == pytest.approx(scipy.stats.ttest_rel(a, b).confidence_interval(level))
    alone = scipy.stats.ttest_1samp(a, 0).confidence_interval(level)
    assert stats.interval(a, contrasts) == pytest.approx(alone)


@pytest.mark.parametrize(
    ("values", "higher_is_better", "verdict"),
    [
        ([1.0, 1.1, 0.9], True, "better"),
        ([1.0, 1.1, 0.9], False, "worse"),
        ([-1.0, -1.1, -0.9], True, "worse"),
        ([0.01, -0.01, 0.0], True, "equivalent"),
        ([1.0, -1.0, 0.5], True, "no detectable difference"),
        ([1.0], True, "none"),
        ([1.0, None, 1.1], True, "none"),
    ],
)
def test_verdicts(values, higher_is_better, verdict):
    found = stats.paired_difference(
        values, [0] * len(values), margin=0.1, higher_is_better=higher_is_better
    )
    assert found.verdict == verdict
    assert (found.seeds_needed is not None) == (verdict == "no detectable difference")


def test_two_lucky_ties_are_no_certainty():
    found = stats.paired_difference([0.98, 0.97], [0.97, 0.96], margin=0.002, resolution=0.01)
    assert found.verdict == "no detectable difference"


def test_the_seeds_needed_are_the_textbooks():
    """Cohen's sample sizes for a paired test at 80% power: effects of 0.2, 0.5 and 0.8."""
    assert [stats.seeds_needed(effect, 1, 1) for effect in (0.2, 0.5, 0.8)] == [199, 34, 15]


def simulated(random, seeds, means, margin):
    """All pairs of arms that share each seed's luck, and have noise of their own."""
    values = (
        np.array(means)[:, None]
        + random.normal(size=seeds)
        + random.normal(size=(len(means), seeds))
    )
    pairs = [(i, j) for i in range(len(means)) for j in range(i)]
    return [
        stats.paired_difference(
            values[i].tolist(), values[j].tolist(), margin=margin, contrasts=len(pairs)
        )
        for i, j in pairs
    ]


@pytest.mark.parametrize("arms", [2, 3])
def test_equal_arms_rarely_get_a_winner(arms):
    random = np.random.default_rng(0)
    studies = (simulated(random, 5, [0] * arms, margin=0.5) for _ in range(1000))
    rate = np.mean([any(d.verdict in ("better", "worse") for d in study) for study in studies])
    assert 0.02 < rate < 0.065


@pytest.mark.parametrize("true_difference", [0.7, 1.4])
def test_the_advised_seeds_find_the_difference_that_they_were_advised_for(true_difference):
    random, found = np.random.default_rng(0), []
    while len(found) < 1000:
        (pilot,) = simulated(random, 5, [0, true_difference], margin=0.7)
        if pilot.verdict == "no detectable difference":
            again = (
                simulated(random, pilot.seeds_needed, [0, planted], margin=0.7)[0]
                for planted in (pilot.sought, true_difference)
            )
            found.append([difference.verdict == "better" for difference in again])
    stated, true = np.mean(found, 0)
    # An undecided pilot has seen too small a gap or too large a spread, so the advice is rough.
    assert 0.7 < stated < 0.9 and true > 0.6


def test_folds_get_nadeau_and_bengios_corrected_interval():
    arm, baseline = np.array([0.9, 0.94, 0.91, 0.97, 0.93]), np.array([0.9, 0.9, 0.9, 0.92, 0.9])
    gaps = arm - baseline
    error = np.sqrt((1 / 5 + 1 / 4) * gaps.var(ddof=1))
    found = stats.paired_difference(list(arm), list(baseline), margin=0.001, are_folds=True)
    assert found.interval == pytest.approx(scipy.stats.t.interval(0.95, 4, gaps.mean(), error))
    assert (found.verdict, found.seeds_needed) == ("no detectable difference", None)
    assert stats.paired_difference(list(arm), list(baseline), margin=0.001).verdict == "better"
