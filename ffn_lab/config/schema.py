"""The validated settings of a run. docs/settings.md explains each."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, model_validator

from ffn_lab.config.kinds import is_table, is_text

# Settings name the baseline of gradient-boosted trees by this value of `model.block`.
TREES = "trees"
MAX_EXPANSION = 1024
_SYNONYMS = {"before": "pre", "after": "post", "around": "sandwich", "layernorm": "layer"}
_SYNONYMS |= {"rmsnorm": "rms", "swish": "silu", "squared_relu": "relu2"}


def _word(value: Any) -> Any:
    word = "none" if value is None else str(value).strip().lower()
    return _SYNONYMS.get(word, word)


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
Activation = Annotated[
    Literal["gelu", "gelu_tanh", "relu", "relu2", "silu", "tanh", "sigmoid", "none"], Word
]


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
    positions: bool = False
    embedding: Annotated[Size, Field(le=1024)] = 8
    width: Size = 128
    depth: Annotated[int, Number, Field(ge=0, le=512)] = 2
    hidden: Annotated[tuple[Size, ...], Sizes, Field(max_length=512)] = ()
    block: Annotated[str, Word] = "ffn"
    block_args: dict[str, JsonValue] = {}
    expansion: Annotated[Positive, Field(le=MAX_EXPANSION)] = 4.0
    activation: Activation = "gelu"
    token_mixing: Annotated[
        Literal["none", "mlp", "linear", "gating", "pool", "attention"], Word
    ] = "none"
    token_hidden: Size = 64
    heads: Annotated[Size, Field(le=1024)] = 4
    context: Annotated[Size, Field(le=65536)] = 64
    norm: Annotated[Literal["layer", "rms", "none"], Word] = "layer"
    norm_position: Annotated[Literal["pre", "post", "sandwich"], Word] = "pre"
    norm_epsilon: Positive = 1e-6
    skip: bool = True
    dropout: Fraction = 0.0
    stochastic_depth: Fraction = 0.0
    layer_scale: Annotated[NonNegative | None, Number] = None
    init: Annotated[Literal["glorot", "lecun", "he", "orthogonal", "normal"], Word] = "glorot"
    zero_branch: bool = False
    zero_head: bool = False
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
        if self.stem == "tokens" and self.token_mixing not in ("attention", "none"):
            raise ValueError(
                f"model.token_mixing={self.token_mixing} would let a token see the ones after it, "
                "which it has to predict. On text, use --model=transformer."
            )
        if self.block == "dense" and self.stem != "flatten":
            raise ValueError("model.block=dense is the classic MLP. It needs model.stem=flatten.")
        return self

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

    @property
    def unused(self) -> set[str]:
        """The settings that this kind of model does not read."""
        if self.is_trees:
            return set(type(self).model_fields) - {"name", "block"}
        if self.block == "dense":
            read = {"name", "stem", "block", "hidden", "activation", "dropout", "init", "zero_head"}
            return set(type(self).model_fields) - read - {"init_from", "embedding"}
        unused = {"hidden"}
        if self.stem != "patches":
            unused |= {"patch", "patch_count", "patch_overlap"}
        if self.stem != "tokens":
            unused |= {"context"}
        if self.token_mixing != "attention":
            unused |= {"heads"}
        if self.token_mixing not in ("mlp", "gating"):
            unused |= {"token_hidden"} if self.block == "ffn" else {"token_hidden", "activation"}
        return unused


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
    tokens: Annotated[Literal["characters", "bytes"], Word] = "characters"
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
    clip_norm: Annotated[NonNegative | None, Number] = 1.0
    warmup: Probability = 0.05
    schedule: Annotated[Literal["cosine", "linear", "constant"], Word] = "linear"
    label_smoothing: Fraction = 0.1
    batch_size: Size = 128
    accumulate: Annotated[Size, Field(le=256)] = 1
    epochs: Annotated[Positive, Field(le=1e6)] = 6.0
    min_steps: Annotated[int, Number, Field(ge=0, le=10**9)] = 400
    steps: Annotated[Count | None, Number] = None
    precision: Annotated[Literal["auto", "float32", "bfloat16", "float16"], Word] = "auto"
    log_every: Annotated[Count | None, Number] = None
    evaluate_every: Annotated[Count | None, Number] = None
    select_by: Annotated[Literal["auto", "accuracy", "rmse", "loss"], Word] = "auto"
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
    def _model_suits_data(self) -> Self:
        if not is_text(self.data.dataset):
            if self.model.stem == "tokens" and self.data.dataset:
                raise ValueError("This model reads text. Give --dataset a .txt file.")
        elif self.model.stem != "tokens":
            raise ValueError(
                f"model.stem={self.model.stem} would let a token see the ones after it, which it "
                "has to predict. On text, use --model=transformer."
            )
        return self

    @model_validator(mode="after")
    def _settings_suit_data(self) -> Self:
        data = self.data
        for_tables = ["target", "ignore", "categorical", "missing", "group", "time"]
        for_images = ["image_size", "stream", "permute_pixels"]
        for_images += ["shift", "flip", "erase", "mixup"] * data.augment
        if is_text(data.dataset):
            what, foreign = "a text", [*for_images, *for_tables]
            foreign += ["train_examples", "label_noise", "folds"]
        elif is_table(data.dataset):
            what, foreign = "a table", for_images
            if self.model.init_from:
                raise ValueError("--init_from does not apply to a table. Leave it out.")
        else:
            what, foreign = (
                f"{data.dataset or 'the default data set'}, which is not a table",
                for_tables,
            )
        if used := [key for key in foreign if getattr(data, key)]:
            raise ValueError(f"data.{used[0]} does not apply to {what}. Leave it out.")
        return self
