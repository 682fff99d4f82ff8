"""Hyper-connections (Zhu et al. 2024) with two streams: python run.py challenge THIS_FILE"""

import torch
from torch import nn

import ffn_lab.layers


@ffn_lab.layers.register_residual("hyper_connections")
class HyperConnections(nn.Module):
    """The static kind. It starts as the plain sum, and the sublayers read the streams in turns."""

    streams = 2

    def __init__(self, width, sublayer):
        super().__init__()
        self.reading = nn.Parameter(torch.eye(self.streams)[sublayer % self.streams].clone())
        self.mixing = nn.Parameter(torch.eye(self.streams))
        self.writing = nn.Parameter(torch.ones(self.streams))

    def read(self, stream):  # The stream is (batch, tokens, streams, width).
        return (self.reading[:, None] * stream).sum(2)

    def write(self, stream, output):
        mixed = (self.mixing[:, :, None] * stream[:, :, None]).sum(3)
        return mixed + self.writing[:, None] * output[:, :, None]
