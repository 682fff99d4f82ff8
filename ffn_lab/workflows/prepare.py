"""The second pass over a run's settings: what depends on the data, a plug-in or the machine."""

import math
import os
import platform

import keras
import numpy as np
import psutil
import tensorflow as tf

from ffn_lab import __version__, settings
from ffn_lab.config import Config
from ffn_lab.data.rows import Dataset
from ffn_lab.errors import InputError
from ffn_lab.layers import registry
from ffn_lab.models import builder, causality
from ffn_lab.models.cost import Cost
from ffn_lab.spec import dimensions
from ffn_lab.training.cluster import Cluster

EVALUATIONS = 10
NO_SIZE = dict.fromkeys(("params", "params_by_part", "flops_per_example"))  # That of trees.
# Two Keras models, the best weights, the gradient, and weights with two slots before and after.
_COPIES_OF_THE_WEIGHTS = 10


def resolve(config: Config, data: Dataset, dataset_name: str) -> Config:
    """The settings with everything that was left open filled in."""
    train = config.train
    by_epochs = math.ceil(train.epochs * data.epoch / train.examples_per_step)
    steps = train.steps or max(by_epochs, train.min_steps)
    filled = {
        "data.dataset": dataset_name,
        "train.steps": steps,
        "train.log_every": train.log_every or max(1, min(50, steps // 20)),
        "train.evaluate_every": train.evaluate_every or math.ceil(steps / EVALUATIONS),
        "train.precision": "float32" if train.precision == "auto" else train.precision,
    }
    if config.data.data_dir:
        filled["data.data_dir"] = os.path.abspath(os.path.expanduser(config.data.data_dir))
    if (origin := config.model.init_from) and os.path.exists(os.path.expanduser(origin)):
        filled["model.init_from"] = os.path.realpath(os.path.expanduser(origin))
    if config.model.stem == "patches" and not data.spec.columns:
        filled["model.patch"] = builder.patch_size(config.model, data.spec)
    sizes = data.spec.input_shape[:-1]
    spatial = [key for key in ("shift", "flip", "erase") if getattr(config.data, key)]
    spatial = spatial * config.data.augment + ["permute_pixels"] * config.data.permute_pixels
    if spatial and not sizes:
        raise InputError(f"data.{spatial[0]} does not apply to vectors. Leave it out.")
    if config.data.augment and sizes and config.data.shift >= min(sizes):
        raise InputError(
            f"data.shift={config.data.shift} would move the {dimensions(sizes)} examples of "
            f"{data.spec.name} out of view. Use less than {min(sizes)}."
        )
    return settings.replace(config, filled)


def check_memory(config: Config, cost: Cost, cluster: Cluster) -> None:
    """Refuse what cannot fit in this machine's memory. A GPU's own is tried by a first step."""
    on_cpu = cluster.kind == "CPU"
    replicas = cluster.replicas // cluster.workers
    weights = 4 * cost.params * (_COPIES_OF_THE_WEIGHTS + 7 * (replicas - 1) if on_cpu else 5)
    values = math.prod(cost.input_shape) * config.train.examples_per_step
    values += cost.activations * config.train.batch_size * on_cpu
    batch = 4 * values // cluster.workers
    available = psutil.virtual_memory().total
    if weights + batch > available:
        remedy = (
            "Lower model.width, model.depth or model.expansion."
            if weights > batch
            else "Lower --batch_size; raising train.accumulate by as much gives the same result."
        )
        raise InputError(
            f"Training {cost.params:,} parameters on batches of {config.train.batch_size:,} needs "
            f"about {(weights + batch) / 2**30:,.0f} GiB of memory, and this machine has "
            f"{available / 2**30:.0f}. {remedy}"
        )


def check_weights_fit(cost: Cost) -> None:
    """For a model that is only run: its weights, their gradient, and a copy on the way in."""
    if 4 * 4 * cost.params > psutil.virtual_memory().total:
        raise InputError(
            f"A model of {cost.params:,} parameters does not fit in this machine's memory."
        )


def check_trees(data: Dataset, cluster: Cluster) -> None:
    if data.is_streamed or cluster.workers > 1:
        raise InputError("Trees train on one machine, with their data in its memory.")


def check_causal(config: Config, data: Dataset) -> None:
    """The lab's own blocks treat each token alone. A user's has to be tried."""
    is_users = config.model.block not in registry.BUILT_IN
    if data.spec.tokens and is_users and causality.sees_the_future(config.model, data.spec):
        raise InputError(
            f"The block {config.model.block} lets a token see the ones after it, which it has to "
            "predict. On text, a block must not mix along the tokens' axis from later to earlier."
        )


def environment(cluster: Cluster) -> dict[str, object]:
    return {
        "ffn_lab": __version__,
        "python": platform.python_version(),
        "tensorflow": tf.__version__,
        "keras": keras.__version__,
        "numpy": np.__version__,
        "platform": platform.platform(),
        "cpu_cores": os.cpu_count(),
        "devices": str(cluster),
        "tf32": cluster.devices.uses_tf32,
    }
