"""Folded weights as a family of transformers' stores them."""

import math
import re

import numpy as np

from ffn_lab.config import ModelConfig
from ffn_lab.pretrained import traits
from ffn_lab.pretrained.families import Family
from ffn_lab.pretrained.folding import Arrays

_GEMMA = {
    "post_attention_layernorm": "pre_feedforward_layernorm",
    "attention_output_norm": "post_attention_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
}
# The parts of a name in which a family differs from Llama. `model` is the prefix of the body.
_NAMES = {
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "mixtral": {"mlp": "block_sparse_moe", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"},
    "qwen2_moe": {"shared_experts": "shared_expert"},
    "starcoder2": {"up_proj": "c_fc", "down_proj": "c_proj"},
    "gpt2": {
        "model": "transformer",
        "embed_tokens": "wte",
        "embed_positions": "wpe",
        "layers": "h",
        "input_layernorm": "ln_1",
        "self_attn": "attn",
        "qkv_proj": "c_attn",
        "o_proj": "c_proj",
        "post_attention_layernorm": "ln_2",
        "up_proj": "c_fc",
        "down_proj": "c_proj",
        "norm": "ln_f",
    },
    "gpt_neox": {
        "model": "gpt_neox",
        "embed_tokens": "embed_in",
        "self_attn": "attention",
        "qkv_proj": "query_key_value",
        "o_proj": "dense",
        "up_proj": "dense_h_to_4h",
        "down_proj": "dense_4h_to_h",
        "norm": "final_layer_norm",
        "lm_head": "embed_out",
    },
}


def of(folded: Arrays, model: ModelConfig, family: Family) -> Arrays:
    tensors = _zero_biases(folded, model, family) | folded
    match family.model_type:
        case "gpt2":
            tensors = _gpt2(_with_joined_attention(tensors, model, by_head=False), model)
        case "gpt_neox":
            tensors = _with_joined_attention(tensors, model, by_head=True)
        case "gemma2" | "gemma3_text":
            tensors = _gemma(tensors, model)
        case "qwen2_moe":
            tensors = _qwen2_moe(tensors, model)
    names = _NAMES.get(family.model_type, {})

    def renamed(name: str) -> str:
        whole = name if name.startswith("lm_head") else f"model.{name}"
        return ".".join(names.get(part, part) for part in whole.split("."))

    return {renamed(k): np.ascontiguousarray(v, np.float32) for k, v in tensors.items()}


def _zero_biases(tensors: Arrays, model: ModelConfig, family: Family) -> Arrays:
    """One for each map that has a bias in transformers, where one switch covers several maps."""
    has, biased = traits.of(model), []
    if family.is_all_biased or traits.QKV_BIAS in has:
        biased += ["q", "k", "v", "o"] if traits.OUTPUT_BIAS in family.offers else ["q", "k", "v"]
    if family.is_all_biased or traits.BLOCK_BIAS in has:
        biased += ["gate", "up", "down"]
    return {
        name.removesuffix("weight") + "bias": np.zeros(len(matrix))
        for name, matrix in tensors.items()
        if name.endswith(tuple(f".{part}_proj.weight" for part in biased))
    }


def _with_joined_attention(tensors: Arrays, model: ModelConfig, by_head: bool) -> Arrays:
    """One map gives the queries, keys and values, and each head has keys and values of its own."""
    joined = {k: v for k, v in tensors.items() if not re.search(r"\.[qkv]_proj", k)}
    for name in (name for name in tensors if ".q_proj" in name):
        maps = []
        for part in "qkv":
            values = tensors[name.replace("q_proj", f"{part}_proj")]
            heads = values.reshape(-1, model.size_of_a_head, *values.shape[1:])
            maps.append(np.repeat(heads, model.heads // len(heads), axis=0))
        stacked = np.stack(maps, axis=1 if by_head else 0)
        joined[name.replace("q_proj", "qkv_proj")] = stacked.reshape(-1, *values.shape[1:])
    return joined


def _gpt2(tensors: Arrays, model: ModelConfig) -> Arrays:
    """It stores its layers' matrices as input × output, and always has positions."""
    return {"embed_positions.weight": np.zeros((model.context, model.width))} | {
        name: values.T if name.endswith("_proj.weight") else values
        for name, values in tensors.items()
    }


def _gemma(tensors: Arrays, model: ModelConfig) -> Arrays:
    """It multiplies the embeddings by √width, and adds 1 to each norm's scale."""
    root = math.sqrt(model.width)
    tensors = tensors | {"embed_tokens.weight": tensors["embed_tokens.weight"] / root}
    if model.tie_head:
        tensors["norm.weight"] = tensors["norm.weight"] * root
    return {k: v - 1 if k.endswith("norm.weight") else v for k, v in tensors.items()}


def _qwen2_moe(tensors: Arrays, model: ModelConfig) -> Arrays:
    """A sigmoid gates its shared expert. With weights of zero, that is always ½."""
    changed = {}
    for name, values in tensors.items():
        if name.endswith(last := "shared_experts.down_proj.weight"):
            changed[name] = 2 * values
            changed[name.replace(last, "shared_expert_gate.weight")] = np.zeros((1, model.width))
    return tensors | changed
