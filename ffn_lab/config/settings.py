"""Settings as flat `section.key` dictionaries, and the way from them to a `Config` and back."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, JsonValue, ValidationError
from pydantic_core import to_jsonable_python

from ffn_lab.config import yaml_text
from ffn_lab.config.schema import Config
from ffn_lab.errors import InputError, suggestion

Settings = dict[str, object]  # As they were typed: only `validate` checks the values.

EARLIER_RULES = "model.earlier_rules"
_OPEN_ENDED = ("model.block_args", "plugins")
_COLUMN_NAMES = [
    f"data.{k}"
    for k in (
        "target",
        "ignore",
        "categorical",
        "missing",
        "not_missing",
        "group",
        "time",
        "text_field",
    )
]


def flatten(tree: Mapping[str, object], prefix: str = "") -> Settings:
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
        if isinstance(value, Mapping) and _split(key)[0] == key:
            flat = joined(flat, flatten(value, key + "."))
        else:
            flat = joined(flat, {key: value})
    return flat


def joined(settings: Settings, more: Settings) -> Settings:
    if twice := settings.keys() & more.keys():
        raise InputError(f"{min(twice)} is given twice. Keep one.")
    return settings | more


def as_settings(config: Config) -> Settings:
    return flatten(config.model_dump(mode="json"))


def as_json(settings: Mapping[str, object]) -> dict[str, JsonValue]:
    """With lists for tuples, and so on."""
    return dict(to_jsonable_python(settings))


def as_yaml(config: Config) -> str:
    return yaml_text.dump(config.model_dump(mode="json"))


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


def read(path: Path, upgraded: Callable[[Settings], Mapping[str, object]] = dict) -> Settings:
    """The settings in a YAML file, with their keys checked."""
    tree = yaml_text.read_mapping(path)
    try:
        settings = dict(upgraded(flatten(tree)))
        check_keys(settings, may_be_stored=True)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return settings


def replace(config: Config, changes: Settings) -> Config:
    return validate(as_settings(config) | changes)


def validate(settings: Settings) -> Config:
    check_keys(settings, may_be_stored=True)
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


def check_keys(settings: Settings, *, may_be_stored: bool = False) -> None:
    for key in settings:
        if key in (*_SECTIONS, *_OPEN_ENDED):
            raise InputError(f"{key} is a group of settings. Name one, as in {key}.NAME=VALUE.")
        if _split(key)[0] not in KEYS and not (may_be_stored and key == EARLIER_RULES):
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
} - {EARLIER_RULES}
