"""Write a page on what each block of a saved run does: inspect.html.

Its numbers go to inspect.json, and a row for every hidden unit goes to units.csv.

python run.py inspect runs/NAME
python run.py inspect hf:distilbert/distilgpt2 --dataset=FILE.txt
"""

from types import SimpleNamespace

from ffn_lab import api
from ffn_lab.cli import flags
from ffn_lab.records.base import Json
from ffn_lab.records.run import Scores
from ffn_lab.report import tables
from ffn_lab.system.console import show_table

ARGUMENT = "RUN"
FLAGS = ("split", *flags.DATA, "set", "plugin", "workdir", "device")
_COLUMNS = {
    "probe_accuracy": "{:.1%}",
    "probe_r2": "{:.3f}",
    "loss_without": "{:.3f}",
    "sparsity": "{:.0%}",
    "effective_rank": "{:.1f}",
    "dead_share": "{:.0%}",
}


def run(options: SimpleNamespace) -> Json:
    result = api.inspect(
        options.argument,
        options.settings,
        split=options.split or "validation",
        workdir=options.workdir,
        plugins=options.plugin,
        offline=options.offline,
    )
    columns = {k: form for k, form in _COLUMNS.items() if all(k in b for b in result["blocks"])}
    rows = [
        [str(block["block"]), block["kind"].replace("_", " ")]
        + [
            "n/a" if block[key] is None else form.format(block[key])
            for key, form in columns.items()
        ]
        for block in result["blocks"]
    ]
    if rows:
        show_table(["block", "kind", *(key.replace("_", " ") for key in columns)], rows, left=2)
    unit = "tokens" if "choices" in result["probe_task"] else "examples"
    print(f"With every block: {tables.scores(Scores(**result)).replace('examples', unit)}")
    if "ranking" in result:
        print(f"Units: {result['ranking']['table']}")
    print(f"Page: {result['page']}")
    return result
