"""Mixture-of-experts: a router, and feedforward layers of which each token uses a few."""

import math
import numbers
from typing import Any

import keras
from keras import ops

from ffn_lab.backend import notes
from ffn_lab.backend.notes import Routing
from ffn_lab.backend.tensors import Shape, Tensor, on_rows
from ffn_lab.layers import dispatch, parts
from ffn_lab.layers.composite import Composite
from ffn_lab.layers.feedforward import FeedForward, GatedFeedForward
from ffn_lab.layers.parts import WeightRole
from ffn_lab.system.names import GATED

MAX_EXPERTS = 4096
_TINY = 1e-20
_ARGUMENTS = (
    *("hidden", "experts", "top_k", "shared", "expert", "activation", "score", "renormalize"),
    *("routed_scale", "balance", "balance_weight", "bias_rate", "z_weight", "expansion", "init"),
    *("multiple_of", "zero_output"),
)


@parts.serializable
class MixtureOfExperts(parts.KeepsShape, Composite):
    """Each token uses the `top_k` experts that a router scores highest (Shazeer et al. 2017).

    y = Σ gᵢ·Expertᵢ(x) + Shared(x), where g = score(Wr·x), for x of shape (..., width).

    No token is dropped, and a token's output depends on that token alone. The router computes in
    float32. Its balance loss and z-loss go to `add_loss`. There are no biases.

    Args:
        hidden: Width of one expert. By default, the experts that a token uses together have the
            size of the dense layer with this `expansion`.
        experts: The number to choose from.
        top_k: The number that each token is routed to.
        shared: The number of further experts that every token uses (Dai et al. 2024).
        expert: swiglu, geglu, reglu, glu or bilinear, or ffn for a plain layer with `activation`.
        activation: That of an ffn (gelu by default), or another gate than the expert's name gives.
        score: softmax or sigmoid.
        renormalize: Whether a token's chosen scores are scaled to add up to 1. By default they are,
            unless `top_k` is 1, where the router would have no gradient from the task.
        routed_scale: A factor on the routed experts' output.
        balance: How the load is evened out: loss (Fedus et al. 2022), bias (Wang et al. 2024) or
            none. The bias only takes part in choosing the experts, and moves once a training step.
        balance_weight: The weight of the balance loss, which is 1 for an even load.
        bias_rate: How far the bias moves in a step.
        z_weight: The weight of the router's z-loss (Zoph et al. 2022).
        expansion, multiple_of, init, zero_output: As for `FeedForward`.
    """

    def __init__(
        self,
        hidden: int | None = None,
        *,
        experts: int = 8,
        top_k: int = 2,
        shared: int = 0,
        expert: str = "swiglu",
        activation: str | None = None,
        score: str = "softmax",
        renormalize: bool | None = None,
        routed_scale: float = 1.0,
        balance: str | None = "loss",
        balance_weight: float = 0.01,
        bias_rate: float = 0.001,
        z_weight: float = 0.001,
        expansion: float = 4.0,
        multiple_of: int = 1,
        init: str = "glorot",
        zero_output: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.hidden = hidden if hidden is None else _count("hidden", hidden, 1)
        self.experts = _count("experts", experts, 1, MAX_EXPERTS)
        self.top_k = _count("top_k", top_k, 1)
        if top_k > experts:
            raise ValueError(f"top_k={top_k} is more than experts={experts}. Lower top_k.")
        self.shared = _count("shared", shared, 0, MAX_EXPERTS)
        self.expert = _word("expert", expert, ("ffn", *GATED))
        self.activation = activation or GATED.get(self.expert, "gelu")
        self.score = _word("score", score, ("softmax", "sigmoid"))
        if renormalize not in (None, True, False):
            raise ValueError(f"renormalize={renormalize} should be true or false.")
        self.renormalize = top_k > 1 if renormalize is None else renormalize
        self.routed_scale = _amount("routed_scale", routed_scale)
        self.balance = _word("balance", balance or "none", ("loss", "bias", "none"))
        self.balance_weight = _amount("balance_weight", balance_weight)
        self.bias_rate = _amount("bias_rate", bias_rate)
        self.z_weight = _amount("z_weight", z_weight)
        self.expansion = _amount("expansion", expansion)
        self.multiple_of = _count("multiple_of", multiple_of, 1)
        self.init = init
        self.zero_output = zero_output
        self.activate = parts.activation(self.activation, self.place, self.dtype_policy)
        self.supports_masking = True
        self.pass_on_freeze()

    def build(self, input_shape: Shape) -> None:
        width, is_gated = input_shape[-1], self.expert in GATED
        self.input_spec = keras.InputSpec(min_ndim=2, axes={-1: width})
        dense_hidden = self.expansion * width * (2 / 3 if is_gated else 1)
        used = self.top_k + self.shared
        self.units = self.hidden or parts.rounded(dense_hidden / used, self.multiple_of)
        self.router = keras.layers.Dense(
            self.experts,
            use_bias=False,
            kernel_initializer=parts.INITIALIZERS["normal"](),
            dtype="float32",
            name="router",
        )
        self.router.build((None, width))
        if self.balance == "bias":
            self.bias = self.add_weight(
                (self.experts,), "zeros", "float32", trainable=False, autocast=False, name="bias"
            )
        self.up = ExpertMaps(self, "up", width, self.units, self.init)
        self.gate = ExpertMaps(self, "gate", width, self.units, self.init) if is_gated else None
        parts.build_activation(self, self.units)
        output_init = "zeros" if self.zero_output else self.init
        self.down = ExpertMaps(self, "down", self.units, width, output_init)
        if self.shared:  # Side by side, they are one wider layer.
            self.shared_experts = (GatedFeedForward if is_gated else FeedForward)(
                self.shared * self.units,
                activation=self.activation,
                use_bias=False,
                init=self.init,
                zero_output=self.zero_output,
                place=self.place,
                dtype=self.dtype_policy,
                name="shared",
            )
            self.shared_experts.build((None, width))

    def call(self, x: Tensor, mask: Tensor | None = None, training: bool = False) -> Tensor:
        rows = ops.reshape(x, (-1, x.shape[-1]))
        logits = self.router(rows)
        scores = ops.softmax(logits) if self.score == "softmax" else ops.sigmoid(logits)
        ranked = scores + self.bias if self.balance == "bias" else scores
        chosen = ops.cast(ops.top_k(ops.stop_gradient(ranked), self.top_k)[1], "int32")
        is_chosen = ops.one_hot(chosen, self.experts, dtype="float32")
        weights = ops.sum(is_chosen * scores[:, None], axis=-1)
        if self.renormalize:
            weights /= ops.sum(weights, axis=-1, keepdims=True) + _TINY
        self._keep_balance(logits, scores, chosen, is_chosen, _real_rows(x, mask), training)
        weights = ops.cast(weights * self.routed_scale, self.compute_dtype)
        y = ops.sum(self._outputs(rows, chosen) * weights[..., None], axis=1)
        return ops.reshape(y + self.shared_experts(rows) if self.shared else y, ops.shape(x))

    def rebalanced(self, bias: Tensor, counts: Tensor) -> Tensor:
        """The bias after a step in which the experts were chosen so many times."""
        return bias + self.bias_rate * ops.sign(ops.sum(counts) - self.experts * counts)

    def _outputs(self, rows: Tensor, chosen: Tensor) -> Tensor:
        """(rows, top_k, width): what each chosen expert makes of its row."""
        slots = dispatch.assign(chosen, self.experts)

        def through(places: Tensor, owners: Tensor | None) -> Tensor:
            blocks = ops.take(rows, places, axis=0)
            hidden = on_rows(self.activate, (self.gate or self.up)(blocks, owners))
            hidden = hidden * self.up(blocks, owners) if self.gate else hidden
            return self.down(hidden, owners)

        first, further = slots.rows[: self.experts], slots.rows[self.experts :]
        y = ops.concatenate([through(first, None), through(further, slots.owners)])
        # Gathering straight from a concatenation would give TensorFlow's gradient a dynamic shape.
        y = ops.reshape(y, (-1, rows.shape[-1]))
        return ops.reshape(ops.take(y, slots.of_choice, axis=0), (-1, self.top_k, y.shape[-1]))

    def _keep_balance(
        self,
        logits: Tensor,
        scores: Tensor,
        chosen: Tensor,
        is_chosen: Tensor,
        is_real: Tensor,
        training: bool,
    ) -> None:
        """The lab's trainer has the counts of the whole step. Elsewhere, this batch's stand in."""
        noted, share = notes.current(), is_real / ops.maximum(ops.sum(is_real), 1)
        counts = ops.sum(is_chosen * is_real[:, None, None], axis=(0, 1))
        chances = scores / (ops.sum(scores, axis=-1, keepdims=True) + _TINY)
        if noted:
            noted.routings.append(Routing(self, counts, chosen, chances))
            counts = noted.step_counts[len(noted.routings) - 1] if noted.step_counts else counts
        elif self.balance == "bias" and training and self.trainable:
            self.bias.assign(self.rebalanced(self.bias, counts))
        if self.balance == "loss":
            loads = counts / ops.maximum(ops.sum(counts), 1)
            unevenness = self.experts * ops.sum(loads * chances * share[:, None])
            self.add_loss(self.balance_weight * unevenness)
        if self.z_weight:
            self.add_loss(self.z_weight * ops.sum(share * ops.square(ops.logsumexp(logits, -1))))

    def weight_roles(self) -> list[WeightRole]:
        return [WeightRole(self.router.kernel, "router")]

    @property
    def idle_params(self) -> int:
        """The parameters of the experts that one token does not use."""
        maps = 3 if self.gate else 2
        return (self.experts - self.top_k) * maps * math.prod(self.up.kernel.shape[1:])

    def multiply_adds(self, input_shape: Shape) -> int:
        """Those that a token needs. The rows that pad the experts' blocks are not counted."""
        used = (self.top_k + self.shared) * self.units * (3 if self.gate else 2)
        return int(parts.rows(input_shape) * input_shape[-1] * (self.experts + used))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {name: getattr(self, name) for name in _ARGUMENTS}


class ExpertMaps(keras.layers.Layer):
    """One linear map for each expert, stored as (experts, inputs, outputs)."""

    def __init__(
        self, owner: MixtureOfExperts, name: str, inputs: int, outputs: int, init: str
    ) -> None:
        super().__init__(name=name, dtype=owner.dtype_policy)
        make = parts.choose(parts.INITIALIZERS, init, "init")
        self.kernel_initializer = make()  # It is for one expert's matrix.

        def each_alone(shape: Shape, dtype: Any = None) -> Tensor:
            return ops.stack([make()(shape[1:], dtype=dtype) for _ in range(shape[0])])

        self.kernel = self.add_weight((owner.experts, inputs, outputs), each_alone, name="kernel")
        self.built = True

    def call(self, blocks: Tensor, owners: Tensor | None) -> Tensor:
        """Each block of rows through its owner's map. Without owners, each expert has one block."""
        return ops.matmul(
            blocks, self.kernel if owners is None else ops.take(self.kernel, owners, 0)
        )

    def weight_roles(self) -> list[WeightRole]:
        return [WeightRole(self.kernel, "experts")]


def _real_rows(x: Tensor, mask: Tensor | None) -> Tensor:
    """1 for each token, but 0 where it is masked, or where its example only pads the batch."""
    is_real = ops.ones_like(x[..., 0], "float32") if mask is None else ops.cast(mask, "float32")
    if (noted := notes.current()) and noted.is_example is not None:
        is_real = ops.reshape(is_real, (noted.is_example.shape[0], -1)) * noted.is_example[:, None]
    return ops.reshape(is_real, (-1,))


def _count(name: str, value: Any, least: int, most: int = 10**9) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Integral)
        or not least <= int(value) <= most
    ):
        raise ValueError(f"{name}={value} should be a whole number from {least} to {most:,}.")
    return int(value)


def _amount(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name}={value} should be a number that is not negative.")
    return float(value)


def _word(name: str, value: Any, options: tuple[str, ...]) -> str:
    return parts.choose({option: option for option in options}, str(value).lower(), name)
