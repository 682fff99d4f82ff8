"""A split's scores, from sums over its examples."""

import math

import numpy as np

from ffn_lab.records.run import Scores
from ffn_lab.records.spec import DataSpec

TRAINING_EXAMPLES = 5000  # A summary scores this many of the training split.


def from_sums(sums: np.ndarray, spec: DataSpec) -> Scores:
    """The rows of `sums` are loss, correct labels and labels; its columns may be the classes."""
    total, correct, examples = sums.sum(1).tolist()
    loss, present = total / examples, sums[2] > 0
    return Scores(
        loss=loss,
        accuracy=correct / examples if spec.classes else None,
        rmse=None if spec.classes else rmse(loss, spec),
        balanced_accuracy=np.mean(sums[1, present] / sums[2, present]) if spec.unbalanced else None,
        examples=round(examples),
        perplexity=math.exp(min(loss, 700)) if spec.tokens else None,
    )


def rmse(loss: float, spec: DataSpec) -> float:
    """In the target's units. The loss is the mean squared error of the standardised target."""
    return math.sqrt(max(loss, 0)) * spec.target_std
