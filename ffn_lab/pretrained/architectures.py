"""What a checkpoint's model is, in the lab's settings. It needs no TensorFlow."""

import itertools
import math
import os
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, PositiveFloat, PositiveInt, ValidationError

from ffn_lab.config import ModelConfig, settings
from ffn_lab.config.settings import Settings
from ffn_lab.errors import InputError
from ffn_lab.pretrained.repository import PICKLED, Repository
from ffn_lab.records.folders import RunFolder
from ffn_lab.system.hub import PREFIX

# Hugging Face's names for activations, and ours.
ACTIVATIONS = {
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu": "gelu",
    "relu": "relu",
    "silu": "silu",
}
HubActivation = Literal["gelu_new", "gelu_pytorch_tanh", "gelu", "relu", "silu"]
DEFAULT_CONTEXT = 64
_ARCHITECTURE = ("model.", "plugins.", "data.tokens", "data.permute_pixels", "data.image_size")
_NOT_ARCHITECTURE = ("dropout", "stochastic_depth", "init_from")

_Schema = TypeVar("_Schema", bound=BaseModel)


class Gpt2(BaseModel):
    vocab_size: PositiveInt
    n_embd: PositiveInt
    n_head: PositiveInt
    n_layer: PositiveInt
    n_positions: PositiveInt
    n_inner: PositiveInt | None = None
    activation_function: HubActivation = "gelu_new"
    layer_norm_epsilon: PositiveFloat = 1e-5
    scale_attn_weights: Literal[True] = True
    scale_attn_by_inverse_layer_idx: Literal[False] = False


class Llama(BaseModel):
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    hidden_act: HubActivation = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False


class TimmPreprocessing(BaseModel):
    mean: tuple[float, ...] = (0.5,)
    std: tuple[PositiveFloat, ...] = (0.5,)


class Timm(BaseModel):
    pretrained_cfg: TimmPreprocessing = TimmPreprocessing()


@dataclass(frozen=True)
class Architecture:
    kind: Literal["gpt2", "timm_mixer"]
    settings: Settings
    classes: int
    input_shape: tuple[int, ...] = ()  # Of images.
    statistics: dict[str, tuple[float, ...]] = field(default_factory=dict)


def is_run(source: str) -> bool:
    return os.path.isfile(os.path.expanduser(os.path.join(source, RunFolder.MARKER)))


def is_checkpoint(source: str) -> bool:
    holds_one = os.path.isfile(os.path.expanduser(os.path.join(source, "config.json")))
    return (
        source.startswith(PREFIX) or source.endswith(PICKLED) or (holds_one and not is_run(source))
    )


def with_origin(given: Settings, offline: bool) -> Settings:
    """The given settings over the architecture of `model.init_from`, which they may not change."""
    if not (source := str(given.get("model.init_from") or "")):
        return given
    if is_run(source):
        stored = settings.as_settings(RunFolder.existing(source).config())
        if not RunFolder.existing(source).has_weights:
            raise InputError(f"{source} holds no weights to start from.")
        fixed = {
            k: v
            for k, v in stored.items()
            if k.startswith(_ARCHITECTURE) and k.removeprefix("model.") not in _NOT_ARCHITECTURE
        }
    else:
        fixed = read(Repository(source, offline)).settings
    # Each alone, since a value is compared in its validated form.
    for key in sorted(given.keys() & fixed.keys() - {"model.name"}):
        asked = settings.as_settings(settings.validate(fixed | {key: given[key]}))[key]
        if asked != fixed[key]:
            raise InputError(
                f"{source} has {key}={fixed[key]}, which --init_from keeps. Leave it out."
            )
    return given | fixed


def model_type(checkpoint: Repository) -> str:
    config = checkpoint.config()
    return str(config.get("model_type") or config.get("architecture") or "of no named kind")


def parsed(checkpoint: Repository, schema: type[_Schema]) -> _Schema:
    try:
        return schema.model_validate(checkpoint.config())
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        raise InputError(
            f"In the config.json of {checkpoint.name}, {key} is not supported: {problem['msg']}."
        ) from None


def read(checkpoint: Repository) -> Architecture:
    kind = model_type(checkpoint)
    if kind == "gpt2":
        return _gpt2(checkpoint)
    if kind.startswith("mixer_"):
        return _timm_mixer(checkpoint)
    partly = " Its feedforward layers alone load with ffn_lab.api.load_feedforward." * (
        kind == "llama"
    )
    raise InputError(
        f"The architecture of {checkpoint.name}, {kind}, is not supported: GPT-2 and timm's "
        f"MLP-Mixers are.{partly}"
    )


def _model(**values: Any) -> Settings:
    """Every setting of the architecture, so that no preset shows through."""
    try:
        model = ModelConfig(**values).model_dump(mode="json", exclude=set(_NOT_ARCHITECTURE))
    except ValidationError as error:
        raise InputError(
            f"The checkpoint is past the lab's limits: {settings.explain(error)}"
        ) from None
    return settings.flatten({"model": model})


def _gpt2(checkpoint: Repository) -> Architecture:
    gpt2 = parsed(checkpoint, Gpt2)
    model = _model(
        name="transformer",
        stem="tokens",
        positions=True,
        context=min(DEFAULT_CONTEXT, gpt2.n_positions),
        width=gpt2.n_embd,
        depth=gpt2.n_layer,
        token_mixing="attention",
        heads=gpt2.n_head,
        expansion=(gpt2.n_inner or 4 * gpt2.n_embd) / gpt2.n_embd,
        activation=ACTIVATIONS[gpt2.activation_function],
        norm_epsilon=gpt2.layer_norm_epsilon,
        init="normal",
    )
    return Architecture("gpt2", model, gpt2.vocab_size)


def _timm_mixer(checkpoint: Repository) -> Architecture:
    """timm's config.json only names the architecture, so the sizes are read off the tensors."""
    preprocessing, tensors = parsed(checkpoint, Timm).pretrained_cfg, checkpoint.tensors()
    width, channels, *patch = tensors.shape("stem.proj.weight", 4)
    token_hidden, tokens = tensors.shape("blocks.0.mlp_tokens.fc1.weight", 2)
    depth = next(n for n in itertools.count(1) if f"blocks.{n}.norm1.weight" not in tensors)
    size = [math.isqrt(tokens) * side for side in patch]
    model = _model(
        name="mixer",
        stem="patches",
        patch=patch,
        width=width,
        depth=depth,
        token_mixing="mlp",
        token_hidden=token_hidden,
        expansion=tensors.shape("blocks.0.mlp_channels.fc1.weight", 2)[0] / width,
        activation="gelu",  # timm's is the exact one.
        norm_epsilon=1e-6,
        zero_head=True,
    )
    # timm's statistics are of pixels from 0 to 1.
    statistics = {
        name: tuple(255 * v for v in values) for name, values in preprocessing.model_dump().items()
    }
    classes = tensors.shape("head.weight", 2)[0] if "head.weight" in tensors else 0
    return Architecture(
        "timm_mixer", model | {"data.image_size": size}, classes, (*size, channels), statistics
    )
