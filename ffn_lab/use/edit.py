"""Drops, swaps and prunes a trained model's feedforward layers, into a new run."""

import time
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from ffn_lab.config import Config, ModelConfig, settings
from ffn_lab.config.surgery import Surgery
from ffn_lab.data import sources, splits
from ffn_lab.data.dataset import Dataset
from ffn_lab.data.rows import Split
from ffn_lab.errors import InputError, either
from ffn_lab.layers import parts
from ffn_lab.models import builder, cost, transplant
from ffn_lab.plugins import checks, fingerprints
from ffn_lab.probes import units
from ffn_lab.probes.taps import Anatomy
from ffn_lab.runs import memory, resolve, same_plugins, seen
from ffn_lab.runs.trained import Origin, Trained, load
from ffn_lab.store import files
from ffn_lab.store.folders import RunFolder
from ffn_lab.store.run import Edit, SplitName, Summary
from ffn_lab.system.console import say, warn
from ffn_lab.training import cluster
from ffn_lab.use import ranking, swapping

_TRAINING_EXAMPLES = 1000


def edit(
    origin: Origin, config: Config, surgery: Surgery, folder: RunFolder, source: str
) -> Summary:
    started, devices = time.monotonic(), cluster.start(config.runtime)
    model = surgery.applied(config.model)
    if model.residual != "sum":
        raise InputError(
            f"edit works on a stream that is a plain sum, and this model has the residual rule "
            f"{model.residual}."
        )
    before = load(origin, config, copies=memory.COPIES_TO_EDIT)
    same_plugins.check_same_constants(
        origin, config, lambda: fingerprints.draws_constants(config.model, before.spec)
    )
    data = before.load_data()
    after = _rebuilt(before, model, swapped=surgery.swap) if model != config.model else before
    if surgery.swap and any(map(parts.shares, (*before.core.layers, *after.core.layers))):
        raise InputError(
            "--swap fits one layer alone, and this model's plug-ins share tensors between layers."
        )
    if surgery.swap:
        checks.run(after.config, after.spec)
    if surgery.prune:
        _check_prunable(after)
    say(f"Devices: {devices}")
    with devices.explaining_failures():
        errors = {
            layer: swapping.fit(before, after, layer, data, surgery.fitting(config.seed), devices)
            for layer in surgery.swap
        }
        sizes = transplant.prunable(after.core)
        if surgery.prune:
            found = ranking.rank(Anatomy(after.core), after.sampler(), data).importance()
            after = _pruned(after, units.kept({at: found[at] for at in sizes}, surgery.prune))
        say("Scoring the model before and after...")
        held_out: dict[SplitName, Split] = {"validation": data.validation, "test": data.test}
        old = before.scores(devices, held_out)
        sample = splits.sample_of_labels(data.train, _TRAINING_EXAMPLES)
        new = after.scores(devices, held_out | {"train": sample})
    record = Edit(
        source=source,
        prune=surgery.prune,
        drop=surgery.drop,
        swap=surgery.swap,
        fit_errors=errors,
        units={at: (sizes[at], left) for at, left in transplant.prunable(after.core).items()},
        params_before=before.cost.params,
        validation_before=old["validation"],
        test_before=old["test"],
    )
    summary = Summary(
        status="finished",
        workdir=str(folder.path),
        model=model.name,
        dataset=data.spec.name,
        **dict(after.cost.size()),
        steps=0,
        best_step=0,
        replicas=devices.replicas,
        seconds=time.monotonic() - started,
        training_seconds=0.0,
        examples_per_second=0.0,
        train=new["train"],
        validation=new["validation"],
        test=new["test"],
        environment=devices.environment(),
        edit=record,
    )
    fitted_on = data.trained_on() if surgery.swap or surgery.prune else None
    _write(after, data, seen.together(before.seen(), fitted_on), summary, folder)
    return summary


def _pruned(trained: Trained, kept: Mapping[int, np.ndarray]) -> Trained:
    """The model with only these hidden units in these layers."""
    model, sizes = trained.config.model, transplant.prunable(trained.core)
    kept = {layer: staying for layer, staying in kept.items() if len(staying) < sizes[layer]}
    edits = (
        model.edit_of(at).model_copy(update={"hidden": len(staying)})
        for at, staying in kept.items()
    )
    return _rebuilt(trained, model.with_edits(edits), kept=kept)


def _check_prunable(trained: Trained) -> None:
    prunable = transplant.prunable(trained.core)
    if not prunable:
        raise InputError(
            "There is nothing to prune: only the lab's own ffn and gated blocks can be pruned."
        )
    if whole := sorted(builder.feedforwards(trained.core).keys() - prunable):
        warn(f"--prune leaves layer {either(whole, 'and')} whole: it has experts or a plug-in.")


def _rebuilt(
    trained: Trained,
    model: ModelConfig,
    swapped: Collection[int] = (),
    kept: Mapping[int, np.ndarray] | None = None,
) -> Trained:
    measured = cost.measure(model, trained.spec)
    memory.check_weights_fit(measured, memory.COPIES_TO_EDIT)
    core = builder.build(model, trained.spec, trained.config.seed).core
    transplant.copy(trained.core, core, swapped=swapped, kept=kept)
    config = trained.config.model_copy(update={"model": model})
    return replace(trained, core=core, config=config, cost=measured)


def _write(
    trained: Trained, data: Dataset, trained_on: np.ndarray, summary: Summary, folder: RunFolder
) -> None:
    config = settings.replace(trained.config, {"model.init_from": None, "train.only": None})
    config = resolve.with_data(config, data, sources.canonical(str(config.data.dataset)), "float32")
    tokenizer = trained.tokenizer.definition if trained.tokenizer else None
    with folder.locked():
        folder.check_unused()
        with files.replacing(folder.model) as partial:
            trained.whole_model().save(partial)
        folder.begin(config, trained.spec.on_data_of(data.spec), tokenizer)
        folder.write_trained_on(trained_on)
        same_plugins.store_outputs(folder, trained.core, config, trained.spec)
        folder.write_summary(summary)
