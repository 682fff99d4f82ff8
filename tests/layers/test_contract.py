"""What every layer promises."""

import json
import os
import subprocess
import sys
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

from ffn_lab import layers
from ffn_lab.layers import parts
from tests.layers.catalogue import CASES, KEEP_PADDING_APART, TOKENS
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


@every_layer
def test_every_shape_in_the_gradient_is_static(make, shape):
    """XLA is slow to compile any other, and may crash."""
    model = as_model(make, shape)

    def gradients(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = model(x, training=True)
        return tape.gradient(y, [x, *(weight.value for weight in model.trainable_weights)])

    graph = (
        tf.function(gradients, autograph=False)
        .get_concrete_function(tf.TensorSpec((3, *shape)))
        .graph
    )
    assert not {"Where", "Unique"} & {operation.type for operation in graph.get_operations()}


def reloaded(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


def flags(model):
    return [weight.trainable for weight in model.weights]


@every_layer
def test_a_padding_mask_is_kept_or_its_loss_is_reported(make, shape, request):
    x = example((5, *shape) if len(shape) == 1 else shape)
    x[:, -2:] = 0
    name = request.node.callspec.id
    if name.startswith("column"):  # A row of a table has no positions to pad.
        with pytest.raises(ValueError, match="incompatible"):
            make()(x)
        return
    layer, masking = make(), keras.layers.Masking()
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        y = layer(masking(x))
    assert any("mask" in str(w.message) for w in told) != (name in KEEP_PADDING_APART)
    if name in KEEP_PADDING_APART:
        pool = keras.layers.GlobalAveragePooling1D()
        np.testing.assert_allclose(pool(y), pool(layer(x[:, :-2])), atol=1e-5)


@every_layer
def test_a_frozen_layer_stays_frozen_and_can_thaw(make, shape, tmp_path):
    config = make().get_config() | {"trainable": False}
    from_the_start = as_model(lambda: type(make()).from_config(config), shape)
    afterwards = as_model(make, shape)
    afterwards.layers[0].trainable = False
    for model in (from_the_start, reloaded(afterwards, tmp_path)):
        assert not model.trainable_weights
        model.layers[0].trainable = True
        assert all(flags(model))


@every_layer
@pytest.mark.parametrize("outer", [True, False])
def test_one_part_may_be_frozen_or_thawed_alone(make, shape, outer, tmp_path):
    model = as_model(make, shape)
    model.trainable = outer
    with_weights = [layer for layer in parts.descendants(model.layers[0]) if layer.weights]
    for layer in with_weights[-1:]:
        layer.trainable = not outer
    assert flags(reloaded(model, tmp_path)) == flags(model)


@every_layer
def test_a_layer_that_several_others_hold_is_one_layer_when_loaded(make, shape, tmp_path):
    layer, x = make(), keras.Input(shape)
    outputs = [layer(x), layer(x)]
    if outputs[0].shape == x.shape:
        outputs.append(layers.Residual(layer)(layers.Residual(layer)(x)))
    if shape == TOKENS and outputs[0].shape == x.shape:
        outputs.append(layers.MixerBlock(5, feedforward=layer)(x))
    for model in (keras.Model(x, outputs[-1]), keras.Model(x, outputs)):
        copy = reloaded(model, tmp_path)
        assert copy.count_params() == model.count_params()
        np.testing.assert_array_equal(copy(example(shape)), model(example(shape)))


@pytest.mark.filterwarnings("ignore:.*quantiz")
@pytest.mark.parametrize(("name", "mode"), [*((name, "int8") for name in CASES), ("gated", "int4")])
def test_a_quantized_model_loads(name, mode, tmp_path):
    make, shape = CASES[name]
    model = as_model(make, shape)
    model.quantize(mode, verbose=False)
    copy = reloaded(model, tmp_path)
    assert [w.dtype for w in copy.weights].count("float32") == [
        w.dtype for w in model.weights
    ].count("float32")
    np.testing.assert_allclose(copy(example(shape)), model(example(shape)), atol=1e-6)


@every_layer
def test_an_input_of_another_size_is_refused_or_keeps_its_batch(make, shape):
    layer = make()
    layer(example(shape))
    for axis in range(len(shape)):
        larger = (*shape[:axis], 2 * shape[axis], *shape[axis + 1 :])
        try:
            y = layer(example(larger, batch=1))
        except (ValueError, tf.errors.InvalidArgumentError):
            continue
        assert y.shape[:2] == (1, larger[0])


def test_a_frozen_residual_freezes_the_layers_that_a_users_branch_makes_late():
    class Late(keras.layers.Layer):
        def build(self, shape):
            self.dense = keras.layers.Dense(shape[-1])

        def call(self, x):
            return self.dense(x)

    model = as_model(lambda: layers.Residual(Late(), trainable=False), (8,))
    assert len(model.weights) == 4 and not model.trainable_weights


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


@pytest.mark.slow
def test_every_layer_reloads_in_a_new_process_on_jax_without_tensorflow(tmp_path):
    for name, (make, shape) in CASES.items():
        model = as_model(make, shape)
        model.save(tmp_path / f"{name}.keras")
        np.savez(tmp_path / name, example(shape), model(example(shape)))
        copy = keras.saving.load_model(tmp_path / f"{name}.keras")
        np.testing.assert_array_equal(copy(example(shape)), model(example(shape)))
    done = subprocess.run(
        [sys.executable, "-c", ON_JAX, tmp_path, *CASES],
        env=os.environ | {"KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu"},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.stdout.split() == list(CASES), done.stderr
