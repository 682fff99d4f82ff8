"""How long a trial will take, from its arithmetic and this machine's speed at a small sample."""

import math
import timeit
from dataclasses import dataclass

import tensorflow as tf

from ffn_lab.training import optimizers
from ffn_lab.workflows.session import Prepared

# What one value costs in a step, in FLOPs of a matrix product. Fitted to the shipped studies.
_ACTIVATION, _WEIGHT = 110, 450
_EFFICIENCY = 0.7  # Of a step's small products, beside other trials, against one large product.
_SECONDS_A_STEP, _SECONDS_A_LAYER_STEP = 8e-4, 8e-5
_SECONDS_TO_START = 10.0
_SECONDS_A_CELL = 2e-6  # For trees.
_SECONDS_TO_COMPILE_A_LAYER, _SECONDS_TO_BUILD_A_LAYER = 0.7, 0.06


@dataclass(frozen=True)
class Speed:
    flops_a_second: float

    @classmethod
    def measure(cls) -> "Speed":
        size = 2048 if tf.config.list_logical_devices("GPU") else 512
        x = tf.ones((size, size))
        product = tf.function(lambda x: tf.reduce_max(x @ x), jit_compile=True)
        return cls(2 * size**3 / min(timeit.repeat(lambda: float(product(x)), number=1, repeat=20)))

    def of(self, run: Prepared) -> dict[str, float]:
        train, cost, steps = run.config.train, run.cost, run.config.train.steps or 0
        if run.config.model.is_trees:
            cells = len(run.data.train) * math.prod(cost.input_shape) * run.data.spec.outputs
            return {
                "trial_seconds": 1 + _SECONDS_A_CELL * cells,
                "setup_seconds": _SECONDS_TO_START,
            }
        example = (cost.flops or 2 * cost.params) + _ACTIVATION / 3 * cost.activations
        step = 3 * example * train.examples_per_step + _WEIGHT * cost.params
        if train.optimizer == "muon":
            sides = [sorted(shape) for layer in cost.layers for shape in layer.hidden_matrices]
            step += optimizers.NEWTON_SCHULZ_STEPS * sum(4 * m * m * n + 2 * m**3 for m, n in sides)
        evaluations = math.ceil(steps / (train.evaluate_every or steps))
        scored = (evaluations + 1) * len(run.data.validation) + len(run.data.test)
        layers = len(cost.layers)
        seconds = (steps * step + scored * example) / (_EFFICIENCY * self.flops_a_second)
        seconds += (steps + scored / train.batch_size) * (
            _SECONDS_A_STEP + _SECONDS_A_LAYER_STEP * layers
        )
        return {
            "trial_seconds": seconds + _SECONDS_TO_BUILD_A_LAYER * layers,
            "setup_seconds": _SECONDS_TO_START + _SECONDS_TO_COMPILE_A_LAYER * layers,
            "compile_seconds": _SECONDS_TO_COMPILE_A_LAYER * layers,
        }
