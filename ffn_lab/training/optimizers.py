"""AdamW, Muon and SGD as pure functions of stacked weights, and the learning-rate schedule.

Keras's optimizers clip before they sum over replicas and cannot be compiled there. These compute
the same updates, and the tests hold them equal.
"""

import math

import tensorflow as tf

from ffn_lab.config import TrainConfig
from ffn_lab.models import pieces
from ffn_lab.models.params import ParamInfo, Role

SGD_MOMENTUM = 0.9
MUON_MOMENTUM = 0.95
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Jordan et al. 2024.
NEWTON_SCHULZ_STEPS = 5
MUON_RMS = 0.2  # Gives Muon's updates AdamW's size, so one rate serves both (Liu et al. 2025).

Slots = list[tf.Tensor]


def learning_rate(config: TrainConfig, step: int, steps: int) -> float:
    """The rate of step number `step`, counted from 0."""
    warmup = round(config.warmup * steps)
    if step < warmup:
        return config.learning_rate * (step + 1) / warmup
    if config.schedule == "wsd":  # Warm-up, stable, decay (Hu et al. 2024).
        cooldown = min(config.cooldown * steps, steps - warmup)
        return config.learning_rate * min(1.0, (steps - step) / cooldown)
    done = (step - warmup) / (steps - warmup)
    factor = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1.0}
    return config.learning_rate * factor[config.schedule]


def rule(optimizer: str, info: ParamInfo) -> str:
    return "adamw" if optimizer == "muon" and info.role is not Role.HIDDEN else optimizer


def rate_factor(config: TrainConfig, info: ParamInfo) -> float:
    """On a weight's learning rate: µP's, times those that its layer and the settings ask for."""
    factor = info.rate_multiplier(rule(config.optimizer, info)) * info.own_rate
    if info.is_input:
        return factor * config.embedding_rate
    return factor * config.head_rate if info.role is Role.HEAD else factor


def slot_count(optimizer: str, info: ParamInfo) -> int:
    return 2 if rule(optimizer, info) == "adamw" else 1


def update(
    config: TrainConfig,
    info: ParamInfo,
    weights: tf.Tensor,
    gradient: tf.Tensor,
    slots: Slots,
    *,
    count: tf.Tensor,
    rate: tf.Tensor,
    decay: tf.Tensor,
) -> tuple[tf.Tensor, Slots]:
    """The new weights and slots after update number `count`, counted from 1."""
    if info.is_matrix:
        weights -= weights * decay * rate  # Before µP's multiplier, which must not change it.
    if (multiplier := rate_factor(config, info)) != 1:
        rate *= multiplier
    match rule(config.optimizer, info):
        case "adamw":
            beta1, beta2 = config.adam_beta1, config.adam_beta2
            mean = slots[0] + (gradient - slots[0]) * (1 - beta1)
            square = slots[1] + (tf.square(gradient) - slots[1]) * (1 - beta2)
            size = rate * tf.sqrt(1 - beta2**count) / (1 - beta1**count)
            return weights - size * mean / (tf.sqrt(square) + config.adam_epsilon), [mean, square]
        case "muon":
            momentum = MUON_MOMENTUM * slots[0] + gradient
            matrices = info.layout.matrices(gradient + MUON_MOMENTUM * momentum)
            size = rate * MUON_RMS * math.sqrt(max(info.piece))
            dtype = tf.bfloat16 if config.uses_bfloat16 else tf.float32
            # Fused matrices move as they would apart, so the way of writing a part does not matter.
            each = [orthogonalized(piece, dtype) for piece in pieces.apart(matrices, info.cut)]
            direction = pieces.joined(each, info.cut)
            return weights - size * info.layout.weights(direction, weights.shape), [momentum]
        case _:
            velocity = SGD_MOMENTUM * slots[0] - rate * gradient
            return weights + velocity, [velocity]


def orthogonalized(x: tf.Tensor, dtype: tf.DType = tf.float32) -> tf.Tensor:
    """Each matrix with its singular values pushed towards 1, by iterations in `dtype`."""
    a, b, c = NEWTON_SCHULZ
    tall = x.shape[-2] > x.shape[-1]  # Work with the smaller of the two Gram matrices.
    x = tf.cast(x / (tf.sqrt(tf.reduce_sum(tf.square(x), (-2, -1), keepdims=True)) + 1e-7), dtype)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = tf.matmul(x, x, transpose_a=tall, transpose_b=not tall)
        polynomial = b * gram + c * (gram @ gram)
        x = a * x + (x @ polynomial if tall else polynomial @ x)
    return tf.cast(x, tf.float32)
