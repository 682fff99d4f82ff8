"""Print the numbers of a small exact demonstration, and draw its figures.

xor            a perceptron fails, and one hidden layer does not
collapse       a stack without activations is one affine map
forward        every value of a forward pass
regions        the linear regions of a ReLU network: deep against wide
approximation  error against width, and a start that never learns

python run.py demo forward --widths=2,4,1 --input=0.5,-1 --activation=sigmoid
"""

from types import SimpleNamespace

from ffn_lab import api
from ffn_lab.records.base import Json

ARGUMENT = "NAME"
FLAGS = ("widths", "weights", "input", "activation", "seed", "workdir")


def run(options: SimpleNamespace) -> Json:
    return api.demo(options.argument, **{name: getattr(options, name) for name in FLAGS})
