"""Copies a checkpoint's tensors into the lab's layers."""

import keras
import numpy as np

from ffn_lab.errors import InputError
from ffn_lab.layers import GatedFeedForward, MixerBlock
from ffn_lab.pretrained import architectures
from ffn_lab.pretrained.architectures import Gpt2, Llama
from ffn_lab.pretrained.repository import Repository, Tensors


def llama_feedforward(checkpoint: Repository) -> list[GatedFeedForward]:
    """The feedforward layers. The other tensors are checked by name and shape, and left."""
    if (kind := architectures.model_type(checkpoint)) not in ("llama", "mistral"):
        raise InputError(f"The architecture of {checkpoint.name}, {kind}, is not Llama's.")
    config, tensors = architectures.parsed(checkpoint, Llama), checkpoint.tensors()
    tensors.remove_prefix("model.")
    width = config.hidden_size
    head_size = config.head_dim or width // config.num_attention_heads
    queries = head_size * config.num_attention_heads
    keys = head_size * (config.num_key_value_heads or config.num_attention_heads)
    attention = {
        "q": (queries, width),
        "k": (keys, width),
        "v": (keys, width),
        "o": (width, queries),
    }
    layers = []
    for index in range(config.num_hidden_layers):
        at = f"layers.{index}"
        for name, shape in attention.items():
            tensors.skip(f"{at}.self_attn.{name}_proj.weight", *shape)
            if config.attention_bias:
                tensors.skip(f"{at}.self_attn.{name}_proj.bias", shape[0])
        for name in ("input_layernorm", "post_attention_layernorm"):
            tensors.skip(f"{at}.{name}.weight", width)
        if (rotary := f"{at}.self_attn.rotary_emb.inv_freq") in tensors:
            tensors.skip(rotary, head_size // 2)
        activation = architectures.ACTIVATIONS[config.hidden_act]
        layer = GatedFeedForward(
            config.intermediate_size, activation=activation, use_bias=config.mlp_bias, init="zeros"
        )
        layer.build((None, width))
        for name in ("gate", "up", "down"):
            _linear(getattr(layer, name), tensors, f"{at}.mlp.{name}_proj")
        layers.append(layer)
    tensors.skip("embed_tokens.weight", config.vocab_size, width)
    tensors.skip("norm.weight", width)
    if "lm_head.weight" in tensors:
        tensors.skip("lm_head.weight", config.vocab_size, width)
    tensors.finish()
    return layers


def fill_gpt2(core: keras.Model, checkpoint: Repository) -> None:
    """GPT-2 stores its matrices as input × output, as Keras does. The head copies the embedding."""
    config, tensors = architectures.parsed(checkpoint, Gpt2), checkpoint.tensors()
    tensors.remove_prefix("transformer.")
    stem, width = core.get_layer("stem"), config.n_embd
    if stem.context > config.n_positions:
        raise InputError(
            f"{checkpoint.name} has a context of {config.n_positions}. Lower model.context."
        )
    table = tensors.take("wte.weight", *stem.table.shape)
    stem.set_weights([table, tensors.take("wpe.weight", config.n_positions, width)[: stem.context]])
    for index, block in enumerate(_blocks(core)):
        at, attention = f"h.{index}", block.tokens.branch.attention
        _copy(block.tokens.norms[0], tensors, f"{at}.ln_1")
        _copy(block.channels.norms[0], tensors, f"{at}.ln_2")
        kernels = np.split(tensors.take(f"{at}.attn.c_attn.weight", width, 3 * width), 3, 1)
        biases = np.split(tensors.take(f"{at}.attn.c_attn.bias", 3 * width), 3)
        kernels.append(tensors.take(f"{at}.attn.c_proj.weight", width, width))
        biases.append(tensors.take(f"{at}.attn.c_proj.bias", width))
        maps = (
            attention.query_dense,
            attention.key_dense,
            attention.value_dense,
            attention.output_dense,
        )
        for dense, kernel, bias in zip(maps, kernels, biases, strict=True):
            dense.set_weights([kernel.reshape(dense.kernel.shape), bias.reshape(dense.bias.shape)])
        for dense, name in (
            (block.channels.branch.up, "c_fc"),
            (block.channels.branch.down, "c_proj"),
        ):
            _copy(dense, tensors, f"{at}.mlp.{name}")
        # Older files also store the causal mask.
        for name, shape in (("bias", (1, 1, *[config.n_positions] * 2)), ("masked_bias", ())):
            if f"{at}.attn.{name}" in tensors:
                tensors.skip(f"{at}.attn.{name}", *shape)
    _copy(core.get_layer("head_norm"), tensors, "ln_f")
    head = tensors.take("lm_head.weight", *table.shape) if "lm_head.weight" in tensors else table
    core.get_layer("head").set_weights([head.T, np.zeros(len(head))])
    tensors.finish()


def fill_timm_mixer(core: keras.Model, checkpoint: Repository, with_head: bool) -> None:
    tensors, stem = checkpoint.tensors(), core.get_layer("stem")
    kernel = tensors.take("stem.proj.weight", stem.width, core.input_shape[-1], *stem.window)
    bias = tensors.take("stem.proj.bias", stem.width)
    stem.project.set_weights([kernel.transpose(2, 3, 1, 0).reshape(-1, stem.width), bias])
    for index, block in enumerate(_blocks(core)):
        for number, name in enumerate(("tokens", "channels"), 1):
            piece = getattr(block, name)
            _copy(piece.norms[0], tensors, f"blocks.{index}.norm{number}")
            _linear(piece.branch.up, tensors, f"blocks.{index}.mlp_{name}.fc1")
            _linear(piece.branch.down, tensors, f"blocks.{index}.mlp_{name}.fc2")
    _copy(core.get_layer("head_norm"), tensors, "norm")
    if with_head:
        _linear(core.get_layer("head"), tensors, "head")
    elif "head.weight" in tensors:
        classes = tensors.shape("head.weight", 2)[0]
        tensors.skip("head.weight", classes, stem.width)
        tensors.skip("head.bias", classes)
    tensors.finish()


def _blocks(core: keras.Model) -> list[MixerBlock]:
    return [layer for layer in core.layers if isinstance(layer, MixerBlock)]


def _copy(layer: keras.Layer, tensors: Tensors, name: str) -> None:
    """A weight and a bias that are laid out as ours."""
    for variable, part in zip(layer.weights, ("weight", "bias"), strict=True):
        variable.assign(tensors.take(f"{name}.{part}", *variable.shape))


def _linear(dense: keras.layers.Dense, tensors: Tensors, name: str) -> None:
    """PyTorch's Linear stores output × input."""
    dense.kernel.assign(tensors.take(f"{name}.weight", *reversed(dense.kernel.shape)).T)
    if dense.use_bias:
        dense.bias.assign(tensors.take(f"{name}.bias", dense.units))
