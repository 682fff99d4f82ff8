"""Fills in the settings that depend on the data or the device, once both are known."""

import math
import os

from ffn_lab.config import Config, settings
from ffn_lab.config.schema import TrainConfig
from ffn_lab.data.dataset import Dataset
from ffn_lab.errors import InputError
from ffn_lab.models import builder
from ffn_lab.store.spec import dimensions

EVALUATIONS, FEWER_EVALUATIONS = 10, 4


def steps_on(data: Dataset, train: TrainConfig) -> int:
    by_epochs = math.ceil(train.epochs * data.epoch / train.examples_per_step)
    return train.steps or max(by_epochs, train.min_steps)


def with_data(config: Config, data: Dataset, dataset_name: str, precision: str) -> Config:
    """The settings with everything that was left open filled in. `precision` is the device's."""
    train = config.train
    if train.select_by not in ("auto", *data.spec.metrics):
        raise InputError(f"This data has no {train.select_by}. Use {data.spec.metric} or loss.")
    if train.select_by == "bits_per_byte" and data.bytes_a_token is None:
        raise InputError(
            "This tokenizer loses some of the text, so there are no bits per byte. Set "
            "train.select_by=loss."
        )
    steps = steps_on(data, train)
    # Scoring an example takes a third as long as training on it.
    is_costly = EVALUATIONS * len(data.validation) > steps * train.examples_per_step / 2
    evaluations = FEWER_EVALUATIONS if is_costly and train.evaluation == "full" else EVALUATIONS
    filled: settings.Settings = {
        "data.dataset": dataset_name,
        "train.steps": steps,
        "train.log_every": train.log_every or max(1, min(50, steps // 20)),
        "train.evaluate_every": train.evaluate_every or math.ceil(steps / evaluations),
        "train.precision": precision if train.precision == "auto" else train.precision,
    }
    if config.data.data_dir:
        filled["data.data_dir"] = os.path.abspath(os.path.expanduser(config.data.data_dir))
    if config.data.tokens.lower().endswith(".json"):
        filled["data.tokens"] = os.path.realpath(os.path.expanduser(config.data.tokens))
    if (origin := config.model.init_from) and os.path.exists(os.path.expanduser(origin)):
        filled["model.init_from"] = os.path.realpath(os.path.expanduser(origin))
    if config.model.stem == "patches" and not data.spec.columns:
        filled["model.patch"] = builder.patch_size(config.model, data.spec)
    sizes = data.spec.input_shape[:-1]
    spatial = [key for key in ("shift", "flip", "erase") if getattr(config.data, key)]
    spatial = spatial if config.data.augment else []
    if config.data.permute_pixels:
        spatial.append("permute_pixels")
    if spatial and not sizes:
        raise InputError(f"data.{spatial[0]} does not apply to vectors. Leave it out.")
    if config.data.augment and sizes and config.data.shift >= min(sizes):
        raise InputError(
            f"data.shift={config.data.shift} would move the {dimensions(sizes)} examples of "
            f"{data.spec.name} out of view. Use less than {min(sizes)}."
        )
    return settings.replace(config, filled)
