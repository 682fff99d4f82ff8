"""Dynamic Tanh (Zhu et al. 2025) in place of the norm: python run.py challenge THIS_FILE --quick"""

import torch
from torch import nn

import ffn_lab.layers


@ffn_lab.layers.register_norm("tanh_norm")
class DynamicTanh(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.alpha = nn.Parameter(torch.ones(()))
        self.gain = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return self.gain * torch.tanh(self.alpha * x)
