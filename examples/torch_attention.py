"""Attention with a gate on its output (Qiu et al. 2025): python run.py challenge THIS_FILE"""

from torch import nn

from ffn_lab.layers import register_token_mixer, rotate


@register_token_mixer("gated_attention")
class GatedAttention(nn.Module):
    def __init__(self, width, heads, causal, scale):
        super().__init__()
        self.heads, self.causal, self.scale = heads, causal, scale
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.gate = nn.Linear(width, width, bias=False)
        self.out = nn.Linear(width, width, bias=False)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        y = nn.functional.scaled_dot_product_attention(
            rotate(q), rotate(k), v, is_causal=self.causal, scale=self.scale
        )
        return self.out(y.transpose(1, 2).flatten(2) * self.gate(x).sigmoid())
