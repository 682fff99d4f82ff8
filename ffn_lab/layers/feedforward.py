"""The feedforward layers. Each treats every position alike and alone."""

from typing import Any

import keras

from ffn_lab.backend.tensors import Shape, Tensor, on_rows
from ffn_lab.layers import parts
from ffn_lab.layers.composite import Composite


@parts.serializable
class FeedForward(parts.KeepsShape, Composite):
    """The transformer's feedforward layer (Vaswani et al. 2017).

    y = W2·act(W1·x + b1) + b2, for x of shape (..., width).

    Args:
        hidden: Width of the hidden layer. By default it follows from `expansion`.
        expansion: Hidden width over input width. Below 1 it makes a bottleneck.
        multiple_of: A hidden width that follows from `expansion` is rounded to a multiple of this.
        activation: gelu (exact), gelu_tanh, relu, relu2 (squared), silu, tanh, sigmoid, none,
            or one that `register_activation` has added.
        dropout: Share of the hidden units dropped in training.
        use_bias: Whether the linear layers have biases.
        init: The initializer: glorot, lecun, he, orthogonal or normal (standard deviation 0.02).
        zero_output: Start W2 at zero, so that a residual block starts as the identity.
    """

    def __init__(
        self,
        hidden: int | None = None,
        *,
        expansion: float = 4.0,
        multiple_of: int = 1,
        activation: str = "gelu",
        dropout: float = 0.0,
        use_bias: bool = True,
        init: str = "glorot",
        zero_output: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if expansion <= 0 or (hidden is not None and hidden < 1):
            raise ValueError(f"hidden={hidden} and expansion={expansion} must be positive.")
        self.hidden = hidden
        self.expansion = expansion
        self.multiple_of = multiple_of
        self.activation = activation
        self.dropout = dropout
        self.use_bias = use_bias
        self.init = init
        self.zero_output = zero_output
        self.activate = parts.activation(activation, self.place, self.dtype_policy)
        self.drop = keras.layers.Dropout(dropout, dtype=self.dtype_policy, name="drop")
        self.supports_masking = True
        self.pass_on_freeze()

    def default_hidden(self, width: int) -> float:
        return self.expansion * width

    def build(self, input_shape: Shape) -> None:
        width = input_shape[-1]
        self.units = self.hidden or parts.rounded(self.default_hidden(width), self.multiple_of)
        self.up = parts.dense(self, "up", width, self.units, self.init, self.use_bias)
        parts.build_activation(self, self.units)
        output_init = "zeros" if self.zero_output else self.init
        self.down = parts.dense(self, "down", self.units, width, output_init, self.use_bias)

    def hidden_units(self, x: Tensor) -> Tensor:
        return self.activate(self.up(x))

    def call(self, x: Tensor, training: bool = False) -> Tensor:
        return on_rows(lambda x: self.down(self.drop(self.hidden_units(x), training=training)), x)

    def multiply_adds(self, input_shape: Shape) -> int:
        return parts.rows(input_shape) * parts.kernel_size(self.up, self.down)

    def get_config(self) -> dict[str, Any]:
        names = "hidden expansion multiple_of activation dropout use_bias init zero_output"
        return super().get_config() | {name: getattr(self, name) for name in names.split()}


@parts.serializable
class GatedFeedForward(FeedForward):
    """A feedforward layer whose hidden units are gated (Shazeer 2020).

    y = W2·(act(Wg·x + bg) ⊙ (W1·x + b1)) + b2.

    The activation names the variant: silu is SwiGLU (the default), gelu GEGLU, relu ReGLU, sigmoid
    GLU, and none bilinear. Unless `hidden` is given it is two thirds of `expansion` × width, so
    that three matrices hold as many weights as `FeedForward`'s two. The other arguments are the
    same.
    """

    def __init__(
        self, hidden: int | None = None, *, activation: str = "silu", **kwargs: Any
    ) -> None:
        super().__init__(hidden, activation=activation, **kwargs)

    def default_hidden(self, width: int) -> float:
        return 2 / 3 * self.expansion * width

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        self.gate = parts.dense(self, "gate", input_shape[-1], self.units, self.init, self.use_bias)

    def hidden_units(self, x: Tensor) -> Tensor:
        return self.activate(self.gate(x)) * self.up(x)

    def multiply_adds(self, input_shape: Shape) -> int:
        return parts.rows(input_shape) * parts.kernel_size(self.gate, self.up, self.down)


@parts.serializable
class HiddenLayer(Composite):
    """One layer of the classic MLP: y = act(W·x + b)."""

    def __init__(
        self,
        units: int,
        *,
        activation: str = "relu",
        dropout: float = 0.0,
        init: str = "glorot",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.units = units
        self.activation = activation
        self.dropout = dropout
        self.init = init
        self.activate = parts.activation(activation, self.place, self.dtype_policy)
        self.drop = keras.layers.Dropout(dropout, dtype=self.dtype_policy, name="drop")
        self.supports_masking = True
        self.pass_on_freeze()

    def build(self, input_shape: Shape) -> None:
        self.up = parts.dense(self, "up", input_shape[-1], self.units, self.init)
        parts.build_activation(self, self.units)

    def call(self, x: Tensor, training: bool = False) -> Tensor:
        return self.drop(self.activate(self.up(x)), training=training)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.units)

    def multiply_adds(self, input_shape: Shape) -> int:
        return parts.rows(input_shape) * parts.kernel_size(self.up)

    def get_config(self) -> dict[str, Any]:
        names = ("units", "activation", "dropout", "init")
        return super().get_config() | {name: getattr(self, name) for name in names}
