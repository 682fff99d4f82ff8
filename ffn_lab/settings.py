"""From presets, files and flags to one `Config`, by way of flat `section.key` dictionaries."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from ffn_lab import yaml_text
from ffn_lab.config import Config
from ffn_lab.errors import InputError, suggestion
from ffn_lab.kinds import kind_of

Settings = dict[str, Any]

_PACKAGE = Path(__file__).parent
# A wheel holds configs/ inside the package, a checkout beside it.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_OPEN_ENDED = ("model.block_args", "plugins")
_COLUMN_NAMES = [
    f"data.{k}" for k in ("target", "ignore", "categorical", "missing", "group", "time")
]


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Settings:
    """`{"model": {"Width": 8}}` and `{"model.width": 8}` both give `{"model.width": 8}`."""
    flat: Settings = {}
    for name, value in tree.items():
        key = _spelling(prefix + name)
        if value is None and key in (*_SECTIONS, *_OPEN_ENDED):
            continue  # A heading with nothing under it.
        if key == "model" and isinstance(value, str):
            key = "model.name"
        if isinstance(value, Path):
            value = str(value)
        is_leaf = not isinstance(value, Mapping) or _split(key)[0] != key
        flat = joined(flat, {key: value} if is_leaf else flatten(value, key + "."))
    return flat


def joined(settings: Settings, more: Settings) -> Settings:
    if twice := settings.keys() & more.keys():
        raise InputError(f"{min(twice)} is given twice. Keep one.")
    return settings | more


def as_settings(config: Config) -> Settings:
    return flatten(config.model_dump(mode="json"))


def assignments(texts: Iterable[str]) -> Settings:
    """The settings in `--set KEY=VALUE` flags. The last value of a key wins."""
    settings: Settings = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not equals:
            raise InputError(f"--set {text} has no value. Write KEY=VALUE, as in model.width=64.")
        # A column may be named `#`, `007` or `size: mm`, which YAML would not leave alone.
        is_verbatim = _spelling(key) in _COLUMN_NAMES and not value.startswith(("[", '"', "'"))
        is_verbatim &= value.lower() not in ("", "null")
        settings |= flatten(
            {key: value if is_verbatim else yaml_text.parse(value, f"--set {text}")}
        )
    return settings


def read(path: Path) -> Settings:
    """The settings in a YAML file, with their keys checked."""
    tree = yaml_text.read_mapping(path)
    try:
        settings = flatten(tree)
        check_keys(settings)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return settings


def preset(name: object, dataset: object = None) -> Settings:
    """A model's settings, with what the folder for the kind of data changes in them."""
    presets = {path.stem: path for path in (CONFIGS / "models").glob("*.yaml")}
    known, kind = str(name).strip().lower(), kind_of(dataset)
    if known not in presets:
        raise InputError(f"There is no model named {name}. {suggestion(known, presets)}")
    chosen = read(presets[known]) | {"model.name": known}
    if (
        kind not in ("images", "colour") and known != "trees"
    ):  # A preset's own recipe was tuned on images.
        chosen = {key: value for key, value in chosen.items() if key.startswith("model.")}
    if kind == "text" and chosen.get("model.stem") == "patches":
        chosen["model.stem"] = "tokens"
    changes = CONFIGS / "models" / kind / f"{known}.yaml"
    return chosen | (read(changes) if changes.exists() else {})


def default_model(dataset: object) -> str:
    defaults = {"text": "transformer", "table": "residual", "vectors": "residual"}
    return defaults.get(kind_of(dataset), "mixer")


def recipe(dataset: object) -> Settings:
    """The defaults that follow from the kind of data."""
    path = CONFIGS / "recipes" / f"{kind_of(dataset)}.yaml"
    return read(path) if path.exists() else {}


def layered(*layers: Settings) -> Settings:
    """Later layers win, and one that gives epochs undoes an earlier number of steps."""
    merged: Settings = {}
    for layer in layers:
        if "train.epochs" in layer:
            merged |= {"train.steps": None, "train.min_steps": 0}
        merged |= layer
    return merged


def resolve(given: Settings) -> Config:
    """Defaults, then the preset that `model.name` names, then the given settings."""
    dataset = given.get("data.dataset")
    base = recipe(dataset) | preset(given.get("model.name", default_model(dataset)), dataset)
    return validate(base | layered(given) | {"model.name": base["model.name"]})


def replace(config: Config, changes: Settings) -> Config:
    return validate(as_settings(config) | changes)


def validate(settings: Settings) -> Config:
    check_keys(settings)
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        field, entry = _split(key)
        *parents, leaf = field.split(".") + ([entry] if entry else [])
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[leaf] = value
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        raise InputError(explain(error)) from None


def check_keys(settings: Settings) -> None:
    for key in settings:
        if key in (*_SECTIONS, *_OPEN_ENDED):
            raise InputError(f"{key} is a group of settings. Name one, as in {key}.NAME=VALUE.")
        if _split(key)[0] not in KEYS:
            same_name = [known for known in KEYS if known.split(".")[-1] == key.split(".")[-1]]
            hint = f"Did you mean {same_name[0]}?" if same_name else suggestion(key, KEYS)
            raise InputError(f"There is no setting {key}. {hint or 'See docs/settings.md.'}")


def explain(error: ValidationError) -> str:
    """The first of pydantic's complaints, in terms of the key that the user typed."""
    problem = error.errors()[0]
    cause = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "value_error" and isinstance(problem["input"], dict):
        return cause
    key = ".".join(part for part in problem["loc"][:2] if isinstance(part, str))
    cause = cause.removeprefix("Input ").replace("'", "")
    message = f"{key}={str(problem['input'])[:80]} is refused: it {cause[0].lower()}{cause[1:]}."
    if problem["type"] == "literal_error":
        options = problem["ctx"]["expected"].split("'")[1::2]
        if (hint := suggestion(str(problem["input"]), options)).startswith("Did"):
            return f"{message} {hint}"
    return message


def _split(key: str) -> tuple[str, str]:
    """`model.block_args.Rank` → (`model.block_args`, `Rank`); other keys have no second part."""
    for field in _OPEN_ENDED:
        if key.lower().startswith(field + "."):
            return field, key[len(field) + 1 :]
    return key, ""


def _spelling(key: str) -> str:
    field, entry = _split(key.strip())
    return f"{field}.{entry}" if entry else field.lower().replace("-", "_")


_SECTIONS = {
    name: type(field.default)
    for name, field in Config.model_fields.items()
    if isinstance(field.default, BaseModel)
}
KEYS = {name for name in Config.model_fields if name not in _SECTIONS} | {
    f"{name}.{key}" for name, section in _SECTIONS.items() for key in section.model_fields
}
