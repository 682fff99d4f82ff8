"""Show the runs and studies under a folder, which is runs/ by default.

python run.py list
python run.py list runs/NAME               # the trials of one study
python run.py list --output=runs.csv       # every run and every trial, for your own analysis
"""

from types import SimpleNamespace

from ffn_lab import api
from ffn_lab.records.base import Json
from ffn_lab.system.console import show_table

ARGUMENT = "[DIR]"
FLAGS = ("output",)
_TEXTS = ("folder", "kind", "status", "arm", "model", "dataset", "metric")
_NUMBERS = {"seed": "d", "learning_rate": "g", "params": ",", "validation": ".4f", "test": ".4f"}


def run(options: SimpleNamespace) -> Json:
    result = api.list_runs(options.argument or "runs", output=options.output)
    rows = [entry for entry in result["runs"] if entry["kind"] != "trial"]
    rows = result["runs"] if len(rows) == 1 else rows
    if options.output:
        print(f"{len(result['runs']):,} row(s): {options.output}")
    elif not rows:
        print("There are no runs or studies here.")
    else:
        forms = dict.fromkeys(_TEXTS, "") | _NUMBERS
        keys = [key for key in forms if any(row[key] is not None for row in rows)]
        cells = [["" if row[k] is None else format(row[k], forms[k]) for k in keys] for row in rows]
        left = sum(key in _TEXTS for key in keys)
        show_table([key.replace("_", " ") for key in keys], cells, left=left)
    return result
