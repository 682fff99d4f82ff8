"""What every layer promises."""

import json
import os
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.layers.catalogue import CASES
from tests.support import ROOT

every_layer = pytest.mark.parametrize(("make", "shape"), CASES.values(), ids=CASES)


def example(shape, batch=3):
    return np.random.default_rng(0).normal(size=(batch, *shape)).astype("float32")


def as_model(make, shape):
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input(shape), make()])


@every_layer
def test_config_rebuilds_the_same_layer(make, shape):
    layer, x = make(), example(shape)
    expected = layer(x)
    copy = type(layer).from_config(json.loads(json.dumps(layer.get_config())))
    copy(x)
    copy.set_weights(layer.get_weights())
    np.testing.assert_array_equal(copy(x), expected)
    assert json.dumps(copy.get_config()) == json.dumps(layer.get_config())


@every_layer
def test_batch_size_may_be_unknown(make, shape):
    model = as_model(make, shape)
    traced = tf.function(
        lambda x: model(x, training=True), input_signature=[tf.TensorSpec((None, *shape))]
    )
    for batch in (1, 5):
        assert traced(example(shape, batch)).shape == (batch, *model.output_shape[1:])


@every_layer
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_mixed_precision_computes_narrow_and_stores_wide(make, shape, dtype):
    full = as_model(make, shape)
    keras.config.set_dtype_policy(f"mixed_{dtype}")
    try:
        mixed = as_model(make, shape)
    finally:
        keras.config.set_dtype_policy("float32")
    mixed.set_weights(full.get_weights())
    y = mixed(example(shape))
    assert y.dtype == dtype
    assert {weight.dtype for weight in mixed.weights} <= {"float32"}
    np.testing.assert_allclose(tf.cast(y, "float32"), full(example(shape)), atol=0.1)


ON_JAX = """
import sys
sys.modules["tensorflow"] = None  # Any import of it now fails.
import jax, keras, numpy as np
import ffn_lab.layers
for name in sys.argv[2:]:
    model = keras.saving.load_model(f"{sys.argv[1]}/{name}.keras")
    x, y = np.load(f"{sys.argv[1]}/{name}.npz").values()
    assert isinstance(model(x), jax.Array)
    np.testing.assert_allclose(model(x), y, atol=1e-5, err_msg=name)
    assert np.isfinite(model(x, training=True)).all()
    print(name)
"""


def test_every_layer_reloads_in_a_new_process_on_jax_without_tensorflow(tmp_path):
    for name, (make, shape) in CASES.items():
        model = as_model(make, shape)
        model.save(tmp_path / f"{name}.keras")
        np.savez(tmp_path / name, example(shape), model(example(shape)))
        reloaded = keras.saving.load_model(tmp_path / f"{name}.keras")
        np.testing.assert_array_equal(reloaded(example(shape)), model(example(shape)))
    done = subprocess.run(
        [sys.executable, "-c", ON_JAX, tmp_path, *CASES],
        env=os.environ | {"KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu"},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.stdout.split() == list(CASES), done.stderr
