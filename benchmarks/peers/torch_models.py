"""The lab's residual stack, Mixer and Llama, as one would write them in PyTorch."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional as F


def mlp(width: int, hidden: int, zero: bool) -> nn.Module:
    layers = nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))
    if zero:
        nn.init.zeros_(layers[2].weight)
    return layers


class Block(nn.Module):
    def __init__(self, config: dict[str, Any], tokens: int) -> None:
        super().__init__()
        width, zero = config["model.width"], config["model.zero_branch"]
        self.mixes = tokens > 0
        if self.mixes:
            self.token_norm = nn.LayerNorm(width, 1e-6)
            self.tokens = mlp(tokens, config["model.token_hidden"], zero)
        self.norm = nn.LayerNorm(width, 1e-6)
        self.channels = mlp(width, round(config["model.expansion"] * width), zero)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.mixes:
            x = x + self.tokens(self.token_norm(x).mT).mT
        return x + self.channels(self.norm(x))


class Stack(nn.Module):
    """For square images of shape (batch, channels, side, side), from the lab's settings."""

    def __init__(self, config: dict[str, Any], side: int, channels: int, classes: int) -> None:
        super().__init__()
        width, tokens = config["model.width"], 0
        if config["model.stem"] == "patches":
            stride, overlap = config["model.patch"][0], config["model.patch_overlap"]
            self.stem: nn.Module = nn.Conv2d(channels, width, stride + 2 * overlap, stride, overlap)
            tokens = (side // stride) ** 2
        else:
            self.stem = nn.Sequential(nn.Flatten(), nn.Linear(channels * side**2, width))
        self.tokens = tokens
        self.position = (
            nn.Parameter(0.02 * torch.randn(tokens, width)) if config["model.positions"] else None
        )
        self.blocks = nn.Sequential(*(Block(config, tokens) for _ in range(config["model.depth"])))
        self.norm = nn.LayerNorm(width, 1e-6)
        self.head = nn.Linear(width, classes)
        if config["model.zero_head"]:
            nn.init.zeros_(self.head.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.stem(x)
        if self.tokens:
            x = x.flatten(2).mT.contiguous()
        if self.position is not None:
            x = x + self.position
        x = self.norm(self.blocks(x))
        return self.head(x.mean(1) if self.tokens else x)


class LlamaBlock(nn.Module):
    """With one map for queries, keys and values, and one for gate and up."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        width, self.heads = config["model.width"], config["model.heads"]
        self.is_gated = config["model.block"] == "swiglu"
        hidden = round(config["model.expansion"] * width * (2 / 3 if self.is_gated else 1))
        self.norms = nn.ModuleList(nn.RMSNorm(width, 1e-6) for _ in range(2))
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, (1 + self.is_gated) * hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        def rotated(y: torch.Tensor) -> torch.Tensor:
            first, second = y.chunk(2, -1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(y)

        heads = self.qkv(self.norms[0](x)).unflatten(-1, (3, self.heads, -1))
        queries, keys, values = heads.permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(rotated(queries), rotated(keys), values, is_causal=True)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        up = self.up(self.norms[1](x))
        if not self.is_gated:
            return x + self.down(F.gelu(up))
        gate, up = up.chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class Llama(nn.Module):
    """From token ids of shape (batch, context) to logits."""

    def __init__(self, config: dict[str, Any], vocabulary: int) -> None:
        super().__init__()
        width = config["model.width"]
        half = width // config["model.heads"] // 2
        speeds = config["model.rotary_base"] ** -(torch.arange(half) / half)
        angles = torch.arange(config["model.context"])[:, None] * speeds
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(LlamaBlock(config) for _ in range(config["model.depth"]))
        self.norm = nn.RMSNorm(width, 1e-6)
        self.head = nn.Linear(width, vocabulary, bias=False)
        nn.init.normal_(self.embedding.weight, std=0.02)
        nn.init.zeros_(self.head.weight)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        return self.head(self.norm(x))


def from_job(job: dict[str, Any]) -> nn.Module:
    config, spec = job["config"], job["spec"]
    if config["model.stem"] == "tokens":
        return Llama(config, job["classes"])
    return Stack(config, *spec["input_shape"][1:], job["classes"])
