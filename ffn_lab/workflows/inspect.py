"""What each block of a saved run does, as a page and as JSON."""

import numpy as np
from scipy.special import softmax

from ffn_lab import records
from ffn_lab.config import Config
from ffn_lab.data import sources, splits
from ffn_lab.errors import InputError
from ffn_lab.models import cost
from ffn_lab.probes import analysis, health, measures, weights
from ffn_lab.probes.taps import Anatomy
from ffn_lab.records import Record, RunFolder
from ffn_lab.report import inspect_page
from ffn_lab.training import cluster, monitor
from ffn_lab.workflows import saved

_FIT_EXAMPLES, _EXAMPLES, _CKA_EXAMPLES = 2000, 1000, 500
_BLOCKS_SHOWN, _UNITS, _EXAMPLES_A_UNIT, _MISTAKES = 6, 6, 6, 16


def inspect(folder: RunFolder, config: Config, split: str, offline: bool) -> Record:
    cluster.start(config.runtime)
    data, _ = sources.load(config.data, offline=offline)
    core, spec = saved.load_core(folder, config, data)
    anatomy, measured = Anatomy(core), cost.measure(config.model, spec)
    shown = splits.sample(getattr(data, split), _EXAMPLES)
    probe_examples = min(config.probes.examples, monitor.batch_size(measured))
    fit, sample, batch = (
        monitor.standardised(rows, count, config, spec, measured)
        for rows, count in (
            (data.train, _FIT_EXAMPLES),
            (shown, _EXAMPLES),
            (data.train, probe_examples),
        )
    )
    fit_trace, trace = analysis.trace(anatomy, fit), analysis.trace(anatomy, sample)
    if not np.isfinite(trace.logits).all():
        raise InputError(f"The model in {folder.path} overflows. `report` shows how it got there.")
    stem_accuracy, *accuracies = (
        analysis.linear_probe(fit_x, fit.labels, x, sample.labels)
        for fit_x, x in zip(fit_trace.streams, trace.streams, strict=True)
    )
    blocks = health.profile(anatomy, batch.x, batch.labels).blocks
    removals = analysis.loss_without_each(anatomy, sample)
    for block, accuracy, loss in zip(blocks, accuracies, removals, strict=True):
        block |= {"probe_accuracy": accuracy, "loss_without": loss}
    result = {
        "format": records.FORMAT,
        "workdir": str(folder.path),
        "page": str(folder.path / "inspect.html"),
        "model": config.model.name,
        "dataset": data.spec.name,
        "split": split,
        "examples": len(shown),
        "rows": shown.index.tolist(),
        "loss": float(analysis.losses(trace.logits, sample.labels).mean()),
        "accuracy": float((trace.logits.argmax(1) == sample.labels).mean()),
        "diagnosis": (folder.summary() or {}).get("diagnosis"),
        "history": folder.lines("probes"),
        "stem_probe_accuracy": stem_accuracy,
        "blocks": blocks,
        "cka": measures.cka(
            [stream[:: 1 + len(shown) // (_CKA_EXAMPLES + 1)] for stream in trace.streams]
        ).tolist(),
        "units": _units(anatomy, trace),
        "mistakes": _mistakes(trace.logits, sample.labels, spec.classes),
        "classes": list(spec.classes),
        "confusion": analysis.confusion(trace.logits, sample.labels).tolist(),
    }
    raw = shown.take(np.arange(len(shown)))
    exhibits = inspect_page.Exhibits(
        raw, weights.first_filters(anatomy), weights.token_filters(anatomy)
    )
    with folder.writing():
        records.write_json(folder.path / "inspect.json", result)
        inspect_page.write(folder.path / "inspect.html", result, exhibits)
    return result


def _units(anatomy: Anatomy, trace: analysis.Trace) -> list[Record]:
    found = [
        (block.number, peaks)
        for block, peaks in zip(anatomy.blocks, trace.peaks, strict=True)
        if peaks is not None and block.kind == "feedforward"
    ]
    spread = np.linspace(0, len(found) - 1, min(len(found), _BLOCKS_SHOWN)).round().astype(int)
    return [
        {
            "block": number,
            "units": [
                {"unit": unit, "examples": examples, "activations": peaks[examples, unit].tolist()}
                for unit, examples in analysis.top_examples(peaks, _UNITS, _EXAMPLES_A_UNIT).items()
            ],
        }
        for number, peaks in (found[index] for index in spread)
    ]


def _mistakes(logits: np.ndarray, labels: np.ndarray, classes: tuple[str, ...]) -> list[Record]:
    losses, predicted = analysis.losses(logits, labels), logits.argmax(1)
    worst = [int(i) for i in np.argsort(-losses) if predicted[i] != labels[i]][:_MISTAKES]
    return [
        {
            "example": i,
            "label": classes[labels[i]],
            "predicted": classes[predicted[i]],
            "confidence": float(softmax(logits[i]).max()),
            "loss": float(losses[i]),
        }
        for i in worst
    ]
