"""The step's own loss and rewritten matrix products, against plain formulas."""

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from scipy.special import log_softmax, softmax

from ffn_lab import layers
from ffn_lab.training import classes, products


def drawn(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype("float32") for shape in shapes]


def rounded(array):
    return array.astype(ml_dtypes.bfloat16).astype("float64")


def rewritten(function, in_bfloat16=False):
    own = products.rewritten(function, in_bfloat16=in_bfloat16, on_cpu=True)
    return tf.function(own, jit_compile=True, autograph=False)


def test_cross_entropy_and_its_gradient_equal_their_formulas_even_for_large_logits():
    logits, upstream = drawn((3, 5, 7), (3, 5))
    logits[0] = 300 * logits[0] + 1000
    labels, given = np.random.default_rng(1).integers(0, 7, (3, 5), "int32"), tf.constant(logits)
    with tf.GradientTape() as tape:
        tape.watch(given)
        losses = classes.cross_entropy(given, tf.constant(labels))
    own = np.eye(7)[labels]
    np.testing.assert_allclose(losses, -(own * log_softmax(logits, -1)).sum(-1), 1e-5, 1e-6)
    expected = (softmax(logits, -1) - own) * upstream[..., None]
    np.testing.assert_allclose(tape.gradient(losses, given, upstream), expected, atol=1e-6)


def test_a_tie_goes_to_the_first_class_as_in_argmax():
    rng = np.random.default_rng(0)
    logits, labels = rng.integers(0, 3, (200, 4)).astype("float32"), rng.integers(0, 4, 200)
    found = classes.correct(tf.constant(logits), tf.constant(labels))
    np.testing.assert_array_equal(found, logits.argmax(1) == labels)


@pytest.mark.parametrize("shape", [(4, 6), (6, 4), (4, 1024), (1024, 4)])
def test_each_form_of_a_weights_gradient_is_the_same_product(shape):
    def gradient(x, kernel, upstream):
        with tf.GradientTape() as tape:
            tape.watch(kernel)
            y = x @ kernel
        return 2 * tape.gradient(y, kernel, upstream)

    x, kernel, upstream = drawn((9, shape[0]), shape, (9, shape[1]))
    np.testing.assert_allclose(
        rewritten(gradient)(x, kernel, upstream), 2 * x.T @ upstream, 0, 1e-5
    )


def test_keeping_products_apart_from_sums_changes_no_value():
    def squares(x, kernel):
        y = x @ kernel
        return tf.reduce_mean(tf.square(y), -1) + tf.reduce_sum(y * y, -1)

    x, kernel = drawn((9, 4), (4, 6))
    compiled = rewritten(squares)
    np.testing.assert_allclose(compiled(x, kernel), 7 / 6 * ((x @ kernel) ** 2).sum(-1), 1e-5)
    kinds = [op.type for op in compiled.get_concrete_function(x, kernel).graph.get_operations()]
    assert kinds.count("XlaOptimizationBarrier") == 3


@pytest.mark.parametrize(
    ("product", "batch"),
    [
        (lambda a, b: tf.matmul(a, b, transpose_b=True), ()),
        (lambda a, b: tf.matmul(a, b, transpose_b=True), (3,)),
        (lambda a, b: tf.einsum("bik,bjk->bij", a, b), (3,)),
    ],
)
def test_bfloat16_matmul_rounds_the_factors_and_leaves_the_stream_alone(product, batch):
    a, b, stream = drawn((*batch, 5, 8), (*batch, 6, 8), (*batch, 5, 6))
    stream += 1000  # bfloat16 would hold this to the nearest 4.
    found = rewritten(lambda a, b, x: x + product(a, b), True)(a, b, stream) - stream
    expected = rounded(a) @ rounded(b).swapaxes(-1, -2)
    np.testing.assert_allclose(found, expected, 2**-8, 1e-4)
    assert np.abs(found - a @ b.swapaxes(-1, -2)).max() > 1e-3


def test_bfloat16_matmul_leaves_a_router_in_float32():
    layer = layers.MixtureOfExperts(2, experts=2, top_k=1, renormalize=True)
    x = np.ones((4, 3), "float32")
    layer.build(x.shape)
    layer.router.kernel.assign(np.tile([1, 1.001], (3, 1)))  # bfloat16 would tie them.
    second = layer(x).numpy()
    found = rewritten(lambda x: layer(x) + 0, True)(x).numpy()
    layer.router.kernel.assign(np.tile([1.001, 1], (3, 1)))
    assert 0 < np.abs(found - second).max() < np.abs(found - layer(x)).max() / 10
