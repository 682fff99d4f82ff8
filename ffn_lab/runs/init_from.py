"""Starts a new model from the weights of a trained one, for `--init_from`."""

from pathlib import Path

import keras
import numpy as np

from ffn_lab.config import Config
from ffn_lab.errors import InputError
from ffn_lab.models import cost
from ffn_lab.pretrained import architectures, weights
from ffn_lab.pretrained.repository import Repository
from ffn_lab.runs import memory, trained
from ffn_lab.runs.trained import Origin
from ffn_lab.store.folders import RunFolder
from ffn_lab.store.spec import DataSpec, dimensions


def origin_of(config: Config) -> Origin | None:
    if not (source := config.model.init_from):
        return None
    if architectures.is_run(source):
        return RunFolder(Path(source).expanduser())
    return Repository(source)


def check_source(origin: Origin, config: Config) -> None:
    """What can be refused before a text is tokenized."""
    memory.check_weights_fit(
        cost.measure(config.model, trained.outline(origin, config)), memory.COPIES_TO_SCORE
    )


def input_statistics(origin: Origin, config: Config, data: DataSpec) -> DataSpec:
    """The data as the model of `--init_from` expects it: standardised as its own inputs were."""
    if data.tokens:
        return data
    theirs = trained.outline(origin, config)
    if bool(theirs.columns) != bool(data.columns):
        what = "a" if theirs.columns else "no"
        raise InputError(f"{config.model.init_from} reads {what} table, unlike {data.name}.")
    if theirs.columns:  # The table was read in that model's terms.
        return data
    if theirs.input_shape != data.input_shape:
        raise InputError(
            f"{config.model.init_from} takes {dimensions(theirs.input_shape)} inputs, "
            f"and {data.name} has {dimensions(data.input_shape)}."
        )
    # Each mean is that of what remains once its own data's offset is taken off.
    shift = np.subtract(theirs.offsets or 0, data.offsets or 0)
    return data.model_copy(
        update={"mean": tuple(np.add(theirs.mean, shift).tolist()), "std": theirs.std}
    )


def keeps_head(origin: Origin, spec: DataSpec) -> bool:
    """A language model does, and so does a run whose classes are those of the new data."""
    if isinstance(origin, Repository):
        return bool(spec.tokens)
    return trained.spec_of(origin).classes == spec.classes


def initialise(core: keras.Model, origin: Origin, spec: DataSpec) -> None:
    """Give a new model the weights of `--init_from`."""
    with_head = keeps_head(origin, spec)
    if isinstance(origin, Repository):
        weights.fill(core, origin, with_head)
        return
    source = trained.load(origin, origin.config())
    for ours, theirs in zip(core.layers, source.core.layers, strict=True):
        if ours.name != "head" or with_head:
            ours.set_weights(theirs.get_weights())


def check_head_is_trained(origin: Origin, config: Config, spec: DataSpec) -> None:
    only = config.train.only
    if only and "head" not in only and not keeps_head(origin, spec):
        raise InputError("The model gets a new head for these classes. Add head to train.only.")
