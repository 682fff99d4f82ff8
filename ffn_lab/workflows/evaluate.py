"""Scores a trained model."""

from ffn_lab.config import Config
from ffn_lab.console import say
from ffn_lab.records import Record
from ffn_lab.training import cluster
from ffn_lab.training.trainer import Trainer
from ffn_lab.workflows import saved


def evaluate(source: saved.Source, config: Config, split: str | None, offline: bool) -> Record:
    """With no split, the data is new: all of it is scored, unless it has a test split."""
    devices = cluster.start(config.runtime)
    say(f"Devices: {devices}")
    trained = saved.load(source, config)
    if split is None:
        name, split, rows = trained.load_new_data(offline)
    else:
        data = trained.load_data(offline)
        name, rows = data.spec.name, getattr(data, split)
    with devices.explaining_failures():
        trainer = Trainer(config, trained.spec, devices)
        trainer.state.reset(trained.core)
        scores = trainer.evaluate(rows)
    return {"dataset": name, "split": split, **scores, split: scores}
