"""Each layer against its equation, written again in NumPy."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, ndtr

from ffn_lab import layers
from ffn_lab.layers import patches, token_mixing
from ffn_lab.layers.feedforward import HiddenLayer

X = np.random.default_rng(0).normal(size=(3, 6, 8)).astype("float32")
ACTIVATIONS = {
    "gelu": lambda x: x * ndtr(x),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
    "silu": lambda x: x * expit(x),
    "tanh": np.tanh,
    "sigmoid": expit,
    "none": lambda x: x,
}


def randomized(layer, x=X):
    layer(x)
    random = np.random.default_rng(1)
    layer.set_weights([random.normal(0, 0.5, weight.shape) for weight in layer.weights])
    return layer


def affine(dense, x):
    return x @ dense.kernel.numpy() + dense.bias.numpy()


def mlp(layer, x, activation="gelu"):
    return affine(layer.down, ACTIVATIONS[activation](affine(layer.up, x)))


def normed(kind, layer, x):
    if kind == "none":
        return x
    centred = x - x.mean(-1, keepdims=True) if kind == "layer" else x
    y = centred / np.sqrt((centred**2).mean(-1, keepdims=True) + 1e-6) * layer.get_weights()[0]
    return y + layer.beta.numpy() if kind == "layer" else y


def check(layer, expected, x=X):
    np.testing.assert_allclose(layer(x), expected, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_feedforward_and_its_gated_form(name):
    layer = randomized(layers.FeedForward(activation=name))
    check(layer, mlp(layer, X, name))
    gated = randomized(layers.GatedFeedForward(activation=name))
    hidden = ACTIVATIONS[name](affine(gated.gate, X)) * affine(gated.up, X)
    check(gated, affine(gated.down, hidden))


def test_the_default_is_four_times_wider_with_exact_gelu():
    layer = randomized(layers.FeedForward())
    assert layer.count_params() == 8 * 8**2 + 5 * 8
    check(layer, mlp(layer, X))


def test_gating_keeps_the_number_of_matrix_weights():
    x = np.zeros((1, 48), "float32")
    assert randomized(layers.GatedFeedForward(use_bias=False), x).count_params() == 8 * 48**2


def test_hidden_layer():
    layer = randomized(HiddenLayer(5))
    check(layer, np.maximum(affine(layer.up, X), 0))


@pytest.mark.parametrize(
    ("norm", "position", "skip"),
    list(itertools.product(["layer", "rms", "none"], ["pre", "post", "sandwich"], [True, False])),
)
def test_residual(norm, position, skip):
    branch = layers.FeedForward()
    layer = layers.Residual(branch, norm=norm, norm_position=position, skip=skip, layer_scale=1.0)
    first, last = randomized(layer).norms[0], layer.norms[-1]
    scale = layer.scale.numpy()
    expected = {
        "pre": skip * X + scale * mlp(branch, normed(norm, first, X)),
        "post": normed(norm, first, skip * X + scale * mlp(branch, X)),
        "sandwich": skip * X + scale * normed(norm, last, mlp(branch, normed(norm, first, X))),
    }
    check(layer, expected[position])


def test_residual_with_a_zero_branch_is_the_identity():
    np.testing.assert_array_equal(layers.Residual(layers.FeedForward(zero_output=True))(X), X)


def test_stochastic_depth_drops_whole_examples_and_keeps_the_mean():
    x = np.tile(X[:1], (2000, 1, 1))
    layer = randomized(layers.Residual(layers.FeedForward(), stochastic_depth=0.25))
    added = layer(x, training=True).numpy() - x
    dropped = (added == 0).all((1, 2))
    assert dropped.mean() == pytest.approx(0.25, abs=0.04)
    np.testing.assert_allclose(added[~dropped], (layer(x) - x)[~dropped] / 0.75, atol=1e-4)


def test_dropout_inside_a_branch_follows_the_training_flag():
    layer = layers.Residual(layers.FeedForward(dropout=0.5))
    np.testing.assert_array_equal(layer(X), layer(X))
    assert not np.allclose(layer(X, training=True), layer(X))


def test_mixer_block():
    block = randomized(layers.MixerBlock(5))
    assert block.tokens.branch.up.kernel.shape == (6, 5)
    across = normed("layer", block.tokens.norms[0], X).swapaxes(1, 2)
    u = X + mlp(block.tokens.branch, across).swapaxes(1, 2)
    check(block, u + mlp(block.channels.branch, normed("layer", block.channels.norms[0], u)))


def test_the_other_token_mixers():
    linear = randomized(token_mixing.TokenLinear())
    check(linear, affine(linear.spatial, X.swapaxes(1, 2)).swapaxes(1, 2))
    check(token_mixing.TokenPooling(), X.mean(1, keepdims=True) - X)
    gating = randomized(token_mixing.SpatialGating(5))
    u, v = np.split(ACTIVATIONS["gelu"](affine(gating.up, X)), 2, -1)
    gate = affine(gating.spatial, normed("layer", gating.norm, v).swapaxes(1, 2)).swapaxes(1, 2)
    check(gating, affine(gating.down, u * (gate + 1)))


@given(
    st.lists(st.tuples(st.integers(1, 3), st.integers(1, 3)), min_size=1, max_size=2),
    st.integers(0, 2),
)
def test_patches_are_windows_in_reading_order(axes, overlap):
    grid, patch = zip(*axes, strict=True)
    x = np.random.default_rng(0).normal(size=(2, *np.multiply(grid, patch), 2)).astype("float32")
    layer = randomized(layers.PatchEmbedding(4, patch, overlap=overlap, positions=True), x)
    padded = np.pad(x, [(0, 0), *[(overlap, overlap)] * len(axes), (0, 0)])
    windows = [
        padded[
            :, *(slice(i * p, (i + 1) * p + 2 * overlap) for i, p in zip(at, patch, strict=True))
        ]
        for at in np.ndindex(grid)
    ]
    flat = np.stack(windows, 1).reshape(2, len(windows), -1)
    check(layer, affine(layer.project, flat) + layer.position.numpy(), x)


@given(st.lists(st.integers(1, 600), min_size=1, max_size=2))
def test_the_picked_patch_always_fits(sizes):
    assert not np.mod(sizes, patches.fitting_patch(sizes)).any()


def test_the_picked_patch_is_the_customary_one():
    picked = [patches.fitting_patch((size, size))[0] for size in (8, 28, 32, 224)]
    assert picked == [2, 7, 8, 16]
