"""The validated settings of a run. docs/settings.md explains each."""

import codecs
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    TypeAdapter,
    model_validator,
)

from ffn_lab.config.kinds import is_arrays, is_parquet, is_table, names_a_text
from ffn_lab.system import names

# Settings name the baseline of gradient-boosted trees by this value of `model.block`.
TREES = "trees"
MAX_EXPANSION = 1024
MAX_DEPTH = 512
SEES_LATER_TOKENS = (
    "{} would let a token see the ones after it, which it has to predict. On text, use "
    "--model=llama or --model=transformer."
)
VOCABULARIES = range(257, 1_000_001)  # A BPE starts from the bytes and a separator.


def _word(value: Any) -> Any:
    word = "none" if value is None else str(value).strip().lower()
    return names.SYNONYMS.get(word, word)


def _number(value: Any) -> Any:
    if value is True:
        raise ValueError("should be a number")
    return None if isinstance(value, str) and value.lower() in ("none", "auto") else value


def _sizes(value: Any) -> Any:
    """Reads `64`, `256,128` and `4x7` as lists."""
    if isinstance(value, str) and _number(value) is None:
        return None
    if isinstance(value, str):
        return value.lower().replace("x", ",").replace("×", ",").split(",")
    return [value] if isinstance(value, int | float) else value


def _names(value: Any) -> Any:
    """Reads `id` and `id,notes` as lists."""
    if isinstance(value, str):
        return [name.strip() for name in value.split(",") if name.strip()]
    return [] if value is None else [value] if isinstance(value, int | float) else value


def _blocks(value: Any) -> Any:
    """`FFN, moe` and a list of the two both give `ffn,moe`."""
    is_list = isinstance(value, list | tuple)
    if not is_list and _word(value) in names.REGISTERED["block"]:
        return _word(value)
    words = [_word(word) for word in (value if is_list else _word(value).split(","))]
    if not all(words) or not words:
        raise ValueError("should be a block's name, or a list of them")
    return ",".join(words[:1] if len(set(words)) == 1 else words)


def _expansion(value: Any) -> Any:
    """Reads `4` as a number, and `2,4` as a list."""
    listed = value.split(",") if isinstance(value, str) else value
    values = _EXPANSIONS.validate_python(listed if isinstance(listed, list | tuple) else [listed])
    return values[0] if len(set(values)) == 1 else values


def _positions(value: Any) -> Any:
    if (word := _word(value)) in ("rotary", "rope"):
        return "rotary"
    try:
        return TypeAdapter(bool).validate_python({"learned": True, "none": False}.get(word, value))
    except ValueError:
        raise ValueError("should be true (learned), false or rotary") from None


def _tokens(value: Any) -> Any:
    text = str(value).strip()
    kind, _, rest = (part.strip() for part in text.partition(":"))
    if text.lower().endswith(".json"):
        return text
    if text.lower() in ("characters", "bytes"):
        return text.lower()
    if kind.lower() == "hf" and rest:
        return f"hf:{rest}"
    if kind.lower() == "bpe" and re.fullmatch("[0-9]{1,9}", rest) and int(rest) in VOCABULARIES:
        return f"bpe:{int(rest)}"
    raise ValueError(
        f"should be characters, bytes, bpe:SIZE with a size from {VOCABULARIES[0]} to a million, "
        "hf:OWNER/NAME or a tokenizer's .json file"
    )


def _encoding(value: Any) -> Any:
    if _number(value) is None:
        return None
    try:
        "a".encode(str(value))  # Some codecs, such as zlib, are not for text.
        return codecs.lookup(str(value)).name
    except (LookupError, UnicodeError):
        raise ValueError("should name a text encoding, such as cp1252 or shift_jis") from None


Word = BeforeValidator(_word)
Number = BeforeValidator(_number)
Size = Annotated[int, Number, Field(ge=1, le=1_000_000)]
Count = Annotated[int, Number, Field(ge=1, le=10**9)]
Positive = Annotated[float, Number, Field(gt=0, le=1e30)]
NonNegative = Annotated[float, Number, Field(ge=0, le=1e30)]
Fraction = Annotated[float, Number, Field(ge=0, lt=1)]
Probability = Annotated[float, Number, Field(ge=0, le=1)]
Sizes = BeforeValidator(_sizes)
Extent = Annotated[Annotated[tuple[Size, ...], Field(min_length=1, max_length=2)] | None, Sizes]
Name = Annotated[str, Field(min_length=1)]
Names = Annotated[tuple[str, ...], BeforeValidator(_names)]
Choice = Annotated[bool | None, BeforeValidator(lambda value: None if value == "auto" else value)]
# For where no plug-in can add one.
Activation = Annotated[
    Literal["gelu", "gelu_tanh", "relu", "relu2", "silu", "tanh", "sigmoid", "none"], Word
]
_EXPANSIONS: TypeAdapter[tuple[float, ...]] = TypeAdapter(
    Annotated[tuple[Annotated[Positive, Field(le=MAX_EXPANSION)], ...], Field(min_length=1)]
)


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )


class ModelConfig(Section):
    name: str = "residual"
    stem: Annotated[Literal["flatten", "patches", "tokens"], Word] = "flatten"
    patch: Extent = None
    patch_count: Annotated[Size, Field(le=4096)] = 16
    patch_overlap: Annotated[int, Number, Field(ge=0, le=256)] = 0
    positions: Annotated[bool | Literal["rotary"], BeforeValidator(_positions)] = False
    rotary_base: Annotated[Positive, Field(gt=1)] = 10_000.0
    embedding: Annotated[Size, Field(le=1024)] = 8
    width: Size = 128
    depth: Annotated[int, Number, Field(ge=0, le=MAX_DEPTH)] = 2
    hidden: Annotated[tuple[Size, ...], Sizes, Field(max_length=MAX_DEPTH)] = ()
    block: Annotated[str, BeforeValidator(_blocks)] = "ffn"
    block_args: dict[str, JsonValue] = {}
    share_blocks: bool = False
    expansion: Annotated[float | tuple[float, ...], BeforeValidator(_expansion)] = 4.0
    activation: Annotated[str, Word] = "gelu"
    bias: bool = True
    token_mixing: Annotated[str, Word] = "none"
    wiring: Annotated[Literal["serial", "parallel"], Word] = "serial"
    token_hidden: Size = 64
    heads: Annotated[Size, Field(le=1024)] = 4
    kv_heads: Annotated[Size | None, Number] = None
    qk_norm: bool = False
    context: Annotated[Size, Field(le=65536)] = 64
    norm: Annotated[str, Word] = "layer"
    norm_position: Annotated[Literal["pre", "post", "sandwich"], Word] = "pre"
    norm_epsilon: Positive = 1e-6
    skip: bool = True
    dropout: Fraction = 0.0
    stochastic_depth: Fraction = 0.0
    layer_scale: Annotated[NonNegative | None, Number] = None
    init: Annotated[Literal["glorot", "lecun", "he", "orthogonal", "normal"], Word] = "glorot"
    zero_branch: bool = False
    zero_head: bool = False
    tie_head: bool = False
    parametrization: Annotated[Literal["standard", "mup"], Word] = "standard"
    base_width: Size = 64
    init_from: Annotated[str, Field(min_length=1)] | None = None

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
        if self.stem == "tokens" and self.token_mixing in ("mlp", "linear", "gating", "pool"):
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
        if self.positions == "rotary" and self.token_mixing not in ("attention", "none"):
            raise ValueError(
                "model.positions=rotary acts inside the lab's attention, and not in "
                f"model.token_mixing={self.token_mixing}. Set model.positions to true or false."
            )
        if self.tie_head and self.stem != "tokens":
            raise ValueError("model.tie_head needs token embeddings, which only a text has.")
        if self.wiring == "parallel" and self.norm_position == "post":
            raise ValueError("model.wiring=parallel needs model.norm_position=pre or sandwich.")
        return self

    @property
    def blocks(self) -> tuple[str, ...]:
        """The names that repeat over the depth."""
        is_one = self.block in names.REGISTERED["block"]
        return (self.block,) if is_one else tuple(self.block.split(","))

    @property
    def expansions(self) -> tuple[float, ...]:
        return self.expansion if isinstance(self.expansion, tuple) else (self.expansion,)

    @property
    def has_plain_experts(self) -> bool:
        return "moe" in self.blocks and _word(self.block_args.get("expert")) == "ffn"

    @property
    def window(self) -> int | None:
        """The context, for a model that reads text."""
        return self.context if self.stem == "tokens" else None

    @property
    def plugin_parts(self) -> list[tuple[str, str]]:
        """The setting and the name of each part that is not the lab's own."""
        chosen = [("block", name) for name in dict.fromkeys(self.blocks)]
        chosen += [(key, getattr(self, key)) for key in ("activation", "norm", "token_mixing")]
        found = [
            (key, name)
            for key, name in chosen
            if name in names.REGISTERED[key] or name not in names.BUILT_IN[key]
        ]
        gate = str(self.block_args.get("activation"))
        return found + [("activation", gate)] * (gate in names.REGISTERED["activation"])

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
            return self.model_copy(update={"width": width})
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
            read |= {"init_from", "embedding", "parametrization"}
            read |= {"base_width"} if self.parametrization == "mup" else set()
            return set(type(self).model_fields) - read
        unused = {"hidden"}
        if self.stem != "patches":
            unused |= {"patch", "patch_count", "patch_overlap"}
        is_attention = self.token_mixing == "attention"
        is_mlp = self.token_mixing in ("mlp", "gating")
        is_users = self.token_mixing not in names.BUILT_IN["token_mixing"]
        is_read = {
            "context": self.stem == "tokens",
            "heads": is_attention or is_users,
            "kv_heads": is_attention,
            "qk_norm": is_attention,
            "rotary_base": is_attention and self.positions == "rotary",
            "token_hidden": is_mlp or is_users,
            "activation": is_mlp or "ffn" in self.blocks or self.has_plain_experts,
            "wiring": self.token_mixing != "none",
            "zero_head": not self.tie_head,
            "base_width": self.parametrization == "mup",
        }
        return unused | {key for key, read in is_read.items() if not read}


class DataConfig(Section):
    dataset: Annotated[str, Field(min_length=1)] | None = None
    data_dir: str | None = None
    image_size: Extent = None
    stream: Choice = None
    target: Name | None = None
    task: Annotated[Literal["auto", "classification", "regression"], Word] = "auto"
    ignore: Names = ()
    categorical: Names = ()
    missing: Names = ()
    decimal: Annotated[Literal["auto", "point", "comma"], Word] = "auto"
    day_first: Choice = None
    group: Name | None = None
    time: Name | None = None
    folds: Annotated[Annotated[int, Field(ge=2, le=100)] | None, Number] = None
    fold: Annotated[int, Number, Field(ge=0)] = 0
    tokens: Annotated[str, BeforeValidator(_tokens)] = "characters"
    text_field: Name | None = None
    encoding: Annotated[str | None, BeforeValidator(_encoding)] = None
    # The recipe for text sets this. Runs of formats 1 and 2 lack it, and scored all of a split.
    evaluation_bytes: Annotated[Annotated[Count, Field(ge=1000)] | None, Number] = None
    train_examples: Annotated[Count | None, Number] = None
    label_noise: Probability = 0.0
    permute_pixels: bool = False
    augment: bool = True
    shift: Annotated[int, Number, Field(ge=0, le=1024)] = 0
    flip: bool = False
    erase: Probability = 0.0
    mixup: Annotated[NonNegative, Field(le=100)] = 0.0

    @model_validator(mode="after")
    def _can_work_together(self) -> Self:
        if self.permute_pixels and self.augment and (self.shift or self.flip or self.erase):
            raise ValueError(
                "data.shift, data.flip and data.erase need the pixels in their places, and "
                "data.permute_pixels shuffles them. Set data.augment=false."
            )
        if self.fold >= (self.folds or 1):
            raise ValueError(f"data.fold={self.fold} needs more data.folds: it counts from 0.")
        if self.time and (self.group or self.folds):
            raise ValueError(
                "data.time tests on the latest rows, which groups or folds would mix with earlier "
                "ones. Give one or the other."
            )
        return self


class TrainConfig(Section):
    optimizer: Annotated[Literal["adamw", "muon", "sgd"], Word] = "muon"
    learning_rate: Positive = 3e-3
    weight_decay: NonNegative = 0.1
    adam_beta1: Fraction = 0.9
    adam_beta2: Fraction = 0.999
    adam_epsilon: Annotated[Positive, Field(ge=1e-30)] = 1e-7
    clip_norm: Annotated[NonNegative | None, Number] = 1.0
    warmup: Probability = 0.05
    schedule: Annotated[Literal["cosine", "linear", "constant", "wsd"], Word] = "linear"
    cooldown: Annotated[Probability, Field(gt=0)] = 0.2
    label_smoothing: Fraction = 0.1
    batch_size: Size = 128
    accumulate: Annotated[Size, Field(le=256)] = 1
    epochs: Annotated[Positive, Field(le=1e6)] = 6.0
    min_steps: Annotated[int, Number, Field(ge=0, le=10**9)] = 400
    steps: Annotated[Count | None, Number] = None
    precision: Annotated[Literal["auto", "float32", "bfloat16", "float16"], Word] = "auto"
    log_every: Annotated[Count | None, Number] = None
    evaluate_every: Annotated[Count | None, Number] = None
    select_by: Annotated[Literal["auto", "accuracy", "rmse", "loss", "bits_per_byte"], Word] = (
        "auto"
    )
    evaluation: Annotated[Literal["full", "sample", "search"], Word] = "full"
    checkpoint_every: Count = 1000
    checkpoint_seconds: Positive = 120.0
    keep_checkpoints: Size = 3

    @property
    def examples_per_step(self) -> int:
        return self.batch_size * self.accumulate


class ProbesConfig(Section):
    enabled: bool = True
    count: Annotated[Size, Field(le=100)] = 4
    examples: Annotated[Size, Field(ge=2, le=10_000)] = 128
    images: bool = True
    memory: bool = False


class RuntimeConfig(Section):
    device: Annotated[Literal["auto", "cpu", "gpu"], Word] = "auto"
    replicas: Annotated[Annotated[Size, Field(le=64)] | None, Number] = None
    threads: Annotated[Annotated[Size, Field(le=1024)] | None, Number] = None
    tf32: bool = True
    worker_timeout: Annotated[Positive, Field(le=1e6)] = 300.0


class Config(Section):
    seed: Annotated[int, Number, Field(ge=0, lt=2**31)] = 0
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    probes: ProbesConfig = ProbesConfig()
    runtime: RuntimeConfig = RuntimeConfig()
    # File name → SHA-256. A record only: nothing stored ever causes an import.
    plugins: dict[str, str] = {}

    @property
    def usual_rates(self) -> tuple[float, ...]:
        """The learning rates that a search starts from."""
        if self.train.optimizer == "sgd" or self.model.is_trees:
            return (0.03, 0.1, 0.3)
        takes_more = self.train.optimizer == "muon" or self.model.stem == "tokens"
        return (0.003, 0.01, 0.03) if takes_more else (0.001, 0.003, 0.01)

    @property
    def has_weight_decay(self) -> bool:
        return not self.model.is_trees

    @model_validator(mode="after")
    def _optimizer_suits_model(self) -> Self:
        if self.model.parametrization == "mup" and self.train.optimizer == "sgd":
            raise ValueError("model.parametrization=mup needs train.optimizer=adamw or muon.")
        return self

    @model_validator(mode="after")
    def _model_suits_data(self) -> Self:
        dataset, has_field = self.data.dataset, bool(self.data.text_field)
        if self.model.stem == "tokens":
            is_other = is_arrays(dataset) or dataset in ("digits", "fashion_mnist")
            if is_other or (is_table(dataset) and not is_parquet(dataset)):
                raise ValueError(
                    "This model reads text. Give --dataset a text file, a folder of them, or a "
                    ".jsonl or Parquet file."
                )
        elif has_field or names_a_text(dataset):
            raise ValueError(SEES_LATER_TOKENS.format(f"model.stem={self.model.stem}"))
        return self

    @model_validator(mode="after")
    def _settings_suit_data(self) -> Self:
        data = self.data
        for_tables = ["target", "ignore", "categorical", "missing", "group", "time"]
        for_images = ["image_size", "stream", "permute_pixels"]
        for_images += ["shift", "flip", "erase", "mixup"] * data.augment
        for_text = ["encoding", "evaluation_bytes"]
        if self.model.stem == "tokens":
            what, foreign = "a text", [*for_images, *for_tables]
            foreign += ["train_examples", "label_noise", "folds"]
        elif is_table(data.dataset):
            what, foreign = "a table", [*for_images, *for_text]
            if self.model.init_from:
                raise ValueError("--init_from does not apply to a table. Leave it out.")
        else:
            what, foreign = (
                f"{data.dataset or 'the default data set'}, which is not a table",
                [*for_tables, *for_text],
            )
        if used := [key for key in foreign if getattr(data, key)]:
            raise ValueError(f"data.{used[0]} does not apply to {what}. Leave it out.")
        return self
