"""Runs the files that `--plugin` names. Nothing else in the lab runs a user's code."""

import hashlib
import sys
import traceback
import types
from collections.abc import Sequence
from pathlib import Path

from ffn_lab.errors import InputError, first_line


def fingerprints(paths: Sequence[str | Path]) -> dict[str, str]:
    """Each file's name and SHA-256."""
    hashes = {Path(path).name: hashlib.sha256(_source(path)).hexdigest() for path in paths}
    if len(hashes) < len({Path(path).resolve() for path in paths}):
        raise InputError("Two plug-ins have the same file name. Rename one.")
    return hashes


def changed(recorded: dict[str, str], paths: Sequence[str | Path]) -> list[str]:
    """The recorded plug-ins whose text is different now. One that was not given is refused."""
    given = fingerprints(paths)
    for name, digest in recorded.items():
        if name not in given and digest not in given.values():
            raise InputError(
                f"This needs the plug-in {name}, as it did before. Add --plugin={name}."
            )
    return [name for name, digest in recorded.items() if digest not in given.values()]


def module_name(digest: str) -> str:
    return f"ffn_lab_plugin_{digest[:12]}"


def check_loaded(recorded: dict[str, str]) -> None:
    """A worker that starts late reads the files again, and they may have been edited by then."""
    for name, digest in recorded.items():
        if module_name(digest) not in sys.modules:
            raise InputError(f"The plug-in {name} has changed since the study began. Undo that.")


def load(paths: Sequence[str | Path]) -> None:
    for path in paths:
        source = _source(path)
        name = module_name(hashlib.sha256(source).hexdigest())
        module = sys.modules[name] = types.ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec"), module.__dict__)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
            raise InputError(
                f"The plug-in {path}{''.join(lines[-1:])} failed with {type(error).__name__}: "
                f"{first_line(error)}."
            ) from error


def _source(path: str | Path) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the plug-in {path}: {error.strerror}.") from None
