"""The model that is saved: raw inputs, a float32 preprocessor, the core, and the target's units."""

from typing import Any

import keras

from ffn_lab.config import Config
from ffn_lab.layers.columns import ColumnStack
from ffn_lab.layers.inputs import Standardize
from ffn_lab.records.spec import MISSING, Column, DataSpec, key

# A table's numbers level off at this many deviations, so that one slip cannot swamp its row.
SOFT_LIMIT = 4.0


def preprocessor(config: Config, spec: DataSpec) -> keras.Layer:
    if spec.tokens:
        return keras.layers.Identity(name="preprocess")
    limits = [SOFT_LIMIT * (column.kind != "category") for column in spec.columns]
    return Standardize(
        spec.mean,
        spec.std,
        permute=config.data.permute_pixels,
        limits=() if config.model.is_linear else limits,
        name="preprocess",
    )


def model(core: keras.Model, config: Config, spec: DataSpec) -> keras.Model:
    """Raw inputs in; logits out, or a value in the target's units."""
    if spec.columns:
        inputs, x = _columns(config, spec)
    else:
        shape = (None,) if spec.tokens else spec.input_shape
        inputs = x = keras.Input(shape, dtype=spec.input_dtype, name="inputs")
    y = core(preprocessor(config, spec)(x))
    if not spec.classes:
        y = keras.layers.Rescaling(spec.target_std, spec.target_mean, name="units")(y)
    return keras.Model(inputs, y, name="ffn_lab")


def _columns(config: Config, spec: DataSpec) -> tuple[dict[str, Any], Any]:
    inputs, tensors, recodings = {}, [], []
    for number, (name, column) in enumerate(zip(spec.input_names, spec.columns, strict=True)):
        is_text = column.kind == "category"
        x = inputs[name] = keras.Input((), dtype="string" if is_text else "float32", name=name)
        codes = _spellings(column, config.data.missing)
        # The lookup gives 0 to an empty text and 1 to an unknown one.
        recodings.append([codes.pop(""), 0, *codes.values()] if is_text else [])
        if is_text:
            x = keras.layers.TextVectorization(
                standardize="lower", split=None, vocabulary=list(codes), name=f"{number}_lookup"
            )(x)
        tensors.append(x)
    return inputs, ColumnStack(recodings, name="columns")(tensors)


def _spellings(column: Column, markers: tuple[str, ...]) -> dict[str, int]:
    """Each level's code. TensorFlow lowers ASCII letters alone, so other capitals are listed."""
    codes = {level: code for code, level in enumerate(column.levels, 1)}
    codes |= dict.fromkeys((*MISSING, *map(key, markers)), codes.get("", 0))
    for level, code in list(codes.items()):
        for spelling in (level.upper(), level.title(), level.capitalize()):
            codes.setdefault(spelling.encode().lower().decode(), code)
    return codes
