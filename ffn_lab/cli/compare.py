"""Compare plain, residual and mixer stacks at equal parameters, each at its best learning rate.

On a table or on vectors, a linear model and gradient-boosted trees join them.

python run.py compare --dataset=digits
python run.py compare --dataset=FILE.csv --target=COLUMN --folds=5
python run.py compare --models=mlp,residual --budget=flops:1M --dry_run
python run.py compare --resume --workdir=runs/NAME --seeds=10
"""

from types import SimpleNamespace

from ffn_lab import api
from ffn_lab.cli import ablate
from ffn_lab.records.base import Json

ARGUMENT = ""
FLAGS = ("models", *ablate.FLAGS)


def run(options: SimpleNamespace) -> Json:
    models = options.models and options.models.replace(",", " ").split()
    return api.compare(models, options.settings, **ablate.study_options(options))
