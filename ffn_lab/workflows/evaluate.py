"""Scores a trained model."""

from ffn_lab.config import Config
from ffn_lab.records.answers import Evaluation
from ffn_lab.system.console import say
from ffn_lab.training import cluster
from ffn_lab.workflows import checks
from ffn_lab.workflows.trained import Origin, load


def evaluate(origin: Origin, config: Config, split: str | None, offline: bool) -> Evaluation:
    """With no split, the data is new: all of it is scored, unless it has a test split."""
    devices = cluster.start(config.runtime)
    say(f"Devices: {devices}")
    trained = load(origin, config, copies=checks.COPIES_TO_SCORE)
    if split is None:
        name, split, rows = trained.load_new_data(offline)
    else:
        data = trained.load_data(offline)
        name, rows = data.spec.name, getattr(data, split)
    with devices.explaining_failures():
        scores = trained.scorer(devices).evaluate(rows)
    return Evaluation(dataset=name, split=split, scores=scores)
