"""What `compare` and `ablate` were asked for, turned into a new study or a resumed one."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

from ffn_lab import requests, settings, startup, yaml_text
from ffn_lab.errors import InputError
from ffn_lab.kinds import kind_of
from ffn_lab.records import Record, StudyFolder
from ffn_lab.requests import PathLike
from ffn_lab.settings import Settings
from ffn_lab.studies import definition, pool, study
from ffn_lab.studies.plan import Plan

MAX_JOBS = 64
BASELINES = ("linear", "trees")


@dataclass(frozen=True)
class Request:
    source: PathLike | None
    changes: Mapping[str, Any] | None
    models: Sequence[str] | None = None
    _: KW_ONLY
    config: PathLike | None = None
    seeds: int | None = None
    folds: int | None = None
    budget: str | None = None
    repeat: str | None = None
    split: str | None = None
    dry_run: bool = False
    jobs: int | None = None
    workdir: PathLike | None = None
    plugins: Sequence[PathLike] = ()
    resume: bool = False
    offline: bool = False

    def run(self) -> Record:
        if self.jobs is not None and not 1 <= self.jobs <= MAX_JOBS:
            raise InputError(f"--jobs={self.jobs} is refused: it should be from 1 to {MAX_JOBS}.")
        if len(startup.place_in_job()[1]) > 1:
            raise InputError("A study runs on one machine. Unset TF_CONFIG.")
        if self.resume and self.dry_run:
            raise InputError(
                "--dry_run plans a new study. `report DIR` shows what a stored one lacks."
            )
        given = requests.gather(None, self.config, self.changes)
        launch = pool.Launch(self.plugins, self.offline)
        return self._resume(given, launch) if self.resume else self._start(given, launch)

    def _start(self, given: Settings, launch: pool.Launch) -> Record:
        if self.source is None:
            raise InputError("ablate needs a study: a YAML file, or a name such as activation.")
        path = definition.locate(self.source)
        keys = self._study_keys()
        is_flat = kind_of(given.get("data.dataset")) in ("table", "vectors")
        if path == settings.CONFIGS / "studies" / "compare.yaml" and is_flat and not self.models:
            keys["arms"] = yaml_text.read_mapping(path)["arms"] | {
                n: {"model": n} for n in BASELINES
            }
        defined = definition.read(path, given, keys, self.offline)
        folder = StudyFolder.new(self.workdir, defined.name)
        plan, machine = study.make_plan(
            defined, self._command(path, given, folder), launch, self.jobs
        )
        shown = study.show_plan(plan, machine)
        return shown if self.dry_run else study.start(plan, folder, launch, machine)

    def _resume(self, given: Settings, launch: pool.Launch) -> Record:
        """Only what was said again has to agree: the rest is taken from the folder."""
        folder = StudyFolder.existing(requests.folder_to_resume(self.workdir))
        keys = self._study_keys()
        seeds, split = keys.pop("seeds", None), keys.pop("split", None)
        stored = definition.read(folder.path / "study.yaml", {}, {})
        asked = definition.read(folder.path / "study.yaml", given, keys)
        before, after = (settings.as_settings(one.arms[0].config) for one in (stored, asked))
        conflicts = [key for key in given if after.get(key) != before.get(key)]
        conflicts += [key for key in keys if asked.tree[key] != stored.tree.get(key)]
        if self.source and (path := definition.locate(self.source)).stem != "compare":
            again = definition.read(path, {}, {}).tree
            conflicts += [key for key in ("arms", "grid") if again.get(key) != stored.tree.get(key)]
        if conflicts:
            raise InputError(
                f"--resume goes on with the stored study, which differs in {', '.join(conflicts)}. "
                "Give only --resume and --workdir, or start a new study."
            )
        plan = Plan.model_validate(folder.plan())
        return study.resume(plan, folder, launch, seeds=seeds, jobs=self.jobs, split=split)

    def _study_keys(self) -> dict[str, Any]:
        """What the flags change in the study's file."""
        keys: dict[str, Any] = {"seeds": self.seeds, "folds": self.folds, "budget": self.budget}
        keys["split"] = self.split and requests.split_name(self.split)
        if self.repeat:
            key, _, values = self.repeat.partition("=")
            keys["repeat"] = {key: yaml_text.parse(f"[{values}]", "--repeat")}
        if self.models is not None:
            names = [settings.preset(model)["model.name"] for model in self.models]
            if len(set(names)) != len(names) or len(names) < 2:
                raise InputError("--models takes two or more different models, as in mlp,mixer.")
            keys["arms"] = {name: {"model": name} for name in names}
        return {key: value for key, value in keys.items() if value is not None}

    def _command(self, path: Path, given: Settings, folder: StudyFolder) -> list[str]:
        """A user's file may change, so its command names the folder's own copy of the study."""
        words = ["ablate", str(folder.path / "study.yaml")]
        if path.is_relative_to(settings.CONFIGS):
            words = ["compare"] if path.stem == "compare" else ["ablate", path.stem]
            flags = {
                "models": ",".join(self.models or ()),
                "folds": self.folds,
                "budget": self.budget,
                "repeat": self.repeat,
                "split": self.split,
            }
            words += [f"--{flag}={value}" for flag, value in flags.items() if value]
            words += [f"--set={key}={_text(value)}" for key, value in given.items()]
        return ["python", "run.py", *words, *(f"--plugin={file}" for file in self.plugins)]


def _text(value: Any) -> str:
    is_plain = isinstance(value, str) and re.fullmatch(r"[\w./-]+", value)
    return value if is_plain else json.dumps(value)
