"""What each block of a trained model does, as a page and as JSON."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ffn_lab import records
from ffn_lab.config import Config
from ffn_lab.data.text import Tokenizer
from ffn_lab.errors import InputError
from ffn_lab.models import cost
from ffn_lab.probes import analysis, health, measures, weights
from ffn_lab.probes.taps import Anatomy, Block
from ffn_lab.records import Folder, Record, RunFolder
from ffn_lab.report import inspect_page
from ffn_lab.spec import DataSpec
from ffn_lab.training import cluster, monitor, scores
from ffn_lab.workflows import saved

_FIT_EXAMPLES, _EXAMPLES, _CKA_EXAMPLES = 2000, 1000, 500
_BLOCKS_SHOWN, _UNITS, _EXAMPLES_A_UNIT, _MISTAKES = 6, 6, 6, 16
_PASSAGE_CHARACTERS, _PROMOTED = 44, 8


def inspect(source: saved.Source, config: Config, out: Folder, split: str, offline: bool) -> Record:
    cluster.start(config.runtime)
    trained = saved.load(source, config)
    data, spec = trained.load_data(offline), trained.spec
    anatomy, measured = Anatomy(trained.core), cost.measure(config.model, spec)
    shown = monitor.sample(getattr(data, split), _EXAMPLES)
    probe_examples = min(config.probes.examples, monitor.batch_size(measured))
    sizes = (data.train, _FIT_EXAMPLES), (shown, _EXAMPLES), (data.train, probe_examples)
    fit, sample, batch = (monitor.standardised(*each, config, spec, measured) for each in sizes)
    if spec.tokens and (sample.labels < 0).any():
        raise InputError(f"The {split} split is shorter than one window. Use a longer text.")
    labels, trace = sample.labels.ravel(), analysis.trace(anatomy, sample)
    if not np.isfinite(trace.outcomes.losses).all():
        raise InputError("The model overflows. `report` shows how it got there.")
    probe = "probe_accuracy" if spec.classes else "probe_r2"
    stem_probe, *probes = (
        analysis.linear_probe(fit_x, fit.labels.ravel(), x, labels)
        for fit_x, x in zip(analysis.trace(anatomy, fit).streams, trace.streams, strict=True)
    )
    blocks = health.profile(anatomy, batch.x, batch.labels).blocks
    columns = zip(probes, analysis.loss_without_each(anatomy, sample), trace.sparsity, strict=True)
    for row, values in zip(blocks, columns, strict=True):
        row |= dict(zip((probe, "loss_without", "sparsity"), values, strict=True))
    run = source if isinstance(source, RunFolder) else None
    stride = 1 + len(labels) // (_CKA_EXAMPLES + 1)
    result: Record = {
        "format": records.FORMAT,
        "workdir": str(out.path),
        "page": str(out.path / "inspect.html"),
        "model": config.model.name if run else spec.name,
        "dataset": data.spec.name,
        "split": split,
        "examples": len(labels),
        "rows": shown.index.tolist(),
        **_scores(trace.outcomes, labels, spec),
        "diagnosis": (run.summary() or {}).get("diagnosis") if run else None,
        "history": run.lines("probes") if run else [],
        f"stem_{probe}": stem_probe,
        "blocks": blocks,
        "cka": measures.cka([stream[::stride] for stream in trace.streams]).tolist(),
        "units": [],
        "mistakes": _mistakes(trace.outcomes, labels, spec),
    }
    raw, exhibits = shown.take(np.arange(len(shown))), None
    for block, units in _units(anatomy, trace, sample.labels[0].size):
        result["units"].append({"block": block.number, "units": units})
        if trained.tokenizer:
            for unit in units:
                unit["passages"] = [_passage(trained.tokenizer, raw, at) for at in unit["examples"]]
                promoted = weights.promoted_tokens(anatomy, block, unit["unit"], _PROMOTED)
                unit["promotes"] = [spec.classes[token] for token in promoted]
    if trained.tokenizer:
        for mistake in result["mistakes"]:
            mistake["passage"] = _passage(trained.tokenizer, raw, mistake["example"])
    else:
        if spec.classes:
            counts = analysis.confusion(trace.outcomes.predicted, labels, len(spec.classes))
            result |= {"classes": list(spec.classes), "confusion": counts.tolist()}
        exhibits = inspect_page.Exhibits(
            raw,
            weights.first_filters(anatomy),
            weights.token_filters(anatomy),
            data.features.texts(shown.index) if data.features else None,
        )
    with out.writing():
        records.write_json(out.path / "inspect.json", result)
        inspect_page.write(out.path / "inspect.html", result, exhibits)
    return result


def _units(
    anatomy: Anatomy, trace: analysis.Trace, window: int
) -> Iterator[tuple[Block, list[Record]]]:
    found = [
        (block, peaks)
        for block, peaks in zip(anatomy.blocks, trace.peaks, strict=True)
        if peaks is not None and block.kind == "feedforward"
    ]
    for index in np.linspace(0, len(found) - 1, min(len(found), _BLOCKS_SHOWN)).round().astype(int):
        block, peaks = found[index]
        if window > 1:
            # A window's first token has outsized activations whatever it is, and no passage.
            peaks = np.where(np.arange(len(peaks))[:, None] % window, peaks, np.median(peaks, 0))
        top = analysis.top_examples(peaks, _UNITS, _EXAMPLES_A_UNIT).items()
        yield (
            block,
            [
                {"unit": u, "examples": rows, "activations": peaks[rows, u].tolist()}
                for u, rows in top
            ],
        )


def _passage(tokenizer: Tokenizer, windows: np.ndarray, at: int) -> list[str]:
    """The text before a token, in its window, and the token."""
    window, place = windows[at // windows.shape[1]], at % windows.shape[1]
    return [
        tokenizer.decode(window[:place])[-_PASSAGE_CHARACTERS:],
        tokenizer.decode(window[place : place + 1]),
    ]


def _scores(outcomes: analysis.Outcomes, labels: np.ndarray, spec: DataSpec) -> Record:
    loss = float(outcomes.losses.mean())
    if spec.classes:
        return {"loss": loss, "accuracy": float((outcomes.predicted == labels).mean())}
    return {
        "loss": loss,
        "rmse": scores.rmse(loss, spec),
        "r2": 1 - loss / float(labels.var() or 1),
    }


def _mistakes(outcomes: analysis.Outcomes, labels: np.ndarray, spec: DataSpec) -> list[Record]:
    def answer(label: Any) -> str | float:
        return (
            spec.classes[label]
            if spec.classes
            else spec.target_mean + spec.target_std * float(label)
        )

    worst = [int(i) for i in np.argsort(-outcomes.losses) if outcomes.predicted[i] != labels[i]]
    return [
        {
            "example": i,
            "label": answer(labels[i]),
            "predicted": answer(outcomes.predicted[i]),
            "confidence": float(outcomes.confidence[i]) if spec.classes else None,
            "loss": float(outcomes.losses[i]),
        }
        for i in worst[:_MISTAKES]
    ]
