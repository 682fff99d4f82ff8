"""What `edit` is asked to do, checked against the model's settings."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

from ffn_lab.config import precedence, settings
from ffn_lab.config.fields import word
from ffn_lab.config.model import NO_BLOCKS, LayerEdit, ModelConfig
from ffn_lab.config.schema import Config
from ffn_lab.config.settings import Settings
from ffn_lab.errors import InputError, suggestion
from ffn_lab.system import names

Layers = int | str | Iterable[int | str] | None
Swaps = str | Mapping[int, str] | Iterable[str] | None
_ARGUMENTS = "model.block_args."
# In an edit these are for the blocks that are swapped in, and not for the model.
OF_SWAPS = (_ARGUMENTS, "train.steps", "train.learning_rate", "train.optimizer")


@dataclass(frozen=True)
class Surgery:
    prune: float | None
    drop: tuple[int, ...]
    swap: dict[int, str]
    for_swaps: Settings

    @classmethod
    def read(
        cls, prune: float | str | None, drop: Layers, swap: Swaps, for_swaps: Settings
    ) -> Self:
        pairs = (
            [f"{at}:{block}" for at, block in swap.items()] if isinstance(swap, Mapping) else swap
        )
        swaps = [_swap(text) for text in _listed(pairs)]
        dropped = layers(drop, "--drop")
        if prune is None and not (dropped or swaps):
            raise InputError("There is nothing to do. Give --prune, --drop or --swap.")
        if for_swaps and not swaps:
            raise InputError(f"{min(for_swaps)} is for the blocks of --swap. Leave it out.")
        named = [*dropped, *(layer for layer, _ in swaps)]
        if twice := [layer for layer in named if named.count(layer) > 1]:
            raise InputError(f"Layer {twice[0]} is named twice. Drop it or swap it, once.")
        share = None if prune is None else _share(prune)
        return cls(share, tuple(sorted(dropped)), dict(sorted(swaps)), for_swaps)

    def check(self, model: ModelConfig) -> None:
        """All that does not need the plug-ins."""
        if model.block == "dense" or model.share_blocks:
            why = "shares its layers" if model.share_blocks else "is a classic MLP"
            raise InputError(f"This model {why}, so it has no feedforward layer to change alone.")
        for flag, chosen in (("--drop", self.drop), ("--swap", self.swap)):
            for layer in chosen:
                if problem := model.lacks(layer):
                    raise InputError(f"{flag} names layer {layer}. {problem}")
        self.fitting(0)

    def applied(self, model: ModelConfig) -> ModelConfig:
        """The model after its drops and swaps."""
        edits = [LayerEdit(layer=layer, block="none") for layer in self.drop]
        return model.with_edits(edits + [self._edit(*pair) for pair in self.swap.items()])

    def fitting(self, seed: int) -> Config:
        """The settings under which a new block is fitted."""
        of_training = {
            key: value for key, value in self.for_swaps.items() if key.startswith("train.")
        }
        return settings.validate(precedence.recipe("swap") | of_training | {"seed": seed})

    def _edit(self, layer: int, name: str) -> LayerEdit:
        given = {k: v for k, v in self.for_swaps.items() if k.startswith(_ARGUMENTS)}
        args = settings.validate(given).model.block_args
        blocks, activations = (
            set(names.known(kind)) - set(NO_BLOCKS) for kind in ("block", "activation")
        )
        if name in blocks:
            return LayerEdit(layer=layer, block=name, args=args)
        if name in activations:
            return LayerEdit(layer=layer, block="ffn", args={"activation": name, **args})
        hint = "Use --drop." if name == "none" else suggestion(name, blocks | activations)
        raise InputError(f"--swap has no block named {name}. {hint} Your own needs --plugin=FILE.")


def layers(value: Layers, flag: str) -> list[int]:
    if wrong := [text for text in _listed(value) if not re.fullmatch(r"-?\d{1,9}", text)]:
        raise InputError(f"{flag} takes layers' numbers, as in 2,3, and got {wrong[0][:40]}.")
    return list(map(int, _listed(value)))


def _listed(value: object) -> list[str]:
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    texts = (text.strip() for item in items if item is not None for text in str(item).split(","))
    return list(filter(None, texts))


def _swap(text: str) -> tuple[int, str]:
    if not (found := re.fullmatch(r"(-?\d{1,9})\s*:\s*(\S.*)", text)):
        raise InputError(f"--swap takes LAYER:BLOCK, as in 2:swiglu, and got {text[:40]}.")
    return int(found[1]), word(found[2])


def _share(value: float | str) -> float:
    text = str(value).strip()
    try:
        share = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        share = math.nan
    if not 0 <= share <= 1:
        raise InputError(f"--prune={text[:40]} is not a share from 0 to 1. A quarter is 0.25.")
    return share
