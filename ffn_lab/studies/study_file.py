"""A study's YAML file, read into a spec. A refusal names the line."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import JsonValue

from ffn_lab.config import precedence, settings, yaml_text
from ffn_lab.errors import InputError, suggestion
from ffn_lab.store import migrations
from ffn_lab.studies.spec import SpecError, StudySpec, flat

SHIPPED = precedence.CONFIGS / "studies"
_KEYS = ["model", *(key for key, field in StudySpec.model_fields.items() if not field.exclude)]


def locate(study: str | Path) -> Path:
    shipped, path = {path.stem: path for path in SHIPPED.glob("*.yaml")}, Path(study).expanduser()
    if not (path.is_file() or str(study).lower() in shipped):
        raise InputError(
            f"{study} is neither a study nor a file. {suggestion(str(study), shipped)}"
        )
    return path if path.is_file() else shipped[str(study).lower()]


def content(path: Path) -> dict[str, JsonValue]:
    """As it is written, to tell later what has been edited."""
    return settings.as_json(_by_key(yaml_text.read_mapping(path), path))


def read(path: Path, changes: Mapping[str, object], *, is_stored: bool = False) -> StudySpec:
    """The flags' `changes` take the place of its keys, but those under `base` go over its own."""
    file = node = yaml_text.read_mapping(path)
    tree = _by_key(file, path)
    try:
        return parsed(path.stem, tree, changes, is_stored=is_stored)
    except SpecError as error:
        line = None
        if error.where[0] == "base" or error.where[0] not in changes:
            for wanted in error.where:
                keys = getattr(node, "lines", {})
                if key := next((k for k in keys if wanted in (k, k.strip().lower())), None):
                    line, node = keys[key], node[key]  # type: ignore[assignment]
        raise InputError(f"{path}, line {line}: {error}" if line else str(error)) from None


def parsed(
    name: str, tree: Mapping[str, Any], changes: Mapping[str, Any], *, is_stored: bool
) -> StudySpec:
    if unknown := [key for key in tree if key not in _KEYS]:
        hint = "Settings go under base." if "." in unknown[0] else suggestion(unknown[0], _KEYS)
        raise SpecError(f"a study has no key {unknown[0]}. {hint}", unknown[0])
    fields = {key: value for key, value in {**tree, **changes}.items() if value is not None}
    base, arms, given = tree.get("base"), fields.get("arms", {}), changes.get("base", {})
    if not isinstance(arms, Mapping):
        raise SpecError("arms takes one `name: {settings}` line per arm.", "arms")
    if isinstance(base, Mapping):  # It may be a stored run's settings.
        base = migrations.of_settings(base)
    if is_stored:
        base, arms = migrations.without_switches(base), migrations.without_switches(arms)
    preset = {"model.name": fields.pop("model")} if "model" in fields else {}
    fields["base"] = precedence.layered(preset | flat(base, "base", may_be_stored=True), given)
    fields["arms"] = {label: flat(own, "arms", label) for label, own in arms.items()}
    spec = StudySpec.of(fields | {"name": name})
    spec.models()
    for entrant in spec.entrants():
        if varied := (entrant.settings | flat(spec.repeat)).keys() & given.keys():
            raise InputError(f"The study varies {min(varied)}, so it cannot be set for all arms.")
    return spec


def _by_key(file: yaml_text.Mapping, path: Path) -> dict[str, object]:
    tree = {key.strip().lower(): value for key, value in file.items()}
    if len(tree) < len(file):
        raise InputError(f"{path} gives one of its keys twice, in different letter cases.")
    return tree
