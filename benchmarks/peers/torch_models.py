"""The lab's residual stack and Mixer, as one would write them in PyTorch."""

from typing import Any

import torch
from torch import nn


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
