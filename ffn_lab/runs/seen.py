"""What a run has been trained on, so that it is never scored on that."""

from pathlib import Path

import numpy as np

from ffn_lab.data import sources
from ffn_lab.data.text import tokenizers
from ffn_lab.errors import InputError
from ffn_lab.store.folders import RunFolder
from ffn_lab.store.spec import CHANGED_DATA
from ffn_lab.system import network
from ffn_lab.system.console import warn


def by(run: RunFolder, wanted: str = "") -> np.ndarray | None:
    """Sorted hashes. A run that has not stored them gets them from its data, if that is there.

    `wanted` names the data that the run is about to be scored on.
    """
    if (stored := run.trained_on()) is not None:
        return stored
    config, spec = run.config(), run.spec()
    if spec is None:
        return None
    name = str(config.data.dataset)
    is_wanted = Path(wanted).is_relative_to(name)
    try:
        with network.forbidden(not is_wanted):
            data, _ = sources.load(
                config.data,
                context=config.model.window,
                tokenizer=tokenizers.of_run(run, spec) if spec.tokens else None,
                known=spec,
            )
    except InputError:
        if wanted == name:
            raise
        data = None
    is_same = data is not None and data.spec.fingerprint == spec.fingerprint
    if is_same and wanted == name and spec.columns:
        # Read as the run's model reads it, a table would still have its ids among the inputs.
        is_same = sources.load(config.data)[0].spec.input_names == spec.input_names
    if data and is_same:
        return together(data.trained_on(), before(run))
    if is_wanted:
        raise InputError(
            f"{name} is not the data that the run was trained on: {CHANGED_DATA} The run has no "
            "record of its training examples, so give it new data, or train it again."
        )
    if data and not spec.tokens:  # It may have been trained on any of them.
        return together(data.trained_on(), data.validation.hashes, data.test.hashes, before(run))
    warn(
        f"{run.path} has no record of its training examples, and {name} cannot be read as it "
        "was. So the lab cannot tell whether this data repeats them."
    )
    return together(data.trained_on() if data else None, before(run))


def before(run: RunFolder) -> np.ndarray | None:
    """What the run that it started from had been trained on."""
    origin = run.config().model.init_from
    folder = RunFolder(Path(origin)) if origin else None
    return by(folder) if folder and folder.has_begun else None


def together(*hashes: np.ndarray | None) -> np.ndarray:
    found = [part for part in hashes if part is not None]
    return np.unique(np.concatenate([np.zeros(0, np.uint64), *found]))
