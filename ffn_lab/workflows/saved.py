"""Opens the model of a saved run."""

import zipfile

import keras

from ffn_lab.config import Config
from ffn_lab.console import warn
from ffn_lab.data.rows import Dataset
from ffn_lab.errors import InputError, first_line
from ffn_lab.models import builder
from ffn_lab.records import RunFolder
from ffn_lab.spec import DataSpec, dimensions
from ffn_lab.training import checkpoints, state


def load_core(folder: RunFolder, config: Config, data: Dataset) -> tuple[keras.Model, DataSpec]:
    """The run's best model so far, and the description of the data that it was trained on.

    The model is built from the settings and given its weights, so no stored file names any code.
    """
    spec = folder.spec()
    if spec is None:
        raise InputError(f"{folder.path} has no data.json, so its run never started.")
    if (spec.input_shape, len(spec.classes)) != (data.spec.input_shape, len(data.spec.classes)):
        raise InputError(
            f"The run takes {dimensions(spec.input_shape)} inputs of {len(spec.classes)} classes; "
            f"{data.spec.name} has {dimensions(data.spec.input_shape)} of {len(data.spec.classes)}."
        )
    if data.spec.name == spec.name and data.spec.fingerprint != spec.fingerprint:
        warn(
            f"This copy of {spec.name} differs from the one that the run was trained on, so its "
            "validation split may hold examples that the run has seen."
        )
    core = builder.build_core(config.model, spec)
    try:
        if folder.model.exists():
            builder.with_preprocessor(core, config, spec).load_weights(folder.model)
        elif checkpoint := checkpoints.newest(folder.checkpoints):
            warn(
                f"The run is unfinished. Using its checkpoint of step {checkpoint.position.step:,}."
            )
            state.load_weights(core, checkpoint.best_weights or checkpoint.weights)
        else:
            raise InputError(f"{folder.path} holds no weights: its run ended before it saved any.")
    except (OSError, ValueError, KeyError, zipfile.BadZipFile) as error:
        raise InputError(
            f"The weights in {folder.path} are damaged, or do not fit its config.yaml: "
            f"{first_line(error)}."
        ) from error
    return core, spec
