"""Refuses a network that this machine cannot hold, or that would see what it has to predict."""

import math

import psutil

from ffn_lab.config import Config
from ffn_lab.data.rows import Dataset
from ffn_lab.errors import InputError
from ffn_lab.models import builder, causality
from ffn_lab.models.cost import Cost
from ffn_lab.training.cluster import Cluster

# Two Keras models, the best weights, the gradient, and weights with two slots before and after.
_COPIES_OF_THE_WEIGHTS = 10
# The peaks that were measured on distilgpt2 and SmolLM2-135M, as multiples of the weights.
COPIES_TO_RUN, COPIES_TO_SCORE, COPIES_TO_EDIT, _COPIES_TO_FINE_TUNE = 3, 8, 12, 17


def check_memory(config: Config, cost: Cost, cluster: Cluster) -> None:
    """Refuse what cannot fit in this machine's memory. A GPU's own is tried by a first step."""
    on_cpu = cluster.kind == "CPU"
    replicas = cluster.replicas // cluster.workers
    is_whole = config.model.pretrained and not config.train.only
    copies = _COPIES_TO_FINE_TUNE if is_whole else _COPIES_OF_THE_WEIGHTS
    weights = 4 * cost.params * (copies + 7 * (replicas - 1) if on_cpu else 5)
    values = math.prod(cost.input_shape) * config.train.examples_per_step
    values += cost.activations * config.train.batch_size * on_cpu
    batch = 4 * values // cluster.workers
    available = psutil.virtual_memory().total
    if weights + batch > available:
        remedy = (
            (
                "Start from a smaller model."
                if config.model.init_from
                else "Lower model.width, model.depth or model.expansion."
            )
            if weights > batch
            else "Lower --batch_size; raising train.accumulate by as much gives the same result."
        )
        raise InputError(
            f"Training {cost.params:,} parameters on batches of {config.train.batch_size:,} needs "
            f"about {(weights + batch) / 2**30:,.0f} GiB of memory, and this machine has "
            f"{available / 2**30:.0f}. {remedy}"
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


def check_causal(config: Config, data: Dataset) -> None:
    """The lab's own blocks treat each token alone. A user's has to be tried."""
    model = config.model
    if data.spec.tokens and model.plugin_parts and causality.sees_the_future(model, data.spec):
        raise InputError(
            f"The {builder.plugins_named(model)} lets a token see the ones after it, which it has "
            "to predict. On text, no output may depend on a later token."
        )
