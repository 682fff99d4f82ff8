"""A target's values as class numbers, or as the numbers of a regression."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from ffn_lab.errors import InputError
from ffn_lab.records.spec import DataSpec, key

MAX_CLASSES = 10_000


def from_numbers(
    values: np.ndarray, task: str, most_classes: int
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Labels and classes. Unless the task is named, a few whole numbers are classes."""
    distinct, places = np.unique(values, return_inverse=True)
    are_classes = len(distinct) <= most_classes and (distinct == np.round(distinct)).all()
    if task == "regression" or (task == "auto" and not are_classes):
        return values.astype(np.float64), ()
    return places, tuple(np.format_float_positional(float(n), trim="-") for n in distinct)


def from_names(names: Sequence[str], codes: np.ndarray) -> tuple[np.ndarray, tuple[str, ...]]:
    """Labels and classes, for rows that are `names[code]`. A class has its commonest spelling."""
    counts = Counter(dict(enumerate(np.bincount(codes, minlength=len(names)).tolist())))
    spellings: dict[str, str] = {}
    for code, count in counts.most_common():
        if count:
            spellings.setdefault(key(names[code]), " ".join(names[code].split()))
    places = {name: place for place, name in enumerate(sorted(spellings))}
    labels = np.array([places.get(key(name), -1) for name in names])[codes]
    return labels, tuple(spellings[name] for name in places)


def task_of(task: str, known: DataSpec | None) -> str:
    """New data for a trained model has that model's task."""
    return task if known is None else "classification" if known.classes else "regression"


def check(name: str, labels: np.ndarray, classes: tuple[str, ...]) -> None:
    """Refuse a target that nothing can be learned of."""
    if len(np.unique(labels)) < 2:
        what = (
            f"one class only, {classes[labels[0]]}" if classes else "one value of its target only"
        )
        raise InputError(f"{name} has {what}. There is nothing to tell apart.")
    if len(classes) > max(MAX_CLASSES, len(labels) // 20):
        raise InputError(
            f"{name} has {len(classes):,} classes in {len(labels):,} examples. Check the target; "
            "if it is a quantity, add --set data.task=regression."
        )


def doubts(labels: np.ndarray, classes: tuple[str, ...]) -> Iterator[str]:
    """Cautions on classes that may be slips of the pen."""
    seen: dict[str, str] = {}
    for name in classes:
        letters = key(name).strip(".,;:!'\" ").replace("_", " ")
        if seen.setdefault(letters, name) != name:
            yield f"“{seen[letters]}” and “{name}” are read as two classes."
    if classes and len(alone := np.flatnonzero(np.bincount(labels) == 1)):
        yield f"{len(alone):,} class(es) have one example only, such as “{classes[alone[0]][:60]}”."


def renumbering(name: str, theirs: tuple[str, ...], known: DataSpec) -> np.ndarray:
    """For each class of new data, its number in a trained model."""
    places = {key(label): place for place, label in enumerate(known.classes)}
    unknown = [label for label in theirs if key(label) not in places]
    if not unknown:
        return np.array([places[key(label)] for label in theirs], np.int32)
    # IDX files and checkpoints have numbers for names, which then go by their order.
    numbers = [tuple(map(str, range(len(known.classes))))]
    if len(theirs) == len(known.classes) and (theirs in numbers or known.classes in numbers):
        return np.arange(len(theirs), dtype=np.int32)
    raise InputError(
        f"{name} has the class {unknown[0]}, which the model does not know. "
        f"It knows: {', '.join(known.classes[:30])}{', ...' * (len(known.classes) > 30)}."
    )
