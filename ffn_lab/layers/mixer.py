"""A block that mixes tokens, then channels."""

from typing import Any, Self

import keras

from ffn_lab.backend.tensors import Shape, Tensor
from ffn_lab.layers import parts, registry
from ffn_lab.layers.composite import Composite, serialize_shared
from ffn_lab.layers.feedforward import FeedForward
from ffn_lab.layers.residual import Residual
from ffn_lab.layers.token_mixing import TokenMixing


@parts.serializable
class MixerBlock(parts.KeepsShape, Composite):
    """MLP-Mixer's block (Tolstikhin et al. 2021).

    u = x + TokenMixing(LN(x));  y = u + FeedForward(LN(u)), for x of shape (batch, tokens, width).

    Args:
        token_hidden: Width of the token MLP.
        token_mixer: A layer to take the token MLP's place.
        feedforward: A layer to take the place of the 4× GELU `FeedForward`.
        residual: Arguments for both `Residual` wrappers, such as `{"norm": "rms"}`.
        parallel: Both branches read x, each through its own norm, and their outputs are added, as
            in GPT-NeoX (Black et al. 2022).
    """

    def __init__(
        self,
        token_hidden: int = 256,
        *,
        token_mixer: keras.Layer | None = None,
        feedforward: keras.Layer | None = None,
        residual: dict[str, Any] | None = None,
        parallel: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.residual = dict(residual or {})
        self.parallel = parallel
        if parallel and self.residual.get("norm_position") == "post":
            raise ValueError(
                "Parallel branches need their norms before them, not norm_position=post."
            )
        if parallel and self.residual.get("residual", "sum") != "sum":
            raise ValueError("Parallel branches are added, so they cannot have a residual rule.")
        dtype = self.dtype_policy
        if token_mixer is None:
            token_mixer = TokenMixing(token_hidden, dtype=dtype, name="mixing")
        if feedforward is None:
            feedforward = FeedForward(dtype=dtype, name="feedforward")
        self.tokens = Residual(token_mixer, dtype=dtype, name="tokens", **self.residual)
        second: dict[str, Any] = self.residual | {"sublayer": self.tokens.sublayer + 1}
        self.channels = Residual(feedforward, dtype=dtype, name="channels", **second)
        self.wants_tokens = self.tokens.wants_tokens or self.channels.wants_tokens
        self.supports_masking = True
        self.pass_on_freeze()

    def build(self, input_shape: Shape) -> None:
        self.tokens.build(input_shape)
        self.channels.build(input_shape)

    def call(self, x: Tensor, training: bool = False, tokens: Tensor = None) -> Tensor:
        mixed = self.tokens(x, training=training, **registry.tokens_for(self.tokens, tokens))
        return self.after_mixing(x, mixed, training, tokens)

    def after_mixing(
        self, x: Tensor, mixed: Tensor, training: bool = False, tokens: Tensor = None
    ) -> Tensor:
        """The block's output, from its input and the stream after its first half."""
        if self.parallel:
            return mixed + self.channels.contribution(x, training, tokens)
        return self.channels(mixed, training=training, **registry.tokens_for(self.channels, tokens))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "token_mixer": serialize_shared(self.tokens.branch),
            "feedforward": serialize_shared(self.channels.branch),
            "residual": dict(self.residual),
            "parallel": self.parallel,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        names = ("token_mixer", "feedforward")
        return cls(**config | {n: keras.saving.deserialize_keras_object(config[n]) for n in names})
