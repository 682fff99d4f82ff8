"""Refuses a network that this machine cannot hold, and splits a batch that it cannot."""

import math

import psutil

from ffn_lab.config import Config
from ffn_lab.errors import InputError
from ffn_lab.models.cost import Cost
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


def check_weights_fit(cost: Cost, copies: int = COPIES_TO_RUN) -> None:
    """For a model that is not trained."""
    needed, available = 4 * copies * cost.params, psutil.virtual_memory().total
    if needed > available:
        raise InputError(
            f"A model of {cost.params:,} parameters does not fit in this machine's memory: it "
            f"needs about {needed / 2**30:,.0f} GiB, and there are {available / 2**30:.0f}. "
            "Use a smaller model, or a larger machine."
        )
