"""Other people's blocks, as a user would register them, and a KAN layer."""

import sys
from unittest import mock

import torch
import transformers
from product_key_memory import PKM
from torch import nn
from transformers.models.gemma3n.modeling_gemma3n import Gemma3nTextMLP
from transformers.models.gpt2.modeling_gpt2 import GPT2MLP
from transformers.models.llama.modeling_llama import LlamaMLP

from ffn_lab.layers import register_block

# timm imports torchvision for its other models.
_PARTS = ("", ".datasets", ".models", ".models.feature_extraction", ".ops", ".ops.misc")
for part in (*_PARTS, ".transforms", ".transforms.functional"):
    sys.modules[f"torchvision{part}"] = mock.MagicMock()
from timm.layers import GluMlp, Mlp  # noqa: E402

register_block("timm_mlp")(Mlp)
register_block("timm_glu")(GluMlp)


@register_block("hf_llama")
class Llama(LlamaMLP):
    def __init__(self, width, hidden):
        sizes = {"hidden_size": width, "intermediate_size": round(2 * hidden / 3)}
        super().__init__(transformers.LlamaConfig(**sizes, num_attention_heads=1))


@register_block("hf_gpt2")
class Gpt2(GPT2MLP):
    def __init__(self, width, hidden):
        super().__init__(hidden, transformers.GPT2Config(n_embd=width))


@register_block("hf_gemma")
class Gemma(Gemma3nTextMLP):
    """Its first layers keep only the top 5% of their gates."""

    def __init__(self, width, hidden, index=0):
        config = transformers.Gemma3nTextConfig(hidden_size=width, intermediate_size=hidden)
        super().__init__(config, index)
        assert self.activation_sparsity > 0


@register_block("pkm")
class Memory(PKM):
    def __init__(self, width, hidden):
        super().__init__(width, heads=2, num_keys=hidden // 4, topk=4, dim_head=8)


class Splines(nn.Module):
    """A KAN layer (Liu et al. 2024): a SiLU and a cubic B-spline on each edge."""

    def __init__(self, inputs, outputs, intervals=5):
        super().__init__()
        self.register_buffer("knots", torch.arange(-3, intervals + 4) * 2 / intervals - 1)
        self.base = nn.Linear(inputs, outputs, bias=False)
        self.heights = nn.Parameter(0.1 * torch.randn(outputs, inputs, intervals + 3))

    def forward(self, x):
        t, at = self.knots, x.unsqueeze(-1)
        bases = ((t[:-1] <= at) & (at < t[1:])).to(x.dtype)
        for k in (1, 2, 3):
            rising = (at - t[: -k - 1]) / (t[k:-1] - t[: -k - 1])
            falling = (t[k + 1 :] - at) / (t[k + 1 :] - t[1:-k])
            bases = rising * bases[..., :-1] + falling * bases[..., 1:]
        splines = nn.functional.linear(bases.flatten(-2), self.heights.flatten(1))
        return self.base(nn.functional.silu(x)) + splines


@register_block("torch_kan")
class Kan(nn.Sequential):
    def __init__(self, width, hidden):
        super().__init__(Splines(width, hidden // 8), Splines(hidden // 8, width))
