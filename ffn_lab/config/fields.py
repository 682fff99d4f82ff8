"""The kinds of value that settings take, and the ways in which people write them."""

from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
)

from ffn_lab.system import names


def word(value: Any) -> Any:
    text = "none" if value is None else str(value).strip().lower()
    return names.SYNONYMS.get(text, text)


def number(value: Any) -> Any:
    if value is True:
        raise ValueError("should be a number")
    return None if isinstance(value, str) and value.lower() in ("none", "auto") else value


def _sizes(value: Any) -> Any:
    """Reads `64`, `256,128` and `4x7` as lists."""
    if isinstance(value, str) and number(value) is None:
        return None
    if isinstance(value, str):
        return value.lower().replace("x", ",").replace("×", ",").split(",")
    return [value] if isinstance(value, int | float) else value


def _names(value: Any) -> Any:
    """Reads `id` and `id,notes` as lists."""
    if isinstance(value, str):
        return [name.strip() for name in value.split(",") if name.strip()]
    return [] if value is None else [value] if isinstance(value, int | float) else value


Word = BeforeValidator(word)
Number = BeforeValidator(number)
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


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )
