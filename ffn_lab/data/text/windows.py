"""A text, as windows of tokens whose labels are the next tokens."""

import hashlib
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ffn_lab.data.rows import Dataset, InMemory, Split
from ffn_lab.data.text.tokenizers import Bytes, Characters, Tokenizer, as_text
from ffn_lab.errors import InputError
from ffn_lab.records.spec import DataSpec

MAX_BYTES = 256 * 2**20
NO_LABEL = -1  # Fills the end of a held-out split's last window.
_MAX_WINDOWS = 2**22  # A longer text has a window every few tokens, and not at each.


def read(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(
                f"{path} is larger than {MAX_BYTES // 2**20} MiB, the limit for a text."
            )
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def dataset(
    name: str, origin: str, content: bytes, tokens: Tokenizer | str, context: int
) -> Dataset:
    """The first nine tenths train. The last tenth is halved into validation and test."""
    if isinstance(tokens, str):
        tokens = Bytes() if tokens == "bytes" else Characters(tuple(sorted(set(as_text(content)))))
    ids = tokens.encode(content)
    cut = len(ids) * 9 // 10
    middle = (cut + len(ids)) // 2
    if cut <= context or middle == cut or ids.min() == ids.max():
        raise InputError(
            f"{name} has {len(ids):,} tokens, {len(set(ids.tolist()))} distinct: too few to "
            f"train on windows of {context} and to hold some out. "
            "Use a longer text, or lower model.context."
        )
    spec = DataSpec(
        name=name,
        input_shape=(context,),
        input_dtype="int32",
        classes=tokens.vocabulary,
        tokens=tokens.kind,
        fingerprint=hashlib.sha256(ids.tobytes()).hexdigest()[:16],
    )
    windows = sliding_window_view(ids[:cut], context + 1)[:: 1 + cut // _MAX_WINDOWS]
    train = Split(InMemory(windows[:, :-1]), np.arange(len(windows)), windows[:, 1:])
    validation, test = (
        _each_once(ids[a - 1 : b], context) for a, b in ((cut, middle), (middle, len(ids)))
    )
    return Dataset(
        spec,
        origin,
        train,
        validation,
        test,
        epoch=cut // context,
        counts=np.bincount(ids[:cut]),
        is_ordered=True,
    )


def _each_once(ids: np.ndarray, context: int) -> Split:
    """Windows side by side, which predict each token after the first exactly once."""
    padding = (0, -(len(ids) - 1) % context)
    inputs = np.pad(ids[:-1], padding).reshape(-1, context)
    labels = np.pad(ids[1:], padding, constant_values=NO_LABEL).reshape(-1, context)
    return Split.whole(InMemory(inputs), labels)
