"""Hashes of what a trial depends on, beside its settings and its data."""

import functools
import hashlib
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from ffn_lab.backend import devices
from ffn_lab.config import Config, RuntimeConfig
from ffn_lab.config.given import Plugins
from ffn_lab.errors import InputError, first_line
from ffn_lab.models import builder, params, traced_graph
from ffn_lab.pretrained import architectures
from ffn_lab.store.spec import DataSpec
from ffn_lab.store.study import Computation
from ffn_lab.system import plugins, source
from ffn_lab.system.names import REGISTERED

_OF_A_RUN = ("model.keras", "checkpoints/*.npz", "data.json")
_OF_A_CHECKPOINT = ("**/*.safetensors", "*.json")
_ROUNDING = 1e-5


@functools.cache
def code() -> str:
    """Of the lab and its libraries. A process goes on with the code that it has loaded."""
    versions = source.library_versions() | {"tensorflow": tf.__version__}
    return _hash(source.of_package(), sorted(versions.items()))


def build(runtime: RuntimeConfig) -> str:
    """Of that code and the kind of device."""
    cards = {
        tf.config.experimental.get_device_details(gpu).get("device_name", "GPU")
        for gpu in devices.usable_gpus(runtime)
    }
    return _hash(code(), sorted(cards))


def plugins_used(config: Config, files: Plugins) -> dict[str, str]:
    """The files that define the run's parts, and any that registers none and so may do anything."""
    used = config.model.plugin_parts
    has_layers = any(
        key in ("block", "token_mixing") and name in REGISTERED[key] for key, name in used
    )
    needed: set[str] = set()
    others: set[str] = set()
    for key, registered in REGISTERED.items():
        for name, part in registered.items():
            # A user's layer may name another file's activation or norm.
            is_needed = (key, name) in used or (has_layers and key in ("activation", "norm"))
            (needed if is_needed else others).add(part.__module__)
    return {
        name: digest
        for name, digest in plugins.loaded(files).items()
        if plugins.module_name(digest) not in others - needed
    }


def computation(config: Config, spec: DataSpec, files: Plugins) -> Computation | None:
    """What a model with a plug-in computes. The settings and the lab's code decide any other."""
    model, patches = config.model, plugins.without_parts(files)
    if not (model.plugin_parts or patches):
        return None
    if model.is_trees:
        return Computation(graph=_hash(patches), first_weights=[])
    with tf.device("CPU"):  # Wherever it is planned, it draws the same.
        built = builder.build(model, spec, seed=0)
        core = builder.computing_in(config.train.precision, built, model, spec, seed=0).core
        try:
            graph = traced_graph.digest(core, (config.train.batch_size, *spec.input_shape))
        except Exception as error:
            raise InputError(
                f"The {builder.plugins_named(model)} fails in a compiled training step: "
                f"{first_line(error)}.{builder.precision_advice(config.train.precision)}"
                + plugins.pointing_at(plugins.line_of(error))
            ) from error
    # Keras numbers the layers that have no name, in the order in which the process made them.
    roles = [replace(info, path="") for info in params.of(*built, by_shape=model.guess_roles)]
    return Computation(
        graph=_hash(graph, roles, patches), first_weights=[*map(_sketch, built.core.weights)]
    )


def still_computes(
    planned: Computation | None, config: Config, spec: DataSpec, files: Plugins
) -> bool:
    """Another processor may round the first weights differently."""
    found = computation(config, spec, files)
    if not (planned and found) or len(planned.first_weights) != len(found.first_weights):
        return planned == found
    differs = _differences(planned, found)
    if differs.any() and not plugins.edited(config.plugins):
        # What it draws without the seed differs in every trial anyway.
        differs &= ~_differences(found, computation(config, spec, files) or found)
    return not differs.any()


def origin(config: Config) -> str:
    """Of the weights that `model.init_from` names. A name on Hugging Face has its commit."""
    if not (name := config.model.init_from):
        return ""
    patterns = _OF_A_RUN if architectures.is_run(name) else _OF_A_CHECKPOINT
    paths = sorted(path for pattern in patterns for path in Path(name).glob(pattern))
    digest = hashlib.sha256(b"" if paths else name.encode())
    for path in paths:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:24]


def _sketch(weight: keras.Variable) -> tuple[float, float]:
    """Its norm, and its product with a fixed random vector, which any change to it moves."""
    values = np.nan_to_num(np.asarray(weight.numpy(), np.float32)).astype(np.float64).ravel()
    direction = np.random.RandomState(0).uniform(-1, 1, len(values))
    return float(np.sqrt(np.sum(values**2))), float(np.sum(values * direction))


def _differences(ours: Computation, theirs: Computation) -> np.ndarray:
    """Whether each weight differs, and then whether the graph does."""
    first, second = (np.reshape(each.first_weights, (-1, 2)) for each in (ours, theirs))
    in_weights = (np.abs(first - second) > _ROUNDING * first[:, :1]).any(1)
    return np.append(in_weights, ours.graph != theirs.graph)


def _hash(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]
