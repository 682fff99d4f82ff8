"""From a source to three fixed, disjoint splits, and the statistics of the training one.

No choice here depends on the run's seed. RandomState is used because its stream is frozen.
"""

import hashlib
from dataclasses import replace

import numpy as np

from ffn_lab.config import DataConfig
from ffn_lab.data.rows import Dataset, Source, Split
from ffn_lab.errors import InputError
from ffn_lab.spec import DataSpec

HELD_OUT_SHARE = 0.1
MAX_HELD_OUT = 5000
_STATISTICS_VALUES = 2**22


def finish(source: Source, config: DataConfig) -> Dataset:
    train, validation, test = source.train, source.validation, source.test
    if test is None and validation is not None:
        validation, test = None, validation
    count = min(MAX_HELD_OUT, round(HELD_OUT_SHARE * len(train)))
    if test is None:
        test, train = _divide(train, 2 * count)
    if validation is None:
        validation, train = _divide(train, count)
    if config.train_examples:
        if config.train_examples > len(train):
            raise InputError(
                f"data.train_examples={config.train_examples} is more than the {len(train):,} "
                f"training examples of {source.name}."
            )
        train, _ = _divide(train, config.train_examples)
    for name, split in (("training", train), ("validation", validation), ("test", test)):
        if not len(split):
            raise InputError(f"The {name} split of {source.name} would be empty. Add examples.")
    if len(np.unique(source.train.labels)) < 2:
        raise InputError(f"{source.name} has one class only. There is nothing to tell apart.")
    if config.label_noise:
        train = _relabel(train, config.label_noise, len(source.classes))
    spec, counts = _spec(source, train), np.bincount(train.labels)
    return Dataset(spec, source.origin, train, validation, test, len(train), counts)


def sample(split: Split, count: int) -> Split:
    """A fixed sample with the split's mix of classes; the whole split if it is no larger."""
    if split.labels.ndim == 1:
        return _divide(split, count)[0]
    # Windows of a text. The last may be partly padding.
    whole = len(split) - int(len(split) > 1 and split.labels[-1, -1] < 0)
    return split.subset(np.linspace(0, whole - 1, min(count, whole)).astype(int))


def _divide(split: Split, count: int) -> tuple[Split, Split]:
    """`count` examples, with each class in proportion, and the rest."""
    order = np.random.RandomState(0).permutation(len(split))
    order = order[np.argsort(split.labels[order], kind="stable")]
    sizes = np.bincount(split.labels)
    labels = split.labels[order]
    rank_in_class = np.arange(len(split)) - (np.cumsum(sizes) - sizes)[labels]
    order = order[np.argsort((rank_in_class + 0.5) / sizes[labels], kind="stable")]
    return split.subset(np.sort(order[:count])), split.subset(np.sort(order[count:]))


def _relabel(train: Split, share: float, classes: int) -> Split:
    random = np.random.RandomState(1)
    drawn = random.randint(classes, size=len(train)).astype(np.int32)
    return replace(train, labels=np.where(random.rand(len(train)) < share, drawn, train.labels))


def _spec(source: Source, train: Split) -> DataSpec:
    first = train.take(np.arange(1))
    subset = sample(train, max(64, _STATISTICS_VALUES // first.size))
    examples = subset.take(np.arange(len(subset)))
    channels = examples.reshape(-1, examples.shape[-1]).T
    if not np.isfinite(channels).all():
        raise InputError(f"{source.name} holds values that are not finite.")
    digest = hashlib.sha256(train.labels.tobytes())
    digest.update(examples.tobytes())
    return DataSpec(
        name=source.name,
        input_shape=first.shape[1:],
        input_dtype=first.dtype.name,
        classes=source.classes,
        mean=tuple(float(values.mean(dtype=np.float64)) for values in channels),
        std=tuple(float(values.std(dtype=np.float64)) or 1.0 for values in channels),
        fingerprint=digest.hexdigest()[:16],
    )
