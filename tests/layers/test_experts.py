"""The mixture of experts, against a plain loop and the formulas of its losses."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp, softmax

from ffn_lab.layers import MixtureOfExperts, dispatch


def built(rows=37, **options):
    layer, random = MixtureOfExperts(5, **{"experts": 4} | options), np.random.default_rng(0)
    x = tf.constant(random.normal(size=(1, rows, 6)), tf.float32)
    layer.build(x.shape)
    layer.set_weights([random.normal(0, 0.5, weight.shape) for weight in layer.weights])
    return layer, x


def plain_loop(layer, x):
    """Every expert on every token, masked."""
    logits = x @ layer.router.kernel.value
    scores = tf.nn.softmax(logits) if layer.score == "softmax" else tf.sigmoid(logits)
    ranked = scores.numpy() + (layer.bias.numpy() if layer.balance == "bias" else 0)
    gates = scores * (ranked >= np.sort(ranked)[..., -layer.top_k, None])
    gates /= tf.reduce_sum(gates, -1, keepdims=True) if layer.renormalize else 1
    y = layer.shared_experts(x) if layer.shared else 0
    for i in range(layer.experts):
        up = x @ layer.up.kernel.value[i]
        hidden = tf.nn.silu(x @ layer.gate.kernel.value[i]) * up if layer.gate else tf.nn.gelu(up)
        y += layer.routed_scale * gates[..., i, None] * (hidden @ layer.down.kernel.value[i])
    return y


@pytest.mark.parametrize(
    ("options", "favoured"),
    [
        ({}, None),
        ({"top_k": 1, "expert": "ffn"}, None),
        ({"top_k": 4, "renormalize": False}, None),
        ({"score": "sigmoid", "balance": "bias", "shared": 2, "routed_scale": 2.5}, None),
        ({"top_k": 1, "balance": "bias"}, [0, 0, 9, 0]),
        ({"balance": "bias"}, [9, 0, 0, 9]),
    ],
    ids=["default", "one_plain", "all", "deepseek", "all_pick_one", "all_pick_two"],
)
def test_outputs_and_gradients_equal_a_plain_loop(options, favoured):
    layer, x = built(**options)
    if favoured:
        layer.bias.assign(favoured)

    def with_gradients(function):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
            loss = tf.reduce_sum(tf.sin(y))
        found = tape.gradient(loss, [x, *(weight.value for weight in layer.trainable_weights)])
        return [y, *map(tf.convert_to_tensor, found)]

    ours = tf.function(lambda: with_gradients(layer), jit_compile=True, autograph=False)()
    for own, expected in zip(ours, with_gradients(lambda x: plain_loop(layer, x)), strict=True):
        np.testing.assert_allclose(own, expected, rtol=1e-4, atol=5e-5)
        assert np.abs(own).max() > 0.01  # The router learns at every k.


@given(st.integers(1, 9), st.integers(1, 3), st.integers(1, 200), st.floats(0.01, 5))
def test_every_choice_gets_a_slot_of_its_own_in_a_block_of_its_expert(experts, k, rows, evenness):
    random = np.random.default_rng(rows)
    chosen = random.choice(experts, (rows, k), p=random.dirichlet([evenness] * experts))
    slot, sources, owners = map(np.asarray, dispatch.assign(tf.constant(chosen, tf.int32), experts))
    assert len(set(slot)) == rows * k
    np.testing.assert_array_equal(sources.ravel()[slot], np.arange(rows * k) // k)
    np.testing.assert_array_equal(np.r_[:experts, owners][slot // sources.shape[1]], chosen.ravel())


def test_a_tokens_output_depends_on_that_token_alone_and_the_work_follows_k():
    layer, x = built()
    alone = np.concatenate([layer(x[:, at : at + 1]) for at in range(0, 37, 6)], 1)
    np.testing.assert_allclose(alone, layer(x)[:, ::6], atol=1e-5)
    slots = dispatch.assign(tf.zeros((2048, 2), tf.int32), 32)
    assert np.prod(slots.rows.shape) < 1.6 * 2048 * 2


def test_the_losses_follow_their_formulas_and_leave_masked_tokens_out():
    layer, x = built(balance_weight=1, z_weight=1)
    layer(x, mask=np.arange(37)[None] < 20)
    logits = (x[0, :20] @ layer.router.kernel.value).numpy()
    loads = np.bincount(np.argsort(-logits)[:, :2].ravel(), minlength=4) / 40
    expected = [4 * loads @ softmax(logits, 1).mean(0), np.mean(logsumexp(logits, 1) ** 2)]
    assert list(map(float, layer.losses)) == pytest.approx(expected, rel=1e-5)
    layer.router.kernel.assign(np.zeros((6, 4)))
    layer(x)
    assert float(layer.losses[0]) == pytest.approx(1)


def test_the_bias_moves_against_the_load_in_training_alone():
    layer, x = built(balance="bias", z_weight=0)
    layer.bias.assign([9, 0, 0, 9])
    layer(x)
    assert layer.bias.numpy().tolist() == [9, 0, 0, 9] and not layer.losses
    layer(x, training=True)
    np.testing.assert_allclose(layer.bias, [8.999, 0.001, 0.001, 8.999], atol=1e-6)


def test_the_router_tells_apart_scores_that_bfloat16_would_tie():
    layer = MixtureOfExperts(2, experts=2, top_k=1, renormalize=True, dtype="mixed_bfloat16")
    layer.build((None, 1))
    layer.router.kernel.assign([[1, 1.001]])
    layer.down.kernel.assign([[[0], [0]], [[1], [1]]])
    for maps in (layer.up, layer.gate):
        maps.kernel.assign(np.ones((2, 1, 2)))
    assert float(layer(keras.ops.ones((1, 1)))[0, 0]) > 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"experts": 2, "top_k": 3}, "top_k=3 is more than experts=2"),
        ({"experts": 0}, "experts=0"),
        ({"top_k": 1.5}, "top_k=1.5"),
        ({"score": "tanh"}, "score 'tanh'"),
        ({"balance": "both"}, "balance 'both'"),
        ({"z_weight": -1}, "z_weight=-1"),
    ],
)
def test_bad_arguments_are_refused_by_name(options, cause):
    with pytest.raises(ValueError, match=cause):
        MixtureOfExperts(**options)
