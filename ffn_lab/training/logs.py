"""Where a run's numbers go: metrics.jsonl and TensorBoard."""

from ffn_lab import yaml_text
from ffn_lab.config import Config
from ffn_lab.models.cost import Cost
from ffn_lab.records import RunFolder
from ffn_lab.report import tables
from ffn_lab.report.events import EventLog


class Logs:
    """Training and validation share their tags and their step axis, as two TensorBoard runs."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._events = {
            split: EventLog(folder.tensorboard / split) for split in ("train", "validation")
        }

    def describe(self, config: Config, cost: Cost) -> None:
        settings = yaml_text.dump(config.model_dump(mode="json"))
        self._events["train"].text("config", tables.code_block(settings))
        self._events["train"].text("model", tables.markdown(*cost.table()))

    def metrics(self, split: str, step: int, values: dict[str, float]) -> None:
        self._folder.append("metrics", {"step": step, "split": split} | values)
        self._events[split].scalars(values, step)
