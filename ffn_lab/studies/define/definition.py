"""A study's file, checked whole and expanded into arms and contrasts. See docs/studies.md."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError

from ffn_lab.config import Config, precedence, settings, yaml_text
from ffn_lab.config.fields import NonNegative, Number, Positive, Section, Sizes, Word
from ffn_lab.config.kinds import TaskName, task_named
from ffn_lab.config.settings import Settings
from ffn_lab.errors import InputError, suggestion
from ffn_lab.pretrained import architectures
from ffn_lab.store import migrations
from ffn_lab.store.run import Metric, SplitName
from ffn_lab.store.study import LadderName, Round, Rung
from ffn_lab.studies.decide import rounds
from ffn_lab.studies.define.sizes import parsing
from ffn_lab.studies.define.sizes.parsing import Budget

MAX_ARMS, MAX_OVER_SIZES = 100, 200
# What the study of each task varies, beside the block.
_VARIED = {"facts": "data.train_examples", "smooth": "model.block_args.hidden"}
_VARIED["parity"] = "train.learning_rate"
MAX_SEEDS = 1000
DEFAULT_SEEDS = 5
# That of the RMSE is a share of the target's standard deviation.
DEFAULT_MARGIN = {"accuracy": 0.002, "loss": 0.01, "bits_per_byte": 0.005, "rmse": 0.002}

Grid = tuple[list[float], list[float]]  # Learning rates and weight decays.


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _seeds(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    text = str(value).strip().lower()
    return None if text == "none" else "auto" if text == "auto" else value


class Search(Section):
    learning_rates: Annotated[tuple[Positive, ...], BeforeValidator(_listed)] = ()
    weight_decays: Annotated[tuple[Positive, ...], BeforeValidator(_listed)] = ()


class Within(Section):
    within: str


class Against(Section):
    challenger: Annotated[tuple[str, ...], BeforeValidator(_listed), Field(min_length=1)]


class Options(Section):
    """The keys of a study's file, apart from the settings under `base`, `arms` and `grid`."""

    question: str = ""
    model: str | None = None
    seeds: Annotated[
        Literal["auto"] | Annotated[int, Field(ge=1, le=MAX_SEEDS)] | None, BeforeValidator(_seeds)
    ] = None
    max_seeds: Annotated[int, Number, Field(ge=2, le=MAX_SEEDS)] | None = None
    folds: Annotated[int, Number, Field(ge=2, le=100)] | None = None
    metric: Annotated[Metric, Word] | None = None
    split: Annotated[Literal["validation", "test", "train"], Word] | None = None
    margin: NonNegative | None = None
    budget: Annotated[str, BeforeValidator(lambda value: str(value or "none").lower())] = "none"
    contrasts: Annotated[Literal["first", "all", "previous"], Word] | Within | Against = "first"
    tune: Search | bool = True
    sizes: tuple[str, ...] = ()
    data_per_param: Annotated[
        tuple[Annotated[Positive, Field(le=1e6)], ...], Sizes, Field(max_length=MAX_ARMS)
    ] = ()
    ladder: Annotated[LadderName, Word] | None = None
    longer: Annotated[int, Number, Field(ge=2, le=100)] | None = None
    ranked: bool = False
    task: Annotated[TaskName, Word] | None = None


@dataclass(frozen=True)
class Arm:
    name: str
    factors: Settings  # Its place in the grid; `arm` is its name under `arms`.
    config: Config
    fixed: frozenset[str]  # The keys that the study or the user set.
    rung: Rung | None = None

    @property
    def line(self) -> str:
        return self.rung.line if self.rung else self.name


@dataclass(frozen=True)
class Study:
    name: str
    tree: dict[str, object]  # The file's content, with the user's changes merged in.
    options: Options
    arms: tuple[Arm, ...]
    contrasts: tuple[tuple[int, int], ...]  # (arm, baseline)
    budget: Budget | None
    repeats: int  # The arms are this many equal groups, each with its own budget and contrasts.
    written: dict[str, object] = field(default_factory=dict)  # The file's content, as it is.
    is_outline: bool = False  # Then it is planned without reading its text.

    @property
    def rounds(self) -> list[Round]:
        options = self.options
        seeds = options.seeds or (
            "auto" if options.max_seeds else 1 if options.folds else DEFAULT_SEEDS
        )
        return rounds.extended([], seeds, options.max_seeds, options.folds)

    @property
    def challengers(self) -> list[str]:
        contrasts = self.options.contrasts
        return list(contrasts.challenger) if isinstance(contrasts, Against) else []

    @property
    def smallest(self) -> tuple[Arm, ...]:
        """Each arm at the first of the sizes."""
        return self.arms[: len(self.arms) // self.repeats if self.options.sizes else None]

    @property
    def split(self) -> SplitName:
        """A fold is a trial's test split, and a screening has used up the validation split."""
        is_tested = self.options.folds or len(self.challengers) > 1
        return self.options.split or ("test" if is_tested else "validation")

    def grid(self, arm: Arm) -> Grid:
        """The values to search. A setting that the study or the user fixed is not searched."""
        tune, config = self.options.tune, arm.config
        search = tune if isinstance(tune, Search) else Search()
        rates, decays = search.learning_rates or config.usual_rates, search.weight_decays
        if tune is False or "train.learning_rate" in arm.fixed:
            rates = (config.train.learning_rate,)
        if not decays or not config.has_weight_decay or "train.weight_decay" in arm.fixed:
            decays = (config.train.weight_decay,)
        return sorted(set(rates)), sorted(set(decays))


def locate(study: str | Path) -> Path:
    shipped = {path.stem: path for path in (precedence.CONFIGS / "studies").glob("*.yaml")}
    path = Path(study).expanduser()
    if not path.is_file() and str(study).lower() in shipped:
        return shipped[str(study).lower()]
    if not path.is_file():
        raise InputError(
            f"{study} is neither a study nor a file. {suggestion(str(study), shipped)}"
        )
    return path


def read(path: Path, given: Settings, changes: Mapping[str, object]) -> Study:
    """The study in a file. `given` goes over its `base`, and `changes` over its other keys."""
    file = yaml_text.read_mapping(path)
    tree = {key.strip().lower(): value for key, value in file.items()}
    lines = {key.strip().lower(): line for key, line in file.lines.items() if key not in changes}
    if len(tree) < len(file):
        raise InputError(f"{path} gives one of its keys twice, in different letter cases.")
    return replace(_Reader(path, lines).study(tree | dict(changes), given), written=tree)


def from_tree(path: Path, tree: Mapping[str, object], given: Settings) -> Study:
    """The study that a plan stores."""
    return _Reader(path, {}).study(dict(tree), given)


@dataclass(frozen=True)
class _Reader:
    path: Path
    lines: dict[str, int]

    def refuse(self, line: int | None, cause: object) -> InputError:
        return InputError(f"{self.path}, line {line}: {cause}" if line else str(cause))

    def study(self, tree: dict[str, Any], given: Settings) -> Study:
        options = self.options(tree)
        written = tree.get("base")  # It may be a stored run's settings.
        written = migrations.of_settings(written) if isinstance(written, Mapping) else written
        base = self.flat(written, self.lines.get("base"))
        if options.model:
            base = {"model.name": options.model} | base
        base = precedence.layered(base, given)
        groups = [self.arms(tree, base, given, level) for level in self.repeats(tree)]
        pairs = self.contrasts(options, groups[0])
        is_plain = options.contrasts == "first" and not (
            options.data_per_param[1:] or options.longer
        )
        if options.ranked and not (options.ladder and is_plain and options.metric == "loss"):
            raise self.refuse(
                self.lines.get("ranked"),
                "a leaderboard needs a ladder, metric: loss, contrasts: first, and one length "
                "of training.",
            )
        if options.task:
            self.check_task(options.task, options, groups)
        if options.sizes or options.data_per_param or options.ladder or options.longer:
            groups = self.ladder(options, groups, given)
        arms = _with_one_head(tuple(itertools.chain(*groups)))
        if options.folds:
            arms = tuple(self.in_folds(arm, options.folds) for arm in arms)
        size = len(groups[0])
        contrasts = tuple((i + at, j + at) for at in range(0, len(arms), size) for i, j in pairs)
        is_too_many = len(arms) > MAX_ARMS and not (options.sizes or options.task)
        if is_too_many or len({arm.name for arm in arms}) < len(arms):
            raise InputError(f"repeat needs different values, and at most {MAX_ARMS} arms in all.")
        try:
            budget = None if options.sizes else parsing.parse_budget(options.budget)
        except InputError as error:
            raise self.refuse(self.lines.get("budget"), error) from None
        merged = {key: value for key, value in tree.items() if key != "model"} | {"base": base}
        return Study(self.path.stem, merged, options, arms, contrasts, budget, len(groups))

    def ladder(
        self, options: Options, groups: list[tuple[Arm, ...]], given: Settings
    ) -> list[tuple[Arm, ...]]:
        """The arms once more for each size."""
        if not options.sizes:
            key = next(k for k in ("data_per_param", "ladder", "longer") if getattr(options, k))
            raise self.refuse(self.lines.get(key), f"{key} needs sizes.")
        if len(groups) > 1:
            raise self.refuse(self.lines.get("repeat"), "a study has sizes or repeat, not both.")
        if options.data_per_param and given.keys() & {"train.steps", "train.epochs"}:
            raise InputError(
                "data_per_param sets the length of training. Leave out --steps and --epochs."
            )
        rungs = parsing.rungs(options.sizes, options.data_per_param, options.longer)
        if (count := len(rungs) * len(groups[0])) > MAX_OVER_SIZES:
            raise InputError(
                f"Over its sizes, this study has {count} arms, and the limit is {MAX_OVER_SIZES}."
            )
        return [
            tuple(
                replace(
                    arm,
                    name=f"{arm.name}, {rung.label}",
                    rung=rung.model_copy(update={"line": arm.name}),
                )
                for arm in groups[0]
            )
            for rung in rungs
        ]

    def check_task(self, task: TaskName, options: Options, groups: list[tuple[Arm, ...]]) -> None:
        metric = {"facts": "loss", "smooth": "rmse", "parity": "accuracy"}[task]
        is_plain = not (options.sizes or options.folds or groups[1:]) and options.budget == "none"
        for arm in groups[0]:
            fits = task_named(arm.config.data.dataset) == task and options.metric == metric
            if not (is_plain and fits and arm.factors.keys() == {"arm", _VARIED[task]}):
                raise InputError(
                    f"The study of this task needs task:{task} as its data, metric: {metric}, "
                    f"arms, and a grid of {_VARIED[task]}. Leave out any other data, and sizes, "
                    "folds, repeat and budget."
                )

    def in_folds(self, arm: Arm, folds: int) -> Arm:
        if arm.fixed & {"data.fold", "data.folds"}:
            raise self.refuse(
                self.lines.get("folds"), "folds sets data.folds and data.fold itself."
            )
        return replace(arm, config=settings.replace(arm.config, {"data.folds": folds}))

    def repeats(self, tree: dict[str, Any]) -> list[Settings]:
        repeat, line = tree.get("repeat"), self.lines.get("repeat")
        if repeat is None:
            return [{}]
        items = list(repeat.items()) if isinstance(repeat, Mapping) else []
        if (
            len(items) != 1
            or not isinstance(items[0][1], list)
            or not 0 < len(items[0][1]) <= MAX_ARMS
        ):
            raise self.refuse(line, "repeat takes one setting, as in {model.width: [32, 64]}.")
        key, values = items[0]
        return [self.flat({key: value}, line, {key: line or 0}) for value in values]

    def options(self, tree: dict[str, Any]) -> Options:
        known = [*Options.model_fields, "base", "arms", "grid", "repeat"]
        for key in tree:
            if key not in known:
                hint = "Settings go under base." if "." in key else suggestion(key, known)
                raise self.refuse(self.lines[key], f"a study has no key {key}. {hint}")
        chosen = {key: tree[key] for key in Options.model_fields if key in tree}
        try:
            if "sizes" in chosen:
                chosen["sizes"] = parsing.parse(chosen["sizes"], tree.get("budget"))
            return Options.model_validate(chosen)
        except InputError as error:
            raise self.refuse(self.lines.get("sizes"), error) from None
        except ValidationError as error:
            key = str(error.errors()[0]["loc"][0])
            forms = {
                "seeds": f"seeds={tree.get('seeds')} is refused: it should be auto, "
                f"or from 1 to {MAX_SEEDS}.",
                "contrasts": "contrasts is first, all, previous, {within: FACTOR} or "
                "{challenger: ARM}.",
                "data_per_param": "data_per_param takes positive numbers, as in 10 or 10,40.",
                "tune": "tune is false, or lists of positive learning_rates and weight_decays.",
            }
            raise self.refuse(
                self.lines.get(key), forms.get(key, settings.explain(error))
            ) from None

    def flat(self, node: Any, line: int | None, lines: dict[str, int] | None = None) -> Settings:
        if not isinstance(node, Mapping | None):
            raise self.refuse(line, "expected settings, such as {model.width: 64}.")
        flat: Settings = {}
        for key, value in (node or {}).items():
            try:
                entry = settings.flatten({key: value})
                settings.check_keys(entry)
                flat = settings.joined(flat, entry)
            except InputError as error:
                raise self.refuse((lines or getattr(node, "lines", {})).get(key), error) from None
        return flat

    def arms(
        self, tree: dict[str, Any], base: Settings, given: Settings, level: Settings
    ) -> tuple[Arm, ...]:
        listed, grid = tree.get("arms") or {}, tree.get("grid") or {}
        if not isinstance(listed, Mapping):
            raise self.refuse(self.lines["arms"], "arms takes one `name: {settings}` line per arm.")
        if not isinstance(grid, Mapping) or not all(
            isinstance(v, list) and v for v in grid.values()
        ):
            raise self.refuse(self.lines["grid"], "grid takes lines such as `model.depth: [2, 8]`.")
        count = max(1, len(listed)) * math.prod(map(len, grid.values()))
        most = MAX_OVER_SIZES if tree.get("task") else MAX_ARMS
        if not 2 <= count <= most:
            raise InputError(
                f"A study needs 2 to {most} arms, under arms or grid. This one has {count:,}."
            )
        arms: list[Arm] = []
        points = itertools.product(*grid.values())
        for (name, node), levels in itertools.product(listed.items() or [("", None)], points):
            line = getattr(listed, "lines", {}).get(name, self.lines.get("grid"))
            point = dict(zip(grid, levels, strict=True))
            factors = settings.joined(self.flat(point, None, getattr(grid, "lines", {})), level)
            changes = self.flat(node, line)
            if twice := changes.keys() & factors.keys():
                raise self.refuse(line, f"{min(twice)} is set by both this arm and the grid.")
            changes |= factors
            if varied := changes.keys() & given.keys():
                raise InputError(
                    f"The study varies {min(varied)}, so it cannot be set for all arms."
                )
            label = ", ".join(
                filter(None, [name.strip(), *itertools.starmap(_label, factors.items())])
            )
            if not label or len(label) > 100 or not label.isprintable():
                raise self.refuse(line, "an arm needs a name of 1 to 100 printable characters.")
            if label in [arm.name for arm in arms]:
                raise self.refuse(line, f"two arms are named {label}.")
            factors = ({"arm": name} if name else {}) | factors
            arms.append(
                Arm(
                    label,
                    factors,
                    self.config(label, base, changes, line),
                    frozenset(base | changes),
                )
            )
        return tuple(arms)

    def config(self, name: str, base: Settings, changes: Settings, line: int | None) -> Config:
        if shared := [
            key for key in changes if key == "seed" or key.startswith(("runtime.", "plugins."))
        ]:
            raise self.refuse(line, f"all arms share {shared[0]}. Move it under base.")
        try:
            chosen = architectures.with_origin(precedence.layered(base, changes))
            return precedence.resolve(chosen, in_study=True)
        except InputError as error:
            raise self.refuse(line, f"in the arm {name}: {error}") from None

    def contrasts(self, options: Options, arms: tuple[Arm, ...]) -> tuple[tuple[int, int], ...]:
        later, line = range(1, len(arms)), self.lines.get("contrasts")
        if isinstance(options.contrasts, Against):
            challengers, names = options.contrasts.challenger, [arm.name for arm in arms]
            for name in challengers:
                if name not in names:
                    raise self.refuse(line, f"no arm is named {name}. {suggestion(name, names)}")
            rivals = [j for j, name in enumerate(names) if name not in challengers]
            if len(rivals) + len(challengers) > len(names) or not rivals:
                raise self.refuse(line, "name each challenger once, and leave an arm as a rival.")
            if challengers[1:] and options.folds:
                raise self.refuse(line, "several challengers need a test split, and not folds.")
            return tuple((names.index(name), j) for name in challengers for j in rivals)
        if not isinstance(options.contrasts, Within):
            if options.contrasts == "all":
                return tuple((i, j) for i in later for j in range(i))
            return tuple((i, 0 if options.contrasts == "first" else i - 1) for i in later)
        factor = options.contrasts.within.lower()
        factor = "model.name" if factor == "model" else factor
        if factor not in arms[0].factors:
            raise self.refuse(
                line, f"{factor} is not a factor of the grid. {suggestion(factor, arms[0].factors)}"
            )
        levels = [arm.factors[factor] for arm in arms]
        pairs = tuple((i, levels.index(levels[i])) for i in later if levels.index(levels[i]) < i)
        if not pairs:
            raise self.refuse(
                line, f"no two arms share a value of {factor}, so none can be compared."
            )
        return pairs


def _with_one_head(arms: tuple[Arm, ...]) -> tuple[Arm, ...]:
    """Some presets start the head at zero. That is no architecture, so arms do not differ in it."""
    free = [arm for arm in arms if not arm.fixed & {"model.zero_head", "model.init_from"}]
    if len({arm.config.model.zero_head for arm in free}) < 2:
        return arms
    return tuple(
        replace(arm, config=settings.replace(arm.config, {"model.zero_head": False}))
        if arm in free
        else arm
        for arm in arms
    )


def _label(key: str, value: Any) -> str:
    text = str(value).lower() if isinstance(value, bool | None) else str(value)
    return text if key == "model.name" else f"{key.split('.')[-1]}={text}"
