"""A trained model as a TensorFlow SavedModel, which runs without the lab."""

from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from ffn_lab.config import Config
from ffn_lab.errors import TranslationError, first_line
from ffn_lab.runs.trained import Origin, load
from ffn_lab.store import files
from ffn_lab.store.answers import ArrayInput, ColumnInput, Export, Interface
from ffn_lab.store.spec import Column, DataSpec
from ffn_lab.training import cluster


def export(origin: Origin, config: Config, output: Path) -> Export:
    cluster.start(config.runtime)
    trained = load(origin, config)
    model, spec = trained.whole_model(), trained.spec
    signature = tf.nest.map_structure(
        lambda x: tf.TensorSpec(x.shape, x.dtype, x.name), model.input
    )

    def answers(inputs: Any) -> dict[str, tf.Tensor]:
        outputs = model(inputs)
        if not spec.classes:
            return {"value": outputs[:, 0]}
        names = tf.gather(tf.constant(spec.classes), tf.argmax(outputs, -1))
        return {"logits": outputs, "probabilities": tf.nn.softmax(outputs), "class": names}

    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serve", lambda inputs: model(inputs), [signature])
    archive.add_endpoint("predict", answers, [signature])
    interface = _interface(spec, signature, bool(config.data.case_sensitive))
    with files.new_folder(output) as folder:
        try:
            archive.write_out(str(folder), verbose=False)
        except TranslationError as error:  # Keras and AutoGraph have wrapped its message.
            cause = first_line(error).removeprefix("TranslationError: ")
            raise TranslationError(f"{cause}.") from error
        except tf.errors.OpError as error:
            raise OSError(error.message) from error
        (folder / "interface.json").write_text(files.to_json(interface.as_json()) + "\n")
        if trained.tokenizer and trained.tokenizer.definition:
            (folder / "tokenizer.json").write_text(trained.tokenizer.definition, "utf-8")
    return Export(output=str(output), **dict(interface))


def _interface(spec: DataSpec, signature: Any, case_sensitive: bool) -> Interface:
    columns = [
        ColumnInput(
            name=name,
            column=column.name,
            kind=column.kind,
            dtype=signature[name].dtype.name,
            values=_values(column, case_sensitive),
        )
        for name, column in zip(spec.input_names, spec.columns, strict=True)
    ]
    shape = [None, *spec.input_shape]
    whole = [] if columns else [ArrayInput(shape=shape, dtype=signature.dtype.name)]
    return Interface(inputs=columns or whole, target=spec.target, classes=list(spec.classes))


def _values(column: Column, case_sensitive: bool) -> str:
    if column.kind == "category":
        case = "training's" if case_sensitive else "any"
        return f"text without spaces around it, in {case} letter case; empty if missing"
    if column.kind == "date":
        return "days since 1970-01-01 UTC; NaN if missing"
    unit = column.notation.unit if column.notation else None
    what = f"a number in {unit}" if unit else "a number"
    if unit == "%":
        what = "a fraction, as 0.12 for 12%"
    return f"{what}; NaN if missing"
