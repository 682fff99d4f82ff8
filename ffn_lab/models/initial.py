"""Initial weights that follow from the seed and each weight's path.

Two arms then start alike wherever they have the same weight, which makes their difference less
noisy.
"""

import functools
import hashlib
import itertools
import random
import re
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from ffn_lab.backend import keras_private
from ffn_lab.backend.tensors import Shape
from ffn_lab.config import ModelConfig
from ffn_lab.layers import MixerBlock, Residual, parts, registry
from ffn_lab.layers.attention import GroupedAttention, SelfAttention
from ffn_lab.layers.experts import ExpertMaps
from ffn_lab.models import params, pieces, uses, zero_start
from ffn_lab.models.params import ParamInfo, Role

_Kernel = tuple[str, keras.Layer]  # A path, and a layer that has a kernel and its initializer.
Draw = Callable[[int], Any]  # A weight's first values for any seed.
_INITIALIZERS_A_LAYER = 100


def reseed(seed: int | None, path: str) -> None:
    """For the weights that layers make with `add_weight`: initializers draw seeds from `random`."""
    if seed is not None:
        random.seed(_seed_of(seed, path))


def draw(core: keras.Model, model: ModelConfig, seed: int) -> None:
    """Draw each kernel again by its path. `model.init` and `model.zero_branch` reach a plug-in."""
    _note_default_draws(core, seed)
    drawn: set[int] = set()  # A shared layer goes by its first path.
    others = _other_matrices(core, model)
    for path, root, shape in _roots(core):
        is_plugin = registry.is_plugin(root)
        is_branch = is_plugin and root.name in ("feedforward", "mixing")
        renamed = {}
        if is_branch and not model.guess_roles:
            renamed = _as_attention(path, root, shape, model) or _as_built_in(path, root, shape)
        for weight_path, owner, weight in _weights(path, root) if is_plugin else ():
            if id(weight) in others and id(weight) not in drawn:
                drawn.add(id(weight))
                if its := _initializer_of_matrices(owner, weight, model):
                    paths, info = renamed.get(id(weight), [weight_path]), others[id(weight)]
                    _start(weight, functools.partial(_matrices, its, info, paths), seed)
        for kernel_path, layer in _kernels(path, root):
            if id(layer.kernel) in drawn:
                continue
            drawn.add(id(layer.kernel))
            initializer = layer.kernel_initializer
            if is_plugin and _is_set_by_hand(layer):
                continue
            if is_plugin and _is_default(initializer):
                initializer = parts.INITIALIZERS[model.init]()
            own_path = renamed.get(id(layer.kernel), [kernel_path])[0]
            _start(layer.kernel, functools.partial(_kernel, layer, initializer, own_path), seed)
        if model.zeroes_last_weights and isinstance(root, SelfAttention | GroupedAttention):
            root.down.kernel.assign(keras.ops.zeros_like(root.down.kernel))
        elif model.zeroes_last_weights and is_branch:
            zero_start.apply(root, shape, getattr(core.layers[1], "vocabulary", 0))


def draw_of(weight: keras.Variable) -> Draw | None:
    """How `draw` would start this weight of a new model. None if no seed is known to change it."""
    return getattr(weight, "draw", None) if weight.numpy().any() else None


def match(core: keras.Model, base: keras.Model, model: ModelConfig) -> None:
    """Give each matrix the size that µP asks for, measured from the model at the base width.

    So µP holds whichever initializer made the matrix, a plug-in's own included.
    """
    for place, multiplier in size_multipliers(core, base, model).items():
        weight, narrow = core.trainable_variables[place], base.trainable_variables[place]
        weight.assign(resized(weight.numpy(), narrow.numpy(), multiplier))


def size_multipliers(core: keras.Model, base: keras.Model, model: ModelConfig) -> dict[int, float]:
    """By their places, for the matrices that grow with the width, and for a plug-in's tables."""
    infos = params.of(core, base, by_shape=model.guess_roles)
    in_blocks = {
        id(weight)
        for layer in core.layers[1:]
        if params.part_of(layer) == "blocks" and not model.guess_roles
        for weight in layer.weights
    }
    weights = zip(infos, core.trainable_variables, base.trainable_variables, strict=True)
    return {
        place: info.size_multiplier
        for place, (info, weight, narrow) in enumerate(weights)
        if info.is_matrix or (info.role is Role.EMBEDDING and id(weight) in in_blocks)
        if weight.shape != narrow.shape
    }


def resized(values: np.ndarray, narrow: np.ndarray, multiplier: float) -> np.ndarray:
    size, base_size = (np.sqrt(np.mean(np.square(each))) for each in (values, narrow))
    return values * float(multiplier * base_size / size) if size else values


def unreached(core: keras.Model, model: ModelConfig) -> tuple[str, ...]:
    """`init`, if a plug-in's block has chosen the first values of all its matrices."""
    others = _other_matrices(core, model)
    for path, root, _ in _roots(core):
        if registry.is_plugin(root) and root.name == "feedforward":
            initializers = [layer.kernel_initializer for _, layer in _kernels(path, root)]
            initializers += [
                keras_private.initializer_of(w) for w in root.weights if id(w) in others
            ]
            if not any(map(_is_default, initializers)):
                return ("init",)
    return ()


def _seed_of(seed: int, path: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed}/{path}".encode()).digest()[:4]) % (2**31 - 1)


def _start(weight: keras.Variable, how: Draw, seed: int) -> None:
    if (values := how(seed)) is not None:
        weight.draw = how
        weight.assign(values)


def _note_default_draws(core: keras.Model, seed: int) -> None:
    """Find each initializer's seed among those that followed a call of `reseed`."""
    names = [layer.name for layer in core.layers[1:]]
    origins = {
        own: (path, number)
        for path in ("inputs", *names, *(f"after {name}" for name in names))
        for number, own in enumerate(_default_seeds(seed, path))
    }
    for weight in core.weights:
        made_by = keras_private.initializer_of(weight)
        is_from_keras = type(made_by).__module__.startswith("keras.")
        if is_from_keras and (origin := origins.get(getattr(made_by, "seed", 0))):
            weight.draw = functools.partial(_by_default, made_by, weight, *origin)


def _default_seeds(seed: int, path: str) -> list[int]:
    return keras_private.default_seeds(random.Random(_seed_of(seed, path)), _INITIALIZERS_A_LAYER)


def _by_default(made_by: Any, weight: keras.Variable, path: str, number: int, seed: int) -> Any:
    config = made_by.get_config() | {"seed": _default_seeds(seed, path)[number]}
    return type(made_by).from_config(config)(weight.shape, dtype=weight.dtype)


def _kernel(layer: keras.Layer, initializer: Any, path: str, seed: int) -> Any:
    return _drawn(layer, initializer, _seed_of(seed, path))


def _roots(core: keras.Model) -> Iterator[tuple[str, keras.Layer, Shape]]:
    """Wrappers are left out of the path, so that a branch keeps its own whatever is beside it."""
    for layer in core.layers[1:]:
        shape = params.input_shape(core, layer)
        for piece in [layer.tokens, layer.channels] if isinstance(layer, MixerBlock) else [layer]:
            if isinstance(piece, Residual):
                branch = f"{layer.name}/{piece.branch.name}"
                for part, own in params.parts_of(piece, shape):
                    yield branch if part is piece.branch else f"{branch}/{part.name}", part, own
            else:
                yield layer.name, piece, shape


def _kernels(path: str, layer: keras.Layer) -> Iterator[_Kernel]:
    is_whole = isinstance(getattr(layer, "kernel", None), keras.Variable)
    if is_whole and isinstance(getattr(layer, "kernel_initializer", None), keras.Initializer):
        yield path, layer
    for name, child in _children(layer):
        yield from _kernels(f"{path}/{name}", child)


def _children(layer: keras.Layer) -> Iterator[tuple[str, keras.Layer]]:
    for attribute, child in parts.children(layer).items():
        # Keras numbers the layers that have no name, in the order in which the process made them.
        automatic = type(child).__name__.lower().replace("_", "")
        is_unnamed = re.sub(r"_\d+$|_", "", child.name) == automatic
        yield attribute if is_unnamed else child.name, child


def _weights(path: str, layer: keras.Layer) -> Iterator[tuple[str, keras.Layer, keras.Variable]]:
    """A bare weight called `up` has the path of the kernel of a layer that is called so."""
    inner = {id(w) for child in parts.children(layer).values() for w in child.weights}
    attributes = {id(value): name for name, value in vars(layer).items()}
    for number, weight in enumerate(w for w in layer.weights if id(w) not in inner):
        is_unnamed = re.fullmatch(r"variable(_\d+)?", weight.name)
        name = attributes.get(id(weight), number) if is_unnamed else weight.name
        yield path if name == "kernel" else f"{path}/{name}", layer, weight
    for name, child in _children(layer):
        yield from _weights(f"{path}/{name}", child)


def _other_matrices(core: keras.Model, model: ModelConfig) -> dict[int, ParamInfo]:
    """Those of plug-ins whose fans Keras would misread: all but the plain layers' kernels."""
    if model.guess_roles or not model.plugin_parts:
        return {}
    infos = dict(zip(map(id, core.trainable_variables), params.of(core), strict=True))
    found = {}
    for path, root, _ in _roots(core):
        if registry.is_plugin(root):
            plain = keras.layers.Dense | ExpertMaps
            kernels = {id(k.kernel) for _, k in _kernels(path, root) if isinstance(k, plain)}
            for key in map(id, root.trainable_variables):
                info = infos[key]
                if info.is_matrix and info.is_known and (key not in kernels or info.parts > 1):
                    found[key] = info
    return found


def _initializer_of_matrices(owner: keras.Layer, weight: keras.Variable, model: ModelConfig) -> Any:
    """None for a weight that stays as its block made it."""
    made_by = keras_private.initializer_of(weight)
    # An EinsumDense makes its kernel with a seeded copy of the initializer that it was given.
    initializer = (
        getattr(owner, "kernel_initializer", made_by) if weight.name == "kernel" else made_by
    )
    if made_by is None:
        return None
    if _is_default(initializer) and not initializer.get_config().get("input_axes"):
        initializer = parts.INITIALIZERS[model.init]()
    if not type(initializer).__module__.startswith("keras."):
        return None
    if (given := initializer.get_config()).get("seed", 0) is not None or given.get("input_axes"):
        return None  # It is a constant, or has a seed or fans of its own.
    if not np.array_equal(made_by(weight.shape, dtype=weight.dtype), weight):
        return None  # The block has changed it.
    return initializer


def _matrices(initializer: Any, info: ParamInfo, paths: list[str], first_seed: int) -> np.ndarray:
    """Each of the matrices in a weight starts as the kernel of a Dense layer of its size would.

    There is one path for all of them, or one for each.
    """
    seeds = [_seed_of(first_seed, path) for path in paths]
    (inputs, outputs), count = info.matrix, info.layout.count
    config, seed = initializer.get_config(), seeds[0]
    if isinstance(initializer, keras.initializers.VarianceScaling) and len(seeds) == 1:
        # All in one draw, since a depthwise convolution has a matrix for each channel.
        scale = {"fan_in": 1, "fan_out": inputs * info.parts / outputs}.get(
            initializer.mode, 2 * inputs / (inputs + outputs / info.parts)
        )
        each = keras.initializers.VarianceScaling(
            initializer.scale * scale, "fan_in", initializer.distribution, seed
        )
        values = np.stack(np.split(each((inputs, count * outputs)), count, 1))
    else:
        seeds = seeds + [_seed_of(seed, str(at)) for at in range(len(seeds), count * info.parts)]
        shape = inputs, outputs // info.parts
        drawn = [type(initializer).from_config(config | {"seed": s})(shape) for s in seeds]
        values = pieces.joined([*np.reshape(drawn, (count, -1, *shape)).swapaxes(0, 1)], info.cut)
    return info.layout.weights(values, info.shape)


def _as_attention(
    path: str, mixer: keras.Layer, shape: Shape, model: ModelConfig
) -> dict[int, list[str]]:
    """The paths of the built-in attention's matrices, for a token mixer that attends."""
    reading = uses.of(mixer, shape)
    if mixer.name != "mixing" or not reading.attention:
        return {}
    home, names = path.replace("/mixing", "/attention"), ["query", "key", "value", "down"]
    if model.has_plain_attention:
        home, names[-1] = f"{home}/attention", "attention_output"
    matrices = {key: use for key, use in reading.first.items() if use.kind == "matrix"}
    last = [*(reading.last & matrices.keys())]
    found: dict[int, list[str]] = {}
    for key, name in zip(reading.attention + (last if len(last) == 1 else []), names, strict=False):
        found.setdefault(key, []).append(f"{home}/{name}")
    return {
        k: paths
        for k, paths in found.items()
        if k in matrices and matrices[k].cut.parts == len(paths)
    }


def _as_built_in(path: str, block: keras.Layer, shape: Shape) -> dict[int, list[str]]:
    """The paths of a built-in block's matrices, for a block with as many under other names.

    They go by the order of their use, but of two that are multiplied, `up` has no activation.
    A fused matrix has a path for each of its pieces.
    """
    used = [each for each in uses.of(block, shape).first.items() if each[1].kind == "matrix"]
    used.sort(key=lambda each: each[1].number)
    if len(used) == 3:
        used[:2] = sorted(used[:2], key=lambda each: each[1].is_factor)
    matrices = dict(used)
    count = sum(use.cut.parts for use in matrices.values())
    paths = [f"{path}/{name}" for name in ("gate", "up", "down")]
    own = {name for name, _, weight in _weights(path, block) if id(weight) in matrices}
    if count not in (2, 3) or (own <= {*paths} and count == len(own)):
        return {}
    left = iter(paths[-count:])
    return {key: [*itertools.islice(left, use.cut.parts)] for key, use in matrices.items()}


def _is_default(initializer: Any) -> bool:
    """Whether a block has left the choice to its library."""
    if type(initializer) is keras.initializers.GlorotUniform:
        return initializer.get_config()["seed"] is None
    return getattr(initializer, "is_pytorchs_default", False)


def _is_set_by_hand(layer: keras.Layer) -> bool:
    """Whether the block has changed the kernel since its initializer made it, as by scaling it."""
    initializer = layer.kernel_initializer
    first = _drawn(layer, initializer, getattr(initializer, "seed", 0))
    return first is not None and not np.array_equal(first, layer.kernel)


def _drawn(layer: keras.Layer, initializer: Any, seed: int) -> Any:
    """A new kernel. None for an initializer that is the user's own, or that has a seed already."""
    if not type(initializer).__module__.startswith("keras."):
        return None
    config = initializer.get_config()
    if config.get("seed") is not None:
        return None
    if "seed" in config:
        config["seed"] = seed
    if isinstance(layer, keras.layers.EinsumDense) and config.get("input_axes", ()) is None:
        # As the layer does when it is built. Otherwise its fans would be those of a convolution.
        _, kernel, y = re.split(",|->", layer.equation)
        config["input_axes"] = [i for i, axis in enumerate(kernel) if axis not in y]
        config["output_axes"] = [i for i, axis in enumerate(kernel) if axis in y]

    def values(config: dict[str, Any], shape: tuple[int, ...]) -> Any:
        return type(initializer).from_config(config)(shape, dtype=layer.kernel.dtype)

    if not isinstance(layer, ExpertMaps):
        return values(config, layer.kernel.shape)
    # An expert starts the same however many others there are.
    seeds = (_seed_of(seed, str(expert)) for expert in range(layer.kernel.shape[0]))
    each = (config | {"seed": expert_seed} if "seed" in config else config for expert_seed in seeds)
    return np.stack([values(expert_config, layer.kernel.shape[1:]) for expert_config in each])
