"""What runs on a node, as one of Ray's actors: a worker process, with a disk of its own.

The trial runs in a process below the actor. So it is the very process of a local study, with its
devices and threads set before TensorFlow loads, and the actor is free to tell it to save.
"""

import contextlib
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import filelock

from ffn_lab.errors import LabError
from ffn_lab.records import files
from ffn_lab.records.folders import RunFolder
from ffn_lab.records.study import Plan, Trial
from ffn_lab.studies import reuse
from ffn_lab.studies.executors.process import Process, RunTrial
from ffn_lab.studies.executors.remote import archives
from ffn_lab.studies.executors.remote.inputs import Parcel
from ffn_lab.studies.executors.worker import Fitness, Launch

_SCRATCH = "ffn_lab_trial_"


class Host:
    def __init__(
        self, warm_up: Callable[[Launch], object], launch: Launch, environment: Mapping[str, str]
    ) -> None:
        """TensorFlow loads while the study is still being planned."""
        self._launch, self._parcel = launch, Parcel()
        self._process = Process(environment)
        self._process.call(warm_up, launch)

    def sweep(self) -> None:
        """Remove the half-run trials of workers that were killed."""
        for folder in Path(tempfile.gettempdir()).glob(f"{_SCRATCH}*/"):
            with contextlib.suppress(OSError), _locked(folder):  # Its time-out is an OSError.
                shutil.rmtree(folder)

    def examine(
        self, examine: Callable[[Launch, Plan], Fitness], plan: Plan, parcel: Parcel
    ) -> Fitness | LabError:
        """Errors are returned, since Ray would wrap them in its own."""
        self._parcel = replace(parcel, archives={})
        self._launch = replace(self._launch, plugins=parcel.plugin_paths())
        here = plan.model_copy(update={"arms": list(map(parcel.moved, plan.arms))})
        try:
            parcel.unpack()
            return self._process.call(examine, self._launch, here).result()
        except LabError as error:
            return self._reworded(error)

    def run(
        self, run_trial: RunTrial, trial: Trial, home: Path, begun: bytes | None
    ) -> tuple[bytes | None, LabError | None]:
        """The trial's folder, as it should be at `home`, and the error that it ended with."""
        here, failure = replace(trial, arm=self._parcel.moved(trial.arm)), None
        try:
            with _scratch() as folder:
                if begun:
                    archives.unpack(begun, folder.path, replace=True)
                try:
                    self._process.run(run_trial, self._launch, here, folder).result()
                except LabError as error:
                    failure = self._reworded(error, f"On the node {self._launch.node}: ")
                if not folder.path.exists():
                    return None, failure
                reuse.adopt(folder, trial, home)
                return archives.pack(folder.path, folder.path), failure
        except LabError as error:
            return None, error

    def interrupt(self) -> None:
        self._process.interrupt()

    def _reworded(self, error: LabError, start: str = "") -> LabError:
        error.args = (start + self._parcel.with_originals(str(error)),)
        return error


@contextlib.contextmanager
def _scratch() -> Iterator[RunFolder]:
    path = Path(tempfile.gettempdir(), _SCRATCH + uuid.uuid4().hex)
    with files.writing(path), _locked(path):
        path.mkdir(mode=0o700)
        try:
            yield RunFolder(path / "trial")
        finally:
            shutil.rmtree(path, ignore_errors=True)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The lock lies beside the folder, so that it is held before a sweep can see the folder."""
    lock = folder.with_suffix(".lock")
    with filelock.FileLock(lock, timeout=0):
        try:
            yield
        finally:
            lock.unlink(missing_ok=True)
