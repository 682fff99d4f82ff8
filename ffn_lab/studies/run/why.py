"""`--why`: after a challenge or a leaderboard, the three tasks' studies on its blocks."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ffn_lab.config import precedence
from ffn_lab.config.kinds import TASKS
from ffn_lab.errors import InterruptError
from ffn_lab.store.folders import StudyFolder
from ffn_lab.store.results import Results
from ffn_lab.store.study import DryRun
from ffn_lab.studies.define.challenge import Arms, OnALadder
from ffn_lab.studies.define.request import Request
from ffn_lab.studies.run import commands, reuse
from ffn_lab.system.console import duration, say
from ffn_lab.system.resuming import advised

STUDIES = precedence.CONFIGS / "studies"
_SHARED = ("seed", "runtime.device", "runtime.threads")


@dataclass(frozen=True, kw_only=True)
class _Task(Request):
    """A shipped study, with other blocks."""

    blocks: Arms

    def study_keys(self) -> dict[str, object]:
        return {} if self.resume else {"arms": self.blocks}

    def command(self, folder: StudyFolder) -> list[str]:
        plugins = (f"--plugin={file}" for file in self.plugins)
        return ["python", "run.py", "ablate", str(folder.definition), *plugins]


def run(request: OnALadder) -> Results | DryRun:
    result = commands.run(request)
    if isinstance(result, DryRun):
        return _planned(request, result) if request.why else result
    folder = StudyFolder(Path(result.workdir))
    if not (plan := folder.plan()).asks_why:
        return result
    lines = {arm.rung.line for arm in result.arms if arm.rung}  # Those that a screening has kept.
    with advised(folder.path, request.plugins, *commands.words_to_resume(request)):
        try:
            ended = _tasks(request, folder, plan.definition, lines)
        except InterruptError as stop:  # It advises resuming that one task.
            raise InterruptError("Stopped, and saved.", stop.exit_status - 128) from None
    whole = commands.reported(folder, None)
    is_finished = all(each.status == "finished" for each in ended)
    return whole if is_finished else whole.model_copy(update={"status": "incomplete"})


def _planned(request: OnALadder, planned: DryRun) -> DryRun:
    folder, lines = StudyFolder.new(request.workdir, "why"), {arm.line for arm in planned.arms}
    tasks: list[Any] = _tasks(request, folder, request.new_study().tree, lines)
    keys = ("trials", "estimated_seconds", "disk_bytes")
    added = {key: sum(getattr(task, key) for task in tasks) for key in keys}
    say(f"\n--why adds {added['trials']} runs, and about {duration(added['estimated_seconds'])}.")
    return planned.model_copy(update={key: getattr(planned, key) + added[key] for key in keys})


def _tasks(
    request: OnALadder, folder: StudyFolder, definition: dict[str, Any], lines: set[str]
) -> list[Results | DryRun]:
    # GELU can always take part. A task has its own hidden widths, and biases in every rival.
    fitted = ("model.block_args.hidden", "model.block_args.use_bias")
    blocks: Arms = {"gelu": {"model.block": "ffn"}}
    for name, arm in definition["arms"].items():
        if name in lines:
            blocks[name] = {key: value for key, value in arm.items() if key not in fitted}
    options = {key: getattr(request, key) for key in ("dry_run", "jobs", "together", "ray")}
    options["settings"] = {k: v for k, v in definition["base"].items() if k in _SHARED}
    options |= {"plugins": request.plugins, "reuse": _others(request, folder), "blocks": blocks}
    ended = []
    for task in TASKS:
        say(f"\nWhy: the task {task}.")
        own = folder.task(task)
        study = None if own.has_begun else STUDIES / f"{task}.yaml"
        ended.append(
            commands.run(_Task(study=study, workdir=own.path, resume=not study, **options))
        )
    return ended


def _others(request: Request, folder: StudyFolder) -> Path | str:
    """Where the challenge itself looks for trials. A dry run's folder may not exist."""
    place = reuse.place(request.reuse, folder)
    return place if place and place.is_dir() else "none"
