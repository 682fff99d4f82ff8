"""Scores a saved run."""

from ffn_lab.config import Config
from ffn_lab.console import say
from ffn_lab.data import sources
from ffn_lab.records import Record, RunFolder
from ffn_lab.training import cluster
from ffn_lab.training.trainer import Trainer
from ffn_lab.workflows import saved


def evaluate(folder: RunFolder, config: Config, split: str, offline: bool) -> Record:
    devices = cluster.start(config.runtime)
    say(f"Devices: {devices}")
    data, _ = sources.load(config.data, offline=offline)
    core, spec = saved.load_core(folder, config, data)
    with devices.explaining_failures():
        trainer = Trainer(config, spec, devices)
        trainer.state.reset(core)
        scores = trainer.evaluate(getattr(data, split))
    return {
        "workdir": str(folder.path),
        "dataset": data.spec.name,
        "split": split,
        **scores,
        split: scores,
    }
