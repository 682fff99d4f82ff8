"""The flags of a study's command, checked as far as they can be without the data."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ffn_lab.config import Config, given, precedence, yaml_text
from ffn_lab.config.given import Changes, PathLike, Plugins
from ffn_lab.config.settings import Settings
from ffn_lab.errors import InputError
from ffn_lab.store.given import gather
from ffn_lab.store.run import split_name
from ffn_lab.store.study import Plan
from ffn_lab.studies import ladders, study_file
from ffn_lab.studies.decide import sweep
from ffn_lab.studies.spec import Grid, StudySpec
from ffn_lab.system import environment, plugins
from ffn_lab.system.console import warn

COMPARE = study_file.SHIPPED / "compare.yaml"
MAX_JOBS = 64
MAX_TRIALS = 10_000
_GROUPS = [*map(str, range(1, 129))]  # Each trial of a group holds an open file.
_ON_TABLES = ("plain", "residual", "mixer", "linear", "trees")


@dataclass(frozen=True, kw_only=True)
class Request:
    """The options of `ablate`, `compare` and `scale`, whose signatures are made of these."""

    study: PathLike | None = None
    settings: Changes = None
    models: str | Sequence[str] | None = None
    config: PathLike | None = None
    seeds: int | str | None = None
    max_seeds: int | None = None
    reuse: PathLike | None = None
    folds: int | None = None
    budget: str | None = None
    repeat: str | None = None
    sizes: str | Sequence[str | int] | None = None
    data_per_param: str | float | Sequence[float] | None = None
    split: str | None = None
    dry_run: bool = False
    jobs: int | None = None
    together: int | str = "auto"
    ray: str | None = None
    workdir: PathLike | None = None
    plugins: Plugins = ()
    resume: bool = False
    name: str = "ablate"  # Of the command.

    def __post_init__(self) -> None:
        most = MAX_JOBS if self.ray is None else MAX_TRIALS
        if self.jobs is not None and not 1 <= self.jobs <= most:
            raise InputError(f"--jobs={self.jobs} is refused: it should be from 1 to {most}.")
        if self.max_seeds is not None and str(self.seeds).lower() not in ("auto", "none"):
            raise InputError(
                "--max_seeds is the limit for --seeds=auto. Give that, or leave it out."
            )
        if len(environment.place_in_job()[1]) > 1:
            raise InputError(
                "A trial runs on one machine. Unset TF_CONFIG; --ray spreads a study over several."
            )
        if (word := str(self.together).strip().lower()) not in ("auto", *_GROUPS):
            raise InputError(
                f"--together={self.together} is refused: it should be auto, or from 1 to 128."
            )
        object.__setattr__(self, "together", word)
        plugins.hashes(self.plugins)  # A missing file needs no worker to refuse it.

    @cached_property
    def everything(self) -> Settings:
        return gather(self.settings, None, self.config)

    @cached_property
    def given(self) -> Settings:
        """Those that are for all arms."""
        return self.everything

    @property
    def file(self) -> Path | None:
        return None if self.study is None else study_file.locate(self.study)

    @property
    def settings_files(self) -> list[PathLike]:
        """Those that are entrants."""
        return []

    def spec(self) -> StudySpec:
        """Of a new study."""
        asked = self._asked()
        if asked.data_per_param and self.given.keys() & {"train.steps", "train.epochs"}:
            raise InputError(
                "data_per_param sets the length of training. Leave out --steps and --epochs."
            )
        return self.checked(ladders.of(asked).with_backbone())

    def _asked(self) -> StudySpec:
        if self.file is None:
            raise InputError(f"{self.name} needs a study: a YAML file, or a name such as gating.")
        changes = self.changes()
        if self.file == COMPARE and precedence.kind_given(self.given) in ("table", "vectors"):
            changes.setdefault("arms", {name: {"model": name} for name in _ON_TABLES})
        spec = study_file.read(self.file, changes)
        if self.name == "scale" and not spec.sizes:
            raise InputError("scale needs sizes, as in --sizes=params:50k,params:200k.")
        return spec

    def checked(self, spec: StudySpec) -> StudySpec:
        arms, seen = spec.models(), dict[str, str]()
        check_size([*map(spec.search, arms)], spec.rounds[-1].seeds, spec.folds)
        for name in plugins.edited(arms[0].config.plugins, self.plugins):
            warn(f"The plug-in {name} has changed since these settings were stored.")
        for arm in (arm for arm in arms if not (arm.rung and arm.place)):
            try:
                if not self.plugins:
                    given.check_names(arm.config.model)
            except InputError as error:
                raise InputError(f"In the arm {arm.name}: {error}") from None
            twin = seen.setdefault(_effect(arm.config), arm.name)
            if twin != arm.name and arm.entrant in spec.challengers and self.settings_files:
                raise InputError(f"The settings of {arm.entrant} change nothing in this model.")
            if twin != arm.name:
                warn(f"The arms {twin} and {arm.name} differ in nothing that has an effect.")
        return spec

    def changes(self) -> dict[str, object]:
        """The fields of the spec that the flags set."""
        names = ("seeds", "max_seeds", "folds", "budget", "sizes", "data_per_param")
        fields = {name: getattr(self, name) for name in names} | {"base": self.given}
        fields["split"] = self.split and split_name(self.split)
        if self.max_seeds is not None:
            fields["seeds"] = "auto"
        if self.repeat:
            key, _, values = self.repeat.partition("=")
            fields["repeat"] = {key: yaml_text.parse(f"[{values}]", "--repeat")}
        if (models := self.models) is not None:
            models = models.replace(",", " ").split() if isinstance(models, str) else models
            presets = [str(precedence.preset(model)["model.name"]) for model in models]
            if len(set(presets)) != len(presets) or len(presets) < 2:
                raise InputError("--models takes two or more different models, as in mlp,mixer.")
            fields["arms"] = {name: {"model": name} for name in presets}
        return {key: value for key, value in fields.items() if value is not None}

    def continues(self, plan: Plan) -> bool:
        """Whether it names the plan's blocks. Its other changes are compared as any study's are."""
        return True

    def command(self, plan: Plan, kept: Mapping[str, str]) -> list[str]:
        """To be run in the study's folder, which has `kept` its plug-ins and a user's study."""
        base = plan.definition.get("base")
        paths = {k: v for k, v in base.items() if _is_path(v)} if isinstance(base, dict) else {}
        words = [self.name, "study.yaml", *_as_flags({**paths})]
        if self.file and self.file.is_relative_to(precedence.CONFIGS):
            is_compare = self.file == COMPARE and self.name == "ablate"
            words = ["compare"] if is_compare else [self.name, self.file.stem]
            words += self.flags(self.given)
        return ["python", "run.py", *words, *(f"--plugin={place}" for place in kept.values())]

    def flags(self, given: Settings) -> list[str]:
        """Those that decide the trials, apart from the seeds and the plug-ins."""
        names = ("models", "folds", "budget", "repeat", "split", "sizes", "data_per_param")
        words = [
            f"--{name}={','.join(map(str, value)) if isinstance(value, list | tuple) else value}"
            for name in names
            if (value := getattr(self, name))
        ]
        return words + _as_flags(given)


def _effect(config: Config) -> str:
    return config.model_dump_json(exclude={"model": {"name", *config.model.unused}})


def _is_path(value: object) -> bool:
    path = os.path.expanduser(value) if isinstance(value, str) else ""
    return "/" in path and (os.path.isabs(path) or os.path.exists(path))


def _as_flags(given: Settings) -> list[str]:
    """A file or a folder goes by its name, since a colleague has it in another place."""
    named = {k: Path(str(v)).resolve().name if _is_path(v) else v for k, v in given.items()}
    return [f"--set={key}={_text(value)}" for key, value in named.items()]


def _text(value: object) -> str:
    is_plain = isinstance(value, str) and re.fullmatch(r"[\w./-]+", value)
    return str(value) if is_plain else json.dumps(value)


def check_size(grids: Sequence[Grid], seeds: int, folds: int | None) -> None:
    trials = (folds or 1) * sum(sweep.most_trials(*grid, seeds) for grid in grids)
    if trials > MAX_TRIALS:
        raise InputError(
            f"This study could take {trials:,} trials, and the limit is {MAX_TRIALS:,}. "
            "Use fewer arms, seeds, folds or values to tune."
        )
