import keras
import numpy as np
import pytest
import tensorflow as tf

from ffn_lab.config import TrainConfig, settings
from ffn_lab.training import optimizers
from tests.support import feed, ready

RATE, DECAY, CLIP = 0.01, 0.5, 0.7


def keras_optimizer(name, core):
    shared = {"learning_rate": RATE, "weight_decay": DECAY, "global_clipnorm": CLIP}
    if name == "muon":
        optimizer = keras.optimizers.Muon(
            **shared, adam_weight_decay=DECAY, exclude_layers=["stem", "head"]
        )
    elif name == "sgd":
        optimizer = keras.optimizers.SGD(**shared, momentum=0.9)
    else:
        optimizer = keras.optimizers.AdamW(**shared, beta_1=0.8, beta_2=0.95, epsilon=1e-4)
    optimizer.exclude_from_weight_decay([v for v in core.trainable_variables if v.name != "kernel"])
    return optimizer


@pytest.mark.parametrize("name", ["adamw", "muon", "sgd"])
def test_five_steps_equal_keras(name):
    recipe = {"optimizer": name, "learning_rate": RATE, "weight_decay": DECAY, "clip_norm": CLIP}
    recipe |= {"warmup": 0, "schedule": "constant", "label_smoothing": 0.1}
    if name == "adamw":
        recipe |= {"adam_beta1": 0.8, "adam_beta2": 0.95, "adam_epsilon": 1e-4}
    trainer, run, core = ready(settings.flatten({"train": recipe, "model.depth": 2}))
    batch, rates = feed(trainer, run, range(5))
    log = trainer.train(batch, rates, DECAY)

    optimizer, spec = keras_optimizer(name, core), run.data.spec
    loss_of = keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.1)
    for step in range(5):
        x = (batch.inputs[0, step, 0] - spec.mean[0]) / spec.std[0]
        with tf.GradientTape() as tape:
            loss = loss_of(np.eye(10)[batch.labels[0, step, 0]], core(x))
        gradients = tape.gradient(loss, core.trainable_variables)
        assert log.loss[step] == pytest.approx(float(loss), rel=1e-5)
        assert log.gradient_norm[step] == pytest.approx(
            float(tf.linalg.global_norm(gradients)), rel=1e-4
        )
        optimizer.apply(gradients, core.trainable_variables)
    assert log.gradient_norm.min() > CLIP
    for ours, theirs in zip(trainer.state.weights(), core.trainable_variables, strict=True):
        np.testing.assert_allclose(ours, theirs.numpy(), atol=2e-5, err_msg=theirs.path)


def test_the_cosine_schedule_equals_keras():
    config = TrainConfig(learning_rate=0.1, warmup=0.1, schedule="cosine")
    ours = [optimizers.learning_rate(config, step, 100) for step in range(100)]
    theirs = keras.optimizers.schedules.CosineDecay(0.1, 90)
    np.testing.assert_allclose(ours[:10], np.linspace(0.01, 0.1, 10))
    np.testing.assert_allclose(ours[10:], [theirs(step) for step in range(90)], atol=1e-7)
