"""The one builder: every model is stem → blocks → head."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any

import keras

from ffn_lab.config import ModelConfig
from ffn_lab.errors import InputError, either, first_line, suggestion
from ffn_lab.layers import parts, patches, registry, token_mixing
from ffn_lab.layers.attention import SelfAttention, TokenEmbedding
from ffn_lab.layers.columns import ColumnFeatures, ColumnTokens
from ffn_lab.layers.feedforward import FeedForward, GatedFeedForward, HiddenLayer
from ffn_lab.layers.mixer import MixerBlock
from ffn_lab.layers.residual import Residual
from ffn_lab.models import initial
from ffn_lab.records.spec import DataSpec, dimensions

_TOKEN_MIXERS = (
    SelfAttention,
    token_mixing.TokenMixing,
    token_mixing.TokenLinear,
    token_mixing.SpatialGating,
    token_mixing.TokenPooling,
)


def build_core(
    model: ModelConfig, spec: DataSpec, *, seed: int | None = None, precision: str = "float32"
) -> keras.Model:
    """The numeric part of a model: standardised inputs or token ids in, float32 logits out."""
    if seed is not None and model.block not in registry.BUILT_IN:
        # A user's block may draw from anything. This makes TensorFlow load its compiled functions
        # anew, which takes 2 s and 2 MB, so built-in blocks are spared it.
        keras.utils.set_random_seed(seed)
    with _precision(precision), _blaming_the_block(model):
        # A text may have any length up to the context.
        shape, dtype = ((None,), "int32") if spec.tokens else (spec.input_shape, "float32")
        x = inputs = keras.Input(shape, dtype=dtype, name="standardised")
        initial.reseed(seed, "inputs")
        for layer in itertools.chain(_stem(model, spec), _blocks(model), _head(model, spec)):
            initial.reseed(seed, layer.name)
            x = layer(x)
            initial.reseed(seed, f"after {layer.name}")  # The next layer is made now.
        core = keras.Model(inputs, x, name="core")
        if seed is not None:
            initial.draw(core, model, seed)
    return core


def part_of(layer: keras.Layer) -> str:
    """Which of stem, blocks and head a core's layer belongs to."""
    return {"stem": "stem", "block": "blocks", "head": "head"}[layer.name.split("_")[0]]


def is_feedforward(piece: keras.Layer) -> bool:
    """Whether a layer of the core, or half of a MixerBlock, is a block that mixes no tokens."""
    if isinstance(piece, Residual):
        return not isinstance(piece.branch, _TOKEN_MIXERS)
    return isinstance(piece, HiddenLayer)


def patch_size(model: ModelConfig, spec: DataSpec) -> tuple[int, ...]:
    """The patch's size along each axis: the user's if it fits, or a fitting one if none is set."""
    sizes = spec.input_shape[:-1] or spec.input_shape  # A vector is cut like a signal.
    if model.patch is None:
        return patches.fitting_patch(sizes, model.patch_count)
    patch = model.patch * len(sizes) if len(model.patch) == 1 else model.patch
    if len(patch) != len(sizes) or any(n % p for n, p in zip(sizes, patch, strict=True)):
        fitting = patches.divisors(math.gcd(*sizes))[1:-1]
        options = either(fitting or [dimensions(patches.fitting_patch(sizes))])
        raise InputError(
            f"model.patch={dimensions(model.patch)} does not divide the {dimensions(sizes)} "
            f"{'images' if len(sizes) == 2 else 'samples'} of {spec.name}. Use {options}."
        )
    return patch


def _stem(model: ModelConfig, spec: DataSpec) -> Iterator[keras.Layer]:
    if model.stem == "tokens":
        yield TokenEmbedding(
            len(spec.classes), model.width, model.context, positions=model.positions, name="stem"
        )
        return
    columns: dict[str, Any] = {
        "codes": [(len(c.levels) + 1) * (c.kind == "category") for c in spec.columns],
        "flagged": [column.has_missing for column in spec.columns],
        "embedding": model.embedding,
    }
    if model.stem == "patches" and spec.columns:
        yield ColumnTokens(model.width, **columns, name="stem")
        return
    if model.stem == "patches":
        is_vector = len(spec.input_shape) == 1
        if is_vector:
            yield keras.layers.Reshape((*spec.input_shape, 1), name="stem_reshape")
        yield patches.PatchEmbedding(
            model.width,
            patch_size(model, spec),
            overlap=0 if is_vector else model.patch_overlap,
            positions=model.positions,
            init=model.init,
            name="stem",
        )
        return
    if spec.columns:
        yield ColumnFeatures(**columns, name="stem_columns")
    else:
        yield keras.layers.Flatten(name="stem_flatten")
    if model.block != "dense":
        initializer = parts.INITIALIZERS[model.init]()
        yield keras.layers.Dense(model.width, kernel_initializer=initializer, name="stem")


def _blocks(model: ModelConfig) -> Iterator[keras.Layer]:
    if model.block == "dense":
        for number, units in enumerate(model.hidden, 1):
            yield HiddenLayer(
                units,
                activation=model.activation,
                dropout=model.dropout,
                init=model.init,
                name=f"block_{number}",
            )
        return
    for number in range(1, model.depth + 1):
        residual: dict[str, Any] = {
            "norm": model.norm,
            "norm_position": model.norm_position,
            "epsilon": model.norm_epsilon,
            "skip": model.skip,
            "dropout": model.dropout,
            "stochastic_depth": model.stochastic_depth * number / model.depth,
            "layer_scale": model.layer_scale,
        }
        mixer, feedforward, name = _token_mixer(model), _feedforward(model), f"block_{number}"
        if mixer and feedforward:
            yield MixerBlock(
                token_mixer=mixer, feedforward=feedforward, residual=residual, name=name
            )
        elif mixer or feedforward:
            yield Residual(mixer or feedforward, name=name, **residual)


def _token_mixer(model: ModelConfig) -> keras.Layer | None:
    match model.token_mixing:
        case "mlp" | "gating":
            cls = (
                token_mixing.TokenMixing
                if model.token_mixing == "mlp"
                else token_mixing.SpatialGating
            )
            return cls(
                model.token_hidden,
                activation=model.activation,
                init=model.init,
                zero_output=model.zero_branch,
                name="mixing",
            )
        case "linear":
            init = "zeros" if model.zero_branch else model.init
            return token_mixing.TokenLinear(init=init, name="mixing")
        case "attention":
            return SelfAttention(
                model.heads, causal=model.stem == "tokens", init=model.init, name="attention"
            )
        case "pool":
            return token_mixing.TokenPooling(name="mixing")
    return None


def _feedforward(model: ModelConfig) -> keras.Layer | None:
    if model.block == "none":
        return None
    if model.block in registry.BUILT_IN:
        arguments: dict[str, Any] = {
            "expansion": model.expansion,
            "activation": registry.GATED.get(model.block, model.activation),
            "init": model.init,
            "zero_output": model.zero_branch,
            "name": "feedforward",
        }
        cls = GatedFeedForward if model.block in registry.GATED else FeedForward
        arguments.update(model.block_args)
        return cls(**arguments)
    if model.block not in registry.USER_BLOCKS:
        hint = suggestion(model.block, [*registry.BUILT_IN, *registry.USER_BLOCKS])
        raise InputError(
            f"There is no block named {model.block}. {hint} Your own needs --plugin=FILE."
        )
    hidden = max(1, round(model.expansion * model.width))
    block = registry.USER_BLOCKS[model.block](**{"hidden": hidden} | model.block_args)
    block.name = "feedforward"  # Its weights then have the paths of a built-in block's.
    return block


def _head(model: ModelConfig, spec: DataSpec) -> Iterator[keras.Layer]:
    if model.block != "dense" and model.norm != "none":
        yield parts.NORMS[model.norm](epsilon=model.norm_epsilon, name="head_norm")
    if model.stem == "patches":
        yield keras.layers.GlobalAveragePooling1D(name="head_mean")
    initializer = parts.INITIALIZERS["zeros" if model.zero_head else model.init]()
    yield keras.layers.Dense(
        spec.outputs, kernel_initializer=initializer, dtype="float32", name="head"
    )


@contextlib.contextmanager
def _precision(precision: str) -> Iterator[None]:
    """The global policy, since a user's block makes its own layers without naming one."""
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(precision if precision == "float32" else f"mixed_{precision}")
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)


@contextlib.contextmanager
def _blaming_the_block(model: ModelConfig) -> Iterator[None]:
    """A user's code or arguments that fail are bad input. Any other failure is the lab's bug."""
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError) or (
            model.block in registry.BUILT_IN and not model.block_args
        ):
            raise
        raise InputError(
            f"The block {model.block} cannot be built with model.block_args={model.block_args}: "
            f"{first_line(error)}."
        ) from error
