"""What `inspect` finds, as inspect.json stores it."""

from ffn_lab.records.base import Json, Omitted, Real, Record, Stored
from ffn_lab.records.run import BlockHealth, Measure, ProbeLine

Passage = tuple[str, str]  # The text before a token, and the token.


class InspectedBlock(BlockHealth):
    probe: Measure  # A linear probe's accuracy or R², after this block.
    loss_without: Measure
    sparsity: Measure


class Unit(Record):
    """A hidden unit, and the places in the sample that excite it most."""

    unit: int
    examples: list[int]
    activations: list[Real]
    passages: Omitted[list[Passage]] = None
    promotes: Omitted[list[str]] = None


class BlockUnits(Record):
    block: int
    units: list[Unit]


class Mistake(Record):
    example: int
    label: str | float
    predicted: str | float
    confidence: Measure
    loss: Real
    passage: Omitted[Passage] = None


class Inspection(Stored):
    workdir: str
    page: str
    model: str
    dataset: str
    split: str
    examples: int
    rows: list[int]
    loss: Real
    accuracy: Omitted[Real] = None
    rmse: Omitted[Real] = None
    r2: Omitted[Real] = None
    diagnosis: str | None
    history: list[ProbeLine]
    stem_probe: Measure
    blocks: list[InspectedBlock]
    cka: list[list[Real]]
    units: list[BlockUnits]
    mistakes: list[Mistake]
    classes: Omitted[list[str]] = None
    confusion: Omitted[list[list[int]]] = None

    def as_json(self) -> Json:
        """The probes' keys say what they measure: `probe_accuracy` or `probe_r2`."""
        content, score = super().as_json(), "r2" if self.accuracy is None else "accuracy"
        for block in content["blocks"]:
            block[f"probe_{score}"] = block.pop("probe")
        content[f"stem_probe_{score}"] = content.pop("stem_probe")
        return content
