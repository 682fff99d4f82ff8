"""Executors run trials. Each takes a trial, and gives back its folder."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Protocol

from ffn_lab.records.folders import RunFolder
from ffn_lab.records.study import Trial


class Executor(Protocol):
    @property
    def jobs(self) -> int:
        """How many trials can run side by side."""

    def start(self, waiting: Sequence[tuple[Trial, RunFolder]]) -> tuple[Trial, Future[RunFolder]]:
        """Start one of these trials, in its folder, on an idle worker. The most urgent come first.

        The caller keeps at most `jobs` running. A trial that cannot run, as when its worker dies,
        ends its future with a `LabError`.
        """

    def close(self) -> None:
        """Have the running trials save, and end every worker."""
