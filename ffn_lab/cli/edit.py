"""Drop, swap or prune the feedforward layers of a run or a checkpoint, into a new run.

python run.py edit runs/NAME --prune=0.25
python run.py edit hf:distilbert/distilgpt2 --dataset=FILE.txt --drop=2,3
python run.py edit hf:distilbert/distilgpt2 --dataset=FILE.txt --swap=2:swiglu

Layers count from 0. --steps sets the length of a swap's fitting (default: 500).
"""

from types import SimpleNamespace

from ffn_lab import api
from ffn_lab.cli import flags
from ffn_lab.records.base import Json
from ffn_lab.records.run import Edit
from ffn_lab.system.console import show_table

ARGUMENT = "RUN"
FLAGS = (
    "prune",
    "drop",
    "swap",
    *flags.DATA,
    "set",
    "plugin",
    "steps",
    "seed",
    "workdir",
    "batch_size",
    "device",
)
_FORMS = {"loss": ".4f", "accuracy": ".2%", "rmse": ".5g"}


def run(options: SimpleNamespace) -> Json:
    summary = api.edit(
        options.argument,
        options.settings,
        prune=options.prune,
        drop=options.drop,
        swap=options.swap,
        workdir=options.workdir,
        plugins=options.plugin,
        offline=options.offline,
    )
    edit = summary["edit"]
    print("\n".join(Edit(**edit).steps()))
    rows = [["parameters", f"{edit['params_before']:,}", f"{summary['params']:,}"]]
    for split in ("validation", "test"):
        pair = edit[f"{split}_before"], summary[split]
        rows += [
            [
                f"{split} {key}",
                *("n/a" if own[key] is None else format(own[key], form) for own in pair),
            ]
            for key, form in _FORMS.items()
            if key in summary[split]
        ]
    show_table(["", "before", "after"], rows)
    print(f"Folder: {summary['workdir']}")
    return summary
