"""Tells from `data.dataset` where the data is, and loads it."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from ffn_lab.config import DataConfig, is_text
from ffn_lab.console import warn
from ffn_lab.data import idx, splits, text
from ffn_lab.data.rows import Dataset, InMemory, Readers, Source, Split
from ffn_lab.errors import DataUnavailableError, InputError
from ffn_lab.startup import flag_in_environment

DEFAULT = "fashion_mnist"
FASHION_CLASSES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)


def load(
    config: DataConfig,
    *,
    offline: bool = False,
    readers: Readers | None = None,
    context: int = 64,
    tokenizer: text.Tokenizer | None = None,
) -> tuple[Dataset, str]:
    """The data, and the value of `data.dataset` that names it from any folder."""
    offline = offline or flag_in_environment("FFN_LAB_OFFLINE")
    readers = readers or Readers()
    name = canonical(config.dataset or DEFAULT)
    if is_text(name):
        return _text(name, config, offline, tokenizer or config.tokens, context), name
    try:
        source = _source(name, config, offline, readers)
    except DataUnavailableError as error:
        if config.dataset is not None:
            raise
        warn(
            f"Using the small `digits` data set, NOT Fashion-MNIST. {error} On Debian or Ubuntu, "
            "`sudo apt-get install dataset-fashion-mnist` also brings it."
        )
        name, source = "digits", _digits()
    return splits.finish(source, config), name


def canonical(dataset: str) -> str:
    """An absolute path, or a name in TFDS's spelling. `./digits` is a folder, `digits` is not."""
    name = dataset.strip().lower().replace("-", "_")
    path = Path(dataset).expanduser()
    if name not in (DEFAULT, "digits", "tiny_shakespeare") and os.path.exists(path):
        return str(path.resolve())
    if dataset.startswith((".", "/", "~")) or (is_text(dataset) and "." in dataset):
        raise InputError(f"There is no folder or file {dataset}.")
    return name if "/" not in name else dataset


def _source(name: str, config: DataConfig, offline: bool, readers: Readers) -> Source:
    if name == "digits":
        return _digits()
    if os.path.isabs(name):
        if not os.path.isdir(name):
            raise InputError(
                f"{name} is a file. --dataset takes a .txt file, a folder of IDX files or a name."
            )
        return idx.load(Path(name), config.stream, readers)
    data_dir = _data_dir(config)
    # Debian's files are recompressed, so TFDS's checksums reject them. They are read as IDX.
    is_prepared = name == DEFAULT and any(Path(data_dir, name).glob("[0-9]*/dataset_info.json"))
    if name == DEFAULT and not is_prepared and (folder := _debian_copy()):
        source = idx.load(folder, stream=False, readers=readers)
        return replace(source, name=DEFAULT, classes=FASHION_CLASSES)
    from ffn_lab.data import tfds_source  # Takes seconds to import.

    return tfds_source.load(name, data_dir, config, offline, readers)


def _text(
    name: str, config: DataConfig, offline: bool, tokens: text.Tokenizer | str, context: int
) -> Dataset:
    if os.path.isabs(name):
        return text.dataset(Path(name).name, name, text.read(Path(name)), tokens, context)
    from ffn_lab.data import tfds_source

    content = tfds_source.whole_text(name, _data_dir(config), offline)
    return text.dataset(name, "TFDS", content, tokens, context)


def _data_dir(config: DataConfig) -> str:
    data_dir = config.data_dir or os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets")
    if "://" in data_dir:
        raise InputError(f"{data_dir} is not on this machine. Copy or mount it, and give its path.")
    return os.path.expanduser(data_dir)


def _debian_copy() -> Path | None:
    roots = (os.environ.get("XDG_DATA_DIRS") or "/usr/local/share:/usr/share").split(":")
    folders = (Path(root, "datasets", "fashion-mnist") for root in roots)
    return next((folder for folder in folders if folder.is_dir()), None)


def _digits() -> Source:
    from sklearn.datasets import load_digits

    digits = load_digits()
    train = Split.whole(InMemory(digits.images[..., None].astype(np.uint8)), digits.target)
    return Source("digits", "scikit-learn", tuple(map(str, digits.target_names)), train)
