"""Score the best model of a saved run, on the test split by default.

python run.py evaluate runs/NAME --split=validation
python run.py evaluate hf:distilbert/distilgpt2 --dataset=FILE.txt
"""

from types import SimpleNamespace

from ffn_lab import api
from ffn_lab.cli import flags
from ffn_lab.records import Record
from ffn_lab.report import tables

ARGUMENT = "RUN"
FLAGS = ("split", *flags.DATA, "set", "plugin", "batch_size", "precision", "device", "replicas")


def run(options: SimpleNamespace) -> Record:
    result = api.evaluate(
        options.argument,
        options.settings,
        split=options.split or "test",
        plugins=options.plugin,
        offline=options.offline,
    )
    print(f"{result['split'].capitalize()} {tables.scores(result)} of {result['dataset']}")
    return result
