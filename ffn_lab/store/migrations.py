"""Brings what an earlier release stored to today's format, as it is read.

No other module asks how old a file is. docs/formats.md says what each format added.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ffn_lab.config import id_names, settings
from ffn_lab.config.settings import Settings
from ffn_lab.errors import InputError
from ffn_lab.store.base import FORMAT, Json

# Settings had no format's number before format 5. Stored ones name every key, and so all of these.
_ALWAYS_STORED = {
    *("data.dataset", "data.data_dir", "data.image_size", "data.stream", "data.tokens"),
    *("data.train_examples", "data.label_noise", "data.permute_pixels", "data.augment"),
    *("data.shift", "data.flip", "data.erase", "data.mixup"),
}
_PLUGINS_BEFORE_FORMAT_6 = {"model.guess_roles": True, "model.keep_plugin_biases": True}


def read_settings(path: Path) -> Settings:
    """From a run's config.yaml, or from a file that a user wrote."""

    def upgraded(found: Settings) -> Mapping[str, object]:
        _check_format(found.pop("format", FORMAT), "It")
        return of_settings(found)

    return settings.read(path, upgraded)


def of_settings(found: Mapping[str, object]) -> Mapping[str, object]:
    """Those that a user wrote, and those of today's format, come back as they are."""
    if "data.keep_repeats" in found or not found.keys() >= _ALWAYS_STORED:
        return found
    upgraded = dict(found if "model.multiple_of" in found else _before_format_5(found))
    # Before format 6, the outer folders of images were always the classes.
    dataset = Path(str(found["data.dataset"]))
    if dataset.is_absolute() and dataset.is_dir() and not found.get("data.target"):
        upgraded["data.outer_classes"] = found.get("model.stem") != "tokens"
    if settings.validate(upgraded).model.plugin_parts:
        upgraded |= _PLUGINS_BEFORE_FORMAT_6
    return upgraded


def _before_format_5(found: Mapping[str, object]) -> Mapping[str, object]:
    upgraded = {**found, "model.multiple_of": 1}  # No hidden width was rounded.
    if upgraded.pop("data.legacy", True):
        # Before format 4, the first line was the header, and two digits meant a year near 2026.
        upgraded |= {"data.header": True, "data.last_year": 2075}
    # Before format 3, all of a held-out text was scored.
    return {"data.evaluation_bytes": None} | upgraded


def with_earlier_choices(found: Settings, data: Path | None) -> Settings:
    """Before format 6 the lab chose what the user now must, and data.json shows its choices.

    What it may have misread stays open: named ids, mixed units and letter case.
    """
    if "data.numeric" in found or not (data and (spec := _json(data))):
        return found
    name = str(found.get("data.dataset")).lower()
    if not (spec.get("columns") or name.endswith(".npz")):
        return found
    kinds: dict[str, list[str]] = {"number": [], "date": [], "category": []}
    for column in spec.get("columns", ()):
        is_index = column["name"] == "column 1" and found.get("data.header") is not False
        has_one_unit = column.get("notation", {}).get("unit", "") is not None
        if has_one_unit and not (is_index or id_names.names_an_id(column["name"])):
            kinds[column["kind"]].append(column["name"])
    named: Any = found.get("data.categorical", ())
    categorical = dict.fromkeys([*named, *kinds["category"]])
    return found | {
        "data.task": "classification" if spec["classes"] else "regression",
        "data.numeric": kinds["number"],
        "data.categorical": list(categorical),
        "data.case_sensitive": found.get("data.case_sensitive") or None,
        "data.sheet": "1" if name.endswith(".xlsx") else None,
        "data.year_first": found.get("data.year_first", False),
    }


def of_record(content: Json, path: Path) -> Json:
    """Most records have only gained fields that may be absent."""
    _check_format(content["format"], path)
    if path.name != "study.json" or content["format"] == FORMAT:
        return content
    plan = _plan(content, path.parent) if content["format"] < 6 else content
    if content["format"] < 7:  # A challenge had one block.
        plan = plan | {"challengers": [*filter(None, [plan.get("challenger")])]}
    return plan | {"format": FORMAT}


def of_checkpoint(header: Json, path: Path) -> Json:
    """Without the format's number."""
    _check_format(version := header.pop("format"), path)
    if version < 3:  # No auxiliary loss was logged.
        header["unlogged"] = [[*row, 0.0] for row in header["unlogged"]]
    return header


def _check_format(version: object, where: object) -> None:
    if version not in range(1, FORMAT + 1):
        raise InputError(f"{where} has format {version}, from a later FFN Lab. Upgrade to open it.")


def _plan(plan: Json, folder: Path) -> Json:
    rounds = plan.get("looks", plan.get("rounds"))
    if plan["format"] == 1:
        # All of the 5% went to the first seeds, and later ones got what a study keeps back today.
        rounds = [{"seeds": plan["first_seeds"], "alpha": 0.05}]
        if plan["seeds"] > plan["first_seeds"]:
            rounds.append({"seeds": plan["seeds"], "alpha": 0.008})
    for arm in plan["arms"]:
        found = dict(of_settings(settings.flatten(arm["config"])))
        data = next((folder / "trials" / arm["folder"]).glob("*/data.json"), None)
        arm["config"] = settings.validate(with_earlier_choices(found, data))
        arm |= _from_trials(folder / "trials" / arm["folder"])
    return plan | {"rounds": rounds, "published": _published(folder, rounds)}


def _from_trials(folder: Path) -> Json:
    """One seed chose an arm's learning rate. A plan of format 1 does not say what its data was."""
    found: Json = {}
    points, best, seeds = [], None, 0
    for path in sorted(folder.glob("*/data.json")):
        name = path.parent.name
        if name.startswith("lr"):  # It checked a winner, and `_published` has the outcome.
            continue
        config = settings.validate(read_settings(path.with_name("config.yaml")))
        point = config.train.learning_rate, config.train.weight_decay
        if not config.data.fold:
            found["data_fingerprint"] = _json(path)["fingerprint"]
        if not name.startswith("tune_"):
            best, seeds = point, seeds + (not config.data.fold)
        elif _json(path.with_name("summary.json")).get("status") in ("finished", "diverged"):
            points.append(point)
    if best:
        found["settled"] = {"points": sorted(points), "best": best, "seeds": seeds}
    return found


def _published(folder: Path, rounds: list[Json] | None) -> Json:
    """Before format 6, verdicts came from other trials than today's, so they are read as stored."""
    differences, rivals = {}, {}
    for path in (folder / "results.json", folder / "test" / "results.json"):
        try:
            results = _json(path)
        except ValueError:  # `report` writes it again.
            continue
        if results.get("status") == "finished":
            limits = {"rate": "seeds", "unchecked": None}
            differences[results["split"]] = [
                gap | {"limit": limits[gap["limit"]]} if gap.get("limit") in limits else gap
                for gap in results["differences"]
            ]
            rivals[results["split"]] = results.get("rivals", [])
    return {"rounds": len(rounds or ()), "differences": differences, "rivals": rivals}


def _json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else {}
