"""The entrants of a challenge: from a file or a name to a label and its settings."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ffn_lab.config import settings, yaml_text
from ffn_lab.config.given import PathLike
from ffn_lab.config.model import NO_BLOCKS
from ffn_lab.config.settings import Settings
from ffn_lab.errors import InputError, either, suggestion
from ffn_lab.system import names
from ffn_lab.system.plugins import Part

SETTINGS, UNCHANGED = "settings", "unchanged"  # The kind of a YAML file, and its rival.
# For each thing that can be replaced. The token MLP takes no part on text.
RIVALS = {
    "block": ("gelu", "swiglu", "relu2"),
    "norm": ("rms", "layer"),
    "token_mixing": ("attention", "mlp"),
    "residual": ("sum",),
    SETTINGS: (UNCHANGED,),
}
WORDS = names.WORDS | {SETTINGS: "file of settings"}
MAX_ENTRANTS = 32
_SYNONYMS = names.SYNONYMS | {"ffn": "gelu"}
_OF_A_STUDY = {"arms", "grid", "base", "question"}
_OF_THE_LADDER = ("model.width", "train.steps", "train.epochs", "train.min_steps")
_OF_ALL = ("seed", "runtime.", "plugins.", "data.", settings.EARLIER_RULES)
_OF_TRAINING_DATA = tuple(f"data.{key}" for key in ("augment", "shift", "flip", "erase", "mixup"))


@dataclass(frozen=True)
class Entry:
    kind: str  # That of a part, or SETTINGS.
    name: str
    changes: Settings = field(default_factory=dict, compare=False)  # A YAML file's.

    @property
    def replaces(self) -> str:
        return "block" if self.kind == "activation" else self.kind

    @property
    def label(self) -> str:
        """A user's block may have the name of one of the lab's activations, or the reverse."""
        is_taken = self.replaces == "block" and built_in().get(self.name, self.kind) != self.kind
        return f"{self.name} (yours)" if is_taken else self.name

    @property
    def settings(self) -> Settings:
        """An activation is the block's argument. `model.activation` would reach token MLPs."""
        if self.kind == SETTINGS:
            return self.changes
        if self.kind != "activation":
            return {f"model.{self.kind}": self.name}
        argument = {} if self.name == "gelu" else {"model.block_args.activation": self.name}
        return {"model.block": "ffn", **argument}


def built_in() -> dict[str, str]:
    """The kind of each block and activation. The block `ffn` goes by its activation."""
    known = {name: "activation" for name in names.BUILT_IN["activation"] if name != "none"}
    blocks = (*names.BUILT_IN["block"], *names.CATALOGUE)
    return known | {name: "block" for name in blocks if name not in (*NO_BLOCKS, "ffn")}


def listed(words: PathLike | Sequence[PathLike] | None) -> list[PathLike]:
    """From a list, or from one text with commas."""
    if isinstance(words, str) and not Path(words).expanduser().is_file():
        return [word.strip() for word in words.split(",") if word.strip()]
    return [words] if isinstance(words, str | Path) else list(words or ())


def is_yaml(word: PathLike) -> bool:
    return str(word).lower().endswith((".yaml", ".yml"))


def is_plugin(word: PathLike) -> bool:
    is_a_file = isinstance(word, Path) or word.lower().endswith(".py") or "/" in word
    return is_a_file and not is_yaml(word)


def find(
    word: PathLike,
    registered: Sequence[Part],
    choice: Settings | None = None,
    replacing: str = "block",
) -> Entry:
    """A `choice` such as model.block picks one of the things in a file.

    Parts of different kinds may have one name. The kind that it is `replacing` comes first.
    """
    if is_yaml(word):
        return Entry(SETTINGS, Path(word).stem, _changes(Path(word).expanduser()))
    if is_plugin(word):
        own = [Entry(*part[:2]) for part in registered if part.file == str(word)]
        entry = _in_file(word, [e for e in own if e.replaces == replacing] or own, choice)
    else:
        known, name = _by_name(registered, replacing), str(word).strip().lower()
        if (name := name if name in known else _SYNONYMS.get(name, name)) not in known:
            raise InputError(f"{word} is neither a file nor a part. {suggestion(name, known)}")
        entry = known[name]
    same = (part.file for part in registered if Entry(*part[:2]) == entry)
    if len(files := {Path(file).expanduser().resolve(): file for file in same}) > 1:
        raise InputError(
            f"{either(files.values(), 'and')} each register {entry.name}, so only the last "
            "would be trained. Give each a name of its own."
        )
    return entry


def _by_name(registered: Sequence[Part], replacing: str) -> dict[str, Entry]:
    found = [Entry(SETTINGS, UNCHANGED), *(Entry(kind, n) for n, kind in built_in().items())]
    for kind in RIVALS.keys() - {"block", SETTINGS}:
        found += [Entry(kind, n) for n in names.BUILT_IN[kind] if n != "none" or kind == replacing]
    found += [Entry(*part[:2]) for part in registered]
    return {entry.name: entry for entry in sorted(found, key=lambda e: e.replaces == replacing)}


def _in_file(file: PathLike, entries: list[Entry], choice: Settings | None) -> Entry:
    if not entries:
        raise InputError(
            f'{file} registers no part. Put @ffn_lab.layers.register_block("NAME") above its '
            "class, as examples/star_block.py does, or another decorator from docs/parts.md."
        )
    kinds = {entry.replaces for entry in entries}
    asked = [
        Entry(kind, str(choice[f"model.{kind}"]).strip().lower())
        for kind in names.BUILT_IN
        if choice and f"model.{kind}" in choice and Entry(kind, "").replaces in kinds
    ]
    ways = either(f"--set model.{entry.kind}={entry.name}" for entry in entries)
    if choice is None:
        ways = f"--plugin={file} and the name {either(entry.name for entry in entries)}"
    if asked and asked[0] not in entries:
        raise InputError(f"{file} registers no {WORDS[asked[0].kind]} {asked[0].name}. Use {ways}.")
    if not asked and len(entries) > 1:
        raise InputError(f"{file} registers several things. Choose one with {ways}.")
    return (asked or entries)[0]


def _changes(path: Path) -> Settings:
    if _OF_A_STUDY & {key.strip().lower() for key in yaml_text.read_mapping(path)}:
        raise InputError(f"{path} is a whole study. Run it with `ablate` or `scale`.")
    for key in (found := settings.read(path)):
        if key in _OF_THE_LADDER:
            raise InputError(
                f"{path} sets {key}. A challenge gives all models one size and one length of "
                "training, so leave that out."
            )
        if key.startswith(_OF_ALL) and key not in _OF_TRAINING_DATA:
            raise InputError(
                f"{path} sets {key}, which all models of a challenge share. Give it with --set."
            )
    return found
