"""Fused attention is used where it agrees with the plain form, and nowhere else.

A CPU has no cuDNN, so its kernel is really missing here. Stand-ins play one that is there.
"""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf

from ffn_lab.backend.attention import plain_attention
from ffn_lab.models.builder import Built
from ffn_lab.training import fused_attention
from ffn_lab.training.fused_attention import FusedAttention, cudnn_attention
from ffn_lab.training.state import weights_of
from ffn_lab.training.trainer import Trainer
from tests.support import ready, take_steps, verses

LLAMA = {"model.name": "llama", "model.context": 8, "model.heads": 4, "model.kv_heads": 2}
VIT = {"model.name": "transformer"}


def textbook(queries, keys, values, causal):
    groups = queries.shape[1] // keys.shape[1]
    keys, values = (tf.repeat(x, groups, 1) for x in (keys, values))
    scores = tf.cast(tf.einsum("bhqd,bhkd->bhqk", queries, keys), tf.float32)
    scores /= queries.shape[-1] ** 0.5
    if causal:
        scores = tf.where(np.tri(scores.shape[-1], dtype=bool), scores, -np.inf)
    return tf.cast(tf.nn.softmax(scores), values.dtype) @ values


def without_a_mask(queries, keys, values, causal):
    return textbook(queries, keys, values, False)


def without_the_keys_gradient(queries, keys, values, causal):
    return textbook(queries, tf.stop_gradient(keys) + 0 * keys, values, causal)


def not_finite(*arguments):
    return textbook(*arguments) * np.nan


def on_a_card(changes, tmp_path):
    """The losses with fused attention on offer and without, and whether it was used."""
    text = {"data.dataset": verses(tmp_path)} if "model.context" in changes else {}
    plain, run, core = ready(changes | text | {"train.precision": "bfloat16_matmul"})
    card = replace(plain.cluster, devices=replace(plain.cluster.devices, has_bfloat16=True))
    fused = Trainer(run.config, run.data.spec, card, Built(core), steps_a_call=plain.steps_a_call)
    fused.state.reset(weights_of(core))
    losses = [take_steps(trainer, run, 10).loss for trainer in (fused, plain)]
    return *losses, fused.step.fused_attention.is_used


def test_a_missing_kernel_leaves_training_as_it_is_with_the_plain_form(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(fused_attention, "_AGREES", {})  # A process warns once.
    found, expected, is_used = on_a_card(LLAMA, tmp_path)
    assert not is_used and np.array_equal(found, expected)
    assert capsys.readouterr().err.count("fused attention does not run here") == 1


@pytest.mark.parametrize(
    ("changes", "is_expected"),
    [
        (LLAMA, True),
        pytest.param(VIT, True, marks=pytest.mark.slow),
        (LLAMA | {"model.sliding_window": 3}, False),
    ],
)
def test_a_kernel_that_agrees_is_used_unless_the_attention_has_a_window(
    tmp_path, monkeypatch, changes, is_expected
):
    monkeypatch.setattr(fused_attention, "cudnn_attention", textbook)
    found, expected, is_used = on_a_card(changes, tmp_path)
    assert is_used == is_expected == (not np.array_equal(found, expected))
    np.testing.assert_allclose(found, expected, rtol=2e-3)


@pytest.mark.parametrize("kernel", [without_a_mask, without_the_keys_gradient, not_finite])
def test_a_kernel_that_disagrees_is_not_used(kernel, capsys):
    x = tf.ones((3, 2, 16, 8))
    assert FusedAttention(tf.bfloat16, kernel)(x, x, x, True) is None
    assert "disagrees with the plain form" in capsys.readouterr().err


@pytest.mark.parametrize("causal", [True, False])
def test_cudnn_is_called_as_jax_calls_it(causal):
    from jax._src.cudnn import fused_attention_stablehlo as peer
    from jax._src.interpreters import mlir

    @tf.function(jit_compile=True)
    def both_passes(x):
        return tf.gradients(cudnn_attention(x, x, x, causal), x)

    graph = both_passes.get_concrete_function(tf.TensorSpec((2, 3, 16, 12), tf.bfloat16)).graph
    calls = [each for each in graph.get_operations() if each.type == "XlaCustomCallV2"]
    assert len(calls) == 2 and all(call.inputs[0].shape[-1] == 16 for call in calls)
    for is_backward, call in zip((False, True), calls, strict=True):
        with mlir.make_ir_context():
            expected = peer.create_dot_product_attention_backend_config(
                *(2, 3, 16, 16, mlir.ir.BF16Type.get(), 12**-0.5, 0, 0.0),
                peer.MaskType.CAUSAL if causal else peer.MaskType.NO_MASK,
                *(peer.AttentionLayout.BNTH.value, None, 1, False, is_backward),
            )
        name = peer.get_custom_call_name(False, False, is_backward)
        assert call.get_attr("call_target_name").decode() == name
        theirs = json.loads(re.sub(r'"(\d+)"(?!:)', r"\1", expected))
        assert is_part_of(json.loads(call.get_attr("backend_config")), theirs)


def is_part_of(ours, theirs):
    if not isinstance(ours, dict):
        return ours == theirs
    return all(is_part_of(value, theirs[key]) for key, value in ours.items())


def test_a_shape_is_checked_once_for_all_models():
    batches = []

    def kernel(queries, *others):
        batches.append(queries.shape[0])
        return plain_attention(queries, *others)

    for batch in (3, 3, 5):
        FusedAttention(tf.bfloat16, kernel)(*[tf.ones((batch, 2, 4, 8))] * 3, True)
    assert batches == [3, 3, 3, 5, 5]  # Each new shape has one call more, which is its check.
