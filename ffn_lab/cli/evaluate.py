"""Score the best model of a saved run, on the test split by default.

python run.py evaluate runs/NAME --split=validation
"""

from types import SimpleNamespace

from ffn_lab import api
from ffn_lab.cli import flags
from ffn_lab.records import Record

ARGUMENT = "RUN"
FLAGS = ("split", *flags.DATA, "plugin", "batch_size", "precision", "device", "replicas")


def run(options: SimpleNamespace) -> Record:
    result = api.evaluate(
        options.argument,
        options.settings,
        split=options.split or "test",
        plugins=options.plugin,
        offline=options.offline,
    )
    print(
        f"{result['split'].capitalize()} accuracy {result['accuracy']:.2%}, loss "
        f"{result['loss']:.4f}, on {result['examples']:,} examples of {result['dataset']}"
    )
    return result
