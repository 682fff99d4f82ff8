"""What `compare` and `ablate` were asked for, checked as far as it can be without the data."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ffn_lab.config import given, precedence, yaml_text
from ffn_lab.config.given import PathLike
from ffn_lab.config.settings import Settings
from ffn_lab.errors import InputError
from ffn_lab.records.folders import StudyFolder
from ffn_lab.records.run import split_name
from ffn_lab.studies import definition, search
from ffn_lab.studies.definition import Arm, Grid, Study
from ffn_lab.system import plugins, startup
from ffn_lab.system.console import warn

COMPARE = precedence.CONFIGS / "studies" / "compare.yaml"
MAX_JOBS = 64
MAX_TRIALS = 2000
_ON_TABLES = ("plain", "residual", "mixer", "linear", "trees")


@dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of `api.ablate`."""

    study: PathLike | None
    settings: Mapping[str, object] | None
    models: Sequence[str] | None
    config: PathLike | None
    seeds: int | str | None
    max_seeds: int | None
    reuse: PathLike | None
    folds: int | None
    budget: str | None
    repeat: str | None
    split: str | None
    dry_run: bool
    jobs: int | None
    workdir: PathLike | None
    plugins: Sequence[PathLike]
    resume: bool
    offline: bool

    def __post_init__(self) -> None:
        if self.jobs is not None and not 1 <= self.jobs <= MAX_JOBS:
            raise InputError(f"--jobs={self.jobs} is refused: it should be from 1 to {MAX_JOBS}.")
        if self.max_seeds is not None and str(self.seeds).lower() not in ("auto", "none"):
            raise InputError(
                "--max_seeds is the limit for --seeds=auto. Give that, or leave it out."
            )
        if len(startup.place_in_job()[1]) > 1:
            raise InputError("A study runs on one machine. Unset TF_CONFIG.")
        if self.resume and self.dry_run:
            raise InputError(
                "--dry_run plans a new study. `report DIR` shows what a stored one lacks."
            )

    @cached_property
    def given(self) -> Settings:
        return given.gather(None, self.config, self.settings)

    def new_study(self) -> Study:
        if self.study is None:
            raise InputError("ablate needs a study: a YAML file, or a name such as activation.")
        path, keys = definition.locate(self.study), self.study_keys()
        is_flat = precedence.kind_given(self.given) in ("table", "vectors")
        if path == COMPARE and is_flat and not self.models:
            keys["arms"] = {name: {"model": name} for name in _ON_TABLES}
        return self.checked(definition.read(path, self.given, keys, self.offline))

    def checked(self, study: Study) -> Study:
        """The study, with the plug-ins' hashes in each arm."""
        check_size(
            [study.grid(arm) for arm in study.arms],
            study.looks[-1].seeds * (study.options.folds or 1),
        )
        for name in plugins.changed(study.arms[0].config.plugins, self.plugins):
            warn(f"The plug-in {name} has changed since these settings were stored.")
        for arm in () if self.plugins else study.arms:
            try:
                given.check_names(arm.config.model)
            except InputError as error:
                raise InputError(f"In the arm {arm.name}: {error}") from None
        _warn_of_twins(study.arms)
        hashes = {"plugins": plugins.fingerprints(self.plugins)}
        arms = (replace(arm, config=arm.config.model_copy(update=hashes)) for arm in study.arms)
        return replace(study, arms=tuple(arms))

    def study_keys(self) -> dict[str, object]:
        """What the flags change in the study's file."""
        keys: dict[str, object] = {"seeds": self.seeds, "folds": self.folds, "budget": self.budget}
        keys["max_seeds"] = self.max_seeds
        if self.max_seeds is not None:
            keys["seeds"] = "auto"
        keys["split"] = self.split and split_name(self.split)
        if self.repeat:
            key, _, values = self.repeat.partition("=")
            keys["repeat"] = {key: yaml_text.parse(f"[{values}]", "--repeat")}
        if self.models is not None:
            names = [str(precedence.preset(model)["model.name"]) for model in self.models]
            if len(set(names)) != len(names) or len(names) < 2:
                raise InputError("--models takes two or more different models, as in mlp,mixer.")
            keys["arms"] = {name: {"model": name} for name in names}
        return {key: value for key, value in keys.items() if value is not None}

    def command(self, folder: StudyFolder) -> list[str]:
        """A user's file may change, so its command names the folder's own copy of the study."""
        path, words = definition.locate(self.study or ""), ["ablate", str(folder.definition)]
        if path.is_relative_to(precedence.CONFIGS):
            words = ["compare"] if path.stem == "compare" else ["ablate", path.stem]
            flags = {
                "models": ",".join(self.models or ()),
                "folds": self.folds,
                "budget": self.budget,
                "repeat": self.repeat,
                "split": self.split,
            }
            words += [f"--{flag}={value}" for flag, value in flags.items() if value]
            words += [f"--set={key}={_text(value)}" for key, value in self.given.items()]
        return ["python", "run.py", *words, *(f"--plugin={file}" for file in self.plugins)]


def _text(value: object) -> str:
    is_plain = isinstance(value, str) and re.fullmatch(r"[\w./-]+", value)
    return str(value) if is_plain else json.dumps(value)


def check_size(grids: Sequence[Grid], seeds: int) -> None:
    trials = sum(seeds + search.most_trials(*grid) for grid in grids)
    if trials > MAX_TRIALS:
        raise InputError(
            f"This study could take {trials:,} trials, and the limit is {MAX_TRIALS:,}. "
            "Use fewer arms, seeds or values to tune."
        )


def _warn_of_twins(arms: Sequence[Arm]) -> None:
    seen: dict[str, str] = {}
    for arm in arms:
        effective = arm.config.model_dump_json(
            exclude={"model": {"name", *arm.config.model.unused}}
        )
        if seen.setdefault(effective, arm.name) != arm.name:
            warn(f"The arms {seen[effective]} and {arm.name} differ in nothing that has an effect.")
