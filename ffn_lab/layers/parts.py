"""What the layers are made of: activations, initialisers, norms and dense maps, by name."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import keras
from keras import ops

from ffn_lab.backend import keras_private
from ffn_lab.backend.tensors import Shape, Tensor, gelu
from ffn_lab.layers import registry
from ffn_lab.layers.registry import Place
from ffn_lab.system.names import REGISTERED

_T = TypeVar("_T")

serializable = keras.saving.register_keras_serializable(package="ffn_lab")

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": gelu,
    "gelu_tanh": lambda x: ops.gelu(x, approximate=True),
    "relu": ops.relu,
    "relu2": lambda x: ops.square(ops.relu(x)),
    "silu": ops.silu,
    "tanh": ops.tanh,
    "sigmoid": ops.sigmoid,
    "none": lambda x: x,
}

INITIALIZERS: dict[str, Callable[[], keras.Initializer]] = {
    "glorot": keras.initializers.GlorotUniform,
    "lecun": keras.initializers.LecunNormal,
    "he": keras.initializers.HeNormal,
    "orthogonal": keras.initializers.Orthogonal,
    "normal": lambda: keras.initializers.RandomNormal(stddev=0.02),
    "zeros": keras.initializers.Zeros,
}

NORMS: dict[str, Callable[..., keras.Layer]] = {
    "layer": keras.layers.LayerNormalization,
    "rms": keras.layers.RMSNormalization,
    "none": lambda epsilon, **kwargs: keras.layers.Identity(**kwargs),
}


class KeepsShape:
    """Spares Keras a trace of the layer's call."""

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape


class WeightRole(NamedTuple):
    """What a layer's `weight_roles` method says of a weight that it made with `add_weight`."""

    weight: Any
    kind: str  # matrix, experts (a matrix for each along the first axis), router, embedding, vector
    input_axes: int | None = None  # A matrix's leading axes that read the input: all but the last.


def choose(options: Mapping[str, _T], name: str, what: str) -> _T:
    if name not in options:
        raise ValueError(f"Unknown {what} {name!r}. Choose from {', '.join(options)}.")
    return options[name]


def activation(name: str, place: Place, dtype: Any) -> Callable[[Tensor], Tensor]:
    """A function, or a new layer of a plug-in's."""
    found = choose(ACTIVATIONS | REGISTERED["activation"], name, "activation")
    return registry.make(found, place, "activation", dtype) if isinstance(found, type) else found


def norm(kind: str, epsilon: float, name: str, place: Place, dtype: Any = None) -> keras.Layer:
    found = choose(NORMS | REGISTERED["norm"], kind, "norm")
    if kind in NORMS:
        return found(epsilon=epsilon, dtype=dtype, name=name)
    return registry.make(found, place, name, dtype, epsilon=epsilon)


def rule(name: str, place: Place, sublayer: int, dtype: Any = None) -> keras.Layer | None:
    """A plug-in's residual rule. The plain sum needs no layer."""
    found = choose({"sum": None} | REGISTERED["residual"], name, "residual")
    return found and registry.make(found, place, "residual", dtype, sublayer=sublayer)


def build_keeping_shape(part: Any, shape: Shape, what: str, dtype: str) -> None:
    """Build a layer, with any that it leaves to its first call. A function needs nothing."""
    if not isinstance(part, keras.Layer):
        return
    # A call would add a node to a built layer, which a saved model that also uses it directly
    # trips over.
    trace = part.compute_output_spec if part.built else part
    tokens = registry.tokens_for(part, keras.KerasTensor(shape[:-1], "int32"))
    output = trace(keras.KerasTensor(shape, dtype), **tokens)
    if tuple(output.shape[1:]) != tuple(shape[1:]):
        raise ValueError(
            f"{what} must keep its input's shape, but {type(part).__name__} turns "
            f"{tuple(shape[1:])} into {tuple(output.shape[1:])}."
        )


def build_activation(owner: keras.Layer, units: int) -> None:
    build_keeping_shape(owner.activate, (None, units), "An activation", owner.compute_dtype)


def dense(
    owner: keras.Layer, name: str, inputs: int, units: int, init: str, use_bias: bool = True
) -> keras.layers.Dense:
    """A built Dense layer in its owner's precision."""
    initializer = choose(INITIALIZERS, init, "init")()
    layer = keras.layers.Dense(
        units,
        use_bias=use_bias,
        kernel_initializer=initializer,
        name=name,
        dtype=owner.dtype_policy,
    )
    layer.build((None, inputs))
    return layer


def children(layer: keras.Layer) -> dict[str, keras.Layer]:
    """The layers that a layer holds, by attribute: `up`, or `norms/0` for one in a list."""
    found: dict[int, tuple[str, keras.Layer]] = {}
    # Keras lists each of them once more in attributes of its own, whose names would be worse keys.
    for name, value in sorted(
        vars(layer).items(),
        key=lambda item: (not isinstance(item[1], keras.Layer), item[0][0] == "_"),
    ):
        places: Iterable[tuple[str, Any]] = [(name, value)]
        if isinstance(value, dict | list | tuple):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            places = ((f"{name}/{key}", item) for key, item in items)
        for place, item in places:
            if isinstance(item, keras.Layer):
                found.setdefault(id(item), (place, item))
    return dict(found.values())


def descendants(layer: keras.Layer) -> list[keras.Layer]:
    """The layers inside a layer, at any depth, each once."""
    found = [layer]
    for owner in found:
        found += [child for child in children(owner).values() if child not in found]
    return found[1:]


def holds_plugin(layer: keras.Layer) -> bool:
    """Whether it is a plug-in's layer, or has one inside."""
    return any(map(registry.is_plugin, [layer, *descendants(layer)]))


def shares(layer: keras.Layer) -> bool:
    """Whether it takes the argument `shared`, or has a layer inside that does."""
    return any(getattr(each, "wants_shared", False) for each in (layer, *descendants(layer)))


def drop_bias(layer: keras.Layer) -> None:
    """From a Dense layer or a convolution that is built already."""
    keras_private.untrack(layer, layer.bias)
    layer.bias, layer.use_bias, layer.has_dropped_bias = None, False, True


def weighted_sum(*terms: tuple[Tensor, Tensor]) -> Tensor:
    """Of (scalar, tensor) pairs. In 16 bits, a step would be too small to move a scalar near 1."""
    total = sum(weight * ops.cast(x, "float32") for weight, x in terms)
    return ops.cast(total, terms[0][1].dtype)


def rounded(units: float, multiple: int) -> int:
    """The nearest positive multiple."""
    return multiple * max(1, round(units / multiple))


def rows(shape: Shape) -> int:
    """The vectors in one example of this shape: its tokens, or 1."""
    return math.prod(shape[1:-1])


def kernel_size(*layers: keras.layers.Dense) -> int:
    return sum(math.prod(layer.kernel.shape) for layer in layers)
