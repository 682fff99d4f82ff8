"""What a model has that one of transformers' must have too. It needs only the settings.

A trait is a phrase, so that a refusal can name it. One that no family offers is thereby refused.
"""

from dataclasses import dataclass
from typing import Any

from ffn_lab.config import ModelConfig
from ffn_lab.config.fields import word
from ffn_lab.pretrained.hub_configs import ACTIVATIONS
from ffn_lab.system.names import GATED, WORDS

RMS_NORM, LAYER_NORM = "model.norm=rms", "model.norm=layer"
PRE_NORM, SANDWICH = "model.norm_position=pre", "model.norm_position=sandwich"
SERIAL, PARALLEL = "model.wiring=serial", "model.wiring=parallel"
ROTARY, LEARNED = "rotary positions", "learned positions"
NO_POSITIONS = "model.positions=false"
QK_NORM, NO_QK_NORM = "model.qk_norm=true", "model.qk_norm=false"
QKV_BIAS, OUTPUT_BIAS = "biases in attention", "a bias on attention's output"
WINDOW, SOME_WINDOWS = "a sliding window", "a sliding window in only some layers"
STRETCHED_WINDOW = "a rotary stretch in a layer with a sliding window"
OWN_HEAD_SIZE = "a head size other than model.width / model.heads"
ODD_HEAD_SIZE = "an odd head size"
UNEVEN_HEADS = "a model.width that model.heads does not divide"
GATED_BLOCK, PLAIN_BLOCK = "a gated block", "a plain block"
BLOCK_BIAS = "biases in the feedforward layers"
EXPERTS, NO_EXPERTS = "experts", "no experts"
SOFTMAX, SIGMOID = "a softmax router", "a sigmoid router"
RAW_SCORES, ROUTER_BIAS = "a router with renormalize=false", "a router with balance=bias"
SHARED_EXPERTS = "shared experts"
SOME_EXPERTS, LATER_DENSE = "experts in only some layers", "a layer without experts after one with"

# Every setting that an export has accounted for. Any other is refused unless it has its default.
SETTINGS = frozenset().union(
    # These become traits, or keys of config.json.
    ("stem", "positions", "rotary_base", "rotary_stretch", "width", "depth", "context", "bias"),
    ("block", "block_args", "edits", "activation", "token_mixing", "wiring", "skip", "tie_head"),
    ("heads", "kv_heads", "head_size", "qk_norm", "attention_bias", "sliding_window"),
    ("norm", "norm_position", "norm_epsilon", "residual"),
    # These show in the weights, or are folded into them.
    ("expansion", "multiple_of", "share_blocks"),
    ("attention_scale", "layer_scale", "parametrization", "base_width"),
    # These matter only to training.
    ("name", "dropout", "stochastic_depth", "init", "zero_branch", "zero_head"),
    ("init_from", "pretrained", "embedding_deviation", "earlier_rules"),
    # These belong to parts that are refused.
    ("patch", "patch_count", "patch_overlap", "embedding", "hidden", "token_hidden"),
)
# The same for the arguments of the blocks.
ARGUMENTS = frozenset().union(
    ("activation", "use_bias", "expert", "experts", "top_k", "shared", "score", "renormalize"),
    ("balance", "hidden", "expansion", "multiple_of", "routed_scale"),
    ("dropout", "init", "zero_output", "balance_weight", "bias_rate", "z_weight"),
)


@dataclass(frozen=True)
class Router:
    experts: int
    top_k: int
    score: str
    renormalize: bool


@dataclass(frozen=True)
class Block:
    """One feedforward layer."""

    activation: str
    traits: tuple[str, ...]
    router: Router | None = None


def of(model: ModelConfig) -> list[str]:
    """Those that rule out the most come first."""
    if model.stem != "tokens":
        return [f"model.stem={model.stem}"]
    if model.plugin_parts:
        return [f"the {WORDS[key]} {name}" for key, name in model.plugin_parts]
    found = [
        f"model.{key}={str(getattr(model, key)).lower()}"
        for key, field in type(model).model_fields.items()
        if key not in SETTINGS and getattr(model, key) != field.default
    ]
    if model.token_mixing not in ("attention", "none"):
        found.append(f"model.token_mixing={model.token_mixing}")
    if not model.skip:
        found.append("model.skip=false")
    found += [f"model.{key}={getattr(model, key)}" for key in ("norm", "norm_position", "wiring")]
    found.append({"rotary": ROTARY, True: LEARNED, False: NO_POSITIONS}[model.positions])
    # A layer norm leaves room for the head's bias: see folding.py.
    if model.bias and not model.tie_head and model.norm != "layer":
        found.append(f"a bias in the head (model.bias=true) after model.norm={model.norm}")
    return list(dict.fromkeys(found + _of_blocks(blocks(model)) + _of_attention(model)))


def windows(model: ModelConfig) -> list[int]:
    """For each layer, how many tokens it sees, or 0 for all."""
    listed = model.sliding_window or (0,)
    return [listed[layer % len(listed)] for layer in range(depth(model))]


def depth(model: ModelConfig) -> int:
    """A model without layers gets one that adds nothing."""
    return max(1, model.depth)


def blocks(model: ModelConfig) -> list[Block | None]:
    """None stands for a layer that has no feedforward block."""
    return [None if model.lacks(layer) else _block(model, layer) for layer in range(depth(model))]


def _block(model: ModelConfig, layer: int) -> Block:
    name, edit = model.block_of(layer), model.edit_of(layer)
    given: dict[str, Any] = ({} if edit.block else model.block_args) | edit.args
    found = [f"the block's argument {key}" for key in given if key not in ARGUMENTS]
    kind = word(given.get("expert", "swiglu")) if name == "moe" else name
    activation = given.get("activation") or GATED.get(kind, model.activation)
    if activation not in ACTIVATIONS.values():
        found.append(f"the activation {activation}")
    if kind in GATED:
        found.append(GATED_BLOCK)
    else:
        found.append(PLAIN_BLOCK if kind == "ffn" else f"the block {kind}")
    if name != "moe":
        if given.get("use_bias", model.bias):
            found.append(BLOCK_BIAS)
        return Block(activation, tuple(found))
    top_k, renormalize = given.get("top_k", 2), given.get("renormalize")
    router = Router(
        given.get("experts", 8),
        top_k,
        word(given.get("score", "softmax")),
        top_k > 1 if renormalize is None else bool(renormalize),
    )
    found += [EXPERTS, f"a {router.score} router"]
    has = {
        RAW_SCORES: not router.renormalize,
        ROUTER_BIAS: word(given.get("balance")) == "bias",
        SHARED_EXPERTS: given.get("shared"),
    }
    return Block(activation, (*found, *filter(has.get, has)), router)


def _of_blocks(layers: list[Block | None]) -> list[str]:
    present = [block for block in layers if block]
    found = [trait for block in present for trait in block.traits]
    if len(activations := sorted({block.activation for block in present})) > 1:
        found.append(f"different activations in its layers ({', '.join(activations)})")
    routed = [bool(block and block.router) for block in layers]
    has = {
        NO_EXPERTS: not any(routed),
        SOME_EXPERTS: any(routed) and not all(routed),
        LATER_DENSE: routed != sorted(routed),
        "different routers in its layers": len({b.router for b in present if b.router}) > 1,
    }
    return [*found, *filter(has.get, has)]


def _of_attention(model: ModelConfig) -> list[str]:
    bias = model.biases_in_attention
    size, seen = model.size_of_a_head, set(windows(model))
    has = {
        QK_NORM: model.qk_norm,
        NO_QK_NORM: not model.qk_norm,
        QKV_BIAS: bias != "none",
        OUTPUT_BIAS: bias == "all",
        WINDOW: seen != {0},
        SOME_WINDOWS: len(seen) > 1,
        STRETCHED_WINDOW: seen != {0} and bool(model.rotary_stretch),
        "sliding windows of different sizes": len(seen - {0}) > 1,
        UNEVEN_HEADS: model.width % model.heads != 0,
        OWN_HEAD_SIZE: size * model.heads != model.width,
        ODD_HEAD_SIZE: size % 2 == 1,
    }
    return list(filter(has.get, has))
