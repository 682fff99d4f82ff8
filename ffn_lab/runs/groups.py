"""How many trials of a model train as one group, and the training of such a group."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import psutil

from ffn_lab.backend import cards
from ffn_lab.models import builder
from ffn_lab.runs import finishing, network, session
from ffn_lab.runs.network import Network
from ffn_lab.runs.session import GroupError
from ffn_lab.runs.train import Run
from ffn_lab.store.folders import RunFolder
from ffn_lab.store.study import Grouping
from ffn_lab.system.console import warn
from ffn_lab.training import batches

# On a GPU, a trial adds little while starting the kernels takes much of a step's time.
_LARGEST_ON_A_GPU, _VALUES_ON_A_GPU = 32, 2**27
# On a CPU, a group saves on scoring and building. It has to stay in the caches, and to train for
# long enough to repay its slower compiling.
_SIZE_ON_A_CPU, _VALUES_ON_A_CPU, _LEAST_SECONDS_ON_A_CPU = 4, 2**23, 40
_VALUES_A_WEIGHT = 10  # With its gradient and the optimizer's state, before and after a step.
_SHARE_OF_MEMORY = 0.5


@dataclass(frozen=True)
class Workload:
    """What a study has in store for one arm."""

    at_once: int  # The trials of a round.
    seconds: float  # For all of its trials, one at a time.
    sharing: int = 1  # The workers that share its device.


def choose(run: Run, asked: int | None, work: Workload) -> Grouping:
    """Whether a plug-in can train in groups shows only when its first one starts."""
    if not isinstance(run, Network):
        return Grouping()
    cost, is_gpu = run.cost, run.session.cluster.kind == "GPU"
    values = (cost.activations + cost.scores) * run.config.train.batch_size
    values += _VALUES_A_WEIGHT * cost.params
    memory = cards.memory() if is_gpu else psutil.virtual_memory().total
    # The backward pass holds about as many values again, of 4 bytes each.
    fitting = int(_SHARE_OF_MEMORY * memory / work.sharing / (8 * values))
    wanted = asked or min(work.at_once, _fastest(run, values, work.seconds))
    model = run.config.model
    reasons = {
        "two would not fit in memory": fitting < 2,
        "it has several replicas": run.session.cluster.replicas > 1,
        "it has experts": "moe" in model.all_blocks,
        "it draws random numbers": model.dropout or model.stochastic_depth,
    }
    reason = next((reason for reason, holds in reasons.items() if holds and wanted > 1), None)
    return Grouping(1 if reason else min(wanted, max(1, fitting)), reason)


def _fastest(run: Network, values: int, seconds: float) -> int:
    """For a trial whose step has so many `values`."""
    cluster = run.session.cluster
    if cluster.kind == "GPU":
        return max(1, min(_LARGEST_ON_A_GPU, _VALUES_ON_A_GPU // values))
    is_small = (
        _SIZE_ON_A_CPU * values <= _VALUES_ON_A_CPU and batches.halves(run.config, cluster) == 1
    )
    return _SIZE_ON_A_CPU if is_small and seconds >= _LEAST_SECONDS_ON_A_CPU else 1


def compile_ahead(run: Run, size: int) -> None:
    if isinstance(run, Network):
        with contextlib.suppress(GroupError):  # `execute` will meet it again, and say so.
            trainer = run.session.trainer(run.config, run.data, run.cost, [run.built()], size)
            finishing.step_memory(trainer, run.config, run.data)  # It compiles too.


def execute(runs: Sequence[Run], folders: Sequence[RunFolder], size: int) -> None:
    """Train runs of one arm in groups of `size`, or in smaller ones if those cannot be compiled."""
    if not isinstance(first := runs[0], Network):
        for run, folder in zip(runs, folders, strict=True):
            run.execute(folder, resume=folder.has_begun)
        return
    waiting = [run for run in runs if isinstance(run, Network)]
    limits = first.session.largest_groups
    key = session.compiled_as(first.config, first.data, first.session.cluster)
    while waiting:
        size = min(size, limits.get(key, size))
        trials = _places(len(waiting), size, first.session.cluster.kind)
        now, theirs = waiting[:trials], folders[:trials]
        resumes = [folder.has_begun for folder in theirs]
        try:
            network.execute_group(now, theirs, resumes, trials=trials, on_progress=lambda _: None)
        except GroupError as error:
            limits[key] = trials // 2 if error.is_too_large else 1
            how = f"in groups of {limits[key]}" if limits[key] > 1 else "one at a time"
            named = builder.plugins_named(first.config.model)
            warn(f"The runs of the {named} train {how}, because {error}.")
        else:
            waiting, folders = waiting[trials:], folders[trials:]


def _places(waiting: int, size: int, kind: str) -> int:
    """Each size is compiled anew. On a GPU, spare places always cost less than that."""
    if kind == "GPU" or 2 * waiting > size:
        return size
    return waiting if waiting > 2 else 1
