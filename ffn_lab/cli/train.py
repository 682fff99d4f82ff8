"""Train one model.

python run.py --model=mixer
python run.py --model=residual --set model.depth=8 --epochs=2
python run.py --resume --workdir=runs/NAME
"""

import importlib.util
import shlex
from types import SimpleNamespace

from ffn_lab import api
from ffn_lab.cli import flags
from ffn_lab.records.base import Json
from ffn_lab.records.run import Scores
from ffn_lab.report import tables
from ffn_lab.system import startup

ARGUMENT = ""
FLAGS = (
    "model",
    "init_from",
    "train_only",
    *flags.DATA,
    *flags.RECIPE,
    "workdir",
    "resume",
    "device",
    "replicas",
    "profile",
)


def run(options: SimpleNamespace) -> Json:
    summary = api.train(
        options.model,
        options.settings,
        config=options.config,
        workdir=options.workdir,
        plugins=options.plugin,
        resume=options.resume,
        offline=options.offline,
        profile=options.profile,
    )
    for key in ("diagnosis", "routing_diagnosis"):
        if key in summary:
            print(summary[key])
    print(
        f"Validation {tables.scores(Scores(**summary['validation']))}, "
        f"at its best step, {summary['best_step']:,}"
    )
    if summary["test"]:  # A search's trial has none.
        print(f"Test {tables.scores(Scores(**summary['test']))} of {summary['dataset']}")
    if startup.place_in_job()[0] == 0:
        print(f"Folder: {summary['workdir']}")
        if summary["params"] is not None:  # Trees have no curves.
            print(f"Curves: tensorboard --logdir {shlex.quote(summary['workdir'])}")
            if options.profile:
                print("Trace: in TensorBoard's Profile tab, choose the tool Trace Viewer.")
                if not importlib.util.find_spec("xprof"):
                    print('That tab needs xprof: pip install ".[profile]"')
    return summary
