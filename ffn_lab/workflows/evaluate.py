"""Scores a trained model."""

from ffn_lab.config import Config
from ffn_lab.console import say
from ffn_lab.records import Record
from ffn_lab.training import cluster
from ffn_lab.training.trainer import Trainer
from ffn_lab.workflows import saved


def evaluate(source: saved.Source, config: Config, split: str, offline: bool) -> Record:
    devices = cluster.start(config.runtime)
    say(f"Devices: {devices}")
    trained = saved.load(source, config)
    data = trained.load_data(offline)
    with devices.explaining_failures():
        trainer = Trainer(config, trained.spec, devices)
        trainer.state.reset(trained.core)
        scores = trainer.evaluate(getattr(data, split))
    return {"dataset": data.spec.name, "split": split, **scores, split: scores}
