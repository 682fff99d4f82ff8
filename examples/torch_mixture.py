"""Top-2 of eight SwiGLU experts, with a balance loss: python run.py challenge THIS_FILE"""

import torch
from torch import nn

from ffn_lab.layers import add_loss, log_value, register_block


@register_block("top2")
class Mixture(nn.Module):
    def __init__(self, width, hidden, experts=8, balance=0.01):
        super().__init__()
        self.experts, self.balance, units = experts, balance, round(hidden / 3)
        self.router = nn.Linear(width, experts, bias=False)
        self.gate = nn.Parameter(torch.randn(experts, width, units) / width**0.5)
        self.up = nn.Parameter(torch.randn(experts, width, units) / width**0.5)
        self.down = nn.Parameter(torch.randn(experts, units, width) / units**0.5)

    def weight_roles(self):
        stacks = [(weight, "experts") for weight in (self.gate, self.up, self.down)]
        return [*stacks, (self.router.weight, "router")]

    def active_parameters(self):
        return self.router.weight.numel() + 2 * 3 * self.up[0].numel()

    def forward(self, x):
        scores = self.router(x).softmax(-1)
        top, chosen = scores.topk(2)
        is_chosen = nn.functional.one_hot(chosen, self.experts).float()
        loads = is_chosen.mean((0, 1, 2))
        add_loss(self.balance * self.experts * (loads * scores.mean((0, 1))).sum())
        log_value("largest load", loads.max())
        # Every expert gets every token, and the gates drop all but two of them.
        gates = (is_chosen * (top / top.sum(-1, keepdim=True))[..., None]).sum(2)
        gate, up = (torch.einsum("btw,ewh->bteh", x, weight) for weight in (self.gate, self.up))
        hidden = nn.functional.silu(gate) * up * gates[..., None]
        return torch.einsum("bteh,ehw->btw", hidden, self.down)
