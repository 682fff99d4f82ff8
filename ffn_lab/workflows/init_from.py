"""Starts a new model from the weights of a trained one, for `--init_from`."""

import keras

from ffn_lab.errors import InputError
from ffn_lab.pretrained import architectures, weights
from ffn_lab.pretrained.repository import Repository
from ffn_lab.records.folders import RunFolder
from ffn_lab.records.spec import DataSpec, dimensions
from ffn_lab.workflows import trained


def input_statistics(origin: str, data: DataSpec, offline: bool) -> DataSpec:
    """The data as the model of `--init_from` expects it: standardised as its own inputs were."""
    if architectures.is_run(origin):
        theirs = trained.spec_of(RunFolder.existing(origin))
        shape, statistics = theirs.input_shape, {"mean": theirs.mean, "std": theirs.std}
    else:
        architecture = architectures.read(Repository(origin, offline))
        if architecture.kind != "timm_mixer":
            raise InputError(
                "--init_from takes a run or a Mixer. GPT-2 opens in inspect, evaluate and predict."
            )
        shape, statistics = architecture.input_shape, architecture.statistics
    if shape != data.input_shape:
        raise InputError(
            f"{origin} takes {dimensions(shape)} inputs, "
            f"and {data.name} has {dimensions(data.input_shape)}."
        )
    return data.model_copy(update=statistics)


def initialise(core: keras.Model, origin: str, spec: DataSpec, offline: bool) -> None:
    """Give a new model the weights of `--init_from`. Its head stays new, unless the classes are
    those of the run that it starts from."""
    if not architectures.is_run(origin):
        weights.fill_timm_mixer(core, Repository(origin, offline), with_head=False)
        return
    folder = RunFolder.existing(origin)
    source = trained.load(folder, folder.config())
    for ours, theirs in zip(core.layers, source.core.layers, strict=True):
        if ours.name != "head" or source.spec.classes == spec.classes:
            ours.set_weights(theirs.get_weights())
