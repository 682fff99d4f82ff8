"""The one builder: every model is stem → blocks → head."""

import contextlib
import inspect
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras

import ffn_lab.blocks  # noqa: F401  (it registers the catalogue)
from ffn_lab.backend import keras_private, sharing
from ffn_lab.config import ModelConfig
from ffn_lab.config.fields import word
from ffn_lab.config.given import check_names
from ffn_lab.errors import InputError, either, first_line
from ffn_lab.layers import parts, patches, registry, token_mixing
from ffn_lab.layers.attention import GroupedAttention, SelfAttention
from ffn_lab.layers.backbone import (
    CopyStreams,
    EmbeddingNorm,
    EmbeddingShortcut,
    LogitCap,
    SharingModel,
    SumStreams,
)
from ffn_lab.layers.columns import ColumnFeatures, ColumnTokens
from ffn_lab.layers.experts import MixtureOfExperts
from ffn_lab.layers.feedforward import FeedForward, GatedFeedForward, HiddenLayer
from ffn_lab.layers.mixer import MixerBlock
from ffn_lab.layers.residual import Residual
from ffn_lab.layers.tokens import TiedHead, TokenEmbedding
from ffn_lab.models import alone, biases, initial, params, routers, zero_start
from ffn_lab.store.spec import DataSpec, dimensions
from ffn_lab.system import plugins
from ffn_lab.system.names import GATED, REGISTERED, WORDS, plugged_in

_MAX_STREAMS = 64
_MIXED = ("bfloat16", "float16")  # bfloat16_matmul is the step's own work.


class Built(NamedTuple):
    core: keras.Model
    base: keras.Model | None = None  # The same at µP's base width, where that is another.


class BuildError(InputError):
    """A user's code or arguments failed as the model was built."""


def build(model: ModelConfig, spec: DataSpec, seed: int, base: keras.Model | None = None) -> Built:
    """A model at its first weights. `base` is the same at µP's base width, if that is at hand."""
    if model.width_ratio == 1:
        return Built(base or build_core(model, spec, seed=seed))
    base = base or build_core(model.at_width(model.base_width), spec, seed=seed)
    initial.match(core := build_core(model, spec, seed=seed), base, model)
    return Built(core, base)


def computing_in(
    precision: str, built: Built, model: ModelConfig, spec: DataSpec, seed: int
) -> Built:
    """Keras fixes a layer's precision as it is made, so a mixed one needs layers of its own.

    Their weights are never read, but a plug-in may draw constants from the run's `seed`.
    """
    if precision not in _MIXED:
        return built
    needed = seed if model.plugin_parts else None
    return built._replace(core=build_core(model, spec, seed=needed, precision=precision))


def build_core(
    model: ModelConfig, spec: DataSpec, *, seed: int | None = None, precision: str = "float32"
) -> keras.Model:
    """The numeric part of a model: standardised inputs or token ids in, float32 logits out."""
    core = _core(model, spec, seed, precision)
    has_values = seed is not None and precision not in _MIXED
    with _blaming_the_block(model, precision):
        is_shut = has_values and model.zeroes_last_weights and _starts_shut(core)
    # Then it adds nothing already, as under ReZero, and two zeros in a row would never learn.
    unzeroed = model.model_copy(update={"zero_branch": False})
    return _core(unzeroed, spec, seed, precision) if is_shut else core


def _starts_shut(core: keras.Model) -> bool:
    wrappers = (
        (piece, params.input_shape(core, layer))
        for layer in core.layers
        for piece in pieces(layer)
        if isinstance(piece, Residual)
        and (piece.rule or any(map(registry.is_plugin, piece.norms[1:])))
    )
    return any(itertools.starmap(zero_start.is_shut, wrappers))


def _core(model: ModelConfig, spec: DataSpec, seed: int | None, precision: str) -> keras.Model:
    check_names(model)
    if seed is not None and model.plugin_parts:
        # A user's block may draw from anything. This makes TensorFlow load its compiled functions
        # anew, which takes 2 s and 2 MB, so built-in blocks are spared it.
        keras.utils.set_random_seed(seed)
    with (
        in_precision(precision),
        _blaming_the_block(model, precision),
        biases.noting_defaults(model),
        keras_private.noting_initializers(),
    ):
        # A text may have any length up to the context.
        shape, dtype = ((None,), "int32") if spec.tokens else (spec.input_shape, "float32")
        x = inputs = keras.Input(shape, dtype=dtype, name="standardised")
        initial.reseed(seed, "inputs")
        shares = model.embedding_shortcut or model.value_residual
        with sharing.outlining():
            for layer in _layers(model, spec):
                initial.reseed(seed, layer.name)
                x = layer(x, **registry.tokens_for(layer, inputs))
                biases.drop_defaults(layer)
                shares = shares or parts.shares(layer)
                initial.reseed(seed, f"after {layer.name}")  # The next layer is made now.
        # A stored model's weights go by its class, so one that shares nothing stays Keras's own.
        core = (SharingModel if shares else keras.Model)(inputs, x, name="core")
        if model.plugin_parts:
            alone.note(core)
        if seed is not None and precision not in _MIXED:
            initial.draw(core, model, seed)
        if model.plugin_parts and precision in _MIXED:
            routers.keep_in_float32(core, spec.input_shape)
    return core


def is_feedforward(piece: keras.Layer) -> bool:
    """Whether a layer of the core, or half of a MixerBlock, is a block that mixes no tokens."""
    if isinstance(piece, Residual):
        return bool(piece.branch.name == "feedforward")
    return isinstance(piece, HiddenLayer)


def pieces(layer: keras.Layer) -> list[keras.Layer]:
    """A layer of the core, or the two halves of a MixerBlock."""
    return [layer.tokens, layer.channels] if isinstance(layer, MixerBlock) else [layer]


def layer_index(name: str) -> int:
    """The place of one of the core's blocks, from 0. Its name counts from 1."""
    return int(name.removeprefix("block_")) - 1


def feedforwards(core: keras.Model) -> dict[int, keras.Layer]:
    """Each feedforward layer with its wrapper, by its place."""
    return {
        layer_index(layer.name): piece
        for layer in core.layers
        for piece in pieces(layer)
        if is_feedforward(piece)
    }


def mixtures(layer: keras.Layer) -> list[MixtureOfExperts]:
    """The mixtures of experts in a core or in a part of it, a plug-in's too, each once."""
    outer = layer.layers if isinstance(layer, keras.Model) else [layer]
    inside = (member for each in outer for member in (each, *parts.descendants(each)))
    return list(
        {id(member): member for member in inside if isinstance(member, MixtureOfExperts)}.values()
    )


def plugins_named(model: ModelConfig) -> str:
    """Such as `block star or norm dyt`, for a message about what a user's code did."""
    parts_used = model.plugin_parts or [("block", name) for name in model.all_blocks]
    return either(f"{WORDS[key]} {name}" for key, name in parts_used)


def failed_step(model: ModelConfig, precision: str, error: Exception) -> InputError:
    return InputError(
        f"The {plugins_named(model)} fails in a compiled training step: {first_line(error)}."
        f"{precision_advice(precision)}{plugins.pointing_at(plugins.line_of(error))}"
    )


def precision_advice(precision: str) -> str:
    """To follow the news that a user's code has failed."""
    if precision not in _MIXED:
        return ""
    return f" If it cannot work in {precision}, --precision=bfloat16_matmul gives it float32."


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


def _layers(model: ModelConfig, spec: DataSpec) -> Iterator[keras.Layer]:
    """Each is made only once the one before it has been built."""
    for stem in _stem(model, spec):
        yield stem
    is_stack = model.block != "dense"  # The classic MLP has nothing around its layers.
    if model.embedding_norm and is_stack:
        yield EmbeddingNorm(model.norm_epsilon, name="stem_norm")
    if streams := _streams(model) if is_stack else None:
        yield CopyStreams(streams, name="stem_streams")
    for count, block in enumerate(_blocks(model, spec, streams)):
        if model.embedding_shortcut and is_stack:
            yield EmbeddingShortcut(is_first=not count, name=f"{block.name}_shortcut")
        yield block
    if streams:
        yield SumStreams(name="head_streams")
    yield from _head(model, spec, stem)
    if model.logit_cap and is_stack:
        yield LogitCap(model.logit_cap, dtype="float32", name="head_cap")


def _streams(model: ModelConfig) -> int | None:
    """Those of its residual rule. None if the stream has no axis for them."""
    rule: Any = parts.rule(model.residual, (0, model.depth), 0)
    own = rule.new_module(model.width) if registry.is_from_pytorch(rule) else rule
    count = getattr(own, "streams", None)
    if count is not None and not (type(count) is int and 1 <= count <= _MAX_STREAMS):
        raise InputError(
            f"In the residual rule {model.residual}, streams should be a whole number from 1 to "
            f"{_MAX_STREAMS}."
        )
    return count


def _stem(model: ModelConfig, spec: DataSpec) -> Iterator[keras.Layer]:
    is_learned = model.positions is True
    if model.stem == "tokens":
        yield TokenEmbedding(
            len(spec.classes),
            model.width,
            model.context,
            positions=is_learned,
            deviation=model.embedding_deviation,
            name="stem",
        )
        return
    columns: dict[str, Any] = {
        "codes": [len(c.levels) + 1 if c.kind == "category" else 0 for c in spec.columns],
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
            positions=is_learned,
            init=model.init,
            use_bias=model.bias,
            name="stem",
        )
        return
    if spec.columns:
        yield ColumnFeatures(**columns, name="stem_columns")
    else:
        yield keras.layers.Flatten(name="stem_flatten")
    if model.block != "dense":
        initializer = parts.INITIALIZERS[model.init]()
        yield keras.layers.Dense(
            model.width, use_bias=model.bias, kernel_initializer=initializer, name="stem"
        )


def _blocks(model: ModelConfig, spec: DataSpec, streams: int | None) -> Iterator[keras.Layer]:
    if model.block == "dense":
        for number, units in enumerate(model.hidden, 1):
            yield HiddenLayer(
                units,
                activation=model.activation,
                dropout=model.dropout,
                init=model.init,
                place=(number - 1, len(model.hidden)),
                name=f"block_{number}",
            )
        return
    made: dict[object, keras.Layer | None] = {}
    sublayers = 0
    for number in range(1, model.depth + 1):
        place = (number - 1, model.depth)
        residual: dict[str, Any] = {
            "place": place,
            "norm": model.norm,
            "norm_position": model.norm_position,
            "epsilon": model.norm_epsilon,
            "skip": model.skip,
            "dropout": model.dropout,
            "stochastic_depth": model.stochastic_depth * number / model.depth,
            "layer_scale": model.layer_scale,
        }
        if model.residual != "sum":
            residual |= {"residual": model.residual, "streams": streams, "sublayer": sublayers}
        if model.positions == "rotary" and model.token_mixing in REGISTERED["token_mixing"]:
            residual["rotary"] = [model.rotary_base, *model.rotary_stretch]
        mixer, name = _token_mixer(model, spec, place), f"block_{number}"
        kind = model.block_of(place[0]), model.expansions[place[0] % len(model.expansions)]
        if kind not in made or not model.share_blocks:
            made[kind] = feedforward(model, spec, *kind, place)
        channels = made[kind]
        sublayers += bool(mixer) + bool(channels)
        if mixer and channels:
            yield MixerBlock(
                token_mixer=mixer,
                feedforward=channels,
                residual=residual,
                parallel=model.wiring == "parallel",
                name=name,
            )
        elif mixer or channels:
            yield Residual(mixer or channels, name=name, **residual)


def _token_mixer(model: ModelConfig, spec: DataSpec, place: tuple[int, int]) -> keras.Layer | None:
    causal = model.stem == "tokens"
    match model.token_mixing:
        case "none":
            return None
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
                use_bias=model.bias,
                zero_output=model.zeroes_last_weights,
                place=place,
                name="mixing",
            )
        case "linear":
            init = "zeros" if model.zeroes_last_weights else model.init
            return token_mixing.TokenLinear(init=init, name="mixing")
        case "attention":
            return _attention(model, place, causal)
        case "pool":
            return token_mixing.TokenPooling(name="mixing")
    offered: dict[str, Any] = {"hidden": model.token_hidden, "heads": model.heads, "causal": causal}
    if "own_scale" not in model.earlier_rules:
        offered["scale"] = model.sharpness * model.size_of_a_head**-0.5
        offered["context"] = model.window or len(spec.columns) or _patch_count(model, spec)
    cls = REGISTERED["token_mixing"][model.token_mixing]
    return registry.make(cls, place, "mixing", None, **offered, **_offered(model, spec, cls))


def _patch_count(model: ModelConfig, spec: DataSpec) -> int:
    sizes = spec.input_shape[:-1] or spec.input_shape
    return math.prod(sizes) // math.prod(patch_size(model, spec))


def _offered(model: ModelConfig, spec: DataSpec, cls: type[keras.Layer]) -> dict[str, Any]:
    """What the constructor of a plug-in's block or token mixer gets if it names it."""
    if registry.reads_tokens(cls) and not spec.tokens:
        raise InputError(
            f"The {plugins_named(model)} reads the token ids, and {spec.name} is not a text. "
            "Use it with --model=llama."
        )
    keeps_its_own = "keep_plugin_biases" in model.earlier_rules
    offered: dict[str, Any] = {} if keeps_its_own else {"use_bias": model.bias}
    return offered | ({"vocabulary": len(spec.classes)} if spec.tokens else {})


def _attention(model: ModelConfig, place: tuple[int, int], causal: bool) -> keras.Layer:
    """Keras's own, unless an option needs ours."""
    shared: dict[str, Any] = {"causal": causal, "init": model.init, "sharpness": model.sharpness}
    bias, windows = model.biases_in_attention, model.sliding_window or (0,)
    if model.has_plain_attention:
        return SelfAttention(model.heads, **shared, name="attention")
    return GroupedAttention(
        model.heads,
        kv_heads=model.kv_heads,
        head_size=model.head_size,
        rotary_base=model.rotary_base if model.positions == "rotary" else None,
        rotary_stretch=model.rotary_stretch,
        qk_norm=model.qk_norm,
        value_residual=model.value_residual,
        window=windows[place[0] % len(windows)] or None,
        place=place,
        epsilon=model.norm_epsilon,
        use_bias=bias != "none",
        output_bias=bias == "all",
        **shared,
        name="attention",
    )


def feedforward(
    model: ModelConfig, spec: DataSpec, block: str, expansion: float, place: tuple[int, int]
) -> keras.Layer | None:
    if block == "none":
        return None
    cls, edit = _class_of(block), model.edit_of(place[0])
    given = ({} if edit.block else _arguments_for(model, block)) | edit.args
    if edit.hidden:
        given["hidden"] = edit.hidden
    if block in plugged_in("block"):
        hidden = parts.rounded(expansion * model.width, model.size_multiple)
        asked = registry.asked_for(cls, place, **_offered(model, spec, cls))
        layer = cls(**{"hidden": hidden} | asked | given)
        layer.name = "feedforward"  # Its weights then have the paths of a built-in block's.
        return layer
    arguments: dict[str, Any] = {
        "expansion": expansion,
        "multiple_of": model.size_multiple,
        "init": model.init,
        "zero_output": model.zeroes_last_weights,
        "place": place,
        "name": "feedforward",
    }
    if block != "moe":
        arguments |= {"activation": GATED.get(block, model.activation), "use_bias": model.bias}
    elif word(given.get("expert")) == "ffn":
        arguments["activation"] = model.activation
    return cls(**arguments | given)


def _class_of(block: str) -> type[keras.Layer]:
    classes: dict[str, Any] = {"moe": MixtureOfExperts} | dict.fromkeys(GATED, GatedFeedForward)
    classes.update(plugged_in("block"))
    return classes.get(block, FeedForward)


def _arguments_for(model: ModelConfig, block: str) -> dict[str, Any]:
    """Each of `model.block_args` goes to the listed blocks that name it, or else to all."""

    def names(block: str, key: str) -> bool:
        classes = _class_of(block).__mro__ if block != "none" else ()
        return any(
            key in inspect.signature(vars(c)["__init__"]).parameters
            for c in classes
            if "__init__" in vars(c)
        )

    return {
        key: value
        for key, value in model.block_args.items()
        if names(block, key) or not any(names(other, key) for other in model.blocks)
    }


def _head(model: ModelConfig, spec: DataSpec, stem: keras.Layer) -> Iterator[keras.Layer]:
    if model.block != "dense" and model.norm != "none":
        yield parts.norm(model.norm, model.norm_epsilon, "head_norm", (model.depth, model.depth))
    if model.stem == "patches":
        yield keras.layers.GlobalAveragePooling1D(name="head_mean")
    if model.width_ratio != 1:
        yield keras.layers.Rescaling(1 / model.width_ratio, name="head_scale")
    if model.tie_head:
        yield TiedHead(stem, dtype="float32", name="head")
        return
    yield keras.layers.Dense(
        spec.outputs,
        use_bias=model.bias or model.block == "dense",
        kernel_initializer=parts.INITIALIZERS["zeros" if model.zero_head else model.init](),
        dtype="float32",
        name="head",
    )


@contextlib.contextmanager
def in_precision(precision: str) -> Iterator[None]:
    """The global policy, since a user's block makes its own layers without naming one."""
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(f"mixed_{precision}" if precision in _MIXED else "float32")
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)


@contextlib.contextmanager
def _blaming_the_block(model: ModelConfig, precision: str) -> Iterator[None]:
    """A user's code or arguments that fail are bad input. Any other failure is the lab's bug."""
    try:
        yield
    except (Exception, SystemExit) as error:
        arguments = model.block_args | {k: v for edit in model.edits for k, v in edit.args.items()}
        if isinstance(error, InputError) or not (model.plugin_parts or arguments):
            raise
        given = f" with model.block_args={arguments}" if arguments else ""
        raise BuildError(
            f"The {plugins_named(model)} cannot be built{given}: {first_line(error)}."
            + precision_advice(precision)
            + plugins.pointing_at(plugins.line_of(error))
        ) from error
