"""PyTorch's attention as one operation, so that it can become the fused kernel."""

from typing import Any

import numpy as np
import torch

from ffn_lab.backend import attention, torch_private
from ffn_lab.backend.tensors import Tensor

OPERATION = "ffn_lab.attention.default"
torch.library.define(
    "ffn_lab::attention", "(Tensor q, Tensor k, Tensor v, bool causal, float? scale) -> Tensor"
)
torch.library.register_fake("ffn_lab::attention", lambda q, *_: q.new_empty(q.shape))


def lowered(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> torch.Tensor:
    """With a mask or dropout, `scaled_dot_product_attention` is written out in other operations."""
    if attn_mask is None and not dropout_p and attention.suits(queries, keys, values):
        return torch.ops.ffn_lab.attention(queries, keys, values, is_causal, options.get("scale"))
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf)
    return torch_private.written_out_attention(
        queries, keys, values, attn_mask, dropout_p, is_causal, **options
    )


def translated(
    queries: Tensor, keys: Tensor, values: Tensor, causal: bool, scale: float | None
) -> Tensor:
    return attention.attend(attention.scaled(queries, scale), keys, values, causal)


def rotated(x: torch.Tensor, speeds: np.ndarray) -> torch.Tensor:
    """As `attention.rotated` does in Keras."""
    half = len(speeds)
    angles = torch.arange(x.shape[2])[:, None] * torch.tensor(speeds, dtype=torch.float32)
    cos, sin = angles.cos(), angles.sin()
    first, second, *rest = x.split([half, half, 1][: 2 + x.shape[-1] % 2], -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, *rest], -1)
