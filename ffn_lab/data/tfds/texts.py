"""The texts in a data set of TensorFlow Datasets."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from ffn_lab.errors import InputError


def fields(builder: Any) -> list[str]:
    features = builder.info.features
    names = list(features) if isinstance(features, tfds.features.FeaturesDict) else []
    tensors = [name for name in names if isinstance(features[name], tfds.features.Tensor)]
    return [
        n
        for n in tensors
        if features[n].np_dtype in (np.str_, np.object_) and not features[n].shape
    ]


def rows(builder: Any, field: str, splits: Sequence[str]) -> Iterator[bytes]:
    for split in splits:
        if split not in builder.info.splits:
            raise InputError(f"{builder.name} has no split named {split}.")
        if builder.info.file_format in (None, tfds.core.FileFormat.TFRECORD):
            in_order = tfds.ReadConfig(try_autocache=False, interleave_cycle_length=1)
            found = builder.as_dataset(split, read_config=in_order).as_numpy_iterator()
        else:
            found = builder.as_data_source(split)
        yield from (row[field] for row in found)
