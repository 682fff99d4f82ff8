"""All that a model knows of its data."""

from pydantic import BaseModel, ConfigDict


class DataSpec(BaseModel):
    """The shape of one example, the classes, and each channel's statistics on the training split.

    `fingerprint` changes with the training data, so that a resume can tell.
    """

    model_config = ConfigDict(frozen=True)

    name: str
    input_shape: tuple[int, ...]
    input_dtype: str = "uint8"
    classes: tuple[str, ...]
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    tokens: str | None = None  # How a text was cut. Its classes are then the vocabulary.
    fingerprint: str = ""


def dimensions(shape: tuple[int, ...]) -> str:
    """`28×28×1`."""
    return "×".join(map(str, shape))
