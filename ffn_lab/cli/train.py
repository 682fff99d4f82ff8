"""Train one model.

python run.py --model=mixer
python run.py --model=residual --set model.depth=8 --epochs=2
python run.py --resume --workdir=runs/NAME
"""

import shlex
from types import SimpleNamespace

from ffn_lab import api, startup
from ffn_lab.cli import flags
from ffn_lab.records import Record

ARGUMENT = ""
FLAGS = ("model", *flags.DATA, *flags.RECIPE, "workdir", "resume", "device", "replicas")


def run(options: SimpleNamespace) -> Record:
    summary = api.train(
        options.model,
        options.settings,
        config=options.config,
        workdir=options.workdir,
        plugins=options.plugin,
        resume=options.resume,
        offline=options.offline,
    )
    test = summary["test"]
    if "diagnosis" in summary:
        print(summary["diagnosis"])
    print(
        f"Test accuracy {test['accuracy']:.2%}, loss {test['loss']:.4f}, on {test['examples']:,} "
        f"examples of {summary['dataset']} (step {summary['best_step']:,}, the best on validation "
        f"at {summary['validation']['accuracy']:.2%})"
    )
    if startup.place_in_job()[0] == 0:
        print(f"Folder: {summary['workdir']}")
        print(f"Curves: tensorboard --logdir {shlex.quote(summary['workdir'])}")
    return summary
