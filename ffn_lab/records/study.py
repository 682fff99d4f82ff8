"""A study's plan, as study.json stores it, and the trials that it is made of."""

from pydantic import Field, JsonValue

from ffn_lab.config import Config, settings
from ffn_lab.records.base import Record, Stored
from ffn_lab.records.run import Metric, Size, SplitName


class Timing(Record):
    """Estimates for one arm, in seconds."""

    trial_seconds: float
    setup_seconds: float
    compile_seconds: float = 0.0  # Part of the setup, which each fold needs again.


class _Arm(Record):
    name: str
    folder: str
    factors: dict[str, JsonValue]  # Its place in the grid; `arm` is its name under `arms`.
    config: Config
    learning_rates: list[float]  # Where its search starts.
    weight_decays: list[float]


class ArmPlan(Timing, Size, _Arm):
    @property
    def first_points(self) -> int:
        """The trials that its search starts with."""
        count = len(self.learning_rates) * len(self.weight_decays)
        return count if count > 1 else 0


class Plan(Stored):
    name: str
    question: str
    definition: dict[str, JsonValue]
    command: list[str]
    dataset: str
    data_cautions: list[str] = Field(default_factory=list)
    metric: Metric
    split: SplitName
    margin: float
    budget: tuple[str, int | None] | None  # With repeats, each has its own amount.
    contrasts: list[tuple[int, int]]  # (arm, baseline)
    folds: int | None = None
    seeds: int
    first_seeds: int  # How many were planned before any result was seen.
    arms: list[ArmPlan]

    @property
    def tuning_split(self) -> SplitName:
        return "train" if self.split == "train" else "validation"

    @property
    def trials_an_arm(self) -> int:
        """After its search."""
        return self.seeds * (self.folds or 1)

    def estimated_seconds(self, jobs: int) -> float:
        """Allowing one more point for each search, since most are widened once."""
        work = [
            arm.setup_seconds
            + arm.compile_seconds * ((self.folds or 1) - 1)
            + arm.trial_seconds * (self.trials_an_arm + arm.first_points + bool(arm.first_points))
            for arm in self.arms
        ]
        return sum(work) / jobs + max(
            arm.setup_seconds + arm.trial_seconds / 2 for arm in self.arms
        )


class Trial(Record):
    """One run of a study. Its name is its folder under trials/."""

    name: str
    arm: ArmPlan
    seed: int
    learning_rate: float
    weight_decay: float
    is_search: bool = False
    fold: int | None = None

    @property
    def label(self) -> str:
        return f"{self.arm.name}, {self.name.rpartition('/')[2]}"

    @property
    def compiled_as(self) -> tuple[str, int]:
        """Trials that agree in this can share one compiled model."""
        return self.arm.name, self.fold or 0

    def config(self) -> Config:
        changes: settings.Settings = {
            "seed": self.seed,
            "train.learning_rate": self.learning_rate,
            "train.weight_decay": self.weight_decay,
        }
        if self.is_search:
            changes["probes.enabled"] = False
        if self.fold is not None:
            changes["data.fold"] = self.fold
        return settings.replace(self.arm.config, changes)


class Machine(Record):
    """What a machine offers a study."""

    jobs: int  # Trials side by side.
    threads: int  # For each of them.
    gpus: int


class Proposal(Record):
    """A plan, with what its planner saw of the data and the machine."""

    plan: Plan
    machine: Machine
    device: str
    overview: list[str]


class DryRun(Record):
    status: str = "planned"
    trials: int
    estimated_seconds: float
    arms: list[ArmPlan]
