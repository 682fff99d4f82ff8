"""Single measurements, on NumPy arrays."""

from collections.abc import Iterable

import numpy as np
from scipy.special import entr

SILENT = 1e-3  # A unit whose output never passes this is dead.
FLAT = 0.1  # An activation is flat where its slope is under this share of its steepest.
MOSTLY = 0.9
_MAX_ROWS, _MAX_VALUES, _BINS = 512, 20_000, 40


def norm(arrays: Iterable[np.ndarray]) -> float:
    return float(np.sqrt(sum(np.square(array, dtype=np.float64).sum() for array in arrays)))


def rms(x: np.ndarray) -> float:
    return norm([x]) / x.size**0.5


def ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def variation(x: np.ndarray) -> float | None:
    """How much of a stream differs between examples: 0 when all give the same vector."""
    return ratio(rms(x - x.mean(0)), rms(x))


def dead_share(post: np.ndarray) -> float:
    return float((np.abs(post).max(0) < SILENT).mean())


def saturated_share(flat: np.ndarray) -> float:
    """The share of units that are on a flat part of their activation for most rows."""
    return float((flat.mean(0) >= MOSTLY).mean())


def effective_rank(x: np.ndarray) -> float | None:
    """exp(entropy of the singular values) of the centred vectors (Roy and Vetterli 2007)."""
    rows = x.reshape(-1, x.shape[-1])
    if len(rows) > _MAX_ROWS:  # At random, since a stride could pick one token of each example.
        rows = rows[np.random.RandomState(0).choice(len(rows), _MAX_ROWS, replace=False)]
    if not np.isfinite(rows).all():
        return None
    centred = rows.astype(np.float64) - rows.mean(0, dtype=np.float64)
    gram = centred.T @ centred if len(centred) > centred.shape[1] else centred @ centred.T
    values = np.sqrt(np.maximum(np.linalg.eigvalsh(gram), 0))
    values = values[values > 1e-6 * norm([rows])]  # Below this lies float32's rounding.
    shares = values / values.sum()
    return float(np.exp(-(shares * np.log(shares)).sum())) if len(values) else 0.0


def largest_violation(counts: np.ndarray) -> float | None:
    """How far the busiest expert's load is above the mean, as a share of the mean."""
    return ratio(float(counts.max() - counts.mean()), float(counts.mean()))


def router_entropy(chances: np.ndarray) -> float | None:
    """The mean entropy of a token's scores, as a share of the largest possible."""
    return ratio(float(entr(chances).sum(1).mean()), float(np.log(chances.shape[1])))


def histogram(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Counts and edges, of a fixed sample if there are many values."""
    values = values.ravel()
    if len(values) > _MAX_VALUES:
        values = values[np.random.RandomState(0).randint(len(values), size=_MAX_VALUES)]
    return np.histogram(values[np.isfinite(values)].astype(np.float64), _BINS)


def cka(features: list[np.ndarray]) -> np.ndarray:
    """Linear centred kernel alignment (Kornblith et al. 2019) of each pair of (example, ...)."""
    grams = []
    for x in features:
        centred = x.reshape(len(x), -1).astype(np.float64)
        centred -= centred.mean(0)
        gram = (centred @ centred.T).ravel()
        grams.append(gram / (np.linalg.norm(gram) or np.nan))
    return np.array(grams) @ np.array(grams).T
