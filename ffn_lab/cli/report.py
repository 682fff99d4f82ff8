"""Write the report of a run or a study again, from its files. Nothing is trained.

python run.py report runs/NAME --split=test
"""

from types import SimpleNamespace

from ffn_lab import api
from ffn_lab.records.base import Json

ARGUMENT = "DIR"
FLAGS = ("split",)


def run(options: SimpleNamespace) -> Json:
    return api.report(options.argument, split=options.split)
