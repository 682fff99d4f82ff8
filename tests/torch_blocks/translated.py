"""Makes a PyTorch module into the lab's layer."""

import keras

from ffn_lab.plugins import against_pytorch
from ffn_lab.torch_blocks.layer import layer_class

VOCABULARY = 11


def built(module_class, shape=(3, 6, 8), hidden=32, **arguments):
    keras.utils.set_random_seed(0)
    block = layer_class(module_class)(hidden=hidden, **arguments)
    block.build(shape)
    return block


def largest_gap(block, modes=(False, True)):
    found = (against_pytorch.differences(block, VOCABULARY, training=mode) for mode in modes)
    return max((gap if gap == gap else 1.0, name) for each in found for name, gap in each.items())
