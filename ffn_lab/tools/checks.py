"""Refuses a network that this machine cannot hold, or that would see what it has to predict."""

import math
from collections.abc import Callable

import psutil

from ffn_lab.config import Config, ModelConfig
from ffn_lab.data.dataset import Dataset
from ffn_lab.errors import InputError
from ffn_lab.layers import Residual, parts, registry
from ffn_lab.models import builder, causality, traced_graph, zero_start
from ffn_lab.models.cost import Cost
from ffn_lab.store.folders import RunFolder
from ffn_lab.store.spec import DataSpec
from ffn_lab.system.names import REGISTERED
from ffn_lab.training.cluster import Cluster

# A Keras model, another in a mixed precision, the best weights, the gradient,
# and weights with two slots before and after.
_COPIES_OF_THE_WEIGHTS = 10
# The peaks that were measured on distilgpt2 and SmolLM2-135M, as multiples of the weights.
COPIES_TO_RUN, COPIES_TO_SCORE, COPIES_TO_EDIT, _COPIES_TO_FINE_TUNE = 3, 8, 12, 17
_SHARE_FOR_ACTIVATIONS = 0.25  # Of the memory that is left, since their count is a rough one.


def check_memory(config: Config, cost: Cost, cluster: Cluster) -> None:
    """Refuse what cannot fit in this machine's memory, however its batches are split."""
    weights, inputs = _held_bytes(config, cost, cluster)
    available = psutil.virtual_memory().total
    if weights + inputs <= available:
        return
    if inputs > weights:
        remedy = "Lower --batch_size or train.accumulate."
    elif config.model.init_from:
        remedy = "Start from a smaller model."
    else:
        remedy = "Lower model.width, model.depth or model.expansion."
    raise InputError(
        f"Training {cost.params:,} parameters on batches of {config.train.batch_size:,} needs "
        f"about {(weights + inputs) / 2**30:,.0f} GiB of memory, and this machine has "
        f"{available / 2**30:.0f}. {remedy}"
    )


def pieces_to_fit(config: Config, cost: Cost, cluster: Cluster) -> int:
    """Into how many pieces to split a batch at first.

    A GPU that runs out of memory says so, and its batch is then split further. On a CPU, the
    system would end the process.
    """
    if cluster.kind != "CPU":
        return 1
    total, rows = psutil.virtual_memory().total, config.train.batch_size // cluster.workers
    room = _SHARE_FOR_ACTIVATIONS * max(total - sum(_held_bytes(config, cost, cluster)), total / 8)
    return max(1, min(rows, math.ceil(4 * (cost.activations + cost.scores) * rows / room)))


def _held_bytes(config: Config, cost: Cost, cluster: Cluster) -> tuple[int, int]:
    """Of the weights with their copies, and of a step's inputs, in this machine's own memory."""
    is_whole = config.model.pretrained and not config.train.only
    copies = _COPIES_TO_FINE_TUNE if is_whole else _COPIES_OF_THE_WEIGHTS
    copies = copies + 7 * (cluster.devices.count - 1) if cluster.kind == "CPU" else 5
    inputs = math.prod(cost.input_shape) * config.train.examples_per_step // cluster.workers
    return 4 * cost.params * copies, 4 * inputs


def check_can_split(config: Config, spec: DataSpec) -> None:
    """The lab's own blocks treat each example alone. A user's has to be tried."""
    tried = (causality.ROWS_IN_TRAINING,)
    pieces = causality.with_plugins(config.model, spec) if config.model.plugin_parts else ()
    if causality.first_leak(pieces, tried, len(spec.classes)):
        raise InputError(
            f"A batch of {config.train.batch_size:,} does not fit in memory, and splitting it "
            f"would change the result, because the {builder.plugins_named(config.model)} lets "
            "the examples of a batch affect each other. Lower --batch_size."
        )


def draws_constants(model: ModelConfig, spec: DataSpec) -> bool:
    """Whether a user's plug-in gives each seed another graph, as a NumPy permutation does."""
    if not any(name in REGISTERED[kind] for kind, name in model.plugin_parts):
        return False
    cores = (builder.build_core(model, spec, seed=seed) for seed in (0, 1))
    return len({traced_graph.digest(core, (2, *spec.input_shape)) for core in cores}) > 1


def check_same_constants(origin: object, config: Config, draws: Callable[[], bool]) -> None:
    """For a new run that takes over the weights of another. `draws` is `draws_constants`."""
    if not (config.model.plugin_parts and isinstance(origin, RunFolder)):
        return
    if (seed := origin.config().seed) != config.seed and draws():
        raise InputError(
            f"The {builder.plugins_named(config.model)} draws constants from the seed, and the "
            f"weights of {origin.path} fit only those of its own. Use --seed={seed}."
        )


def check_weights_fit(cost: Cost, copies: int = COPIES_TO_RUN) -> None:
    """For a model that is not trained."""
    needed, available = 4 * copies * cost.params, psutil.virtual_memory().total
    if needed > available:
        raise InputError(
            f"A model of {cost.params:,} parameters does not fit in this machine's memory: it "
            f"needs about {needed / 2**30:,.0f} GiB, and there are {available / 2**30:.0f}. "
            "Use a smaller model, or a larger machine."
        )


def check_plugins(config: Config, data: Dataset) -> tuple[str, ...]:
    """The lab's own blocks treat each token alone. A user's has to be tried.

    One that was written in PyTorch must also give what it gives there. It returns `zero_branch` if
    that is set, and a plug-in cannot follow it.
    """
    if not config.model.plugin_parts:
        return ()
    name, vocabulary = builder.plugins_named(config.model), len(data.spec.classes)
    pieces = list(causality.with_plugins(config.model, data.spec))
    for piece, _ in pieces:
        for block in filter(registry.is_from_pytorch, parts.descendants(piece)):
            block.compare_with_pytorch(vocabulary)
    tried = (*(causality.LATER_TOKENS if data.spec.tokens else ()), causality.ROWS_IN_SCORING)
    leak = causality.first_leak(pieces, tried, vocabulary)
    if leak == causality.ROWS_IN_SCORING:
        raise InputError(
            f"The {name} lets the examples of a batch affect each other when it is scored, so its "
            "scores would depend on their order. Use a batch's statistics only if training=True."
        )
    if leak:
        raise InputError(
            f"The {name} lets a token see the ones after it, which it has to predict"
            f"{'' if leak.training else ', when it is scored'}. On text, no output may depend on "
            "a later token."
        )
    follows = (
        zero_start.apply(piece.branch, (1, *shape[1:]), vocabulary if data.spec.tokens else 0)
        for piece, shape in pieces
        if isinstance(piece, Residual) and registry.is_plugin(piece.branch)
    )
    return ("zero_branch",) if config.model.zeroes_last_weights and not all(follows) else ()
