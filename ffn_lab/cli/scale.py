"""Run a study at several sizes, and say whether its verdicts hold as the models grow.

The smallest size trains as long as the study says, and the others longer in proportion.

python run.py scale ffn_in_transformer --sizes=params:30k,params:60k,params:120k
python run.py scale my_study.yaml --sizes=25k,75k,225k --data_per_param=5,10,20 --dry_run
python run.py scale --resume --workdir=runs/NAME
"""

from types import SimpleNamespace

from ffn_lab import api
from ffn_lab.cli import ablate, flags
from ffn_lab.records.base import Json

ARGUMENT = "[STUDY]"
_OWN = ("sizes", "data_per_param", *(f for f in flags.STUDY if f not in ("budget", "repeat")))
FLAGS = (*_OWN, *ablate.SHARED)


def run(options: SimpleNamespace) -> Json:
    return api.scale(options.argument, options.settings, **ablate.study_options(options, _OWN))
