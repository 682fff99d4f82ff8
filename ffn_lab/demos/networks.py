"""Small dense networks of the lab's layers, in float64."""

import keras
import numpy as np
import tensorflow as tf

from ffn_lab.demos.options import Weights
from ffn_lab.layers.feedforward import HiddenLayer


def build(weights: Weights, activation: str) -> keras.Sequential:
    """Hidden layers with the activation, then an output layer without one."""
    layers = [
        HiddenLayer(
            len(bias), activation=activation if n < len(weights) else "none", dtype="float64"
        )
        for n, (_, bias) in enumerate(weights, 1)
    ]
    network = keras.Sequential([keras.Input((len(weights[0][0][0]),), dtype="float64"), *layers])
    for layer, (matrix, bias) in zip(layers, weights, strict=True):
        layer.set_weights([np.array(matrix, float).T, np.array(bias, float)])
    return network


def weights_of(network: keras.Sequential) -> Weights:
    return [(layer.up.kernel.numpy().T, layer.up.bias.numpy()) for layer in network.layers]


def outputs(network: keras.Layer, x: np.ndarray) -> np.ndarray:
    return np.asarray(network(np.asarray(x, float)))


def fit(network: keras.Sequential, x: np.ndarray, y: np.ndarray, steps: int, rate: float) -> None:
    """Adam on the mean squared error of the whole set."""
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(rate, steps))
    optimizer.build(network.trainable_variables)

    def step(done: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            error = tf.reduce_mean(tf.square(network(x)[:, 0] - y))
        optimizer.apply(tape.gradient(error, network.trainable_variables))
        return [done + 1]

    tf.function(lambda: tf.while_loop(lambda n: n < steps, step, [0]), jit_compile=True)()


def text(values: object) -> str:
    """Numbers as short as they can be written, such as `(0, -1)`."""
    array = np.asarray(values, float)
    if array.ndim == 0:
        return f"{float(array) + 0.0:.4g}"
    return f"({', '.join(map(text, array))})"
