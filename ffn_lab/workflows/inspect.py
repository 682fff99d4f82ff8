"""What each block of a trained model does, as a page and as JSON."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ffn_lab.config import Config
from ffn_lab.data import splits
from ffn_lab.data.rows import Split
from ffn_lab.data.text.tokenizers import Tokenizer
from ffn_lab.errors import InputError
from ffn_lab.models import cost
from ffn_lab.probes import analysis, diagnosis, health, measures, routing, weights
from ffn_lab.probes.samples import Sampler
from ffn_lab.probes.taps import Anatomy, Block
from ffn_lab.records import files
from ffn_lab.records.folders import Folder, RunFolder
from ffn_lab.records.inspection import (
    BlockUnits,
    InspectedBlock,
    Inspection,
    Mistake,
    Passage,
    Unit,
)
from ffn_lab.records.run import Summary
from ffn_lab.report import inspect_page
from ffn_lab.training import cluster, scores
from ffn_lab.workflows.trained import Origin, Trained, load

_FIT_EXAMPLES, _EXAMPLES, _CKA_EXAMPLES = 2000, 1000, 500
_BLOCKS_SHOWN, _UNITS, _EXAMPLES_A_UNIT, _MISTAKES = 6, 6, 6, 16
_PASSAGE_CHARACTERS, _PROMOTED = 44, 8


def inspect(origin: Origin, config: Config, out: Folder, split: str, offline: bool) -> Inspection:
    cluster.start(config.runtime)
    trained = load(origin, config)
    data, spec = trained.load_data(offline), trained.spec
    anatomy, sampler = (
        Anatomy(trained.core),
        Sampler(config, spec, cost.measure(config.model, spec)),
    )
    shown = splits.sample_of_labels(getattr(data, split), _EXAMPLES)
    sample, raw = sampler.take(shown, _EXAMPLES), shown.take(np.arange(len(shown)))
    if spec.tokens and (sample.labels < 0).any():
        raise InputError(f"The {split} split is shorter than one window. Use a longer text.")
    labels, trace = sample.labels.ravel(), analysis.trace(anatomy, sample)
    if not np.isfinite(trace.outcomes.losses).all():
        raise InputError("The model overflows. `report` shows how it got there.")
    stem_probe, blocks = _blocks(anatomy, sampler, data.train, sample, trace)
    run = origin if isinstance(origin, RunFolder) else None
    summary = run.summary() if run else None
    loss, predicted = float(trace.outcomes.losses.mean()), trace.outcomes.predicted
    has_confusion = bool(spec.classes) and not trained.tokenizer
    has_experts = any(block.loads for block in blocks)
    stride = 1 + len(labels) // (_CKA_EXAMPLES + 1)
    result = Inspection(
        workdir=str(out.path),
        page=str(out.path / "inspect.html"),
        model=config.model.name if run else spec.name,
        dataset=data.spec.name,
        split=split,
        examples=len(labels),
        rows=shown.index.tolist(),
        loss=loss,
        accuracy=float((predicted == labels).mean()) if spec.classes else None,
        rmse=None if spec.classes else scores.rmse(loss, spec),
        r2=None if spec.classes else 1 - loss / float(labels.var() or 1),
        diagnosis=summary.diagnosis if isinstance(summary, Summary) else None,
        history=run.probes() if run else [],
        stem_probe=stem_probe,
        blocks=blocks,
        cka=measures.cka([stream[::stride] for stream in trace.streams]).tolist(),
        units=list(_units(trained, anatomy, trace, raw)),
        experts=routing.experts(anatomy, sample, spec) if has_experts else None,
        routing_diagnosis=diagnosis.collapse(blocks),
        mistakes=_mistakes(trained, trace.outcomes, labels, raw),
        classes=list(spec.classes) if has_confusion else None,
        confusion=analysis.confusion(predicted, labels, len(spec.classes)).tolist()
        if has_confusion
        else None,
    )
    exhibits = None
    if not trained.tokenizer:
        exhibits = inspect_page.Exhibits(
            raw,
            sample.x,
            weights.first_filters(anatomy),
            weights.token_filters(anatomy),
            data.features.texts(shown.index) if data.features else None,
        )
    files.write_record(out.path / "inspect.json", result)
    inspect_page.write(out.path / "inspect.html", result, exhibits)
    return result


def _blocks(
    anatomy: Anatomy, sampler: Sampler, train: Split, sample: analysis.Sample, trace: analysis.Trace
) -> tuple[float | None, list[InspectedBlock]]:
    """The linear probe after the stem, and each block's measures."""
    fit, batch = sampler.take(train, _FIT_EXAMPLES), sampler.probe_batch(train)
    stem_probe, *probes = (
        analysis.linear_probe(fit_x, fit.labels.ravel(), x, sample.labels.ravel())
        for fit_x, x in zip(analysis.trace(anatomy, fit).streams, trace.streams, strict=True)
    )
    measured = health.profile(anatomy, batch.x, batch.labels).blocks
    losses = analysis.loss_without_each(anatomy, sample)
    return stem_probe, [
        InspectedBlock(**dict(block), probe=probe, loss_without=loss, sparsity=sparsity)
        for block, probe, loss, sparsity in zip(
            measured, probes, losses, trace.sparsity, strict=True
        )
    ]


def _units(
    trained: Trained, anatomy: Anatomy, trace: analysis.Trace, raw: np.ndarray
) -> Iterator[BlockUnits]:
    def unit(block: Block, number: int, rows: list[int], peaks: np.ndarray) -> Unit:
        passages = promotes = None
        if tokenizer := trained.tokenizer:
            passages = [_passage(tokenizer, raw, at) for at in rows]
            promoted = weights.promoted_tokens(anatomy, block, number, _PROMOTED)
            promotes = [trained.spec.classes[token] for token in promoted]
        activations = peaks[rows, number].tolist()
        return Unit(
            unit=number,
            examples=rows,
            activations=activations,
            passages=passages,
            promotes=promotes,
        )

    found = [
        (block, peaks)
        for block, peaks in zip(anatomy.blocks, trace.peaks, strict=True)
        if peaks is not None and block.kind == "feedforward"
    ]
    for index in np.linspace(0, len(found) - 1, min(len(found), _BLOCKS_SHOWN)).round().astype(int):
        block, peaks = found[index]
        if (window := len(peaks) // len(raw)) > 1:
            # A window's first token has outsized activations whatever it is, and no passage.
            peaks = np.where(np.arange(len(peaks))[:, None] % window, peaks, np.median(peaks, 0))
        top = analysis.top_examples(peaks, _UNITS, _EXAMPLES_A_UNIT).items()
        yield BlockUnits(block=block.number, units=[unit(block, *each, peaks) for each in top])


def _passage(tokenizer: Tokenizer, windows: np.ndarray, at: int) -> Passage:
    """The text before a token, in its window, and the token."""
    window, place = windows[at // windows.shape[1]], at % windows.shape[1]
    return (
        tokenizer.decode(window[:place])[-_PASSAGE_CHARACTERS:],
        tokenizer.decode(window[place : place + 1]),
    )


def _mistakes(
    trained: Trained, outcomes: analysis.Outcomes, labels: np.ndarray, raw: np.ndarray
) -> list[Mistake]:
    spec, tokenizer = trained.spec, trained.tokenizer

    def answer(label: Any) -> str | float:
        return (
            spec.classes[label]
            if spec.classes
            else spec.target_mean + spec.target_std * float(label)
        )

    worst = [int(i) for i in np.argsort(-outcomes.losses) if outcomes.predicted[i] != labels[i]]
    return [
        Mistake(
            example=i,
            label=answer(labels[i]),
            predicted=answer(outcomes.predicted[i]),
            confidence=float(outcomes.confidence[i]) if spec.classes else None,
            loss=float(outcomes.losses[i]),
            passage=_passage(tokenizer, raw, i) if tokenizer else None,
        )
        for i in worst[:_MISTAKES]
    ]
