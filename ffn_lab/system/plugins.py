"""Runs the files that `--plugin` and `challenge` name. Nothing else runs a user's code."""

import hashlib
import linecache
import re
import sys
import traceback
import types
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from ffn_lab.errors import InputError, first_line
from ffn_lab.system import source
from ffn_lab.system.names import CATALOGUE, REGISTERED

Line = tuple[str, int | None]  # A file, and a line's number in it.


class Part(NamedTuple):
    kind: str
    name: str
    file: str


class _Loaded(NamedTuple):
    text: bytes
    parts: list[tuple[str, str]]  # Their kinds and names.


_LOADED: dict[str, _Loaded] = {}  # By path, the latest last.


def fingerprints(paths: Sequence[str | Path]) -> dict[str, str]:
    """Each file's name and SHA-256."""
    hashes = {Path(path).name: _digest(_read(path)) for path in paths}
    if len(hashes) < len({Path(path).resolve() for path in paths}):
        raise InputError("Two plug-ins have the same file name. Rename one.")
    return hashes


def check_given(recorded: dict[str, str], paths: Sequence[str | Path]) -> None:
    given = fingerprints(paths)
    for name, digest in recorded.items():
        if name not in given and digest not in given.values():
            raise InputError(
                f"This needs the plug-in {name}, as it did before. Add --plugin={name}."
            )


def changed(recorded: dict[str, str], paths: Sequence[str | Path]) -> list[str]:
    """The recorded plug-ins whose text is different now. One that was not given is refused."""
    check_given(recorded, paths)
    given = fingerprints(paths).values()
    return [name for name, digest in recorded.items() if digest not in given]


def module_name(digest: str) -> str:
    return f"ffn_lab_plugin_{digest[:12]}"


def loaded(paths: Iterable[str | Path]) -> dict[str, str]:
    """As `fingerprints`, of the texts that this process runs."""
    return {Path(path).name: _digest(_LOADED[str(path)].text) for path in paths}


def edited(recorded: dict[str, str]) -> list[str]:
    """As `changed`, by the texts that this process runs."""
    running = loaded(_LOADED).values()
    return [name for name, digest in recorded.items() if digest not in running]


def without_parts(paths: Sequence[str | Path]) -> list[str]:
    """The syntax's hash of each file that registers nothing, and so is there to do other things."""
    files = (_LOADED[str(path)] for path in paths)
    return [source.of_text(file.text) for file in files if not file.parts]


def load(paths: Sequence[str | Path]) -> None:
    _restore_catalogue()
    for path in paths:
        text = _read(path)
        name = module_name(_digest(text))
        module = sys.modules[name] = types.ModuleType(name)
        module.__file__ = str(path)
        before = _parts()
        try:
            exec(compile(text, path, "exec"), module.__dict__)
        except Exception as error:
            if isinstance(error, ModuleNotFoundError) and error.name == "torch":
                raise InputError(
                    f"The plug-in {path} needs PyTorch, which is the extra ffn-lab[torch]. In the "
                    'lab\'s folder, run: pip install ".[torch]"'
                ) from error
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
            raise InputError(
                f"The plug-in {path}{''.join(lines[-1:])} failed with {type(error).__name__}: "
                f"{first_line(error)}."
            ) from error
        added = [key for key, part in _parts().items() if part is not before.get(key)]
        _LOADED.pop(str(path), None)
        _LOADED[str(path)] = _Loaded(text, added)


def registered(paths: Sequence[str | Path]) -> list[Part]:
    """What these files added when they were loaded."""
    return [Part(*key, str(path)) for path in paths for key in _LOADED[str(path)].parts]


def innermost(lines: Iterable[Line]) -> Line | None:
    """The last of a stack's lines that is in a plug-in."""
    return next((line for line in reversed([*lines]) if line[0] in _LOADED), None)


def line_of(error: BaseException) -> Line | None:
    """The line of a plug-in that led to an error. XLA has the stack in its message instead."""
    lines: list[Line] = [(f.filename, f.lineno) for f in traceback.extract_tb(error.__traceback__)]
    lines += [(file, int(n)) for file, n in re.findall(r'File "(.+?)", line (\d+)', str(error))]
    cause = error.__cause__ or error.__context__
    return innermost(lines) or (line_of(cause) if cause else None)


def pointing_at(line: Line | None) -> str:
    """To end a message with."""
    if line is None:
        return ""
    text = linecache.getline(str(Path(line[0]).expanduser()), line[1] or 0)
    return f"\n  {line[0]}, line {line[1]}: {text.strip()}"


def _restore_catalogue() -> None:
    """A file takes a published block's place only in the calls that name the file."""
    for name in REGISTERED["block"].keys() & CATALOGUE:
        if REGISTERED["block"][name].__module__.startswith(module_name("")):
            del REGISTERED["block"][name]


def _parts() -> dict[tuple[str, str], object]:
    return {
        (kind, name): part for kind, parts in REGISTERED.items() for name, part in parts.items()
    }


def _digest(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()


def _read(path: str | Path) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the plug-in {path}: {error.strerror}.") from None
