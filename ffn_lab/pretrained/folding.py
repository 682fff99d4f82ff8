"""A language model's weights under Llama's names, with all that Llama lacks folded into them.

The factors of µP, of attention and of layer scale go into the weights beside them. Zeros widen a
narrow layer, and stand for a missing one.
"""

import math
from dataclasses import dataclass

import keras
import numpy as np

from ffn_lab.config import ModelConfig
from ffn_lab.errors import InputError
from ffn_lab.layers import FeedForward, MixtureOfExperts, Residual
from ffn_lab.layers.attention import GroupedAttention
from ffn_lab.models import builder
from ffn_lab.pretrained import traits
from ffn_lab.pretrained.families import Family
from ffn_lab.pretrained.weights import attention_maps

Arrays = dict[str, np.ndarray]
Factor = float | np.ndarray
# PyTorch's grouped matmul, which runs the experts, needs sizes that are multiples of this.
EXPERTS_MULTIPLE = 8


@dataclass(frozen=True)
class Folded:
    tensors: Arrays  # A matrix is output × input, as in PyTorch.
    hidden: int  # Of every layer without experts.
    expert_hidden: int
    shared_experts: int


def folded(core: keras.Model, model: ModelConfig, family: Family) -> Folded:
    return _Folder(core, model, family).folded()


class _Folder:
    """Takes each weight as it writes it, so that none is left behind unnoticed."""

    def __init__(self, core: keras.Model, model: ModelConfig, family: Family) -> None:
        self.core, self.model = core, model
        self.tensors: Arrays = {}
        self.left = {id(weight): weight.path for weight in core.weights}
        self.feedforwards = builder.feedforwards(core)
        branches = [piece.branch for piece in self.feedforwards.values()]
        mixtures = builder.mixtures(core)
        self.hidden = max((b.units for b in branches if isinstance(b, FeedForward)), default=1)
        widest = max((mixture.units for mixture in mixtures), default=0)
        self.expert_hidden = EXPERTS_MULTIPLE * math.ceil(widest / EXPERTS_MULTIPLE)
        self.shared_experts = 0
        if traits.SHARED_EXPERTS in family.offers:  # Such a family always has one.
            self.shared_experts = max(1, *(mixture.shared for mixture in mixtures))
        self.maps = ("gate", "up") if traits.GATED_BLOCK in family.offers else ("up",)

    def folded(self) -> Folded:
        stem = self.core.get_layer("stem")
        self.tensors["embed_tokens.weight"] = self.take(stem.table)
        if stem.positions:
            self.tensors["embed_positions.weight"] = self.take(stem.position)
        attentions = {
            builder.layer_index(layer.name): piece
            for layer in self.core.layers
            for piece in builder.pieces(layer)
            if isinstance(piece, Residual) and not builder.is_feedforward(piece)
        }
        for index in range(traits.depth(self.model)):
            self.attention(f"layers.{index}", attentions.get(index))
            self.feedforward(f"layers.{index}", self.feedforwards.get(index))
        self.head()
        if self.left:
            raise InputError(
                f"transformers has no place for the weight {min(self.left.values())}. Leave "
                "--format out to write a SavedModel."
            )
        return Folded(self.tensors, self.hidden, self.expert_hidden, self.shared_experts)

    def take(self, weight: keras.Variable) -> np.ndarray:
        self.left.pop(id(weight), None)
        return np.asarray(weight)

    def norm(self, name: str, layer: keras.Layer | None, factor: Factor = 1) -> None:
        values = [np.ones(self.model.width), np.zeros(self.model.width)]
        if layer:
            values = [self.take(weight) for weight in layer.weights]
        elif self.model.norm == "rms":
            del values[1]
        for part, value in zip(("weight", "bias"), values, strict=False):
            self.tensors[f"{name}.{part}"] = value * factor

    def linear(
        self, name: str, shape: tuple[int, int], weights: list[np.ndarray], factor: Factor = 1
    ) -> None:
        """A kernel and any bias, times a factor on the outputs, and padded to `shape`."""
        matrix = self.tensors[f"{name}.weight"] = np.zeros(shape, np.float32)
        if weights:
            kernel = (weights[0] * factor).T
            matrix[: kernel.shape[0], : kernel.shape[1]] = kernel
        for bias in weights[1:]:
            self.tensors[f"{name}.bias"] = np.pad(bias * factor, (0, shape[0] - bias.size))

    def dense(self, layer: keras.Layer) -> list[np.ndarray]:
        """Keras's own attention has an axis for the heads, which this merges with the next."""
        kernel = self.take(layer.kernel)
        if layer.bias is None:
            return [kernel]
        bias = self.take(layer.bias).ravel()
        return [kernel.reshape(-1, bias.size), bias]

    def wrapper(self, before: str, after: str, piece: Residual | None) -> Factor:
        """Writes the norms around a branch, and returns the factor on the branch's output."""
        norms = piece.norms if piece else [None, None]
        scale = self.take(piece.scale) if piece and piece.layer_scale is not None else 1
        self.norm(before, norms[0])
        if self.model.norm_position != "sandwich":
            return scale
        self.norm(after, norms[1], scale)
        return 1

    def attention(self, at: str, piece: Residual | None) -> None:
        model, size = self.model, self.model.size_of_a_head
        scale = self.wrapper(f"{at}.input_layernorm", f"{at}.attention_output_norm", piece)
        weights: list[list[np.ndarray]] = [[], [], [], []]
        sharpness, norms = 1, [np.ones(size), np.ones(size)]
        if piece:
            weights = [self.dense(layer) for layer in attention_maps(piece.branch)]
            sharpness = piece.branch.sharpness
        if piece and isinstance(piece.branch, GroupedAttention):
            norms = [self.take(norm.scale) for norm in piece.branch.norms]
        if model.qk_norm:  # The norm would undo a factor before it.
            self.tensors[f"{at}.self_attn.q_norm.weight"] = norms[0] * sharpness
            self.tensors[f"{at}.self_attn.k_norm.weight"] = norms[1]
            sharpness = 1
        queries, keys = model.heads * size, (model.kv_heads or model.heads) * size
        self.linear(f"{at}.self_attn.q_proj", (queries, model.width), weights[0], sharpness)
        self.linear(f"{at}.self_attn.k_proj", (keys, model.width), weights[1])
        self.linear(f"{at}.self_attn.v_proj", (keys, model.width), weights[2])
        self.linear(f"{at}.self_attn.o_proj", (model.width, queries), weights[3], scale)

    def feedforward(self, at: str, piece: Residual | None) -> None:
        scale = self.wrapper(f"{at}.post_attention_layernorm", f"{at}.mlp_output_norm", piece)
        if piece and isinstance(piece.branch, MixtureOfExperts):
            self.experts(f"{at}.mlp", piece.branch, scale)
        else:
            self.mlp(f"{at}.mlp", piece.branch if piece else None, self.hidden, scale)

    def mlp(self, at: str, layer: FeedForward | None, hidden: int, scale: Factor) -> None:
        width = self.model.width
        for part in self.maps:
            weights = self.dense(getattr(layer, part)) if layer else []
            self.linear(f"{at}.{part}_proj", (hidden, width), weights)
        weights = self.dense(layer.down) if layer else []
        self.linear(f"{at}.down_proj", (width, hidden), weights, scale)

    def experts(self, at: str, layer: MixtureOfExperts, scale: Factor) -> None:
        width, hidden = self.model.width, self.expert_hidden
        self.linear(f"{at}.gate", (layer.experts, width), self.dense(layer.router))
        if layer.score == "sigmoid":
            bias = self.take(layer.bias) if layer.balance == "bias" else np.zeros(layer.experts)
            self.tensors[f"{at}.gate.e_score_correction_bias"] = bias
        for part in self.maps:
            for number, kernel in enumerate(self.take(getattr(layer, part).kernel)):
                self.linear(f"{at}.experts.{number}.{part}_proj", (hidden, width), [kernel])
        for number, kernel in enumerate(self.take(layer.down.kernel) * layer.routed_scale):
            self.linear(f"{at}.experts.{number}.down_proj", (width, hidden), [kernel], scale)
        if self.shared_experts:
            shared = layer.shared_experts if layer.shared else None
            self.mlp(f"{at}.shared_experts", shared, self.shared_experts * hidden, scale)

    def head(self) -> None:
        """µP's factor goes into the last norm, since a tied head is also the embedding."""
        self.norm("norm", self.core.get_layer("head_norm"), 1 / self.model.width_ratio)
        if self.model.tie_head:
            return
        kernel, *bias = self.dense(self.core.get_layer("head"))
        if bias:
            kernel = self.without_bias(kernel.astype(np.float64), bias[0])
        self.tensors["lm_head.weight"] = kernel.T

    def without_bias(self, kernel: np.ndarray, bias: np.ndarray) -> np.ndarray:
        """The kernel of an equal head without a bias, which no head of transformers' has.

        A layer norm's values add up to 0 before its scale and shift. So with a scale and a shift of
        1, a column's mean acts as a bias and as nothing else.
        """
        scale, shift = self.tensors["norm.weight"], self.tensors["norm.bias"]
        self.tensors |= {"norm.weight": np.ones_like(scale), "norm.bias": np.ones_like(shift)}
        scaled = scale[:, None] * kernel
        return np.asarray(scaled - scaled.mean(0) + (shift @ kernel + bias) / len(kernel))
