"""A split's scores, from those of its examples."""

import math

import numpy as np

from ffn_lab.data.rows import Dataset, Split
from ffn_lab.records.run import Parts, Scores
from ffn_lab.records.spec import DataSpec

TRAINING_EXAMPLES = 5000  # A summary scores this many of the training split.


def from_rows(rows: np.ndarray, split: Split, spec: DataSpec) -> Scores:
    """`rows` is (3, examples): each one's summed loss, correct labels and labels."""
    total, correct, examples = rows.sum(1).tolist()
    loss, balanced = total / examples, None
    if spec.unbalanced:
        right, sizes = np.bincount(split.labels, rows[1]), np.bincount(split.labels)
        balanced = float(np.mean(right[sizes > 0] / sizes[sizes > 0]))
    return Scores(
        loss=loss,
        accuracy=correct / examples if spec.classes else None,
        rmse=None if spec.classes else rmse(loss, spec),
        balanced_accuracy=balanced,
        examples=round(examples),
        perplexity=math.exp(min(loss, 700)) if spec.tokens else None,
    )


def in_parts(rows: np.ndarray, split: Split, data: Dataset) -> Parts:
    loss, correct, labels = (np.bincount(data.parts(split), own).tolist() for own in rows)
    return Parts(loss=loss, correct=correct, labels=labels)


def rmse(loss: float, spec: DataSpec) -> float:
    """In the target's units. The loss is the mean squared error of the standardised target."""
    return math.sqrt(max(loss, 0)) * spec.target_std
