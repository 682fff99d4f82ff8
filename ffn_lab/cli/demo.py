"""Print the numbers of a small demonstration, and draw its figures.

xor            a perceptron fails, and one hidden layer does not
collapse       a stack without activations is one affine map
forward        every value of a forward pass
regions        the linear regions of a ReLU network: deep against wide
approximation  error against width, and a start that never learns
coordinates    the coordinate check: how activations move in training, with and without µP

python run.py demo forward --widths=2,4,1 --input=0.5,-1 --activation=sigmoid
python run.py demo coordinates --plugin=examples/star_block.py --set model.block=star
"""

from types import SimpleNamespace

from ffn_lab import api
from ffn_lab.records.base import Json

ARGUMENT = "NAME"
_OWN = ("widths", "weights", "input", "activation", "seed", "workdir")
FLAGS = (*_OWN, "set", "plugin")


def run(options: SimpleNamespace) -> Json:
    settings = {key: value for key, value in options.settings.items() if key != "seed"}
    own = {name: getattr(options, name) for name in _OWN}
    return api.demo(options.argument, **own, settings=settings, plugins=options.plugin)
