"""A language model's tokenizer and activations, for Python."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np

from ffn_lab.config import Config
from ffn_lab.data.text import tokenizers
from ffn_lab.errors import InputError
from ffn_lab.probes.taps import Anatomy
from ffn_lab.runs import trained
from ffn_lab.runs.trained import Origin


@dataclass(frozen=True)
class Tokenizer:
    """What `api.load_tokenizer` promises of the lab's own."""

    _own: tokenizers.Tokenizer

    @property
    def vocabulary(self) -> tuple[str, ...]:
        return self._own.vocabulary

    def encode(self, text: str) -> np.ndarray:
        return np.array(self._own.encode_prompt(text), np.int32)

    def decode(self, ids: Iterable[int]) -> str:
        return self._own.decode(ids)


def activations(
    origin: Origin, config: Config, text: str, layers: Collection[int] | None
) -> dict[str, object]:
    tokenizer = Tokenizer(trained.tokenizer_of(origin))
    if not 0 < len(ids := tokenizer.encode(text)) <= config.model.context:
        raise InputError(
            f"The text has {len(ids):,} tokens, and the model reads 1 to {config.model.context:,}."
        )
    anatomy = Anatomy(trained.load(origin, config, reads_text=False).core)
    found: dict[str, dict[int, dict[str, np.ndarray]]] = {"feedforward": {}, "token_mixing": {}}
    for tap in anatomy.taps(anatomy.stem(ids[None])):
        if layers is None or tap.block.number - 1 in layers:
            tensors = {
                "input": tap.read,
                "output": tap.written,
                "stream": anatomy.merged(tap.output),
            }
            if tap.hidden:
                tensors |= {"pre_activation": tap.hidden.pre, "hidden": tap.hidden.post}
            found[tap.block.kind][tap.block.number - 1] = {
                name: tensor.numpy().reshape(-1, tensor.shape[-1])
                for name, tensor in tensors.items()
            }
    return {"ids": ids, "tokens": [tokenizer.vocabulary[index] for index in ids], **found}
