"""A split's scores, from sums over its examples."""

import math

import numpy as np

from ffn_lab.spec import DataSpec

Scores = dict[str, float]


def from_sums(sums: np.ndarray, spec: DataSpec) -> Scores:
    """The rows of `sums` are loss, correct labels and labels; its columns may be the classes."""
    loss, correct, examples = sums.sum(1).tolist()
    scores = {"loss": loss / examples}
    if spec.classes:
        scores["accuracy"] = correct / examples
    else:
        scores["rmse"] = rmse(scores["loss"], spec)
    if spec.unbalanced:
        present = sums[2] > 0
        scores["balanced_accuracy"] = float(np.mean(sums[1, present] / sums[2, present]))
    scores["examples"] = round(examples)
    if spec.tokens:  # Its examples are tokens.
        scores["perplexity"] = math.exp(min(scores["loss"], 700))
    return scores


def rmse(loss: float, spec: DataSpec) -> float:
    """In the target's units. The loss is the mean squared error of the standardised target."""
    return math.sqrt(max(loss, 0)) * spec.target_std
