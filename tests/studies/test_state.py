"""Which trials a study asks for, and what it concludes, on made-up scores."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import verdicts
from ffn_lab.errors import InputError
from ffn_lab.studies.decide import rounds
from ffn_lab.studies.decide.observed import Observed
from ffn_lab.studies.decide.state import StudyState, next_trials
from ffn_lab.studies.decide.stats import Reading
from tests import made_up

ARMS = {"a": {}, "b": {"model.depth": 3}}


def seen_as(value, pulls=None):
    return Observed("finished", dict.fromkeys(("validation", "test"), Reading(value, pulls)))


def finished(plan, score):
    seen = {}
    while waiting := (state := StudyState(plan, seen)).pending():
        seen |= {trial.name: score(trial) for trial in waiting}
    return state


def noise(trial, size=0.003):
    key = [trial.seed, int(trial.arm.folder), round(1e6 * trial.learning_rate)]
    return np.random.default_rng(key).normal(0, size)


def regridded(plan, **grid):
    return plan.model_copy(update={"arms": [arm.model_copy(update=grid) for arm in plan.arms]})


@given(st.lists(st.just("auto") | st.integers(1, 40), min_size=1, max_size=8), st.integers(2, 40))
def test_however_seeds_are_added_all_looks_together_spend_at_most_5_percent(requests, most):
    schedule = []
    for seeds in requests:
        fixed = [round_.seeds for round_ in schedule if not round_.is_auto]
        if seeds != "auto" and seeds < max(fixed, default=0):
            with pytest.raises(InputError, match="none is ever dropped"):
                rounds.extended(schedule, seeds, most, None)
        else:
            schedule = rounds.extended(schedule, seeds, most, None)
            assert rounds.extended(schedule, seeds, most, None) == schedule
    assert sum(round_.alpha for round_ in schedule) < 0.05
    assert all(round_.alpha > 0 for round_ in schedule if round_.seeds > 1)


@given(st.randoms(use_true_random=False), st.sampled_from([None, 2]), st.sampled_from([3, "auto"]))
def test_the_trials_do_not_depend_on_the_order_in_which_they_end(random, folds, seeds):
    plan, seen = made_up.plan(ARMS, seeds=2 if folds else seeds, folds=folds), {}

    def score(trial):
        return seen_as(made_up.accuracy_of(trial, {"a": 0.8, "b": 0.81}[trial.arm.name]))

    while waiting := next_trials(plan, seen):
        trial = random.choice(waiting)
        seen[trial.name] = score(trial)
    at_once = finished(plan, score)
    assert set(seen) == set(at_once.observed) and StudyState(plan, seen).gaps == at_once.gaps


def test_an_unlucky_scouting_seed_costs_trials_but_makes_no_winner():
    def score(trial):
        is_misled = trial.job == "search" and trial.arm.name == "a"
        away = np.log(trial.learning_rate / (0.002 if is_misled else 0.012))
        return seen_as(0.8 - 0.05 * away**2 + noise(trial, 1e-4))

    state = finished(made_up.plan(ARMS, seeds=5), score)
    assert state.gaps[0].verdict == "equivalent"
    for arm in state.arms:
        assert arm.sweeps[0].bottom(5).rate == pytest.approx(0.012, rel=0.03)


def test_a_plateau_of_high_rates_does_not_hide_the_best_rate_below_it():
    def score(trial):
        away = np.log(trial.learning_rate / 0.005)
        if trial.job == "search":  # It leads to the plateau, where 0.027 is a little ahead.
            return seen_as(0.8 - np.log(trial.learning_rate / 0.03) ** 2 / 100)
        plateau = 0.79 + 1e-4 * (trial.learning_rate == 0.027) if away > 0 else 0
        return seen_as(max(0.8 - 0.02 * away**2, plateau))

    assert finished(made_up.plan(ARMS), score).arms[0].sweeps[0].best() == (0.0052, 0.1)


def test_a_round_is_handed_out_whole_and_later_ones_train_three_rates():
    plan, seen, stages = made_up.plan(ARMS, seeds="auto", margin=0), {}, []
    while waiting := next_trials(plan, seen):
        ours = [trial for trial in waiting if trial.arm.name == "a" and trial.job == "seed"]
        stages.append(
            (len({t.learning_rate for t in ours}), len({t.seed for t in ours}), len(ours))
        )
        for trial in waiting:
            away = np.log(trial.learning_rate / 0.0043)
            luck = 0.01 * ((trial.seed + int(trial.arm.folder)) % 2)
            seen[trial.name] = seen_as(0.8 - 0.01 * away**2 + luck)
    assert stages == [(0, 0, 0), (4, 4, 16), (3, 2, 6), (3, 2, 6), (3, 3, 9), (3, 5, 15)]


def test_rates_that_one_seed_chose_are_chosen_again_when_seeds_are_added():
    def score(trial):
        best = 0.003 if trial.seed in (0, 1000) else 0.02
        return seen_as(0.8 - 0.05 * np.log(trial.learning_rate / best) ** 2)

    plan = made_up.plan(ARMS, seeds=1)
    later = plan.model_copy(update={"rounds": rounds.extended(plan.rounds, 8, None, None)})
    assert finished(later, score).arms[0].sweeps[0].best() == (0.014, 0.1)


@pytest.mark.parametrize("rates", [[0.01], [0.001, 0.003, 0.01]])
def test_the_seeds_and_not_the_scouting_seed_choose_the_weight_decay(rates):
    def score(trial):
        bonus = 0.02 * (trial.weight_decay == (0.01 if trial.job == "search" else 0.1))
        return seen_as(made_up.accuracy_of(trial, 0.8) + bonus)

    plan = regridded(made_up.plan(ARMS), learning_rates=rates, weight_decays=[0.01, 0.1, 1.0])
    arm = finished(plan, score).arms[0]
    assert arm.sweeps[0].best() == (0.01, 0.1) and not arm.sweeps[0].is_at_edge()
    assert np.mean([r.value for r in arm.readings(3, "test")]) == pytest.approx(0.82, abs=0.005)


def test_a_fixed_rate_trains_each_seed_once():
    trials = next_trials(regridded(made_up.plan(ARMS, seeds=2), learning_rates=[0.005]), {})
    assert [(t.name, t.learning_rate) for t in trials if t.arm.name == "a"] == [
        ("01/seed_0", 0.005),
        ("01/seed_1", 0.005),
    ]


def test_a_score_that_improves_without_end_is_followed_only_so_far():
    state = finished(made_up.plan(ARMS), lambda t: seen_as(0.5 + np.log(t.learning_rate) / 100))
    assert state.arms[0].sweeps[0].is_at_edge() and len(state.arms[0].trials) == 6 + 12 * 3


def test_the_test_split_chooses_no_trial_and_no_rate():
    def score(trial):
        value = made_up.accuracy_of(trial, 0.8)
        return Observed("finished", {"validation": Reading(value), "test": Reading(1 - value)})

    plan = made_up.plan(ARMS, seeds="auto")
    on_test = StudyState(plan, finished(plan, score).observed, "test")
    assert not on_test.pending()
    validation, test = (on_test.arms[0].readings(4, split) for split in ("validation", "test"))
    assert [r.value for r in test] == pytest.approx([1 - r.value for r in validation])


def test_auto_adds_seeds_only_to_the_arms_still_in_question():
    arms = ARMS | {"c": {"model.depth": 4}}

    def score(trial):
        best = {"a": 0.8, "b": 0.9, "c": 0.8}[trial.arm.name]
        return seen_as(made_up.accuracy_of(trial, best) + noise(trial, 0.002))

    state = finished(made_up.plan(arms, seeds="auto"), score)
    assert [arm.seeds for arm in state.arms] == [16, 4, 16]
    assert [(gap.verdict, gap.seeds) for gap in state.gaps] == [
        ("better", 4),
        ("no detectable difference", 16),
    ]


def test_auto_stops_when_the_rows_are_the_limit():
    def score(trial):
        pulls = np.random.default_rng(int(trial.arm.folder)).normal(0, 0.002, 100)
        return seen_as(made_up.accuracy_of(trial, 0.8), pulls - pulls.mean())

    state = finished(made_up.plan(ARMS, seeds="auto"), score)
    assert (state.gaps[0].limit, state.arms[0].seeds) == ("rows", 4)


def test_asking_for_fewer_seeds_than_auto_has_run_discards_none():
    def score(trial):
        return seen_as(made_up.accuracy_of(trial, 0.8))

    plan = made_up.plan(ARMS, seeds="auto")
    later = plan.model_copy(update={"rounds": rounds.extended(plan.rounds, 10, None, None)})
    (gap,) = finished(plan, score).gaps
    assert gap.seeds == 16 and finished(later, score).gaps == [gap]


@pytest.mark.parametrize(
    ("diverging", "seeds", "verdict"), [("a", 6, "better"), ("b", 4, "none"), ("ab", 4, "none")]
)
def test_auto_goes_on_only_if_the_arm_that_diverges_is_behind(diverging, seeds, verdict):
    def score(trial):
        if trial.arm.name in diverging and trial.seed < 2:
            return Observed("diverged")
        return seen_as(made_up.accuracy_of(trial, {"a": 0.6, "b": 0.9}[trial.arm.name]))

    (gap,) = finished(made_up.plan(ARMS, seeds="auto"), score).gaps
    assert (gap.seeds, gap.verdict) == (seeds, verdict)


def test_a_crash_is_not_taken_for_a_bad_learning_rate():
    def score(trial):
        is_crash = trial.name == "01/tune_lr0.01"
        return Observed("failed") if is_crash else seen_as(made_up.accuracy_of(trial, 0.8))

    state = finished(made_up.plan(ARMS), score)
    assert [arm.sweeps[0].best() for arm in state.arms] == [None, (0.01, 0.1)]


@pytest.mark.parametrize("world", ["quiet", "steep", "cliff"])
def test_equal_arms_rarely_get_a_winner(world):
    """A true rate of 10% would pass once in a thousand. benchmarks/verdicts.py has the table."""
    (share,) = verdicts.simulate(verdicts.two_arms, world, 300, seed=1).values()
    assert share <= 0.05


def test_auto_finds_a_gap_of_two_standard_deviations():
    assert verdicts.simulate(verdicts.planted_gap, "usual", 50, seed=1)["finds a gap"] >= 0.8


@pytest.mark.parametrize("best", [(0.001, 0.03, 0.003), (0.01, 0.01, 0.002)])
def test_a_folds_learning_rate_follows_from_no_trial_that_has_read_its_test_examples(best):
    """Every other fold trains or validates on them, so its scores must not matter."""
    arms = {name: changes | {"data.folds": 3} for name, changes in ARMS.items()}
    plan = made_up.plan(arms, seeds=2, folds=3)

    def score(trial):
        assert trial.config().data.fold == trial.fold
        merit = 0.9 - 0.1 * np.log10(trial.learning_rate / best[trial.fold]) ** 2
        return Observed("finished", {"validation": Reading(merit), "test": Reading(1 - merit)})

    for arm in finished(plan.model_copy(update={"split": "test"}), score).arms:
        assert [sweep.bottom(2).rate for sweep in arm.sweeps] == pytest.approx(best, rel=0.03)
        assert [r.value for r in arm.readings(2, "test")] == pytest.approx([0.1] * 3, abs=1e-3)
