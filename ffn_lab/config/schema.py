"""The validated settings of a run. docs/settings.md explains each."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BeforeValidator,
    Field,
    model_validator,
)

from ffn_lab.config.data import DataConfig
from ffn_lab.config.fields import (
    Count,
    Fraction,
    NonNegative,
    Number,
    Positive,
    Probability,
    Section,
    Size,
    Word,
    word,
)
from ffn_lab.config.model import ModelConfig
from ffn_lab.errors import either

Part = Literal["stem", "token_mixing", "feedforward", "head"]


def _parts(value: Any) -> Any:
    """Reads `2`, `2,head` and a list of them."""
    listed = (
        value if isinstance(value, list | tuple) else [] if value is None else str(value).split(",")
    )
    words = [word(item) for item in listed]
    if not all(part.isdecimal() or part in get_args(Part) for part in words):
        raise ValueError(f"should list layers, counted from 0, or {either(get_args(Part))}")
    return words


class TrainConfig(Section):
    optimizer: Annotated[Literal["adamw", "muon", "sgd"], Word] = "muon"
    learning_rate: Positive = 3e-3
    embedding_rate: Positive = 1.0
    head_rate: Positive = 1.0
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
    precision: Annotated[
        Literal["auto", "float32", "bfloat16_matmul", "bfloat16", "float16"], Word
    ] = "auto"
    only: Annotated[tuple[Annotated[int, Field(ge=0)] | Part, ...], BeforeValidator(_parts)] = ()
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

    @property
    def uses_bfloat16(self) -> bool:
        return self.precision in ("bfloat16", "bfloat16_matmul")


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
    fused_attention: bool = True
    worker_timeout: Annotated[Positive, Field(le=1e6)] = 300.0


class Config(Section):
    seed: Annotated[int, Number, Field(ge=0, lt=2**31)] = 0
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    probes: ProbesConfig = ProbesConfig()
    runtime: RuntimeConfig = RuntimeConfig()
    # File name → SHA-256. A record only: nothing stored ever causes an import.
    plugins: dict[str, str] = Field(default={})

    @property
    def usual_rates(self) -> tuple[float, ...]:
        """The learning rates that a search starts from."""
        if self.train.optimizer == "sgd" or self.model.is_trees:
            return (0.03, 0.1, 0.3)
        if self.model.pretrained:
            return (3e-5, 1e-4, 3e-4)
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
    def _trained_layers_exist(self) -> Self:
        for layer in self.train.only:
            if isinstance(layer, int) and (problem := self.model.lacks(layer)):
                raise ValueError(f"train.only cannot train layer {layer}. {problem}")
        return self

    @model_validator(mode="after")
    def _model_suits_data(self) -> Self:
        self.data.check_suits(self.model)
        return self
