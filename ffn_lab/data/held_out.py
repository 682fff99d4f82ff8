"""Keeps what a model trains on out of what it is scored on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ffn_lab.config import DataConfig
from ffn_lab.data import repeats, splits
from ffn_lab.data.dataset import Dataset, Source
from ffn_lab.data.rows import Split
from ffn_lab.errors import InputError

# Repeats are the data if each distinct input occurs this often on average, and there are only a few
# such inputs or chance explains that they meet.
_OFTEN, _FEW = 5, 20
_WIDEST_BY_CHANCE = 256


@dataclass(frozen=True)
class Division:
    train: Split
    validation: Split
    test: Split
    notes: tuple[str, ...] = ()
    has_copies: bool = False  # Whether examples were cut into splits with their copies.
    keeps_repeats: bool = False  # Whether they are the data, so that no input is ever used up.

    def trained_on(self) -> np.ndarray:
        """An input that a held-out split shares is a fresh observation each time it occurs."""
        if self.keeps_repeats:
            return np.zeros(0, np.uint64)
        held_out = np.concatenate([repeats.of(self.validation), repeats.of(self.test)])
        return np.setdiff1d(repeats.of(self.train), held_out)


def divided(source: Source, config: DataConfig, as_numbers: Callable[[], Split]) -> Division:
    """The plain splits, unless they would part an example from a copy of it.

    `as_numbers` gives the source's training split as a model would read it.
    """
    if source.is_learned_by_heart:
        return Division(source.train, source.train, source.train, keeps_repeats=True)
    plain = splits.three(source, config)
    if not _has_copies_apart(plain, config):
        return Division(*plain)
    keeps = (
        _are_the_data(source, as_numbers) if config.keep_repeats is None else config.keep_repeats
    )
    if keeps:
        note = (
            f"The {len(source.train):,} examples have {len(np.unique(repeats.of(source.train))):,} "
            "distinct inputs, so repeats count as separate observations (data.keep_repeats)."
        )
        return Division(*plain, (note,), keeps_repeats=True)
    notes = []
    if not config.folds:
        source = _own_splits_apart(source)
    parts = splits.three(source, config)
    has_copies = source.units is None and _has_copies_apart(parts, config)
    if has_copies:
        parts = splits.three(source, config, keeps_copies=True)
        copies = len(source.train) - len(np.unique(repeats.of(source.train)))
        notes.append(f"{copies:,} example(s) repeat another, and stay in the same split as it.")
    train, validation, test = parts  # Groups and times can still part them.
    validation = _without(validation, [test], source.name)
    train = _without(train, [validation, test], source.name)
    if lost := sum(map(len, plain)) - len(train) - len(validation) - len(test):
        notes.append(f"{lost:,} example(s) repeat a held-out one, and are left out.")
    return Division(train, validation, test, tuple(notes), has_copies)


def new_to(data: Dataset, seen: np.ndarray | None) -> Dataset:
    """With held-out splits that are new to a model that has `seen` these examples."""
    name = data.spec.name
    validation, first = unseen(data.validation, seen, f"the validation split of {name}")
    test, second = unseen(data.test, seen, f"the test split of {name}")
    return replace(data, validation=validation, test=test, left_out=(*first, *second))


def unseen(split: Split, seen: np.ndarray | None, what: str) -> tuple[Split, tuple[str, ...]]:
    """The examples that a trained model has not `seen`, and a note on the others."""
    if seen is None or not (is_seen := repeats.among(repeats.of(split), seen)).any():
        return split, ()
    if is_seen.all():
        raise InputError(f"The model was trained on every example of {what}. Give it other data.")
    note = (
        f"The model was trained on {is_seen.sum():,} of the {len(split):,} examples of {what}. "
        "They are left out."
    )
    return split.subset(np.flatnonzero(~is_seen)), (note,)


def _has_copies_apart(parts: Sequence[Split], config: DataConfig) -> bool:
    """Copies agree in their label too. All folds must be cut alike, so there any copy counts."""
    examples = [3 * repeats.of(part) + repeats.hashes(part.labels) for part in parts]
    joined = np.sort(np.concatenate(examples if config.folds else list(map(np.unique, examples))))
    return bool((joined[1:] == joined[:-1]).any())


def _are_the_data(source: Source, as_numbers: Callable[[], Split]) -> bool:
    """As in a survey of three questions: holding an input out would test something else."""
    distinct = len(np.unique(repeats.of(source.train)))
    if len(source.train) < _OFTEN * distinct:
        return False
    if distinct <= _FEW:
        return True
    train = as_numbers()
    if train.take(np.arange(1)).size > _WIDEST_BY_CHANCE:
        return False
    values = train.take(np.arange(len(train))).reshape(len(train), -1)
    random = np.random.RandomState(0)
    by_chance = np.stack([random.permutation(column) for column in values.T], 1)
    return len(np.unique(repeats.hashes(by_chance))) <= 2 * distinct


def _own_splits_apart(source: Source) -> Source:
    """The test split stays whole, so that its scores can be compared with other people's."""
    validation = source.validation
    if validation is not None and source.test is not None:
        validation = _without(validation, [source.test], source.name)
    held_out = [split for split in (validation, source.test) if split is not None]
    train = _without(source.train, held_out, source.name) if held_out else source.train
    return replace(source, train=train, validation=validation)


def _without(split: Split, held_out: Sequence[Split], name: str) -> Split:
    known = np.sort(np.concatenate([repeats.of(other) for other in held_out]))
    is_copy = repeats.among(repeats.of(split), known)
    if is_copy.mean() > 0.5:
        raise InputError(
            f"{is_copy.sum():,} of the {len(split):,} examples in one split of {name} are in "
            "another split too. If they are copies, remove them. If they are separate "
            "observations, add --set data.keep_repeats=true."
        )
    return split.subset(np.flatnonzero(~is_copy))
