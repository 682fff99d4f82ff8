"""The two ways in which the lab knows a plug-in again, whatever its files say.

Its graph is exact and covers training, so trials are reused and runs resumed by it. A new Keras may
change any graph, so a trained model is reopened by its outputs, within a tolerance.
"""

from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from ffn_lab.config import Config, ModelConfig
from ffn_lab.config.given import Plugins
from ffn_lab.models import builder, params
from ffn_lab.models.builder import Built
from ffn_lab.plugins import traced_graph
from ffn_lab.store.spec import DataSpec
from ffn_lab.store.study import Computation
from ffn_lab.system import plugins, source
from ffn_lab.system.names import REGISTERED
from ffn_lab.system.plugins import IMPORTED, LOADED

Outputs = list[list[float]]  # For each example, a number for each of its tokens.
_EXAMPLES, _LONGEST = 8, 64
_NAMED = {"activation", "norm"}
_OF_OUTPUTS, _OF_WEIGHTS = 2e-4, 1e-5  # How far another processor's rounding may move them.


def graph(built: Built, model: ModelConfig, spec: DataSpec) -> str:
    """A hash of its passes and gradients, and of its weights' roles."""
    try:
        traced = traced_graph.digest(built.core, (2, *spec.input_shape))
    except Exception as error:
        raise builder.failed_step(model, built.core.layers[2].compute_dtype, error) from error
    # Keras numbers the layers that have no name, in the order in which the process made them.
    roles = [replace(info, path="") for info in params.of(*built, by_shape=model.guess_roles)]
    return source.hashed(traced, roles)


def computation(
    config: Config, spec: DataSpec, files: Plugins, bases: dict[str, keras.Model] | None = None
) -> Computation | None:
    """The graph and the first weights. The settings and the lab's code decide any other model.

    `bases` keeps the model at µP's base width, which the sizes of a ladder share.
    """
    model, bases = config.model, {} if bases is None else bases
    # A file that registers nothing is there to do other things.
    idle = (str(file) for file in files if not LOADED[str(file)].parts)
    patches = [source.of_text(t) for f in idle for t in (LOADED[f].text, *IMPORTED[f].values())]
    if model.is_trees or not (model.plugin_parts or patches):
        return Computation(graph=source.hashed(patches), first_weights=[]) if patches else None
    key = repr((model.at_width(model.base_width) if model.width_ratio != 1 else model, spec))
    with tf.device("CPU"):  # Wherever it is planned, it draws the same.
        built = builder.build(model, spec, 0, bases.get(key))
        traced = graph(
            builder.computing_in(config.train.precision, built, model, spec, 0), model, spec
        )
    if built.base:
        bases[key] = built.base
    sketches = [*map(_sketch, built.core.weights)]
    return Computation(graph=source.hashed(traced, patches), first_weights=sketches)


def still_computes(
    planned: Computation | None, config: Config, spec: DataSpec, files: Plugins
) -> bool:
    found = computation(config, spec, files)
    if not (planned and found) or len(planned.first_weights) != len(found.first_weights):
        return planned == found
    differs = _differences(planned, found)
    if differs.any() and not edited(config):
        # What it draws without the seed differs in every trial anyway.
        differs &= ~_differences(found, computation(config, spec, files) or found)
    return not differs.any()


def is_a_users(model: ModelConfig) -> bool:
    """Whether it has a plug-in that is not from the catalogue."""
    return any(name in REGISTERED[kind] for kind, name in model.plugin_parts)


def draws_constants(model: ModelConfig, spec: DataSpec) -> bool:
    """Whether a user's plug-in gives each seed another graph, as a NumPy permutation does."""
    if not is_a_users(model):
        return False
    cores = (builder.build_core(model, spec, seed=seed) for seed in (0, 1))
    return len({graph(Built(core), model, spec) for core in cores}) > 1


def outputs(core: keras.Model, spec: DataSpec) -> Outputs:
    """On one made-up batch, which is always the same: RandomState's stream is frozen."""
    random = np.random.RandomState(0)
    if spec.tokens:
        shape = _EXAMPLES, min(spec.input_shape[0], _LONGEST)
        x = tf.constant(random.randint(len(spec.classes), size=shape), "int32")
    else:
        is_number = [column.kind != "category" for column in spec.columns] or 1
        x = tf.constant(random.randn(4 * _EXAMPLES, *spec.input_shape) * is_number, "float32")
    with tf.device("CPU"), keras.StatelessScope():  # A GPU may round its matmuls to TF32.
        y = np.asarray(core(x, training=False), np.float64)
    return [*(y @ random.randn(y.shape[-1])).reshape(len(y), -1).tolist()]


def agree(stored: Outputs, found: Outputs) -> bool:
    """In all examples but one, which rounding may have sent to another expert."""
    size = float(np.nan_to_num(np.abs(stored), posinf=0).mean())
    is_near = np.isclose(found, stored, 0, _OF_OUTPUTS * size, equal_nan=True)
    return bool((~is_near).any(1).sum() <= 1)


def files_used(model: ModelConfig, files: Plugins) -> dict[str, str]:
    """The hashes of those that define its parts, and of any that registers none."""
    used = {*model.plugin_parts}
    # A user's layer may name another file's activation or norm.
    has_layers = any(kind not in _NAMED and n in REGISTERED[kind] for kind, n in used)
    return {
        Path(path).name: plugins.digest(file.text)
        for path in files
        if not (file := LOADED[str(path)]).parts
        or used & {*file.parts}
        or (has_layers and {kind for kind, _ in file.parts} & _NAMED)
    }


def edited(config: Config) -> list[str]:
    """Its files whose recorded text is not what this process runs."""
    latest = [(Path(path).name, plugins.digest(file.text)) for path, file in LOADED.items()][::-1]
    return [
        name
        for name, digest in config.plugins.items()
        if next((found for own, found in latest if own == name or found == digest), "") != digest
    ]


def _sketch(weight: keras.Variable) -> tuple[float, float]:
    """Its norm, and its product with a fixed random vector, which any change to it moves."""
    values = np.nan_to_num(np.asarray(weight.numpy(), np.float32)).astype(np.float64).ravel()
    direction = np.random.RandomState(0).uniform(-1, 1, len(values))
    return float(np.sqrt(np.sum(values**2))), float(np.sum(values * direction))


def _differences(ours: Computation, theirs: Computation) -> np.ndarray:
    """Whether each weight differs, and then whether the graph does."""
    first, second = (np.reshape(each.first_weights, (-1, 2)) for each in (ours, theirs))
    in_weights = (np.abs(first - second) > _OF_WEIGHTS * first[:, :1]).any(1)
    return np.append(in_weights, ours.graph != theirs.graph)
