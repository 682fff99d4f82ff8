"""Copies a checkpoint's tensors into the lab's layers."""

import keras
import numpy as np

from ffn_lab.errors import InputError
from ffn_lab.layers import GatedFeedForward, MixerBlock
from ffn_lab.layers.attention import SelfAttention
from ffn_lab.layers.tokens import TiedHead
from ffn_lab.pretrained import hub_configs
from ffn_lab.pretrained.hub_configs import ACTIVATIONS, FeedForwards, Gpt2, parsed
from ffn_lab.pretrained.repository import Repository
from ffn_lab.pretrained.tensors import Tensors


def fill(core: keras.Model, checkpoint: Repository, with_head: bool = True) -> None:
    """Give its weights to a core that was built from its architecture.

    Only an image model can go without its head, for other classes.
    """
    kind, tensors = hub_configs.model_type(checkpoint), checkpoint.tensors()
    if kind == "gpt2":
        _gpt2(core, tensors, parsed(checkpoint, Gpt2).n_positions)
    elif kind in hub_configs.LLAMAS:
        _llama(core, tensors)
    else:
        _timm_mixer(core, tensors, with_head)
    tensors.finish()


def llama_feedforward(checkpoint: Repository) -> list[GatedFeedForward]:
    """The feedforward layers alone. The other tensors are never read."""
    if (kind := hub_configs.model_type(checkpoint)) not in hub_configs.LLAMAS:
        raise InputError(f"The architecture of {checkpoint.name}, {kind}, is not Llama's.")
    config, tensors = parsed(checkpoint, FeedForwards), checkpoint.tensors()
    tensors.remove_prefix("model.")
    layers = []
    for index in range(config.num_hidden_layers):
        layer = GatedFeedForward(
            config.intermediate_size,
            activation=ACTIVATIONS[config.hidden_act],
            use_bias=config.mlp_bias,
            init="zeros",
        )
        layer.build((None, config.hidden_size))
        _gated(layer, tensors, f"layers.{index}.mlp")
        layers.append(layer)
    tensors.finish(among=".mlp.")
    return layers


def attention_maps(layer: keras.Layer) -> tuple[keras.Layer, ...]:
    """Those of the queries, the keys, the values and the output."""
    if isinstance(layer, SelfAttention):
        inner = layer.attention
        return inner.query_dense, inner.key_dense, inner.value_dense, inner.output_dense
    return layer.query, layer.key, layer.value, layer.down


def _llama(core: keras.Model, tensors: Tensors) -> None:
    tensors.remove_prefix("model.")
    core.get_layer("stem").table.assign(_embedding(core, tensors, "embed_tokens.weight"))
    for index, block in enumerate(_blocks(core)):
        at, attention = f"layers.{index}", block.tokens.branch
        _copy(block.tokens.norms[0], tensors, f"{at}.input_layernorm")
        _copy(block.channels.norms[0], tensors, f"{at}.post_attention_layernorm")
        for dense, name in zip(attention_maps(attention), "qkvo", strict=True):
            _linear(dense, tensors, f"{at}.self_attn.{name}_proj")
        for norm, name in zip(attention.norms, "qk", strict=False):
            _copy(norm, tensors, f"{at}.self_attn.{name}_norm")
        # Older files also store the rotation's speeds, which follow from the config.
        if (speeds := f"{at}.self_attn.rotary_emb.inv_freq") in tensors:
            tensors.skip(speeds, attention.head_size // 2)
        _gated(block.channels.branch, tensors, f"{at}.mlp")
    _copy(core.get_layer("head_norm"), tensors, "norm")
    _language_head(core, tensors)


def _gpt2(core: keras.Model, tensors: Tensors, positions: int) -> None:
    """GPT-2 stores its matrices as input × output, as Keras does."""
    tensors.remove_prefix("transformer.")
    stem = core.get_layer("stem")
    table, width = _embedding(core, tensors, "wte.weight"), stem.width
    stem.set_weights([table, tensors.take("wpe.weight", positions, width)[: stem.context]])
    for index, block in enumerate(_blocks(core)):
        at = f"h.{index}"
        _copy(block.tokens.norms[0], tensors, f"{at}.ln_1")
        _copy(block.channels.norms[0], tensors, f"{at}.ln_2")
        kernels = np.split(tensors.take(f"{at}.attn.c_attn.weight", width, 3 * width), 3, 1)
        biases = np.split(tensors.take(f"{at}.attn.c_attn.bias", 3 * width), 3)
        kernels.append(tensors.take(f"{at}.attn.c_proj.weight", width, width))
        biases.append(tensors.take(f"{at}.attn.c_proj.bias", width))
        maps = attention_maps(block.tokens.branch)
        for dense, kernel, bias in zip(maps, kernels, biases, strict=True):
            dense.set_weights([kernel.reshape(dense.kernel.shape), bias.reshape(dense.bias.shape)])
        for dense, name in (
            (block.channels.branch.up, "c_fc"),
            (block.channels.branch.down, "c_proj"),
        ):
            _copy(dense, tensors, f"{at}.mlp.{name}")
        # Older files also store the causal mask.
        for name, shape in (("bias", (1, 1, *[positions] * 2)), ("masked_bias", ())):
            if f"{at}.attn.{name}" in tensors:
                tensors.skip(f"{at}.attn.{name}", *shape)
    _copy(core.get_layer("head_norm"), tensors, "ln_f")
    _language_head(core, tensors)


def _embedding(core: keras.Model, tensors: Tensors, key: str) -> np.ndarray:
    """A tied matrix is stored once, under either of its names."""
    is_tied = isinstance(core.get_layer("head"), TiedHead)
    if is_tied and key not in tensors and "lm_head.weight" in tensors:
        key = "lm_head.weight"
    return tensors.take(key, *core.get_layer("stem").table.shape)


def _language_head(core: keras.Model, tensors: Tensors) -> None:
    head, table = core.get_layer("head"), core.get_layer("stem").table
    if not isinstance(head, TiedHead):
        head.kernel.assign(tensors.take("lm_head.weight", *table.shape).T)
    elif "lm_head.weight" in tensors and not np.array_equal(
        tensors.take("lm_head.weight", *table.shape), table
    ):
        raise InputError(
            "The checkpoint has tie_word_embeddings, but its lm_head.weight is not its embedding. "
            "Set that key to false in its config.json."
        )


def _timm_mixer(core: keras.Model, tensors: Tensors, with_head: bool) -> None:
    stem = core.get_layer("stem")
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


def _gated(layer: GatedFeedForward, tensors: Tensors, name: str) -> None:
    for part in ("gate", "up", "down"):
        _linear(getattr(layer, part), tensors, f"{name}.{part}_proj")


def _blocks(core: keras.Model) -> list[MixerBlock]:
    return [layer for layer in core.layers if isinstance(layer, MixerBlock)]


def _copy(layer: keras.Layer, tensors: Tensors, name: str) -> None:
    """A weight, and any bias, that are laid out as ours."""
    for variable, part in zip(layer.weights, ("weight", "bias"), strict=False):
        variable.assign(tensors.take(f"{name}.{part}", *variable.shape))


def _linear(dense: keras.layers.Dense, tensors: Tensors, name: str) -> None:
    """PyTorch's Linear stores output × input."""
    dense.kernel.assign(tensors.take(f"{name}.weight", *reversed(dense.kernel.shape)).T)
    if dense.use_bias:
        dense.bias.assign(tensors.take(f"{name}.bias", dense.units))
