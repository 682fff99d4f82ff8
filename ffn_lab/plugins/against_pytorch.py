"""Holds a translated block to the outputs, gradients and buffers of the module itself."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
import torch

from ffn_lab.backend import notes, sharing, torch_private
from ffn_lab.backend.sharing import Shared
from ffn_lab.errors import first_line
from ffn_lab.models import alone
from ffn_lab.torch_blocks import graphs, hidden_state, tensors
from ffn_lab.torch_blocks.layer import TorchBlock

TOLERANCE = 1e-4  # Of the largest value in a tensor.
# Rounding can flip a ReLU or a choice among the top k. It does not do so at every try.
_TRIES = 4
_NUDGE = 2e-6  # Of the size of each weight.
_Results = dict[str, np.ndarray]


def check(block: TorchBlock, vocabulary: int, *, is_trained: bool = False) -> None:
    def call(module: torch.nn.Module, seed: int, run: Any = operator.call) -> Any:
        x, _, ids = _batch(block, vocabulary, seed)
        with _in_eager_pytorch(module, seed):
            return run(lambda x: _forward(block, module, x, ids)[0], torch.tensor(x))

    width = block.source.first_shape[-1]
    hidden_state.check(block.new_module(width), block.new_module(width), call)
    for error in block.source.lost():
        raise error
    for training in (False, True):
        for seed in range(_TRIES):
            options: dict[str, Any] = {"training": training, "seed": seed, "is_trained": is_trained}
            found = differences(block, vocabulary, **options, beyond_rounding=seed > 0)
            if not (wrong := [name for name, gap in found.items() if not gap <= TOLERANCE]):
                break
        else:
            cause = f"{wrong[0]} differs from PyTorch's by {found[wrong[0]]:.2g} of its size"
            cause += " in training" if training else ""
            raise graphs.refusal(block.source.module, cause)


def differences(
    block: TorchBlock,
    vocabulary: int,
    *,
    training: bool,
    seed: int = 0,
    is_trained: bool = False,
    beyond_rounding: bool = False,
) -> dict[str, float]:
    """On a made-up batch, the largest difference in each result as a share of its largest value.

    Quantising and trained weights can magnify rounding. A nudge in PyTorch shows by how much.
    """
    x, direction, ids = _batch(block, vocabulary, seed)
    module = block.as_module() if is_trained else tensors.moved(block.source.module, seed)
    module.train(training)
    nudged = tensors.moved(module, seed, _NUDGE) if beyond_rounding else None
    before = {name: t.detach().numpy().copy() for name, t in tensors.of(module).items()}
    with _in_eager_pytorch(module, seed):
        theirs, draws = _in_pytorch(block, module, x, ids, direction, [*before])
    with tf.device("CPU"):  # A GPU may round its matmuls to TF32.
        ours = _in_keras(block, before, x, ids, direction, training, iter(draws))
    # A gradient that is zero in theory, such as a bias's before a norm, is all rounding.
    floor = 0.01 * max(_size(values) for name, values in theirs.items() if "gradient" in name)
    gaps = {name: _gap(ours[name], values) for name, values in theirs.items()}
    if nudged is not None:
        with _in_eager_pytorch(nudged, seed):
            near, _ = _in_pytorch(block, nudged, x, ids, direction, [*before])
        gaps = {name: gap - 10 * _gap(near[name], theirs[name]) for name, gap in gaps.items()}
    return {
        name: gaps[name] / max(_size(values), floor * ("gradient" in name), 1e-30)
        for name, values in theirs.items()
    }


def _batch(block: TorchBlock, vocabulary: int, seed: int) -> tuple[np.ndarray, ...]:
    """An input, a gradient of the output, and token ids."""
    random = np.random.default_rng(seed)
    x, direction = random.normal(size=(2, *block.source.first_shape)).astype(np.float32)
    return x, direction, random.integers(max(1, vocabulary), size=x.shape[:-1])


def _forward(
    block: TorchBlock, module: torch.nn.Module, x: torch.Tensor, ids: np.ndarray
) -> tuple[torch.Tensor, Shared]:
    shared = alone.made_up(block.source.first_shared, torch.tensor)
    return block.in_pytorch(module, x, torch.from_numpy(ids), shared), shared


def _beside_the_output(losses: list[Any], shared: list[Any]) -> dict[str, Any]:
    found = {f"added loss {number}": loss for number, loss in enumerate(losses, 1)}
    return found | {f"shared tensor {number}": x for number, x in enumerate(shared, 1)}


@contextlib.contextmanager
def _in_eager_pytorch(module: torch.nn.Module, seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        try:
            yield
        except (RuntimeError, IndexError) as error:
            cause = f"it fails in PyTorch itself: {first_line(error)}"
            raise graphs.refusal(module, cause, graphs.line_of(error)) from error


def _in_pytorch(
    block: TorchBlock,
    module: torch.nn.Module,
    x: np.ndarray,
    ids: np.ndarray,
    direction: np.ndarray,
    names: list[str],
) -> tuple[_Results, list[np.ndarray]]:
    sources = {"the input": torch.tensor(x, requires_grad=True)}
    sources |= {name: t for name, t in module.named_parameters() if tensors.is_trained(t)}
    with torch_private.Repeatable() as recording, notes.taking(notes.Notes()) as noted:
        y, shared = _forward(block, module, sources["the input"].clone(), ids)
    losses = [torch.as_tensor(loss).sum() for loss in noted.losses]
    if not y.requires_grad:
        raise graphs.refusal(module, "its output has no gradient, so it cannot learn")
    module.zero_grad()
    ((y * torch.tensor(direction).to(y.dtype)).sum() + sum(losses)).backward()
    gradients = [torch.zeros_like(t) if t.grad is None else t.grad for t in sources.values()]
    found = {"the output": y} | _beside_the_output(losses, shared.each(torch.is_tensor))
    found |= {f"the gradient of {name}": g for name, g in zip(sources, gradients, strict=True)}
    found |= {f"the buffer {name}": t for name, t in module.named_buffers() if name in names}
    arrays = {name: t.detach().to_dense().numpy().copy() for name, t in found.items()}
    return arrays, recording.draws


def _in_keras(
    block: TorchBlock,
    values: _Results,
    x: np.ndarray,
    ids: np.ndarray,
    direction: np.ndarray,
    training: bool,
    draws: Iterator[np.ndarray],
) -> _Results:
    source, held = block.source, block.source.tensors.items()
    given = {id(tensor): tf.constant(values[name]) for name, tensor in held}  # Some are tied.
    sources = {name: given[id(tensor)] for name, tensor in held if tensors.is_trained(tensor)}
    sources["the input"] = tf.constant(x)
    with tf.GradientTape() as tape:
        tape.watch(sources)
        given |= {id(t): tf.transpose(given[id(t)]) for _, t in held if source.is_kernel(t)}
        mapping = [(source.weights[key], value) for key, value in given.items()]
        shared = alone.made_up(source.first_shared, tf.constant)
        with (
            keras.StatelessScope(mapping, collect_losses=True) as scope,
            sharing.among(sharing.Passed(shared)),
            mock.patch.object(source, "draw", lambda _: next(draws)),
        ):
            tokens = {"tokens": tf.constant(ids)} if block.wants_tokens else {}
            y = block.call(sources["the input"], training=training, **tokens)
            found = {f"the buffer {name}": block.value_of(t) for name, t in held}
        losses = [tf.reduce_sum(tf.cast(loss, y.dtype)) for loss in scope.losses]
        total = tf.reduce_sum(y * direction) + sum(losses)
    gradients = tape.gradient(total, sources, unconnected_gradients="zero")
    found |= _beside_the_output(losses, shared.each(tf.is_tensor))
    found |= {f"the gradient of {name}": gradient for name, gradient in gradients.items()}
    return {
        name: tf.convert_to_tensor(t).numpy() for name, t in (found | {"the output": y}).items()
    }


def _size(values: np.ndarray) -> float:
    return float(np.abs(values[np.isfinite(values)].astype(float)).max(initial=0))


def _gap(ours: np.ndarray, theirs: np.ndarray) -> float:
    """What is not finite in PyTorch is the block's own fault, which other checks report."""
    is_finite = np.isfinite(theirs)
    return float(np.abs(ours[is_finite].astype(float) - theirs[is_finite]).max(initial=0))
