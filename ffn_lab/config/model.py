"""The settings of a model. docs/settings.md explains each."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    TypeAdapter,
    model_validator,
)

from ffn_lab.config.fields import (
    Extent,
    Fraction,
    NonNegative,
    Number,
    Positive,
    Section,
    Size,
    Sizes,
    Word,
    word,
)
from ffn_lab.system import names

# Settings name the baseline of gradient-boosted trees by this value of `model.block`.
TREES = "trees"
NO_BLOCKS = ("none", "dense", TREES)  # The values of `model.block` that name no feedforward block.
EarlierRule = Literal["guess_roles", "keep_plugin_biases", "own_moe", "own_depth", "own_scale"]
MAX_EXPANSION = 1024
MAX_DEPTH = 512
MAX_CONTEXT = 65536
# Tensor cores need multiples of 8. In a narrower model, such steps would make sizes hard to match.
ROUND_FROM_WIDTH, ROUND_TO = 256, 8
SEES_LATER_TOKENS = (
    "{} would let a token see the ones after it, which it has to predict. On text, use "
    "--model=llama or --model=transformer."
)
_OF_FIXED_PLACES = ("mlp", "linear", "gating", "pool")
_OF_ATTENTION = (
    "kv_heads",
    "head_size",
    "qk_norm",
    "value_residual",
    "attention_bias",
    "sliding_window",
)
_EXPANSIONS: TypeAdapter[tuple[float, ...]] = TypeAdapter(
    Annotated[tuple[Annotated[Positive, Field(le=MAX_EXPANSION)], ...], Field(min_length=1)]
)


def _blocks(value: Any) -> Any:
    """`FFN, moe` and a list of the two both give `ffn,moe`."""
    is_list = isinstance(value, list | tuple)
    if not is_list and word(value) in names.REGISTERED["block"]:
        return word(value)
    words = [word(name) for name in (value if is_list else word(value).split(","))]
    if not all(words) or not words:
        raise ValueError("should be a block's name, or a list of them")
    return ",".join(words[:1] if len(set(words)) == 1 else words)


def _expansion(value: Any) -> Any:
    """Reads `4` as a number, and `2,4` as a list."""
    listed = value.split(",") if isinstance(value, str) else value
    values = _EXPANSIONS.validate_python(listed if isinstance(listed, list | tuple) else [listed])
    return values[0] if len(set(values)) == 1 else values


def _positions(value: Any) -> Any:
    if (name := word(value)) in ("rotary", "rope"):
        return "rotary"
    try:
        return TypeAdapter(bool).validate_python({"learned": True, "none": False}.get(name, value))
    except ValueError:
        raise ValueError("should be true (learned), false or rotary") from None


class LayerEdit(Section):
    """How one feedforward layer differs from what the model's other settings would make it."""

    layer: Annotated[int, Field(ge=0)]
    block: Annotated[str, Word] | None = None  # Another block, which takes `args` alone.
    args: dict[str, JsonValue] = Field(default={})
    hidden: Size | None = None


class ModelConfig(Section):
    name: str = "residual"
    stem: Annotated[Literal["flatten", "patches", "tokens"], Word] = "flatten"
    patch: Extent = None
    patch_count: Annotated[Size, Field(le=4096)] = 16
    patch_overlap: Annotated[int, Number, Field(ge=0, le=256)] = 0
    positions: Annotated[bool | Literal["rotary"], BeforeValidator(_positions)] = False
    rotary_base: Annotated[Positive, Field(gt=1)] = 10_000.0
    rotary_stretch: Annotated[tuple[Positive, ...], Sizes] = ()
    embedding: Annotated[Size, Field(le=1024)] = 8
    embedding_deviation: Positive = 0.02
    embedding_norm: bool = False
    embedding_shortcut: bool = False
    width: Size = 128
    depth: Annotated[int, Number, Field(ge=0, le=MAX_DEPTH)] = 2
    hidden: Annotated[tuple[Size, ...], Sizes, Field(max_length=MAX_DEPTH)] = ()
    block: Annotated[str, BeforeValidator(_blocks)] = "ffn"
    block_args: dict[str, JsonValue] = Field(default={})
    edits: Annotated[tuple[LayerEdit, ...], Field(max_length=MAX_DEPTH)] = ()
    share_blocks: bool = False
    expansion: Annotated[float | tuple[float, ...], BeforeValidator(_expansion)] = 4.0
    multiple_of: Annotated[Annotated[Size, Field(le=1024)] | None, Number] = None
    activation: Annotated[str, Word] = "gelu"
    bias: bool = True
    token_mixing: Annotated[str, Word] = "none"
    wiring: Annotated[Literal["serial", "parallel"], Word] = "serial"
    token_hidden: Size = 64
    heads: Annotated[Size, Field(le=1024)] = 4
    kv_heads: Annotated[Size | None, Number] = None
    head_size: Annotated[Size | None, Number] = None
    qk_norm: bool = False
    value_residual: bool = False
    attention_bias: Annotated[Literal["auto", "none", "qkv", "all"], Word] = "auto"
    attention_scale: Positive = 1.0
    sliding_window: Annotated[tuple[Annotated[int, Field(ge=0, le=10**9)], ...], Sizes] = ()
    context: Annotated[Size, Field(le=MAX_CONTEXT)] = 64
    norm: Annotated[str, Word] = "layer"
    norm_position: Annotated[Literal["pre", "post", "sandwich"], Word] = "pre"
    norm_epsilon: Positive = 1e-6
    skip: bool = True
    residual: Annotated[str, Word] = "sum"
    dropout: Fraction = 0.0
    stochastic_depth: Fraction = 0.0
    layer_scale: Annotated[NonNegative | None, Number] = None
    init: Annotated[Literal["glorot", "lecun", "he", "orthogonal", "normal"], Word] = "glorot"
    zero_branch: bool = False
    zero_head: bool = False
    tie_head: bool = False
    logit_cap: Annotated[Positive | None, Number] = None
    parametrization: Annotated[Literal["standard", "mup"], Word] = "standard"
    base_width: Size = 64
    init_from: Annotated[str, Field(min_length=1)] | None = None
    pretrained: str | None = None  # The language model that the weights first came from.
    # No setting: a migration notes here how an earlier release treated a stored run's plug-ins.
    earlier_rules: Annotated[
        tuple[EarlierRule, ...], Field(exclude_if=lambda rules: not rules)
    ] = ()

    @model_validator(mode="after")
    def _can_work_together(self) -> Self:
        needs_skip = {
            "stochastic_depth": self.stochastic_depth > 0,
            "zero_branch": self.zero_branch,
            "layer_scale": self.layer_scale == 0,
        }
        for key, used in needs_skip.items():
            if used and not self.skip:
                raise ValueError(
                    f"model.{key}={str(getattr(self, key)).lower()} zeroes a branch, and with "
                    "model.skip=false nothing else carries the signal. Change one of the two."
                )
        if self.stem == "flatten" and (self.token_mixing != "none" or self.positions):
            key = "positions" if self.positions else "token_mixing"
            raise ValueError(f"model.{key} needs tokens. Set model.stem=patches, or use the mixer.")
        if self.stem == "tokens" and self.token_mixing in _OF_FIXED_PLACES:
            raise ValueError(SEES_LATER_TOKENS.format(f"model.token_mixing={self.token_mixing}"))
        if self.block == "dense" and self.stem != "flatten":
            raise ValueError("model.block=dense is the classic MLP. It needs model.stem=flatten.")
        return self

    @model_validator(mode="after")
    def _backbone_can_work(self) -> Self:
        for key, values in (("block", self.blocks), ("expansion", self.expansions)):
            if len(values) > max(1, self.depth):
                raise ValueError(
                    f"model.{key} lists {len(values)} values, and model.depth is {self.depth}. "
                    "Shorten the list, or raise the depth."
                )
        if len(self.blocks) > 1 and (whole := {"dense", TREES} & set(self.blocks)):
            raise ValueError(f"model.block={min(whole)} is a whole model, and cannot be in a list.")
        if self.heads % (self.kv_heads or 1):
            raise ValueError(
                f"model.kv_heads={self.kv_heads} must divide model.heads={self.heads}."
            )
        if self.positions == "rotary" and self.token_mixing in _OF_FIXED_PLACES:
            raise ValueError(
                "model.positions=rotary acts inside attention, and not in "
                f"model.token_mixing={self.token_mixing}. Set model.positions to true or false."
            )
        pairs = self.size_of_a_head // 2
        if len(self.rotary_stretch) not in (0, 1, pairs):
            raise ValueError(
                f"model.rotary_stretch takes one value, or {pairs}: one for each speed."
            )
        if any(self.sliding_window) and self.stem != "tokens":
            raise ValueError("model.sliding_window looks back over a text. Leave it out.")
        if self.tie_head and self.stem != "tokens":
            raise ValueError("model.tie_head needs token embeddings, which only a text has.")
        if self.wiring == "parallel" and self.norm_position == "post":
            raise ValueError("model.wiring=parallel needs model.norm_position=pre or sandwich.")
        return self

    @model_validator(mode="after")
    def _rule_can_work(self) -> Self:
        conflicts = {
            "skip=false": not self.skip,
            "norm_position=post": self.norm_position == "post",
            "wiring=parallel": self.wiring == "parallel",
        }
        for setting in (s for s, is_set in conflicts.items() if is_set and self.residual != "sum"):
            raise ValueError(
                f"model.residual={self.residual} and model.{setting} both say how a branch joins "
                "the stream. Leave out one."
            )
        return self

    @model_validator(mode="after")
    def _edits_can_work(self) -> Self:
        layers = [edit.layer for edit in self.edits]
        if layers and (self.share_blocks or self.block in ("dense", TREES)):
            raise ValueError("model.edits needs a feedforward layer of its own in each block.")
        if len(set(layers)) < len(layers) or max(layers, default=-1) >= self.depth:
            raise ValueError(f"model.edits may name each layer from 0 to {self.depth - 1} once.")
        if whole := {"dense", TREES} & {edit.block for edit in self.edits}:
            raise ValueError(f"The block {whole.pop()} is a whole model, and cannot be one layer.")
        return self

    def edit_of(self, layer: int) -> LayerEdit:
        return next((edit for edit in self.edits if edit.layer == layer), LayerEdit(layer=layer))

    def block_of(self, layer: int) -> str:
        return self.edit_of(layer).block or self.blocks[layer % len(self.blocks)]

    def lacks(self, layer: int) -> str | None:
        """Why there is no feedforward layer of this number, if there is none."""
        count = len(self.hidden) if self.block == "dense" else 0 if self.is_trees else self.depth
        if not 0 <= layer < count:
            return (
                f"The model's layers go from 0 to {count - 1}."
                if count
                else "The model has no layers."
            )
        return "That block has no feedforward layer." if self.block_of(layer) == "none" else None

    def with_edits(self, edits: Iterable[LayerEdit]) -> Self:
        """Each takes the place of any earlier edit of its layer."""
        latest = {edit.layer: edit for edit in (*self.edits, *edits)}
        return self.model_copy(update={"edits": tuple(latest[at] for at in sorted(latest))})

    @property
    def all_blocks(self) -> tuple[str, ...]:
        """Each name once, with those that edits have put in."""
        return tuple(
            dict.fromkeys([*self.blocks, *(edit.block for edit in self.edits if edit.block)])
        )

    @property
    def blocks(self) -> tuple[str, ...]:
        """The names that repeat over the depth."""
        is_one = self.block in names.REGISTERED["block"]
        return (self.block,) if is_one else tuple(self.block.split(","))

    @property
    def expansions(self) -> tuple[float, ...]:
        return self.expansion if isinstance(self.expansion, tuple) else (self.expansion,)

    @property
    def size_multiple(self) -> int:
        """Sizes that the lab chooses are multiples of this."""
        return self.multiple_of or (ROUND_TO if self.width >= ROUND_FROM_WIDTH else 1)

    @property
    def size_of_a_head(self) -> int:
        return self.head_size or max(1, round(self.width / self.heads))

    @property
    def biases_in_attention(self) -> str:
        """none, qkv or all."""
        return self.attention_bias.replace("auto", "all" if self.bias else "none")

    @property
    def sharpness(self) -> float:
        """The factor on attention's scores, beside 1 / √(head size). µP divides by the size."""
        return float(self.attention_scale * self.width_ratio**-0.5)

    @property
    def has_plain_attention(self) -> bool:
        """Whether its attention would need nothing that Keras's own lacks."""
        options = (self.kv_heads, self.head_size, self.qk_norm, self.value_residual)
        has_options = any((*options, *self.sliding_window, self.positions == "rotary"))
        return self.biases_in_attention == "all" and not has_options

    @property
    def zeroes_last_weights(self) -> bool:
        """A layer scale of 0 adds nothing already, and two zeros in a row would never learn."""
        return self.zero_branch and self.layer_scale != 0

    @property
    def has_plain_experts(self) -> bool:
        given = [edit.args for edit in self.edits if edit.block == "moe"]
        if "moe" in self.blocks:
            given.append(self.block_args)
            given += [self.block_args | edit.args for edit in self.edits if not edit.block]
        return any(word(args.get("expert")) == "ffn" for args in given)

    @property
    def window(self) -> int | None:
        """The context, for a model that reads text."""
        return self.context if self.stem == "tokens" else None

    @property
    def plugin_parts(self) -> list[tuple[str, str]]:
        """The setting and the name of each part that is not the lab's own."""
        chosen = [("block", name) for name in self.all_blocks]
        chosen += [(key, getattr(self, key)) for key in names.BUILT_IN if key != "block"]
        found = [
            (key, name)
            for key, name in chosen
            if name in names.REGISTERED[key] or name not in names.BUILT_IN[key]
        ]
        arguments = (self.block_args, *(edit.args for edit in self.edits))
        gates = dict.fromkeys(str(given.get("activation")) for given in arguments)
        return found + [("activation", g) for g in gates if g in names.REGISTERED["activation"]]

    @property
    def guess_roles(self) -> bool:
        return "guess_roles" in self.earlier_rules

    @property
    def is_linear(self) -> bool:
        return self.block == "dense" and not self.hidden

    @property
    def is_trees(self) -> bool:
        return self.block == TREES

    @property
    def widths(self) -> tuple[int, ...]:
        """What a budget may scale. A linear model and trees have nothing."""
        return () if self.is_trees else self.hidden if self.block == "dense" else (self.width,)

    def at_width(self, width: int) -> Self:
        """The classic MLP's width is its first layer's, and the others keep their proportions."""
        if self.block != "dense":
            edits = tuple(
                edit.model_copy(update={"hidden": max(1, round(edit.hidden * width / self.width))})
                if edit.hidden
                else edit
                for edit in self.edits
            )
            return self.model_copy(update={"width": width, "edits": edits})
        hidden = tuple(max(1, round(units * width / self.hidden[0])) for units in self.hidden)
        return self.model_copy(update={"hidden": hidden})

    @property
    def width_ratio(self) -> float:
        """µP's m. It is 1 under the standard parametrization."""
        is_scaled = self.parametrization == "mup" and self.widths
        return self.widths[0] / self.base_width if is_scaled else 1.0

    @property
    def unused(self) -> set[str]:
        """The settings that this kind of model does not read."""
        if self.is_trees:
            return set(type(self).model_fields) - {"name", "block"}
        if self.block == "dense":
            read = {"name", "stem", "block", "hidden", "activation", "dropout", "init", "zero_head"}
            read |= {"init_from", "embedding", "parametrization", "earlier_rules"}
            read |= {"base_width"} if self.parametrization == "mup" else set()
            return set(type(self).model_fields) - read
        unused = {"hidden"}
        if self.stem != "patches":
            unused |= {"patch", "patch_count", "patch_overlap"}
        is_attention = self.token_mixing == "attention"
        is_mlp = self.token_mixing in ("mlp", "gating")
        is_users = self.token_mixing not in names.BUILT_IN["token_mixing"]
        is_read = {
            **dict.fromkeys(("context", "embedding_deviation"), self.stem == "tokens"),
            "heads": is_attention or is_users,
            **dict.fromkeys(_OF_ATTENTION, is_attention),
            "attention_scale": is_attention or is_users,
            "rotary_base": (is_attention or is_users) and self.positions == "rotary",
            "rotary_stretch": (is_attention or is_users) and self.positions == "rotary",
            "token_hidden": is_mlp or is_users,
            "activation": is_mlp or "ffn" in self.all_blocks or self.has_plain_experts,
            "wiring": self.token_mixing != "none",
            "zero_head": not self.tie_head,
            "base_width": self.parametrization == "mup",
        }
        return unused | {key for key, read in is_read.items() if not read}
