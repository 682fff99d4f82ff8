"""A folder of images: a folder a class, with or without train, val and test folders above them."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ffn_lab.config import DataConfig
from ffn_lab.data import targets
from ffn_lab.data.images import files as image_files
from ffn_lab.data.rows import DEFAULT_IMAGE_SIZE, InMemory, Readers, Rows, Source, Split
from ffn_lab.errors import InputError
from ffn_lab.records.spec import DataSpec, dimensions, key

_LARGEST_KEPT_SIDE = 128
_SCAN_BATCH = 256
_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev"), "validation")


def load(folder: Path, config: DataConfig, readers: Readers, known: DataSpec | None) -> Source:
    others: list[Path] = []
    found = {
        split: images
        for split, place in _split_folders(folder, others).items()
        if (images := _labelled(place, others))
    }
    if "train" not in found:
        raise InputError(
            f"{folder} has no images in folders of classes, such as cat/1.png or train/cat/1.png, "
            "and no IDX files."
        )
    names = [name for images in found.values() for name in images.values()]
    spellings, codes = np.unique(names, return_inverse=True)
    labels, classes = targets.from_names(spellings.tolist(), codes)
    paths = [path for images in found.values() for path in images]
    taught = set(map(key, found["train"].values()))
    if not known and (untaught := [name for name in classes if key(name) not in taught]):
        raise InputError(f"The class {untaught[0]} has no images in the training folder.")
    shape, notes = _shape(paths, config.image_size, known)
    stream = readers.should_stream(config.stream, len(paths) * math.prod(shape))
    rows = (
        _streamed(paths, shape, readers) if stream else InMemory(image_files.read_all(paths, shape))
    )
    places = np.split(np.arange(len(paths)), np.cumsum([len(f) for f in found.values()])[:-1])
    splits = {
        split: Split.whole(rows, labels[own], index=own)
        for split, own in zip(found, places, strict=True)
    }
    return Source(
        folder.name,
        f"images in {folder}",
        classes,
        splits["train"],
        splits.get("validation"),
        splits.get("test"),
        notes=notes,
        cautions=image_files.skipped(others),
    )


def _entries(folder: Path, others: list[Path]) -> list[Path]:
    """The folders in a folder. Its files go to `others`."""
    try:
        entries = sorted(path for path in folder.iterdir() if not image_files.is_hidden(path.name))
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}.") from None
    others += [path for path in entries if not path.is_dir()]
    return [path for path in entries if path.is_dir()]


def _split_folders(folder: Path, others: list[Path]) -> dict[str, Path]:
    inner = _entries(folder, [])
    if len(inner) == 1 and key(inner[0].name) == key(folder.name):  # As an archive unpacks.
        _entries(folder, others)
        folder, inner = inner[0], _entries(inner[0], [])
    if "train" not in [_SPLITS.get(key(path.name)) for path in inner] or not any(
        _entries(path, []) for path in inner if key(path.name) in _SPLITS
    ):
        return {"train": folder}  # A class may be named train.
    splits: dict[str, Path] = {}
    for path in _entries(folder, others):
        if (split := _SPLITS.get(key(path.name))) is None:
            others.append(path)
        elif splits.setdefault(split, path) != path:
            raise InputError(f"{folder} has both {splits[split].name} and {path.name}. Keep one.")
    return splits


def _labelled(folder: Path, others: list[Path]) -> dict[Path, str]:
    """Each image's class."""
    labelled: dict[Path, str] = {}
    for class_folder in _entries(folder, others):
        images, strays = image_files.under(class_folder)
        if not images:
            raise InputError(f"The class folder {class_folder} has no images. Fill or remove it.")
        others += strays
        labelled |= dict.fromkeys(images, class_folder.name)
    return labelled


def _shape(
    paths: list[Path], size: tuple[int, ...] | None, known: DataSpec | None
) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """The shape that all images are given, and a note if that changes any."""
    if known:
        return shape_for(known), ()
    shapes = {image_files.stored_shape(path) for path in paths}
    sizes = {shape[:2] for shape in shapes}
    if size is None:
        is_kept = len(sizes) == 1 and max(min(sizes)) <= _LARGEST_KEPT_SIDE
        size = min(sizes) if is_kept else (min(DEFAULT_IMAGE_SIZE, max(map(max, sizes))),)
    shape = (size[0], size[-1], max(shape[2] for shape in shapes))
    note = (
        f"Images of {len(sizes):,} size(s) are resized to {dimensions(shape[:2])}; "
        "data.image_size changes that."
    )
    return shape, (note,) * (sizes != {shape[:2]})


def shape_for(known: DataSpec) -> tuple[int, ...]:
    """The shape in which a trained model takes image files."""
    shape = known.input_shape
    if len(shape) != 3 or shape[2] not in (1, 3) or known.input_dtype != "uint8":
        raise InputError(
            f"The model takes {dimensions(shape)} values of {known.input_dtype}, and not pixels "
            "from 0 to 255. Give it a .npz file like the one that it was trained on."
        )
    return shape


@dataclass(frozen=True)
class Files:
    """Images that are decoded each time that they are read."""

    paths: list[Path]
    shape: tuple[int, ...]

    def read(self, batches: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        for indices in batches:
            yield image_files.read_all([self.paths[i] for i in indices.tolist()], self.shape)


def _streamed(paths: list[Path], shape: tuple[int, ...], readers: Readers) -> Rows:
    own = paths[readers.index :: readers.count]
    for at in range(0, len(own), _SCAN_BATCH):  # A corrupt one is found now, not in the third hour.
        image_files.read_all(own[at : at + _SCAN_BATCH], shape)
    return Files(paths, shape)
