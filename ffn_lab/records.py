"""What a run or a study leaves on disk: the one reader and writer. See docs/formats.md."""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import filelock

from ffn_lab import settings, yaml_text
from ffn_lab.config import Config
from ffn_lab.errors import InputError, RunError
from ffn_lab.spec import DataSpec

FORMAT = 1
Record = dict[str, Any]


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path that becomes `path` once it is whole and on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{path.name}")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_json(path: Path, record: Record) -> None:
    write_text(path, to_json({"format": FORMAT} | record) + "\n")


def to_json(record: Record, indent: int | None = 2) -> str:
    """Strict JSON: a number that is not finite becomes null."""
    finite = json.loads(json.dumps(record), parse_constant=lambda _: None)
    return json.dumps(finite, indent=indent)


def read_json(path: Path) -> Record:
    try:
        record: Record = json.loads(path.read_bytes())
        version = record["format"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is missing or damaged ({error}).") from None
    check_format(version, path)
    return record


def check_format(version: object, path: Path) -> None:
    if version != FORMAT:
        raise InputError(f"{path} has format {version}, from a later FFN Lab. Upgrade to open it.")


@dataclass(frozen=True)
class Folder:
    """A folder that one process at a time fills."""

    path: Path
    KIND: ClassVar[str]
    MARKER: ClassVar[str]

    @classmethod
    def new(cls, workdir: str | Path | None, label: str) -> Self:
        """A folder that holds nothing of ours yet. It is not created."""
        if workdir is None:
            label = "".join(c if c.isalnum() else "_" for c in label)
            name = f"{label}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
            return cls(Path("runs") / name)
        folder = cls(Path(workdir).expanduser())
        folder.check_unused()
        return folder

    @classmethod
    def existing(cls, workdir: str | Path) -> Self:
        folder = cls(Path(workdir).expanduser())
        if not os.path.isfile(folder.path / cls.MARKER):
            raise InputError(f"{workdir} holds no {cls.KIND}: it has no {cls.MARKER}.")
        return folder

    def check_unused(self) -> None:
        nearest = next(p for p in (self.path, *self.path.parents) if os.path.lexists(p))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(f"{nearest} is not a folder that can be written. Change --workdir.")
        for kind in (RunFolder, StudyFolder):
            if os.path.exists(self.path / kind.MARKER):
                raise InputError(
                    f"{self.path} already holds a {kind.KIND}. "
                    "Choose another --workdir, or add --resume to go on with it."
                )
        if taken := [name for name in _OUR_NAMES if os.path.lexists(self.path / name)]:
            raise InputError(f"{self.path} already holds {taken[0]}. Choose another --workdir.")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Create the folder and hold it. The system lets go when the process dies."""
        lock = filelock.FileLock(self.path / ".lock", timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise InputError(
                f"Another process is working in {self.path}. Wait for it, or stop it."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}.") from None
        try:
            with self.writing(f"Make room, then go on with --resume --workdir={self.path}"):
                yield
        finally:
            lock.release()

    @contextlib.contextmanager
    def writing(self, remedy: str = "Make room, and try again.") -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(
                f"Cannot write to {self.path}: {error.strerror or error}. "
                f"What was saved before is whole. {remedy}"
            ) from error


_OUR_NAMES = (
    *("data.json", "summary.json", "metrics.jsonl", "model.keras", "checkpoints", "tensorboard"),
    *("trials", "results.json", "results.csv", "results.md", "results.tex", "report.html"),
    *("study.yaml", "figures", "probes.jsonl", "inspect.html", "inspect.json"),
)


class RunFolder(Folder):
    KIND = "run"
    MARKER = "config.yaml"

    @property
    def model(self) -> Path:
        return self.path / "model.keras"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    def begin(self, config: Config, spec: DataSpec) -> None:
        write_text(self.path / self.MARKER, yaml_text.dump(config.model_dump(mode="json")))
        write_json(self.path / "data.json", spec.model_dump(mode="json"))

    def config(self) -> Config:
        return settings.validate(settings.read(self.path / self.MARKER))

    def spec(self) -> DataSpec | None:
        path = self.path / "data.json"
        return DataSpec.model_validate(read_json(path)) if path.exists() else None

    def write_summary(self, summary: Record) -> None:
        write_json(self.path / "summary.json", summary)

    def summary(self) -> Record | None:
        path = self.path / "summary.json"
        return read_json(path) if path.exists() else None

    def forget_summary(self) -> None:
        (self.path / "summary.json").unlink(missing_ok=True)

    def append(self, log: str, record: Record) -> None:
        """Add a line to `<log>.jsonl`."""
        with (self.path / f"{log}.jsonl").open("a", encoding="utf-8") as file:
            file.write(to_json(record, indent=None) + "\n")

    def lines(self, log: str) -> list[Record]:
        """The whole lines of `<log>.jsonl`; a killed run may have left half of one more."""
        path = self.path / f"{log}.jsonl"
        text = path.read_text(encoding="utf-8") if path.exists() else ""
        try:
            return [json.loads(line) for line in text.split("\n")[:-1]]
        except ValueError as error:
            raise InputError(f"{path} is damaged ({error}).") from None

    def log_sizes(self) -> dict[str, int]:
        """How far each log has got, for a checkpoint to remember."""
        logs = [self.path / "metrics.jsonl", self.path / "probes.jsonl"]
        logs += self.tensorboard.rglob("events.out.tfevents.*")
        return {p.relative_to(self.path).as_posix(): p.stat().st_size for p in logs if p.exists()}

    def rewind(self, sizes: dict[str, int]) -> None:
        """Cut the logs back to a checkpoint, so that a resumed run logs each step once."""
        for name, size in self.log_sizes().items():
            if name not in sizes:
                (self.path / name).unlink()
            elif size > sizes[name]:
                os.truncate(self.path / name, sizes[name])
        self.forget_summary()


class StudyFolder(Folder):
    KIND = "study"
    MARKER = "study.json"

    def write_plan(self, plan: Record) -> None:
        write_json(self.path / self.MARKER, plan)

    def plan(self) -> Record:
        return read_json(self.path / self.MARKER)

    def trial(self, name: str) -> RunFolder:
        return RunFolder(self.path / "trials" / name)
