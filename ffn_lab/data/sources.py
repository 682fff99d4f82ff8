"""Tells from `data.dataset` where the data is, and loads it."""

import os
import platform
from dataclasses import replace
from pathlib import Path

import numpy as np

from ffn_lab.config import DataConfig
from ffn_lab.config.kinds import DEFAULT_TEXT, is_arrays, is_table, text_form
from ffn_lab.data import arrays, fitting
from ffn_lab.data.images import folder as image_folder
from ffn_lab.data.images import idx
from ffn_lab.data.rows import Dataset, InMemory, Readers, Source, Split
from ffn_lab.data.text import cache, corpus, windows
from ffn_lab.data.text.tokenizers import Tokenizer
from ffn_lab.errors import DataUnavailableError, InputError
from ffn_lab.records import files
from ffn_lab.records.spec import DataSpec
from ffn_lab.system import startup
from ffn_lab.system.console import warn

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
    context: int | None = None,
    tokenizer: Tokenizer | None = None,
    known: DataSpec | None = None,
) -> tuple[Dataset, str]:
    """The data, and the value of `data.dataset` that names it from any folder.

    With a `context`, it is a text. With `known`, it is put as that trained model takes it.
    """
    offline = offline or startup.flag_in_environment("FFN_LAB_OFFLINE")
    name = canonical(config.dataset or (DEFAULT_TEXT if context else DEFAULT))
    if context:
        try:
            return _text(name, config, offline, tokenizer, context), name
        except DataUnavailableError as error:
            if config.dataset is not None:
                raise
            warn(
                f"Using Python's own language reference as the text, NOT Tiny Shakespeare. {error}"
            )
            name = str(python_reference())
            return _text(name, config, offline, tokenizer, context), name
    try:
        source = read(name, config, offline, readers, known)
    except DataUnavailableError as error:
        if config.dataset is not None:
            raise
        warn(
            f"Using the small `digits` data set, NOT Fashion-MNIST. {error} On Debian or Ubuntu, "
            "`sudo apt-get install dataset-fashion-mnist` also brings it."
        )
        name, source = "digits", _digits()
    return fitting.dataset(source, config, known), name


def canonical(dataset: str) -> str:
    """An absolute path, or a name in TFDS's spelling. `./digits` is a folder, `digits` is not."""
    name = dataset.strip().lower().replace("-", "_")
    path = Path(dataset).expanduser()
    if name not in (DEFAULT, "digits", DEFAULT_TEXT) and os.path.exists(path):
        # A link keeps its own name, which tells the kind of file.
        return str(path.resolve() if path.is_dir() else path.parent.resolve() / path.name)
    is_file = is_table(dataset) or is_arrays(dataset) or (text_form(dataset))
    if dataset.startswith((".", "/", "~")) or dataset.endswith("/") or is_file:
        raise InputError(f"There is no folder or file {dataset}.")
    return name if "/" not in name else dataset


def read(
    name: str, config: DataConfig, offline: bool, readers: Readers | None, known: DataSpec | None
) -> Source:
    """Any data set but a text, by its canonical name."""
    readers, path = readers or Readers(), Path(name)
    if path.is_absolute() and (not path.is_dir() or is_table(path)):
        return _file(path, config, known)
    if path.is_absolute() and config.target:
        raise InputError(
            f"data.target does not apply to {name}, which is not a table. Leave it out."
        )
    if config.task == "regression":
        raise InputError(f"{name} has classes. A regression needs a table or a .npz file.")
    if name == "digits":
        return _digits()
    if path.is_absolute():
        if idx.is_in(path):
            return idx.load(path, config.stream, readers)
        return image_folder.load(path, config, readers, known)
    data_dir = _data_dir(config)
    # Debian's files are recompressed, so TFDS's checksums reject them. They are read as IDX.
    is_prepared = name == DEFAULT and any(Path(data_dir, name).glob("[0-9]*/dataset_info.json"))
    if name == DEFAULT and not is_prepared and (folder := _debian_copy()):
        source = idx.load(folder, stream=False, readers=readers)
        return replace(source, name=DEFAULT, classes=FASHION_CLASSES)
    from ffn_lab.data.tfds import source as tfds_source  # Takes seconds to import.

    return tfds_source.load(name, data_dir, config, offline, readers)


def _file(path: Path, config: DataConfig, known: DataSpec | None) -> Source:
    if is_arrays(path):
        return arrays.load(path, config, known)
    if not is_table(path):
        raise InputError(
            f"{path} is not a kind of file that the lab reads. --dataset takes a table (.csv, "
            ".tsv, .jsonl, .parquet, .xlsx), a .npz or .txt file, a folder or a name. Save another "
            "spreadsheet as CSV, and unpack an archive. With --model=llama, any file is read as a "
            "text."
        )
    from ffn_lab.data.tables import source as table

    return table.load(path, config, known)


def _text(
    name: str, config: DataConfig, offline: bool, tokenizer: Tokenizer | None, context: int
) -> Dataset:
    if os.path.isabs(name):
        found = corpus.at(Path(name), config)
    else:
        found = corpus.from_tfds(name, _data_dir(config), config, offline)
    text = cache.tokenized(found, config, tokenizer, offline)
    return windows.dataset(found, text, context, config.evaluation_bytes)


def python_reference() -> Path:
    """A text that needs no download: Python's `help` topics, without the passages they repeat."""
    from pydoc_data.topics import topics

    passages = dict.fromkeys(own for topic in topics.values() for own in topic.split("\n\n"))
    path = startup.cache_folder().absolute() / f"python_{platform.python_version()}_reference.txt"
    if not path.exists():
        files.write_text(path, "\n\n".join(passages))
    return path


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
