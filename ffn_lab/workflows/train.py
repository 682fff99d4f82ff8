"""One run, from its settings to its folder."""

import contextlib
import time
import timeit
import zlib
from collections.abc import Callable

import keras
import numpy as np
import psutil

from ffn_lab import records, settings
from ffn_lab.config import Config
from ffn_lab.console import say, warn
from ffn_lab.data import overview, splits
from ffn_lab.errors import DivergedError, InputError, InterruptError
from ffn_lab.models import cost, whole
from ffn_lab.records import Record, RunFolder
from ffn_lab.requests import FREE_ON_RESUME
from ffn_lab.training import checkpoints, signals, state
from ffn_lab.training.cluster import start
from ffn_lab.training.loop import Loop
from ffn_lab.training.monitor import Monitor, sample
from ffn_lab.workflows import prepare
from ffn_lab.workflows.session import Prepared, Session

_TRAINING_EXAMPLES_SCORED = 5000


def train(
    config: Config, folder: RunFolder, *, resume: bool, offline: bool, profile: bool
) -> Record:
    session = Session(start(config.runtime), offline)
    say(f"Devices: {session.cluster}")
    with session.cluster.explaining_failures():
        run = session.prepare(config)
        _introduce(run)
        return execute(session, run, folder, resume=resume, profile=profile)


def execute(
    session: Session,
    run: Prepared,
    folder: RunFolder,
    *,
    resume: bool,
    profile: bool = False,
    on_progress: Callable[[int], None] | None = None,
) -> Record:
    """Train and return the summary. The chief alone writes, once the step has compiled."""
    started, cluster, config = time.monotonic(), session.cluster, run.config
    if config.model.is_trees:
        from ffn_lab.workflows import trees  # scikit-learn takes a second to import.

        return trees.execute(run, folder, cluster, resume=resume)
    core, trainer = session.first_model(run), session.trainer(run)
    trainer.state.reset(core)
    is_probed = config.probes.enabled and cluster.is_chief
    monitor = Monitor(core, config, run.data, run.cost, folder) if is_probed else None
    loop = Loop(trainer, config, run.data, run.cost, folder, monitor, on_progress=on_progress)
    with contextlib.ExitStack() as stack:
        if resume:
            if cluster.is_chief:
                stack.enter_context(folder.locked())
            _restore(loop)
        _check_agreement(loop)
        if cluster.is_chief and not resume:
            stack.enter_context(folder.locked())
            folder.check_unused()
        stop = stack.enter_context(signals.stop_requests())
        if cluster.is_chief:
            folder.begin(config, run.data.spec)
            folder.rewind(loop.position.log_sizes)
        setup_seconds = time.monotonic() - started
        try:
            loop.run(stop, profile=profile and cluster.is_chief)
        except (DivergedError, InterruptError) as error:
            status = "diverged" if isinstance(error, DivergedError) else "interrupted"
            _conclude(loop, {"status": status, "message": str(error)})
            raise
        return _conclude(loop, _finish(loop, core) | {"setup_seconds": setup_seconds})


def _introduce(run: Prepared) -> None:
    train = run.config.train
    say("\n".join(overview.lines(run.data)))
    for caution in run.data.cautions:
        warn(caution)
    if run.config.model.is_trees:
        say(f"Model: gradient-boosted trees, at a learning rate of {train.learning_rate:g}")
        return
    say(
        f"Model: {run.config.model.name}, {run.cost.params:,} parameters, "
        f"{cost.count(run.cost.flops)} FLOPs an example"
    )
    say(
        f"Training: {train.steps:,} steps of {train.examples_per_step:,} examples, "
        f"{train.optimizer} at {train.learning_rate:g}, {train.precision}. Compiling..."
    )


def _restore(loop: Loop) -> None:
    stored = loop.folder.spec()
    if stored and stored.fingerprint != loop.data.spec.fingerprint:
        raise InputError(
            f"{stored.name} is not the data that {loop.folder.path} was trained on. "
            "Restore the data, or start a new run."
        )
    if checkpoint := checkpoints.newest(loop.folder.checkpoints):
        loop.trainer.state.set_weights(checkpoint.weights)
        loop.trainer.state.set_optimizer(checkpoint.optimizer)
        loop.position, loop.best_weights = checkpoint.position, checkpoint.best_weights
    say(f"Resuming at step {loop.position.step:,}.")


def _check_agreement(loop: Loop) -> None:
    """Workers that differ would average unlike models, or wait for each other for ever."""
    cluster = loop.trainer.cluster
    shared = settings.as_settings(loop.config)
    shared = {
        k: v for k, v in shared.items() if not k.startswith((*FREE_ON_RESUME, "data.dataset"))
    }
    facts = (
        shared,
        loop.config.train.checkpoint_every,
        loop.data.spec.fingerprint,
        loop.position.step,
    )
    digests = np.zeros(cluster.workers, np.int64)
    digests[cluster.worker] = zlib.crc32(repr(facts).encode())
    if len(set(cluster.total(digests))) > 1:
        raise InputError(
            "The workers differ in their settings, their data or the checkpoint that they see. "
            "Give all the same flags, and a --workdir that they share."
        )


def _finish(loop: Loop, core: keras.Model) -> Record:
    """Score and save the weights that were best on validation."""
    trainer, data = loop.trainer, loop.data
    fit = trainer.evaluate(sample(data.train, _TRAINING_EXAMPLES_SCORED))
    trainer.state.set_weights(loop.best_weights)
    test = trainer.evaluate(data.test)
    if trainer.cluster.is_chief:
        state.load_weights(core, loop.best_weights)
        with records.replacing(loop.folder.model) as partial:
            whole.model(core, loop.config, data.spec).save(partial)
    batch = splits.sample(data.validation, loop.config.train.batch_size)
    latency = min(timeit.repeat(lambda: trainer.evaluate(batch), number=1, repeat=5))
    outcome = {"status": "finished", "train": fit, "test": test, "latency_ms": 1000 * latency}
    if not fit["loss"] < data.learned_loss:
        seen = loop.monitor and loop.monitor.diagnosis()
        advice = seen or "Try more steps or another learning rate, and check the labels."
        outcome["diagnosis"] = f"The run has hardly learned more than guessing. {advice}"
    return outcome


def _conclude(loop: Loop, outcome: Record) -> Record:
    cluster = loop.trainer.cluster
    summary = {
        "format": records.FORMAT,
        "status": None,
        "workdir": str(loop.folder.path),
        "model": loop.config.model.name,
        "dataset": loop.data.spec.name,
        **loop.cost.totals(),
        "steps": loop.position.step,
        "best_step": loop.position.best_step,
        "replicas": cluster.replicas,
        "seconds": loop.tick(),
        "training_seconds": loop.position.training_seconds,
        "examples_per_second": loop.examples_per_second,
        "probe_seconds": loop.monitor.seconds if loop.monitor else 0.0,
        "memory_mb": psutil.Process().memory_info().rss / 1e6,
        "train": None,
        "validation": loop.position.best,
        "test": None,
        "environment": prepare.environment(cluster),
    } | outcome
    if cluster.is_chief:
        loop.folder.write_summary(summary)
    cluster.total(np.zeros(1))  # No worker leaves before the chief has written.
    return summary
