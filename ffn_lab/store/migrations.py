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
from ffn_lab.system.names import BUILT_IN, CATALOGUE

# Settings had no format's number before format 5. Stored ones name every key, and so all of these.
_ALWAYS_STORED = {
    *("data.dataset", "data.data_dir", "data.image_size", "data.stream", "data.tokens"),
    *("data.train_examples", "data.label_noise", "data.permute_pixels", "data.augment"),
    *("data.shift", "data.flip", "data.erase", "data.mixup"),
}
# Settings of formats 6 and 7, which were on before those.
_SWITCHES = ("guess_roles", "keep_plugin_biases")


def read_settings(path: Path) -> Settings:
    """From a run's config.yaml, or from a file that a user wrote."""

    def upgraded(found: Settings) -> Mapping[str, object]:
        _check_format(found.pop("format", FORMAT), "It")
        return of_settings(found)

    return settings.read(path, upgraded)


def of_settings(found: Mapping[str, object]) -> Mapping[str, object]:
    """Those that a user wrote, and those of today's format, come back as they are."""
    return _with_own_scale(_of_earlier_formats(found))


def _with_own_scale(found: Mapping[str, object]) -> Mapping[str, object]:
    """Before `model.residual` came, the lab offered a token mixer no `scale` and no `context`."""
    is_earlier = found.keys() >= _ALWAYS_STORED and "model.residual" not in found
    if not is_earlier or found.get("model.token_mixing", "none") in BUILT_IN["token_mixing"]:
        return found
    rules: Any = found.get(settings.EARLIER_RULES, ())
    return {**found, settings.EARLIER_RULES: [*rules, "own_scale"]}


def _of_earlier_formats(found: Mapping[str, object]) -> Mapping[str, object]:
    is_before_6 = "data.keep_repeats" not in found
    if not (found.keys() >= _ALWAYS_STORED and (is_before_6 or "model.guess_roles" in found)):
        return found
    upgraded = dict(found if "model.multiple_of" in found else _before_format_5(found))
    # Before format 6, the outer folders of images were always the classes.
    dataset = Path(str(found["data.dataset"]))
    if is_before_6 and dataset.is_absolute() and dataset.is_dir() and not found.get("data.target"):
        upgraded["data.outer_classes"] = found.get("model.stem") != "tokens"
    rules = [name for name in _SWITCHES if upgraded.pop(f"model.{name}", is_before_6)]
    model = settings.validate(upgraded).model
    has_files = any(key.startswith("plugins.") for key in found)
    rules = rules if model.plugin_parts else []
    # Before format 8, a plug-in could take the name moe, and have an argument `depth` of its own.
    rules += ["own_moe"] if has_files and "moe" in model.all_blocks else []
    if has_files or any(name not in CATALOGUE for _, name in model.plugin_parts):
        rules.append("own_depth")
    return upgraded | ({settings.EARLIER_RULES: rules} if rules else {})


def without_switches(tree: Any) -> Any:
    """A part of a stored study.yaml. The arms in its plan keep what those settings said."""
    if not isinstance(tree, Mapping):
        return tree
    kept = (key for key in tree if key.lower().removeprefix("model.") not in _SWITCHES)
    return {key: without_switches(tree[key]) for key in kept}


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
    if path.name != "study.json":
        return content
    if content["format"] < 8:
        content = _before_format_8(content, path.parent)
    else:
        for arm in (arm for arm in content["arms"] if "residual" not in arm["config"]["model"]):
            rules = _with_own_scale(settings.flatten(arm["config"])).get(settings.EARLIER_RULES, ())
            arm["config"]["model"]["earlier_rules"] = rules
    if content["format"] < 9:
        content = _before_format_9(content, path.parent)
    return content | {"format": FORMAT}


def of_results(stored: Json, anew: Json) -> Json:
    """What an earlier method found, with today's results for the fields that it did not have."""
    limits = {"rate": "seeds", "unchecked": None}

    def renamed(found: Json) -> Json:
        found |= {"limit": limits[found["limit"]]} if found.get("limit") in limits else {}
        if isinstance(longer := found.get("longer"), dict):
            found["conditions"] = [longer | {"name": "longer"}]
        return _with_condition(found)

    stored = json.loads(json.dumps(stored), object_hook=renamed)
    kept = ("status", "seeds", "seeds_added_later", "max_seeds", "differences", "rivals", "laws")
    found = anew | {key: stored[key] for key in (*kept, "command") if key in stored}
    found["arms"] = [ours | its for ours, its in zip(anew["arms"], stored["arms"], strict=True)]
    for each in found.get("challengers", ()):
        each["rivals"] = [r for r in found.get("rivals") or () if r["challenger"] == each["name"]]
    return found | {"decided": stored.get("decided", "as stored")}


def of_checkpoint(header: Json, path: Path) -> Json:
    """Without the format's number."""
    _check_format(version := header.pop("format"), path)
    if version < 3:  # No auxiliary loss was logged.
        header["unlogged"] = [[*row, 0.0] for row in header["unlogged"]]
    return header


def _check_format(version: object, where: object) -> None:
    if version not in range(1, FORMAT + 1):
        raise InputError(f"{where} has format {version}, from a later FFN Lab. Upgrade to open it.")


def _before_format_8(plan: Json, folder: Path) -> Json:
    version = plan["format"]
    rounds = plan.get("looks") or plan.get("rounds") or [{"seeds": plan["seeds"], "alpha": 0.03}]
    is_earlier, seeds = version < 6 or "published" in plan, []
    for arm in plan["arms"]:
        found = dict(of_settings(settings.flatten(arm["config"])))
        trials = folder / "trials" / arm["folder"]
        arm["config"] = settings.validate(
            with_earlier_choices(found, next(trials.glob("*/data.json"), None))
        )
        if is_earlier:
            seeds.append(_fix_learning_rate(arm, trials))
    if is_earlier:  # Today's method might go on where that one stopped.
        rounds = [each for each in rounds if each["seeds"] <= min(seeds, default=0)] or rounds[:1]
    if version < 7:  # A challenge had one block.
        plan["challengers"] = [*filter(None, [plan.get("challenger")])]
    return plan | {
        "rounds": rounds,
        "by_earlier_method": is_earlier,
        "why": "--why" in plan["command"],
    }


def _before_format_9(plan: Json, folder: Path) -> Json:
    """A challenge had a verdict at each size, and so had longer training."""
    rungs = [_with_condition(arm["rung"]) for arm in plan["arms"] if arm.get("rung")]
    if plan.get("by_earlier_method"):
        return plan | {"earlier_method": "one rate"}
    if not (rungs and (plan["challengers"] or rungs[-1].get("condition"))):
        return plan
    seeds = []
    for arm in plan["arms"]:
        ended = (folder / "trials" / arm["folder"]).glob("*seed_*/summary.json")
        names = (path.parent.name for path in ended)
        own = {name.rpartition("_")[2] for name in names if not name.startswith("screen_")}
        seeds += [len(own) // (plan.get("folds") or 1)] if own else []
    # Its arms stopped in different rounds, and today's method would ask for their missing seeds.
    rounds = [each for each in plan["rounds"] if each["seeds"] <= min(seeds, default=0)]
    return plan | {"earlier_method": "each size", "rounds": rounds or plan["rounds"][:1]}


def _with_condition(rung: Json) -> Json:
    rung |= {"condition": "longer"} if rung.get("times_longer", 1) > 1 else {}
    return rung


def _fix_learning_rate(arm: Json, trials: Path) -> int:
    """Before format 6, one seed chose it for all the others. It returns how many those are."""
    seeds = sorted(
        path.parent for start in ("", "fold_0_") for path in trials.glob(f"{start}seed_*/data.json")
    )
    if seeds:
        train = settings.validate(read_settings(seeds[0] / "config.yaml")).train
        arm |= {"learning_rates": [train.learning_rate], "weight_decays": [train.weight_decay]}
        arm["data_fingerprint"] = _json(seeds[0] / "data.json")["fingerprint"]  # Format 1 had none.
    return len(seeds)


def _json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else {}
