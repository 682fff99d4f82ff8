"""Writes files whole or not at all, and reads records back."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from ffn_lab.errors import InputError, RunError
from ffn_lab.store import migrations
from ffn_lab.store.base import FORMAT, Json, Record

_Record = TypeVar("_Record")


class DamagedError(InputError):
    """A stored file is not what the lab wrote."""


class WriteError(RunError):
    def __init__(self, cause: str, remedy: str = "Make room, and try again.") -> None:
        super().__init__(f"{cause} What was saved before is whole. {remedy}")
        self.cause, self.remedy = cause, remedy

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        """A worker sends it to its study."""
        return WriteError, (self.cause, self.remedy)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Goes around the writing alone, so that no other failure is taken for a full disk."""
    try:
        yield
    except OSError as error:
        raise WriteError(f"Cannot write to {path}: {error.strerror or error}.") from error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path that becomes `path` once it is whole and on the disk."""
    partial = path.with_name(f".partial-{path.name}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A temporary folder that becomes `path` once it is whole."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as partial:
            folder = Path(partial, "whole")  # Unlike the one around it, others may read it.
            folder.mkdir()
            yield folder
            folder.rename(path)


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_record(path: Path, record: Record) -> None:
    write_text(path, to_json({"format": FORMAT} | record.as_json()) + "\n")


def to_json(value: Json, indent: int | None = 2) -> str:
    """Strict JSON: a number that is not finite becomes null."""
    finite = json.loads(json.dumps(value), parse_constant=lambda _: None)
    return json.dumps(finite, indent=indent)


def read_record(path: Path, kind: TypeAdapter[_Record]) -> _Record:
    try:
        return kind.validate_python(migrations.of_record(json.loads(path.read_bytes()), path))
    except ValidationError as error:
        problem = error.errors()[0]
        cause = ": ".join([*map(str, problem["loc"][-1:]), problem["msg"]])
        raise DamagedError(f"{path} is damaged ({cause}).") from None
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedError(f"{path} is missing or damaged ({error}).") from None


def new_path(path: str | Path) -> Path:
    """The value of `--output`, once it is known to be free and writable."""
    chosen = Path(path).expanduser()
    if os.path.lexists(chosen):
        raise InputError(f"{path} exists, and is never overwritten. Choose another --output.")
    check_writable(chosen, "--output")
    return chosen


def check_writable(path: Path, flag: str) -> None:
    nearest = next(p for p in (path, *path.parents) if os.path.lexists(p))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"{nearest} is not a folder that can be written. Change {flag}.")
