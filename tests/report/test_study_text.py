"""The sentence that a report opens with."""

from itertools import combinations

import pytest

from ffn_lab.report import study_text
from ffn_lab.store.results import ArmResult, Difference, Results
from ffn_lab.store.run import Metric


def all_pairs(metric, means, detectable):
    sign = 1 if metric == "accuracy" else -1
    differences = []
    for baseline, arm in combinations(means, 2):
        gap = means[arm] - means[baseline]
        verdict = "better" if sign * gap > 0 else "worse"
        verdict = verdict if abs(gap) > detectable else "no detectable difference"
        differences.append(Difference(arm=arm, baseline=baseline, mean=gap, verdict=verdict))
    arms = [ArmResult.model_construct(name=name, mean=mean) for name, mean in means.items()]
    study = {"metric": Metric(metric), "dataset": "d", "split": "test", "folds": None, "seeds": 5}
    return Results.model_construct(**study, arms=arms, differences=differences)


@pytest.mark.parametrize(
    ("results", "sentence"),
    [
        (
            all_pairs("accuracy", {"a": 0.8, "b": 0.9, "c": 0.805}, 0.01),
            "In test accuracy on d, b beats a by 10.00 points; b beats c by 9.50 points; "
            "1 other comparison found no winner.",
        ),
        (
            all_pairs("accuracy", {"a": 0.8, "b": 0.9, "c": 0.5, "d e": 0.895}, 0.01),
            "In test accuracy on d, b has the best mean; it beats a by 10.00 and c by 40.00 "
            "points; it is not shown to beat “d e”.",
        ),
        (
            all_pairs("rmse", {"a": 546, "b": 548, "linear": 1134, "trees": 541}, 10),
            "In test RMSE on d, trees has the best mean; it beats linear by 593.0 target units; "
            "it is not shown to beat a or b.",
        ),
        (
            all_pairs("loss", {"a": 1.9, "b": 1.8}, 0.5),
            "In test loss on d, no arm is clearly better after 5 seeds.",
        ),
    ],
)
def test_the_answer_is_about_the_best_arm(results, sentence):
    assert study_text.answer(results) == sentence
