"""What each block of a trained model does, as a page and as JSON."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ffn_lab.config import Config
from ffn_lab.data import splits
from ffn_lab.data.dataset import Tokenizer
from ffn_lab.errors import InputError
from ffn_lab.probes import analysis, diagnosis, health, linear, measures, routing, weights
from ffn_lab.probes.taps import Anatomy, Block
from ffn_lab.probes.units import Ranking
from ffn_lab.report import inspect_page, tables
from ffn_lab.runs import memory
from ffn_lab.runs.trained import Origin, Trained, load
from ffn_lab.store import files
from ffn_lab.store.folders import Folder, RunFolder
from ffn_lab.store.inspection import (
    BlockUnits,
    InspectedBlock,
    Inspection,
    Mistake,
    Passage,
    RankedUnit,
    Unit,
    UnitRanking,
)
from ffn_lab.store.run import Summary
from ffn_lab.system.console import say
from ffn_lab.training import cluster, scores
from ffn_lab.use import ranking

_FIT_EXAMPLES, _EXAMPLES, _CKA_EXAMPLES = 2000, 1000, 500
_OF_A_TEXT = 4096  # In place of the first two. A sample has twice as many tokens.
_TOKENS_WITHOUT = 2048  # Leaving each block out in turn costs a pass for every other block.
_FIRST_UNITS = 20
_BLOCKS_SHOWN, _UNITS, _EXAMPLES_A_UNIT, _MISTAKES = 6, 6, 6, 16
_PASSAGE_CHARACTERS, _PROMOTED = 44, 8


def inspect(origin: Origin, config: Config, out: Folder, split: str) -> Inspection:
    cluster.start(config.runtime)
    trained = load(origin, config, copies=memory.COPIES_TO_SCORE)
    data, spec = trained.load_data(), trained.spec
    anatomy, sampler = Anatomy(trained.core), trained.sampler()
    fitted, count = (_OF_A_TEXT, _OF_A_TEXT) if spec.tokens else (_FIT_EXAMPLES, _EXAMPLES)
    shown = splits.sample_of_labels(getattr(data, split), count)
    sample, raw = sampler.all_of(shown), shown.take(np.arange(len(shown)))
    if spec.tokens and (sample.labels < 0).any():
        raise InputError(f"The {split} split is shorter than one window. Use a longer text.")
    ranked = ranking.rank(anatomy, sampler, data)
    say("Probing the blocks...")
    probes = linear.Probes.on(anatomy, sampler.of_training(data, fitted))
    first = _first(ranked, rows := ranking.rows(ranked))
    numbers = {block: [row.unit for row in rows] for block, rows in first.items()}
    labels, trace = sample.labels.ravel(), analysis.trace(anatomy, sample, numbers, probes.choices)
    if not np.isfinite(trace.outcomes.losses).all():
        raise InputError("The model overflows. `report` shows how it got there.")
    task, (stem_probe, *probed) = probes.scores(sample, trace)
    batch = sampler.probe_batch(data.train)
    blocks = [
        InspectedBlock(**dict(block), probe=probe, loss_without=loss, sparsity=sparsity)
        for block, probe, loss, sparsity in zip(
            health.profile(anatomy, batch.x, batch.labels).blocks,
            probed,
            _losses_without(anatomy, sample, trace),
            trace.sparsity,
            strict=True,
        )
    ]
    run = origin if isinstance(origin, RunFolder) else None
    summary = run.summary() if run else None
    loss, predicted = float(trace.outcomes.losses.mean()), trace.outcomes.predicted
    has_confusion = bool(spec.classes) and not trained.tokenizer
    has_experts = any(block.loads for block in blocks)
    typical = analysis.typical_rows(anatomy, sample)
    compared = np.random.default_rng(0).permutation(typical)[:_CKA_EXAMPLES]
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
        probe_task=task,
        stem_probe=stem_probe,
        blocks=blocks,
        cka=measures.cka([stream[compared] for stream in trace.streams]).tolist(),
        ranking=_tabulated(ranked, rows, out) if rows else None,
        units=[
            _described(trained, anatomy, rows, block, trace, typical, raw)
            for block, rows in first.items()
        ],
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
    inspect_page.write(out.path / "inspect.html", result, exhibits, rows)
    return result


def _losses_without(
    anatomy: Anatomy, sample: analysis.Sample, trace: analysis.Trace
) -> list[float | None]:
    """A text's rise is measured on some of its windows, and added to the loss of them all."""
    stride = math.ceil(sample.labels.size / _TOKENS_WITHOUT)
    some = replace(sample, x=sample.x[::stride], labels=sample.labels[::stride])
    losses = trace.outcomes.losses.reshape(len(sample.x), -1)
    offset = float(losses.mean() - losses[::stride].mean())
    return [
        None if loss is None else loss + offset
        for loss in analysis.loss_without_each(anatomy, some)
    ]


def _tabulated(ranked: Ranking, rows: list[RankedUnit], out: Folder) -> UnitRanking:
    path = out.path / "units.csv"
    cells = [[tables.rounded(value) for _, value in row] for row in rows]
    files.write_text(path, tables.comma_separated(list(RankedUnit.model_fields), cells))
    return UnitRanking(
        table=str(path),
        units=len(rows),
        examples=ranked.labels,
        loss=ranked.loss,
        first=rows[:_FIRST_UNITS],
    )


def _first(ranked: Ranking, rows: list[RankedUnit]) -> dict[Block, list[RankedUnit]]:
    """The first rows of each of a spread of the feedforward layers."""
    blocks = [layer.block for layer in ranked.blocks if layer.block.kind == "feedforward"]
    places = np.linspace(0, len(blocks) - 1, min(len(blocks), _BLOCKS_SHOWN)).round().astype(int)
    return {
        block: [row for row in rows if (row.block, row.kind) == (block.number, block.kind)][:_UNITS]
        for block in (blocks[at] for at in places)
    }


def _described(
    trained: Trained,
    anatomy: Anatomy,
    rows: list[RankedUnit],
    block: Block,
    trace: analysis.Trace,
    typical: np.ndarray,
    raw: np.ndarray,
) -> BlockUnits:
    found = []
    for row, peaks in zip(rows, trace.peaks[block].T, strict=True):
        places = typical[np.argsort(-peaks[typical], kind="stable")[:_EXAMPLES_A_UNIT]].tolist()
        passages = promotes = None
        if tokenizer := trained.tokenizer:
            passages = [_passage(tokenizer, raw, at) for at in places]
            promoted = weights.promoted_tokens(anatomy, block, row.unit, _PROMOTED)
            promotes = [trained.spec.classes[token] for token in promoted]
        shown = {"examples": places, "activations": peaks[places].tolist()}
        found.append(Unit(**dict(row), **shown, passages=passages, promotes=promotes))
    return BlockUnits(block=block.number, units=found)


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
