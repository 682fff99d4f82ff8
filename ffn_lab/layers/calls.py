"""What a part can call while it runs, from Keras or from PyTorch."""

from keras import ops

from ffn_lab.backend import attention, keras_private, notes
from ffn_lab.backend.tensors import Tensor


def add_loss(value: Tensor) -> None:
    """Call this in a part's `call` or `forward` to add an auxiliary loss, such as a balance loss.

    The sum of `value` is added to the training loss, and logged apart as `auxiliary_loss`. It is
    never part of a score. In a PyTorch module that runs outside the lab, it does nothing.
    """
    if not ops.is_tensor(value):
        (notes.current() or notes.Notes()).losses.append(value)
    elif layers := keras_private.calling_layers():
        layers[0].add_loss(value)
    else:
        raise ValueError("add_loss works only while a layer is being called.")


def rotate(x: Tensor) -> Tensor:
    """Apply the model's rotary positions to queries or keys of (batch, heads, tokens, head size).

    Call it in a token mixer's `call` or `forward`. If `model.positions` is not `rotary`, or a
    PyTorch module runs outside the lab, it returns `x` as it is.
    """
    if len(x.shape) != 4:
        raise ValueError(f"rotate needs (batch, heads, tokens, head size), not {tuple(x.shape)}.")
    found = (getattr(layer, "models_rotary", None) for layer in keras_private.calling_layers())
    if not (rotary := next(filter(None, found), None)):
        return x
    rotary.is_used, speeds = True, rotary.speeds(int(x.shape[-1]))
    if ops.is_tensor(x):
        return attention.rotated(x, 0, speeds)
    from ffn_lab.torch_blocks.attention import rotated

    return rotated(x, speeds)
