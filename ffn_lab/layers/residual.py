"""The wrapper that owns everything around a branch."""

from collections.abc import Sequence
from typing import Any, Self

import keras
from keras import ops

from ffn_lab.backend.attention import Rotary
from ffn_lab.backend.tensors import Shape, Tensor
from ffn_lab.layers import parts, registry
from ffn_lab.layers.composite import Composite, serialize_shared
from ffn_lab.layers.parts import WeightRole


@parts.serializable
class Residual(parts.KeepsShape, Composite):
    """A branch f with its skip connection and its norm N (He et al. 2016, Xiong et al. 2020).

    pre: y = x + f(N(x)).  post: y = N(x + f(x)).  sandwich: y = x + N(f(N(x))).

    Args:
        branch: A layer that keeps its input's shape. If its `call` names `tokens`, it gets those
            that this layer is called with.
        norm: layer, rms, none, or one that `register_norm` has added.
        norm_position: pre, post or sandwich.
        epsilon: The norm's epsilon.
        skip: Without it the `x +` is left out, and nothing else changes.
        dropout: Share of the branch's outputs dropped in training.
        stochastic_depth: Chance that an example skips the branch in training (Huang et al. 2016).
        layer_scale: Initial value of a learned scale for each of the branch's channels
            (Touvron et al. 2021), or None for no scale.
        residual: sum, or a rule that `register_residual` has added. With a rule, pre is
            y = write(x, f(N(read(x)))).
        streams: The rule's own `streams`. Then x is (..., streams, width).
        sublayer: This layer's place among all of its kind, for a rule that names it.
        rotary: The base and any stretch of the rotary positions that `rotate` gives the branch.
    """

    def __init__(
        self,
        branch: keras.Layer,
        *,
        norm: str = "layer",
        norm_position: str = "pre",
        epsilon: float = 1e-6,
        skip: bool = True,
        dropout: float = 0.0,
        stochastic_depth: float = 0.0,
        layer_scale: float | None = None,
        residual: str = "sum",
        streams: int | None = None,
        sublayer: int = 0,
        rotary: Sequence[float] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if stochastic_depth and not skip:
            raise ValueError("stochastic_depth drops the branch, so it needs skip=True.")
        if residual != "sum" and (norm_position == "post" or not skip):
            raise ValueError("A residual rule needs skip=True, and its norm before the branch.")
        self.norm = norm
        self.norm_position = norm_position
        self.epsilon = epsilon
        self.skip = skip
        self.dropout = dropout
        self.stochastic_depth = stochastic_depth
        self.layer_scale = layer_scale
        self.residual, self.streams, self.sublayer = residual, streams, sublayer
        self.rule = parts.rule(residual, self.place, sublayer, self.dtype_policy)
        self.rotary = tuple(rotary)
        if rotary:
            branch.models_rotary = Rotary(rotary[0], self.rotary[1:])
        self.branch = branch
        self.wants_tokens = registry.reads_tokens(branch)
        count = parts.choose({"pre": 1, "post": 1, "sandwich": 2}, norm_position, "norm_position")
        self.norms = [
            parts.norm(norm, epsilon, f"norm_{index}", self.place, self.dtype_policy)
            for index in range(count)
        ]
        for layer in self.norms:
            layer.supports_masking = True  # Keras's RMSNormalization does not say so itself.
        self.drop = keras.layers.Dropout(dropout, dtype=self.dtype_policy, name="drop")
        self.supports_masking = True
        self.pass_on_freeze()

    def build(self, input_shape: Shape) -> None:
        input_shape = self.shape_for_branch(input_shape)
        self.has_tokens = len(input_shape) > 2
        if self.rule:
            self._build_rule(self.rule, self.shape_for_rule(input_shape))
        for norm in self.norms:
            parts.build_keeping_shape(norm, input_shape, "A norm", self.compute_dtype)
        parts.build_keeping_shape(self.branch, input_shape, "A branch", self.compute_dtype)
        self.drop_branch = keras.layers.Dropout(
            self.stochastic_depth,
            noise_shape=(None, *[1] * (len(input_shape) - 1)),
            dtype=self.dtype_policy,
            name="drop_branch",
        )
        if self.layer_scale is not None:
            initializer = keras.initializers.Constant(self.layer_scale)
            self.scale = self.add_weight(input_shape[-1:], initializer, name="layer_scale")

    def shape_for_branch(self, shape: Shape) -> Shape:
        """From that of the stream."""
        return (*shape[:-2], shape[-1]) if self.streams else shape

    def shape_for_rule(self, shape: Shape) -> Shape:
        """From that of the branch's input. Data without tokens has one for each example."""
        streams = (self.streams,) if self.streams else ()
        return (shape[0], *(shape[1:-1] or (1,)), *streams, shape[-1])

    def _build_rule(self, rule: keras.Layer, shape: Shape) -> None:
        parts.build_keeping_shape(rule, shape, "A residual rule's write", self.compute_dtype)
        if getattr(rule, "streams", None) != self.streams:
            raise ValueError(
                f"{type(rule).__name__}.streams should be {self.streams} in every layer. Set it in "
                "the class or in its constructor."
            )

    def _by_rule(self, *tensors: Tensor, **options: Any) -> Tensor:
        assert self.rule
        y = self.rule(*(x if self.has_tokens else x[:, None] for x in tensors), **options)
        return ops.cast(y if self.has_tokens else y[:, 0], self.compute_dtype)

    def branch_input(self, x: Tensor) -> Tensor:
        x = self._by_rule(x, only_reads=True) if self.rule else x
        return x if self.norm_position == "post" else self.norms[0](x)

    def contribution(self, x: Tensor, training: bool = False, tokens: Tensor = None) -> Tensor:
        """What the block adds to the stream."""
        y = self.branch(self.branch_input(x), **registry.tokens_for(self.branch, tokens))
        return self.finish(y, training)

    def finish(self, y: Tensor, training: bool = False) -> Tensor:
        """From the branch's output to the block's contribution."""
        y = ops.cast(y, self.compute_dtype)
        if self.norm_position == "sandwich":
            y = self.norms[1](y)
        if self.layer_scale is not None:
            y = y * self.scale
        return self.drop_branch(self.drop(y, training=training), training=training)

    def join(self, x: Tensor, contribution: Tensor) -> Tensor:
        """The stream after the block."""
        if self.rule:
            return self._by_rule(x, contribution)
        y = x + contribution if self.skip else contribution
        return self.norms[0](y) if self.norm_position == "post" else y

    def call(self, x: Tensor, training: bool = False, tokens: Tensor = None) -> Tensor:
        return self.join(x, self.contribution(x, training, tokens))

    def weight_roles(self) -> list[WeightRole]:
        return [] if self.layer_scale is None else [WeightRole(self.scale, "vector")]

    def get_config(self) -> dict[str, Any]:
        names: tuple[str, ...] = ("norm", "norm_position", "epsilon", "skip")
        names += ("dropout", "stochastic_depth")
        names += ("residual", "streams", "sublayer") if self.rule else ()
        names += ("rotary",) if self.rotary else ()
        config = super().get_config() | {name: getattr(self, name) for name in names}
        return config | {"layer_scale": self.layer_scale, "branch": serialize_shared(self.branch)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config | {"branch": keras.saving.deserialize_keras_object(config["branch"])})
