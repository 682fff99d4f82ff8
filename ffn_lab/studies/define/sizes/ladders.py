"""The two fixed ladders. Results can be compared and reused because all train the same models."""

import math

from ffn_lab.config import Config, precedence
from ffn_lab.config.fields import word
from ffn_lab.config.kinds import FINEWEB
from ffn_lab.config.model import NO_BLOCKS
from ffn_lab.config.settings import Settings
from ffn_lab.errors import InputError
from ffn_lab.store.study import LadderName, Plan, Rung

SMALL_SIZES, QUICK_SIZE = (23_000, 52_000, 105_000), 52_000
STANDARD_SIZES = ("blocks:0.8M", "blocks:2.7M", "blocks:6.3M", "blocks:21M", "blocks:50M")
USUAL_HOURS = 1.0
TOKENS_PER_PARAM = {"small": 10, "standard": 20}
EXAMPLES_PER_PARAM = 2
TIMES_LONGER = 4
COSTLY_FROM_DEPTH, _MAX_DEPTH = 8, 64
SHAPE = ("model.depth", "model.width", "model.heads", "model.head_size")
_HEAD_SIZE, _WIDTH_A_BLOCK, _WINDOWS_A_BLOCK = 64, 32, 16
_STANDARD_FROM = 750_000
_OF_THE_STANDARD: Settings = {
    "data.dataset": f"{FINEWEB}:auto",
    "data.tokens": "bpe:2048",
    "data.evaluation_bytes": 10**7,  # Over 2M tokens.
    "model.context": 256,
    "model.rotary_base": 10_000,
    "train.keep_checkpoints": 1,
}


def max_seeds(ladder: LadderName, challengers: int) -> int:
    """Larger models are quieter. What a screening saves pays for one more round."""
    seeds = {"small": (8, 11), "standard": (6, 8)}[ladder]
    return seeds[1] if challengers > 1 else seeds[0]


def suited(sizes: tuple[str, ...], given: Settings) -> LadderName:
    """The ladder for sizes that come without one."""
    kind, amount = sizes[0].split(":")
    is_large = kind != "flops" and int(amount) >= _STANDARD_FROM and not given.keys() & SHAPE
    is_text = precedence.resolve(_model(given) | given, in_study=True).model.window
    return "standard" if is_large and is_text else "small"


def backbone(ladder: LadderName, smallest: str, given: Settings) -> Settings:
    """What all of its models share. The user's settings go over it."""
    base = _model(given)
    config = precedence.resolve(base | given, in_study=True)
    if config.model.block in NO_BLOCKS:
        raise InputError(
            f"The model {config.model.name} has no feedforward block to replace. Use modern, "
            "llama, transformer, mixer or residual."
        )
    if ladder == "standard":
        if not config.model.window:
            raise InputError("The standard ladder is for language models. Use --ladder=small.")
        if taken := given.keys() & SHAPE:
            raise InputError(
                f"The standard ladder sets {min(taken)}. Leave it out, or use --ladder=small."
            )
        return base | _OF_THE_STANDARD
    if config.model.window:  # Only the width grows, so the rest is chosen for the smallest size.
        unit, amount = smallest.split(":")
        # A block has 12 × width² parameters, and the width is to be about 32 × the depth.
        depth = 2 if unit == "flops" else max(2, round((int(amount) / 12 / 32**2) ** (1 / 3)))
        base |= {"model.depth": depth, "model.context": 16 * depth, "train.batch_size": 8 * depth}
        base["model.heads"] = depth * (config.model.kv_heads or 1)
    return base


def standard_shape(depth: int, config: Config) -> Settings:
    width = _WIDTH_A_BLOCK * depth
    # µP softens attention as a head grows with the width. These heads do not grow.
    undone = config.model.at_width(width).width_ratio ** 0.5
    return {
        "model.depth": depth,
        "model.width": width,
        "model.heads": width // _HEAD_SIZE,
        "model.attention_scale": config.model.attention_scale * undone,
        "train.batch_size": _WINDOWS_A_BLOCK * depth,
    }


def depths(rung: Rung, context: int) -> range:
    """Downwards, from one whose blocks alone reach the size. Each has 12 × width² parameters.

    They are even, so that the width holds a whole number of heads.
    """
    params = rung.amount / (2 * context if rung.kind == "flops" else 1)
    if (depth := 2 * math.ceil((params / 12 / _WIDTH_A_BLOCK**2) ** (1 / 3) / 2)) > _MAX_DEPTH:
        raise InputError(f"The size {rung.size} needs more than {_MAX_DEPTH} blocks. Lower it.")
    return range(depth, 0, -2)


def within(plan: Plan, hours: float, jobs: int) -> Plan:
    """The sizes that fit even if every comparison needs all of its seeds, or else the smallest."""
    for amount in sorted({arm.rung.amount for arm in plan.arms if arm.rung}, reverse=True):
        cut = plan.only([arm for arm in plan.arms if arm.rung and arm.rung.amount <= amount])
        if cut.longest_seconds(jobs, {}) <= 3600 * hours:
            break
    return cut


def _model(given: Settings) -> Settings:
    kind = precedence.kind_given(given)
    is_ours = kind == "text" or "data.dataset" not in given
    usual = "modern" if is_ours else precedence.default_model(kind)
    is_sgd = word(given.get("train.optimizer")) == "sgd"
    return {
        "model.name": given.get("model.name") or usual,
        "model.parametrization": "standard" if is_sgd else "mup",
    }
