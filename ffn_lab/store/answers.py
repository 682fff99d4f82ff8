"""What the commands that store no record of their own answer."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field, JsonValue

from ffn_lab.store.base import Json, Omitted, Real, Record
from ffn_lab.store.run import Outcome, Scores, Size


class DescribedLayer(Record):
    name: str
    part: str
    kind: str
    output_shape: tuple[int, ...]
    params: int
    active_params: int
    flops: int | None


class DescribedWeight(Record):
    path: str
    shape: tuple[int, ...]
    role: str  # hidden, stem, head, router, embedding or vector
    fan_in: int  # Of one matrix, if the weight is a stack of several.
    fan_out: int
    optimizer: str
    decay: bool
    rate_factor: float  # On the learning rate: µP's, times the block's own.


class Description(Size):
    model: str
    input_shape: tuple[int, ...]
    classes: int
    feedforward_share: float
    layers: list[DescribedLayer]
    weights: Omitted[list[DescribedWeight]] = None


class Evaluation(Record):
    dataset: str
    split: str
    scores: Scores

    def as_json(self) -> Json:
        """The scores stand at the top, and under the split's name as in a run's summary."""
        scores = self.scores.as_json()
        return {"dataset": self.dataset, "split": self.split, **scores, self.split: scores}


class Classified(Record):
    model_config = ConfigDict(validate_by_name=True)

    input: str
    name: Annotated[str, Field(alias="class")]
    probabilities: dict[str, Real]


class Estimated(Record):
    input: str
    value: Real


class Continued(Record):
    prompt: str
    continuation: str


class Predictions(Record):
    predictions: list[Classified] | list[Estimated] | list[Continued]

    def as_json(self) -> Json:
        return self.model_dump(mode="json", by_alias=True)


class ColumnInput(Record):
    name: str
    column: str
    kind: str
    dtype: str
    values: str


class ArrayInput(Record):
    name: str = "inputs"
    shape: list[int | None]
    dtype: str


class Interface(Record):
    """What the caller of an exported model has to know."""

    inputs: list[ColumnInput] | list[ArrayInput]
    target: str | None
    classes: list[str]


class Export(Interface):
    output: str


class TransformersExport(Record):
    output: str
    architecture: str  # The class that transformers loads it as.
    context: int


class TorchLayer(Record):
    """A block is `module(width, hidden, **arguments)`, with the tensors of these files."""

    layer: int
    part: str  # The setting that chose it. The other kinds take no `hidden`.
    module: str
    width: int
    hidden: int | None
    arguments: dict[str, JsonValue]
    state_dict: str
    other_tensors: str | None  # Those that it holds and does not register.


class TorchExport(Record):
    output: str
    layers: list[TorchLayer]


class RunReport(Record):
    summary: Omitted[Outcome]
    report: str

    def as_json(self) -> Json:
        summary = self.summary.as_json() if self.summary else {"status": "unfinished"}
        return summary | {"report": self.report}


class Demonstration(Record):
    demo: str
    facts: dict[str, JsonValue]  # Each demonstration has its own.
    figures: list[str]

    def as_json(self) -> Json:
        return {"demo": self.demo, **self.facts, "figures": self.figures}


class Listed(Record):
    """A run, a study, or a trial of a study."""

    folder: str
    kind: Literal["run", "study", "trial"]
    status: str
    study: str | None = None
    arm: str | None = None
    model: str | None = None
    dataset: str | None = None
    seed: int | None = None
    learning_rate: float | None = None
    params: int | None = None
    metric: str | None = None
    validation: float | None = None  # In that metric.
    test: float | None = None
    validation_loss: float | None = None
    test_loss: float | None = None


class Listing(Record):
    runs: list[Listed]
