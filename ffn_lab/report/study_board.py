"""A study in TensorBoard: the HParams table, and each arm's mean and spread over seeds."""

import re
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto import tensor_pb2, types_pb2
from tensorboard.plugins.custom_scalar import layout_pb2
from tensorboard.plugins.hparams import api_pb2, plugin_data_pb2

from ffn_lab.records import Record
from ffn_lab.report import study_text
from ffn_lab.report.events import EventLog, Value, metadata

_SPLITS = ("train", "validation")


def write(folder: Path, results: Record) -> None:
    """All of it follows from the results, so what an earlier report wrote is replaced."""
    for name in ("arms", "hparams"):
        shutil.rmtree(folder / name, ignore_errors=True)
    _layout(EventLog(folder / "arms"), results["metric"])
    tag = f"{results['split']}_{results['metric']}"
    for index, arm in enumerate(results["arms"]):
        name = f"{index + 1:02}_{re.sub('[^A-Za-z0-9]+', '_', arm['name']).strip('_')[:40]}"
        _bands(EventLog(folder / "arms" / name), arm, results["metric"])
        own = {key: values[index] for key, values in results["differing_settings"].items()}
        for trial in arm["trials"]:
            hparams = {"arm": arm["name"], "seed": trial["seed"]} | own
            hparams["train.learning_rate"] = trial["learning_rate"]
            session = f"{name}/seed_{trial['seed']}"
            log = EventLog(folder / "hparams" / session)
            _session(log, session, hparams, results["differing_settings"])
            value = np.nan if trial["value"] is None else trial["value"]
            log.scalars({tag: value, "params": arm["params"]}, 0)


def _bands(log: EventLog, arm: Record, metric: str) -> None:
    for split in _SPLITS:
        curves = arm["curves"][split]
        for step, seeds in zip(curves["steps"], np.array(curves["values"], float).T, strict=True):
            summary = {"mean": seeds.mean(), "lowest": seeds.min(), "highest": seeds.max()}
            log.scalars({f"{split}_{metric}_over_seeds/{k}": v for k, v in summary.items()}, step)


def _layout(log: EventLog, metric: str) -> None:
    """The Custom Scalars tab: each mean inside its band."""
    charts = []
    for split in _SPLITS:
        tag = f"{split}_{metric}_over_seeds"
        series = {"value": f"{tag}/mean", "lower": f"{tag}/lowest", "upper": f"{tag}/highest"}
        charts.append({"title": f"{split} {metric}", "margin": {"series": [series]}})
    layout = layout_pb2.Layout(category=[{"title": "Mean and range over seeds", "chart": charts}])
    tensor = tensor_pb2.TensorProto(
        dtype=types_pb2.DT_STRING, string_val=[layout.SerializeToString()]
    )
    log.write(
        [Value(tag="custom_scalars__config__", tensor=tensor, metadata=metadata("custom_scalars"))]
    )


def _session(log: EventLog, name: str, hparams: Record, columns: dict[str, list[Any]]) -> None:
    """TensorBoard takes the table's columns from these values and the scalars beside them."""
    start = plugin_data_pb2.SessionStartInfo(group_name=name)
    for key, value in hparams.items():
        if all(type(other) in (int, float) for other in columns.get(key, [value])):
            start.hparams[key].number_value = value
        else:
            start.hparams[key].string_value = study_text.setting(value)
    end = plugin_data_pb2.SessionEndInfo(status=api_pb2.STATUS_SUCCESS)
    for kind, info in (("session_start_info", start), ("session_end_info", end)):
        content = plugin_data_pb2.HParamsPluginData(**{kind: info}).SerializeToString()
        null = tensor_pb2.TensorProto(dtype=types_pb2.DT_FLOAT, float_val=[0])
        log.write(
            [Value(tag=f"_hparams_/{kind}", tensor=null, metadata=metadata("hparams", content))]
        )
