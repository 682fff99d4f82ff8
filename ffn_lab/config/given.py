"""From what a user gave to the `Config` of a new run, a resumed one or a trained model."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ffn_lab.config import precedence, settings
from ffn_lab.config.kinds import is_table
from ffn_lab.config.model import ModelConfig
from ffn_lab.config.schema import Config
from ffn_lab.config.settings import Settings
from ffn_lab.errors import InputError, suggestion
from ffn_lab.system import hub, names, plugins
from ffn_lab.system.console import warn

PathLike = str | Path
Changes = Mapping[str, object] | None  # Settings as a user gives them.
Plugins = Sequence[PathLike]
# Settings that do not change what a run computes, by the start of their keys.
FREE_ON_RESUME = ("runtime.", "train.checkpoint_", "train.keep_", "data.data_dir", "data.stream")
# Those that are values to a compiled step, or that it never sees.
_NOT_COMPILED = (
    *("seed", "probes.", "plugins.", "data.dataset", "runtime.device", "runtime.replicas"),
    *("train.learning_rate", "train.weight_decay", "train.warmup", "train.schedule"),
    *("train.cooldown", "train.epochs", "train.steps", "train.min_steps", "train.log_every"),
    *("train.evaluate_every", "train.evaluation", "train.select_by", "train.checkpoint_"),
    "train.keep_",
)
ON_THE_HUB = ("model.init_from", "model.pretrained", "data.tokens")  # These may be hf: names.
# How to read a file, which may be another one than the model was trained on.
_OF_THE_FILE = tuple(f"data.{k}" for k in ("dataset", "target", "missing", "decimal", "day_first"))
_OF_THE_FILE += ("data.text_field", "data.encoding", "data.evaluation_bytes")
_OF_THE_FILE += ("data.header", "data.year_first", "data.last_year", "data.sheet", "data.classes")


def compiled_settings(config: Config) -> str:
    """On data of one kind, runs that agree in these can share their compiled programs."""
    found = settings.as_settings(config).items()
    return repr({key: value for key, value in found if not key.startswith(_NOT_COMPILED)})


def new_config(given: Settings, plugin_files: Sequence[PathLike]) -> Config:
    config, preset = precedence.with_preset(given)
    for name in plugins.edited(config.plugins, plugin_files):
        warn(f"The plug-in {name} has changed since these settings were stored.")
    if not plugin_files:
        check_names(config.model)
    for key in () if config.model.init_from else sorted(config.model.unused):
        usual = preset.get(f"model.{key}", getattr(ModelConfig(), key))
        if getattr(config.model, key) != getattr(ModelConfig.model_validate({key: usual}), key):
            warn(f"model.{key} has no effect on this {config.model.name} model.")
    return config.model_copy(update={"plugins": plugins.hashes(plugin_files)})


def check_names(model: ModelConfig) -> None:
    """Refuse a part that is neither the lab's own nor one that a plug-in has registered so far."""
    for key, name in model.plugin_parts:
        if name not in names.known(key):
            hint = suggestion(name, names.known(key))
            raise InputError(
                f"There is no {names.WORDS[key]} named {name}, for model.{key}. {hint} "
                "Your own needs --plugin=FILE."
            )


def resumed_config(stored: Config, given: Settings, plugin_files: Sequence[PathLike]) -> Config:
    """The stored settings, with the given ones that are free to change. Others must agree."""
    plugins.edited(stored.plugins, plugin_files)
    before = settings.as_settings(stored)
    given = {key: value for key, value in given.items() if not key.startswith("plugins.")}
    if "train.epochs" in given and given.get("train.steps") is None:
        given |= {
            "train.steps": before["train.steps"],
            "train.min_steps": before["train.min_steps"],
        }
    after = settings.as_settings(settings.replace(stored, given))
    conflicts = [
        f"{key} is {before.get(key)} there, not {after[key]}"
        for key in given
        if not key.startswith(FREE_ON_RESUME) and not _same(key, before.get(key), after[key])
    ]
    if conflicts:
        raise InputError(
            f"--resume goes on with the stored settings, and {'; '.join(conflicts)}. "
            "Leave that out, or start a new run."
        )
    return settings.replace(
        stored, {k: v for k, v in given.items() if k.startswith(FREE_ON_RESUME)}
    )


def reopened_config(
    stored: Config, given: Settings, plugin_files: Sequence[PathLike], also_free: tuple[str, ...]
) -> Config:
    """The settings of a trained model, on this machine's devices."""
    plugins.edited(stored.plugins, plugin_files)
    free = (*FREE_ON_RESUME, *_OF_THE_FILE, "train.batch_size", "train.precision", *also_free)
    is_new = "data.dataset" in given
    if is_new and stored.model.window:
        given = {"data.encoding": None} | given  # The old file's would garble a new one in silence.
    elif is_new and is_table(given["data.dataset"]) != stored.data.is_table:
        what = "a" if stored.data.is_table else "no"
        raise InputError(f"The model reads {what} table, unlike {given['data.dataset']}.")
    if fixed := [key for key in given if not key.startswith(free)]:
        raise InputError(f"{fixed[0]} belongs to the trained model, and cannot be changed now.")
    anywhere: Settings = {"runtime.device": "auto", "runtime.replicas": None}
    config = settings.replace(stored, anywhere | given)
    is_open = config.train.precision == "auto"
    return settings.replace(config, {"train.precision": "float32"}) if is_open else config


def _same(key: str, stored: Any, given: Any) -> bool:
    """Whether a given value is one that was resolved to the stored one."""
    if given in (None, "auto") and stored is not None:
        return key in _FILLED_IN
    if key in ON_THE_HUB and str(stored).startswith(hub.PREFIX):
        return hub.stands_for(given, stored)
    if key in ("data.dataset", "data.tokens", "model.init_from"):
        path = os.path.realpath(os.path.expanduser(given))
        linked = os.path.join(os.path.realpath(os.path.dirname(given)), os.path.basename(given))
        return stored in (given, path, linked, given.lower().replace("-", "_"))
    if key == "model.patch" and stored:
        return stored in (given, given * len(stored))
    if key == "model.name":
        return bool(stored == given.lower())
    return bool(stored == given)


_FILLED_IN = (
    "data.dataset",
    "model.patch",
    "train.precision",
    "train.steps",
    "train.log_every",
    "train.evaluate_every",
)
