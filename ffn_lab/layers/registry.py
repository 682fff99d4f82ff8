"""How a plug-in adds a part. See docs/plugins.md."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import keras

from ffn_lab.layers import adapters
from ffn_lab.system.names import BUILT_IN, PUBLISHED, REGISTERED, SYNONYMS, WORDS

Place = tuple[int, int] | None  # A block's index, counted from 0, and the model's depth.

_Part = TypeVar("_Part", bound=Callable[..., Any])


def register_block(name: str) -> Callable[[_Part], _Part]:
    """A class decorator that makes a Keras layer or a PyTorch module available as a block.

    `model.block=<name>` chooses it. The layer maps (..., width) to (..., width), and is built as
    `cls(hidden=<expansion × width>, **model.block_args)`. A constructor that names `index` or
    `depth` also gets its place in the stack, here and in the other kinds of plug-in. It may also
    name `use_bias` and `vocabulary`, and on text its `call` may name `tokens`, to get their ids.
    Under a name from the catalogue, it takes that block's place. A `torch.nn.Module` is built as
    `cls(width, hidden, **model.block_args)`, and can name the same arguments.
    """
    return _registrar("block", "block", name)


def register_activation(name: str) -> Callable[[_Part], _Part]:
    """A decorator that makes a function or a class available as `model.activation=<name>`.

    It maps (rows, hidden units) to the same shape. A function uses `keras.ops`. A Keras layer or a
    PyTorch module is made as `cls()` for each block, and may have weights.
    """
    return _registrar("activation", "activation", name)


def register_norm(name: str) -> Callable[[_Part], _Part]:
    """A class decorator that makes a Keras layer or a PyTorch module available as a norm.

    `model.norm=<name>` chooses it. It maps (..., width) to (..., width). A module is made as
    `cls(width)`, and either constructor gets `epsilon` if it names it.
    """
    return _registrar("norm", "norm", name)


def register_token_mixer(name: str) -> Callable[[_Part], _Part]:
    """A class decorator that makes a Keras layer or a PyTorch module available as a token mixer.

    `model.token_mixing=<name>` chooses it. It maps (batch, tokens, width) to the same shape. A
    module is made as `cls(width)`. Either constructor gets those that it names of `hidden`
    (`model.token_hidden`), `heads`, `causal` (true on text), `scale` (the factor on attention's
    scores) and `context` (the most tokens that it gets).
    """
    return _registrar("token_mixing", "token_mixer", name)


def register_residual(name: str) -> Callable[[_Part], _Part]:
    """A class decorator that makes a Keras layer or a PyTorch module available as a residual rule.

    `model.residual=<name>` chooses it, in place of x + f(x). `read(stream)` gives a branch's input,
    before the norm, and `write(stream, output)` gives the new stream. With an attribute
    `streams = n`, the stream is (batch, tokens, n, width), and its copies are summed before the
    head. Each sublayer has a rule of its own. A module is made as `cls(width)`, and either
    constructor gets `sublayer`, counted from 0, if it names it.
    """
    return _registrar("residual", "residual", name)


def asked_for(cls: type, place: Place, **offered: Any) -> dict[str, Any]:
    """Those of the offered arguments, and of `index` and `depth`, that a constructor names."""
    named = inspect.signature(cls.__init__).parameters  # type: ignore[misc]
    if place:
        offered |= {"index": place[0], "depth": place[1]}
    return {key: value for key, value in offered.items() if key in named}


def make(cls: Any, place: Place, name: str, dtype: Any, **offered: Any) -> keras.Layer:
    """A plug-in's layer, whose constructor need not pass a name or a precision on."""
    layer = cls(**asked_for(cls, place, **offered))
    layer.name = name
    if dtype is not None and layer.dtype_policy == keras.config.dtype_policy():
        layer.dtype_policy = dtype
    return layer


def is_plugin(layer: keras.Layer) -> bool:
    # By name, since loading a file again makes its classes anew.
    return keras.saving.get_registered_name(type(layer)).startswith("ffn_lab_")


def is_from_pytorch(layer: Any) -> bool:
    """Whether a layer, or one of this class, stands in for a `torch.nn.Module`."""
    return hasattr(layer, "module_class")


def reads_tokens(layer: Any) -> bool:
    """Whether a layer, or one of this class, takes the token ids after its input."""
    if isinstance(wanted := getattr(layer, "wants_tokens", None), bool):
        return wanted  # Our wrappers take them only for a branch that does.
    cls: Any = layer if isinstance(layer, type) else type(layer)
    return "tokens" in list(inspect.signature(cls.call).parameters)[2:]


def tokens_for(layer: keras.Layer, ids: Any) -> dict[str, Any]:
    """The further arguments of a call of this layer."""
    return {"tokens": ids} if reads_tokens(layer) else {}


def _registrar(kind: str, word: str, name: str) -> Callable[[_Part], _Part]:
    if not isinstance(name, str) or not name.strip():
        raise TypeError(f'Give it a name: @register_{word}("mine").')
    key = name.strip().lower()
    if (key if kind == "block" else SYNONYMS.get(key, key)) in BUILT_IN[kind]:
        raise ValueError(f"{name} is one of the lab's own {WORDS[kind]}s. Choose another name.")

    def register(part: _Part) -> _Part:
        if kind == "residual" and not (hasattr(part, "read") and hasattr(part, "write")):
            raise TypeError(
                f"{part.__name__} needs the methods read(self, stream) and "
                "write(self, stream, output)."
            )
        is_published = getattr(part, "__module__", None) == f"ffn_lab.blocks.{key}"
        layer = _translated(part, kind)
        if isinstance(layer, type) and issubclass(layer, keras.Layer):
            layer = adapters.as_rule(layer) if kind == "residual" else adapters.with_shared(layer)
            # With two packages, a saved model never gets the other block of the same name.
            package = "ffn_lab_catalogue" if is_published else f"ffn_lab_{word}s"
            keras.saving.register_keras_serializable(package=package, name=key)(layer)
        elif kind != "activation" or isinstance(part, type):
            raise TypeError(
                f"{part.__name__} must be a subclass of keras.layers.Layer or of torch.nn.Module."
            )
        (PUBLISHED if is_published else REGISTERED[kind])[key] = layer
        return part

    return register


def _translated(part: Any, kind: str) -> Any:
    """The Keras layer for a PyTorch module, which the rest of the lab takes for a Keras plug-in."""
    torch = sys.modules.get("torch")
    if not (torch and isinstance(part, type) and issubclass(part, torch.nn.Module)):
        return part
    from ffn_lab.torch_blocks.layer import layer_class

    return part if issubclass(part, keras.Layer) else layer_class(part, kind)
