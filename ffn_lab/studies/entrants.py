"""The blocks of a challenge: from a file or a name to an entrant's label and its settings."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ffn_lab.config.given import PathLike
from ffn_lab.config.model import NO_BLOCKS
from ffn_lab.config.settings import Settings
from ffn_lab.errors import InputError, either, suggestion
from ffn_lab.system import names
from ffn_lab.system.plugins import Part

RIVALS = ("gelu", "swiglu", "relu2")
MAX_ENTRANTS = 32
_KINDS = ("block", "activation")


class Block(NamedTuple):
    kind: str  # block or activation
    name: str

    @property
    def label(self) -> str:
        """A user's block may have the name of one of the lab's activations, or the reverse."""
        is_taken = built_in().get(self.name, self.kind) != self.kind
        return f"{self.name} (yours)" if is_taken else self.name

    @property
    def settings(self) -> Settings:
        """An activation is the block's argument. `model.activation` would reach token MLPs."""
        if self.kind == "block":
            return {"model.block": self.name}
        argument = {} if self.name == "gelu" else {"model.block_args.activation": self.name}
        return {"model.block": "ffn", **argument}


def built_in() -> dict[str, str]:
    """Each name's kind. The block `ffn` goes by its activation."""
    known = {name: "activation" for name in names.BUILT_IN["activation"] if name != "none"}
    blocks = (*names.BUILT_IN["block"], *names.CATALOGUE)
    return known | {name: "block" for name in blocks if name not in (*NO_BLOCKS, "ffn")}


def listed(words: PathLike | Sequence[PathLike] | None) -> list[PathLike]:
    """From a list, or from one text with commas."""
    if isinstance(words, str) and not Path(words).expanduser().is_file():
        return [word.strip() for word in words.split(",") if word.strip()]
    return [words] if isinstance(words, str | Path) else list(words or ())


def is_file(word: PathLike) -> bool:
    return isinstance(word, Path) or word.lower().endswith(".py") or "/" in word


def find(word: PathLike, registered: Sequence[Part], choice: Settings | None = None) -> Block:
    """A `choice` of model.block or model.activation picks one of the things in a file."""
    parts = [part for part in registered if part.kind in _KINDS]
    if is_file(word):
        entrant = _in_file(word, [Block(*p[:2]) for p in parts if p.file == str(word)], choice)
    else:
        known = built_in() | {part.name: part.kind for part in parts}
        name = str(word).strip().lower()
        if (name := name if name in known else _SYNONYMS.get(name, name)) not in known:
            raise InputError(
                f"{word} is neither a Python file nor a block. {suggestion(name, known)}"
            )
        entrant = Block(known[name], name)
    files = {Path(p.file).expanduser().resolve(): p.file for p in parts if p[:2] == entrant}
    if len(files) > 1:
        raise InputError(
            f"{either(files.values(), 'and')} each register {entrant.name}, so only the last "
            "would be trained. Give each a name of its own."
        )
    return entrant


_SYNONYMS = names.SYNONYMS | {"ffn": "gelu"}


def _in_file(file: PathLike, parts: list[Block], choice: Settings | None) -> Block:
    if not parts:
        raise InputError(
            f"{file} registers no block and no activation. Put "
            '@ffn_lab.layers.register_block("NAME") above its class, as '
            "examples/star_block.py does."
        )
    asked = [
        Block(kind, str(choice[f"model.{kind}"]).strip().lower())
        for kind in _KINDS
        if choice and f"model.{kind}" in choice
    ]
    ways = either(f"--set model.{kind}={name}" for kind, name in parts)
    if choice is None:
        ways = f"--plugin={file} and the name {either(part.name for part in parts)}"
    if asked and asked[0] not in parts:
        raise InputError(f"{file} registers no {' '.join(asked[0])}. Use {ways}.")
    if not asked and len(parts) > 1:
        raise InputError(f"{file} registers several things. Choose one with {ways}.")
    return (asked or parts)[0]
