"""Trained models as Python objects. These functions are no commands."""

from typing import Any

from ffn_lab.api.declaring import Command
from ffn_lab.backend import startup
from ffn_lab.config import surgery
from ffn_lab.config.given import Changes, PathLike, Plugins
from ffn_lab.errors import InputError
from ffn_lab.plugins import loading
from ffn_lab.pretrained import architectures
from ffn_lab.pretrained.repository import Repository
from ffn_lab.store.folders import RunFolder
from ffn_lab.use.opening import open_model

_SOURCE = {"source": "A run's folder, a checkpoint's folder, or hf:OWNER/NAME."}


@Command(help=_SOURCE)
def load_model(source: PathLike, settings: Changes = None, *, plugins: Plugins = ()) -> Any:
    """Load a trained model as a Keras model that maps raw inputs to logits or values."""
    origin, config = open_model(source, settings, plugins)
    loading.load(plugins, config.model.earlier_rules)
    from ffn_lab.runs.trained import load

    return load(origin, config, reads_text=False).whole_model()


@Command(help=_SOURCE)
def load_tokenizer(source: PathLike) -> Any:
    """Load a language model's tokenizer.

    Its `encode(text)` gives an array of token ids, `decode(ids)` gives a text, and `vocabulary`
    holds each token's text.
    """
    is_checkpoint = architectures.is_checkpoint(str(source))
    origin = Repository(str(source)) if is_checkpoint else RunFolder.existing(source)
    startup.load_tensorflow()
    from ffn_lab.runs.trained import tokenizer_of
    from ffn_lab.use.activations import Tokenizer

    return Tokenizer(tokenizer_of(origin))


@Command(
    help=_SOURCE
    | {"text": "What the model reads.", "layers": "Those to keep, from 0. The default is all."}
)
def activations(
    source: PathLike, text: str, layers: surgery.Layers = None, *, plugins: Plugins = ()
) -> dict[str, object]:
    """Run a language model on a text, and return what passes through its blocks, as NumPy arrays.

    The result has the text's "ids" and "tokens". Its "feedforward" and "token_mixing" map each
    layer's number to arrays with one row for each token: the layer's "input" after its norm, its
    "output", and the "stream" after it. A layer with hidden units also has their "pre_activation"
    and their values, "hidden".
    """
    origin, config = open_model(source, None, plugins)
    chosen = None if layers is None else surgery.layers(layers, "layers")
    if absent := [layer for layer in chosen or () if not 0 <= layer < config.model.depth]:
        raise InputError(f"There is no layer {absent[0]}. {config.model.lacks(absent[0])}")
    loading.load(plugins, config.model.earlier_rules)
    from ffn_lab.use.activations import activations

    return activations(origin, config, text, chosen)


@Command(help={"checkpoint": "A folder, or hf:OWNER/NAME."})
def load_feedforward(checkpoint: PathLike) -> list[Any]:
    """Load the feedforward layers of a Llama-style checkpoint, each as a `GatedFeedForward`."""
    startup.load_tensorflow()
    from ffn_lab.pretrained.weights import llama_feedforward

    return llama_feedforward(Repository(str(checkpoint)))
