"""What a demonstration takes and gives. It needs no TensorFlow, so a refusal is immediate."""

import itertools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, Field, ValidationError, model_validator

from ffn_lab.config import settings, yaml_text
from ffn_lab.config.fields import Activation, Section, Sizes
from ffn_lab.errors import InputError, suggestion

# Each demonstration, and the options that it reads.
DEMOS = {
    "xor": ("seed",),
    "collapse": ("seed", "widths", "weights", "input"),
    "forward": ("seed", "widths", "weights", "input", "activation"),
    "regions": ("seed", "widths", "weights"),
    "approximation": ("seed",),
    "coordinates": ("seed", "settings", "plugins"),
}
_FLAGS = {"settings": "set", "plugins": "plugin"}
MAX_WIDTH, MAX_LAYERS, MAX_UNITS_CUT = 32, 12, 40

Weights = list[tuple[Any, Any]]  # Each layer's matrix, as output × input, and its bias.
Value = Annotated[float, Field(ge=-1e6, le=1e6)]
Width = Annotated[int, Field(ge=1, le=MAX_WIDTH)]


@dataclass(frozen=True)
class Shown:
    record: Mapping[str, object]
    figures: dict[str, bytes]


class Layer(Section):
    w: list[list[Value]]
    b: Annotated[list[Value], Sizes] | None = None


def _layers(value: Any) -> Any:
    """A file's name or YAML text, as the layers in it."""
    if isinstance(value, str | Path):
        is_file = isinstance(value, Path) or not value.lstrip().startswith(("[", "{"))
        value = (
            yaml_text.read(Path(os.path.expanduser(value)))
            if is_file
            else yaml_text.parse(str(value), "--weights")
        )
    if not isinstance(value, list) or not all(isinstance(layer, dict) for layer in value):
        raise InputError(f"The weights should be a list of layers, as in {_EXAMPLE}.")
    return [{key.lower(): item for key, item in layer.items()} for layer in value]


_EXAMPLE = "[{w: [[1, 1], [1, 1]], b: [0, -1]}, {w: [[1, -2]]}], with each w as output × input"


class Options(Section):
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    widths: Annotated[list[Width], Sizes, Field(min_length=2, max_length=MAX_LAYERS + 1)] | None = (
        None
    )
    weights: (
        Annotated[list[Layer], BeforeValidator(_layers), Field(min_length=1, max_length=MAX_LAYERS)]
        | None
    ) = None
    input: Annotated[list[Value], Sizes] | None = None
    activation: Activation = "tanh"
    settings: dict[str, object] = Field(default_factory=dict)
    plugins: tuple[str | Path, ...] = ()

    @model_validator(mode="after")
    def _shapes_chain(self) -> Self:
        if not self.weights:
            return self
        widths = self.shape([])
        for number, (layer, inputs) in enumerate(zip(self.weights, widths, strict=False), 1):
            biases = len(layer.w if layer.b is None else layer.b)
            if {len(row) for row in layer.w} != {inputs} or biases != len(layer.w) or not inputs:
                raise ValueError(
                    f"Layer {number} takes {inputs} inputs, so each row of its w needs {inputs} "
                    "values, and its b one value a row. Matrices are written output × input."
                )
        if max(widths) > MAX_WIDTH or self.widths not in (None, widths):
            raise ValueError(
                f"The weights have the widths {widths}. They must be at most {MAX_WIDTH}, and "
                "agree with --widths."
            )
        return self

    def shape(self, default: list[int]) -> list[int]:
        if self.weights:
            return [len((self.weights[0].w or [[]])[0]), *(len(layer.w) for layer in self.weights)]
        return self.widths or default

    def network(self, default_widths: list[int]) -> Weights:
        """The user's weights, or else random ones with two decimals, to check by hand."""
        if self.weights:
            return [(layer.w, layer.b or [0] * len(layer.w)) for layer in self.weights]
        random = np.random.default_rng(self.seed)
        return [
            (random.normal(0, (2 / n) ** 0.5, (m, n)).round(2), random.normal(0, 0.5, m).round(2))
            for n, m in itertools.pairwise(self.shape(default_widths))
        ]

    def vector(self, width: int) -> np.ndarray:
        """The user's input, or else (2, 1, 2, 1, ...)."""
        if self.input is not None and len(self.input) != width:
            raise InputError(
                f"--input has {len(self.input)} values, and the network takes {width}."
            )
        return np.resize(np.array(self.input or [2, 1], float), width)


def check(name: str, given: Mapping[str, object]) -> Options:
    if name not in DEMOS:
        raise InputError(f"There is no demonstration named {name}. {suggestion(name, DEMOS)}")
    given = {key: value for key, value in given.items() if value is not None}
    given = {k: v for k, v in given.items() if v or k not in _FLAGS}
    if unused := [_FLAGS.get(key, key) for key in given if key not in DEMOS[name]]:
        raise InputError(f"demo {name} has no use for --{unused[0]}. Leave it out.")
    try:
        options = Options.model_validate(given)
    except ValidationError as error:
        raise InputError(settings.explain(error)) from None
    widths = options.shape([2, 1, 1])
    if name == "regions" and (widths[0] != 2 or not 1 <= sum(widths[1:-1]) <= MAX_UNITS_CUT):
        raise InputError(
            f"demo regions takes 2 inputs and 1 to {MAX_UNITS_CUT} hidden units in all, "
            "as in --widths=2,4,4,1."
        )
    return options
