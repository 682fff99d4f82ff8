"""From a text to token ids, and back."""

import io
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ffn_lab.errors import InputError
from ffn_lab.records.spec import DataSpec

_BYTES = tuple(chr(byte) if byte < 128 else f"\\x{byte:02x}" for byte in range(256))


class Tokenizer(Protocol):
    @property
    def kind(self) -> str: ...

    @property
    def vocabulary(self) -> tuple[str, ...]: ...

    def encode(self, content: bytes) -> np.ndarray: ...

    def decode(self, ids: Any) -> str: ...


class Bytes:
    kind, vocabulary = "bytes", _BYTES

    def encode(self, content: bytes) -> np.ndarray:
        return np.frombuffer(content, np.uint8).astype(np.int32)

    def decode(self, ids: Any) -> str:
        return bytes(list(ids)).decode(errors="replace")


@dataclass(frozen=True)
class Characters:
    vocabulary: tuple[str, ...]  # Sorted.
    kind: str = "characters"

    def encode(self, content: bytes) -> np.ndarray:
        text = as_text(content)
        if unknown := set(text) - set(self.vocabulary):
            raise InputError(
                f"The model has never seen the character {min(unknown)!r}. Leave it out, or train "
                "with data.tokens=bytes."
            )
        points = np.frombuffer(text.encode("utf-32-le"), np.uint32)
        return np.searchsorted(list(map(ord, self.vocabulary)), points).astype(np.int32)

    def decode(self, ids: Any) -> str:
        return "".join(self.vocabulary[index] for index in ids)


def tokenizer_of(spec: DataSpec) -> Tokenizer:
    """The one that a run was trained with."""
    return Bytes() if spec.tokens == "bytes" else Characters(spec.classes)


def as_text(content: bytes) -> str:
    """UTF-8, with or without a byte-order mark, and with any system's line ends."""
    try:
        return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise InputError(
            f"The text is not UTF-8 ({error.reason}). Save it as UTF-8, or set data.tokens=bytes."
        ) from None
