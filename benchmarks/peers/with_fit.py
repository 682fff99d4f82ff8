"""Keras's `fit` as a peer, on the lab's own model, with TensorFlow as it comes."""

import json
import sys

import keras
import numpy as np
import tensorflow as tf
from rounds import Rounds

from ffn_lab.config import settings
from ffn_lab.models import builder
from ffn_lab.store.spec import DataSpec


def strategy_for(replicas: int, kind: str) -> tf.distribute.Strategy:
    if replicas == 1:
        return tf.distribute.get_strategy()
    if kind == "CPU":
        halves = [tf.config.LogicalDeviceConfiguration()] * replicas
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices(kind)[0], halves)
    return tf.distribute.MirroredStrategy(tf.config.list_logical_devices(kind)[:replicas])


def main() -> None:
    job = json.loads(sys.argv[1])
    config = settings.validate(job["config"])
    with np.load(job["data"]) as data:
        x, y = data["x_train"], data["y_train"]
    if not config.model.window:
        x = x.astype("float32")
        x = (x - x.mean()) / x.std()
    tf.config.experimental.enable_tensor_float_32_execution(config.runtime.tf32)
    with strategy_for(config.runtime.replicas or 1, "GPU" if job["gpus"] else "CPU").scope():
        spec = DataSpec(**job["spec"], classes=tuple(map(str, range(job["classes"]))))
        model = builder.build_core(config.model, spec)
        model.compile(
            keras.optimizers.AdamW(1e-3),
            keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            metrics=["accuracy"],
            jit_compile=job["xla"],  # "auto" would be XLA on one GPU.
        )
    if job["xla"] and not model.jit_compile:
        sys.exit("Keras turns XLA off")
    rounds, size = Rounds(model.count_params()), config.train.batch_size
    tick = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: rounds.tick(size))
    whole = len(x) - len(x) % size  # A smaller last batch would be compiled during a round.
    model.fit(x[:whole], y[:whole], size, epochs=10**6, verbose=0, callbacks=[tick])


if __name__ == "__main__":
    main()
