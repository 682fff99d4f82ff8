"""A checkpoint's own tokenizer."""

from typing import Any

import numpy as np
import tokenizers

from ffn_lab.data.text import windows as text
from ffn_lab.errors import InputError, first_line
from ffn_lab.pretrained.repository import Repository


class HubTokenizer:
    kind = "tokenizer"

    def __init__(self, checkpoint: Repository, size: int) -> None:
        if (path := checkpoint.file("tokenizer.json")) is None:
            raise InputError(f"{checkpoint.name} has no tokenizer.json.")
        try:
            stored = tokenizers.Tokenizer.from_file(path)
            stored.truncation = stored.padding = None  # A whole text is cut at once.
            self._tokenizer = stored.compile()
        except Exception as error:  # The library raises nothing narrower.
            raise InputError(f"Cannot read {path}: {first_line(error)}.") from None
        self.vocabulary = tuple(self.decode([index]) for index in range(size))

    def encode(self, content: bytes) -> np.ndarray:
        ids = np.array(
            self._tokenizer.encode(text.as_text(content), add_special_tokens=False).ids, np.int32
        )
        if ids.max(initial=0) >= len(self.vocabulary):
            raise InputError("The checkpoint's tokenizer has more tokens than its model.")
        return ids

    def decode(self, ids: Any) -> str:
        return str(self._tokenizer.decode([int(index) for index in ids], skip_special_tokens=False))
