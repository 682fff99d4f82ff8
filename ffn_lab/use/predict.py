"""A trained model's answers for new images, arrays or rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tensorflow as tf
from scipy.special import softmax

from ffn_lab.config import Config
from ffn_lab.config.kinds import is_arrays, is_table
from ffn_lab.data import arrays
from ffn_lab.data.images import files as image_files
from ffn_lab.data.images import folder as image_folder
from ffn_lab.errors import InputError
from ffn_lab.models import whole
from ffn_lab.runs.trained import Origin, load
from ffn_lab.store.answers import Classified, Estimated, Predictions
from ffn_lab.store.spec import DataSpec
from ffn_lab.system.console import warn
from ffn_lab.training import cluster


@dataclass(frozen=True)
class _Inputs:
    names: list[str]
    batches: Iterator[np.ndarray]


def predict(origin: Origin, config: Config, paths: Sequence[Path]) -> Predictions:
    cluster.start(config.runtime)
    trained = load(origin, config)
    spec, preprocess = trained.spec, whole.preprocessor(config, trained.spec)
    forward = tf.function(
        lambda x: trained.core(preprocess(x)),
        input_signature=[tf.TensorSpec((None, *spec.input_shape), spec.input_dtype)],
        autograph=False,
    )
    found = [_read(path, config, spec) for path in paths]
    names = [name for inputs in found for name in inputs.names]
    outputs = np.concatenate([forward(x) for inputs in found for x in inputs.batches]).astype(float)
    if not spec.classes:
        values = (outputs[:, 0] * spec.target_std + spec.target_mean).tolist()
        return Predictions(
            predictions=[Estimated(input=n, value=v) for n, v in zip(names, values, strict=True)]
        )
    classified = [
        Classified(
            input=name,
            name=spec.classes[int(row.argmax())],
            probabilities=dict(zip(spec.classes, row.tolist(), strict=True)),
        )
        for name, row in zip(names, softmax(outputs, 1), strict=True)
    ]
    return Predictions(predictions=classified)


def _read(path: Path, config: Config, spec: DataSpec) -> _Inputs:
    size = config.train.batch_size
    if bool(spec.columns) != is_table(path):
        what = (
            "a table (.csv, .tsv, .jsonl, .parquet, .xlsx)"
            if spec.columns
            else "images or .npz files"
        )
        raise InputError(f"The model reads {what}, unlike {path}.")
    if spec.columns:
        from ffn_lab.data.tables import source as table

        features, notes = table.features_for(path, config.data, spec)
        for note in (*notes, *features.unseen(spec.columns)):
            warn(f"{path}: {note}")
        x = features.matrix(spec)
        names = [f"{path}, {features.place(row)}" for row in range(len(x))]
    elif is_arrays(path):
        name, x = arrays.inputs_for(path, config.data, spec)
        names = [f"{path}, {name}[{row}]" for row in range(len(x))]
    else:
        return _images(path, spec, size)
    return _Inputs(names, (x[at : at + size] for at in range(0, len(x), size)))


def _images(path: Path, spec: DataSpec, size: int) -> _Inputs:
    shape = image_folder.shape_for(spec)
    files, others = image_files.under(path) if path.is_dir() else ([path], [])
    if not files:
        raise InputError(f"{path} holds no images.")
    for caution in image_files.skipped(others):
        warn(caution)
    batches = (
        image_files.read_all(files[at : at + size], shape, spec.tones)
        for at in range(0, len(files), size)
    )
    return _Inputs(list(map(str, files)), batches)
