"""Score the best model of a saved run, on the test split by default.

python run.py evaluate runs/NAME --split=validation
python run.py evaluate runs/NAME --dataset=new.csv    # all of it, unless it has a test split
python run.py evaluate hf:distilbert/distilgpt2 --dataset=FILE.txt
"""

from types import SimpleNamespace

from ffn_lab import api
from ffn_lab.cli import flags
from ffn_lab.records.base import Json
from ffn_lab.records.run import Scores
from ffn_lab.report import tables

ARGUMENT = "RUN"
FLAGS = ("split", *flags.DATA, "set", "plugin", "batch_size", "precision", "device", "replicas")


def run(options: SimpleNamespace) -> Json:
    result = api.evaluate(
        options.argument,
        options.settings,
        split=options.split,
        plugins=options.plugin,
        offline=options.offline,
    )
    label = "Overall" if result["split"] == "all" else result["split"].capitalize()
    print(f"{label} {tables.scores(Scores(**result))} of {result['dataset']}")
    return result
