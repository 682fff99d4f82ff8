"""How many trials of a model train as one group, and the training of such a group."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import psutil
import tensorflow as tf

from ffn_lab.backend import cards
from ffn_lab.backend.pfor_private import NotVectorizableError
from ffn_lab.errors import DivergedError, first_line
from ffn_lab.store.folders import RunFolder
from ffn_lab.system.console import warn
from ffn_lab.tools import finishing, network, session
from ffn_lab.tools.network import Network
from ffn_lab.tools.session import GroupError
from ffn_lab.tools.train import Run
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


def choose(run: Run, asked: int | None, work: Workload) -> tuple[int, str | None]:
    """The size of its groups, and why if it cannot have any."""
    if not isinstance(run, Network):
        return 1, None
    cost, is_gpu = run.cost, run.session.cluster.kind == "GPU"
    values = (cost.activations + cost.scores) * run.config.train.batch_size
    values += _VALUES_A_WEIGHT * cost.params
    memory = cards.memory() if is_gpu else psutil.virtual_memory().total
    # The backward pass holds about as many values again, of 4 bytes each.
    fitting = int(_SHARE_OF_MEMORY * memory / work.sharing / (8 * values))
    wanted = asked or min(work.at_once, _fastest(run, values, work.seconds))
    if wanted == 1:
        return 1, None
    reason = "two would not fit in memory" if fitting < 2 else _why_singly(run)
    return 1 if reason else min(wanted, fitting), reason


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
    if networks := [run for run in runs if isinstance(run, Network)]:
        return _execute_networks(networks, folders, size)
    for run, folder in zip(runs, folders, strict=True):
        with contextlib.suppress(DivergedError):
            run.execute(folder, resume=folder.has_begun, on_progress=lambda _: None)


def _execute_networks(runs: Sequence[Network], folders: Sequence[RunFolder], size: int) -> None:
    first, limits = runs[0], runs[0].session.largest_groups
    key = session.compiled_as(first.config, first.data, first.session.cluster)
    while runs:
        size = min(size, limits.get(key, size))
        trials = _places(len(runs), size, first.session.cluster.kind)
        count = min(trials, len(runs))
        resumes = [folder.has_begun for folder in folders[:count]]
        try:
            network.execute_group(
                runs[:count], folders[:count], resumes, trials=trials, on_progress=lambda _: None
            )
        except GroupError as error:
            limits[key] = trials // 2 if error.is_too_large else 1
            how = f"in groups of {limits[key]}" if limits[key] > 1 else "one at a time"
            warn(f"The trials of {first.config.model.name} train {how}, because {error}.")
        else:
            runs, folders = runs[count:], folders[count:]


def _places(waiting: int, size: int, kind: str) -> int:
    """Each size is compiled anew. On a GPU, spare places always cost less than that."""
    if kind == "GPU" or 2 * waiting > size:
        return size
    return waiting if waiting > 2 else 1


def _why_singly(run: Network) -> str | None:
    """The lab knows its own layers. A user's have to be tried."""
    model, tried = run.config.model, run.session.reasons_to_train_singly
    if run.session.cluster.replicas > 1:
        return "it has several replicas"
    if "moe" in model.all_blocks:
        return "it has experts"
    if model.dropout or model.stochastic_depth:
        return "it draws random numbers"
    if not model.plugin_parts:
        return None
    if run.session.draws_constants(run.config, run.data):
        return "it draws constants from the seed"
    key = repr((model.plugin_parts, model.block_args, model.edits))
    if key not in tried:
        tried[key] = _fault_in_a_group(run)
    return tried[key]


def _fault_in_a_group(run: Network) -> str | None:
    """It traces the gradients of two trials, and compiles nothing."""
    config = run.config.model_copy(
        update={"runtime": run.config.runtime.model_copy(update={"fused_attention": False})}
    )
    built = run.built()
    try:
        trainer = session.new_trainer(config, run.data, run.cost, built, run.session.cluster, 2)
        batch = session.first_batch(trainer, config, run.data)[0].part(0).part(0)
        gradients = tf.function(trainer.step.gradients, jit_compile=True, autograph=False)
        gradients.get_concrete_function(trainer.state.values(), batch, [], 1)
    except NotVectorizableError as error:
        return str(error)
    except Exception as error:  # If it also fails alone, its first trial says so in full.
        return f"it cannot be vectorised ({first_line(error)})"
    return None
