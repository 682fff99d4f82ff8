"""The blocks that `model.block` can name."""

from collections.abc import Callable
from typing import TypeVar

import keras

# Each gated block, and the activation of its gate.
GATED = {"glu": "sigmoid", "reglu": "relu", "geglu": "gelu", "swiglu": "silu", "bilinear": "none"}
BUILT_IN = ("ffn", "dense", "none", *GATED)
_BASELINES = ("trees",)  # Models of other kinds, which `model.block` names too.
USER_BLOCKS: dict[str, type[keras.Layer]] = {}

_Block = TypeVar("_Block", bound=type)


def register_block(name: str) -> Callable[[_Block], _Block]:
    """A class decorator that makes a Keras layer available as `model.block=<name>`.

    The layer maps (..., width) to (..., width), and is built as
    `cls(hidden=<expansion × width>, **model.block_args)`. See docs/plugins.md.
    """
    if not isinstance(name, str) or not name.strip():
        raise TypeError('Give the block a name: @register_block("mine").')
    key = name.strip().lower()
    if key in (*BUILT_IN, *_BASELINES):
        raise ValueError(f"{name} is one of the lab's own blocks. Choose another name.")

    def register(cls: _Block) -> _Block:
        if not issubclass(cls, keras.Layer):
            raise TypeError(f"{cls.__name__} must be a subclass of keras.layers.Layer.")
        keras.saving.register_keras_serializable(package="ffn_lab_blocks", name=key)(cls)
        USER_BLOCKS[key] = cls
        return cls

    return register
