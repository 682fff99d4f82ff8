"""Check a block, and compare it with GELU, SwiGLU and squared ReLU at three sizes.

Give a Python file that registers a block or an activation, or a built-in one's name. The model
is llama unless --model or --dataset says otherwise. Seeds are added as needed, up to 10.

python run.py challenge examples/star_block.py --quick
python run.py challenge geglu --dataset=corpus/ --sizes=params:1M,params:3M,params:10M
python run.py challenge my_block.py --model=mixer --dataset=fashion_mnist
python run.py challenge my_block.py --resume --workdir=runs/NAME
"""

from types import SimpleNamespace

from ffn_lab import api
from ffn_lab.cli import ablate
from ffn_lab.records.base import Json

ARGUMENT = "[FILE.py|BLOCK]"
_OWN = (
    "quick",
    "sizes",
    "data_per_param",
    "model",
    "seeds",
    "max_seeds",
    "reuse",
    "dry_run",
    "jobs",
    "ray",
)
FLAGS = (*_OWN, *ablate.SHARED)


def run(options: SimpleNamespace) -> Json:
    return api.challenge(options.argument, options.settings, **ablate.study_options(options, _OWN))
