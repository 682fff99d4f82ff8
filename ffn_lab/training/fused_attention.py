"""cuDNN's fused attention, which never writes the scores to memory (Dao et al. 2022).

Queries, keys and values are (batch, heads, tokens, head size), and groups of query heads may share
a head of keys and values.
"""

import json
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from ffn_lab.backend import private
from ffn_lab.backend.attention import plain_attention
from ffn_lab.system.console import warn

Kernel = Callable[[tf.Tensor, tf.Tensor, tf.Tensor, bool], tf.Tensor]

TOLERANCE = 0.03  # Of the outputs' and the gradients' norm. Rounding to bfloat16 gives about 0.005.
_HEAD_MULTIPLE, _LARGEST_HEAD = 8, 256
# For each of the kernel's matmuls, the axis that it sums over in its left and in its right factor.
_FORWARD = {"bmm1": (3, 3), "bmm2": (3, 2)}
_BACKWARD = {
    "bmm1_grad_gemm1": (2, 2),
    "bmm1_grad_gemm2": (3, 2),
    "bmm2_grad_gemm1": (2, 2),
    "bmm2_grad_gemm2": (3, 3),
}
_AGREES: dict[tuple[Kernel, tf.DType], dict[object, bool]] = {}  # By shape, for all models.


class FusedAttention:
    """Offers a kernel to the layers, for each shape at which it agrees with the plain form."""

    def __init__(self, dtype: tf.DType, kernel: Kernel | None = None, trials: int = 1) -> None:
        """The `trials` of a group reach the kernel as one batch."""
        self._trials = trials
        self._dtype = dtype
        self._kernel = kernel or cudnn_attention
        self.is_used = False

    def __call__(
        self, queries: tf.Tensor, keys: tf.Tensor, values: tf.Tensor, causal: bool
    ) -> tf.Tensor | None:
        """None leaves the work to the plain form."""
        if not queries.shape.is_fully_defined() or queries.shape[-1] > _LARGEST_HEAD:
            return None
        batch = self._trials * queries.shape[0]
        case = (batch, *queries.shape[1:]), (batch, *keys.shape[1:]), causal
        agrees = _AGREES.setdefault((self._kernel, self._dtype), {})
        if case not in agrees:
            with private.repeatable_names(repr((case, self._dtype))), tf.init_scope():
                fault = self._fault(*case)
            if fault and all(agrees.values()):
                warn(f"cuDNN's fused attention {fault}, so the slower plain form is used.")
            agrees[case] = not fault
        if not agrees[case]:
            return None
        self.is_used = True
        q, k, v = (tf.cast(x, self._dtype) for x in (queries, keys, values))
        return tf.cast(self._kernel(q, k, v, causal), values.dtype)

    def _fault(self, queries: tuple[int, ...], keys: tuple[int, ...], causal: bool) -> str | None:
        """The kernel gets the whole shape. The plain form gets two examples, to save memory."""
        random = np.random.default_rng(0)
        drawn = [
            tf.cast(random.standard_normal(shape, np.float32), self._dtype)
            for shape in (queries, keys, keys, queries)
        ]

        def ends(x: tf.Tensor) -> tf.Tensor:
            return tf.cast(tf.gather(x, [0, len(x) - 1]), tf.float32)

        try:
            found = _with_gradients(self._kernel, causal, *drawn)
        except tf.errors.OpError as error:
            return f"does not run here ({type(error).__name__})"
        expected = _with_gradients(plain_attention, causal, *map(ends, drawn))
        for ours, theirs in zip(expected, found, strict=True):
            if not tf.norm(ends(theirs) - ours) <= TOLERANCE * tf.norm(ours):
                return "disagrees with the plain form"
        return None


def _with_gradients(kernel: Kernel, causal: bool, *arrays: tf.Tensor) -> list[tf.Tensor]:
    @tf.function(jit_compile=True, autograph=False)
    def attend(inputs: Sequence[tf.Tensor], upstream: tf.Tensor) -> list[tf.Tensor]:
        y = kernel(inputs[0], inputs[1], inputs[2], causal)
        return [y, *tf.gradients(y, list(inputs), upstream)]  # No tape records in `init_scope`.

    return list(attend(arrays[:3], arrays[3]))


def for_trials(options: str, trials: int) -> str:
    """The options of a call of the kernel, for a batch that holds those of so many trials."""
    parsed = json.loads(options)
    parsed["cudnn_fmha_backend_config"]["intermediate_tensor_shape"]["dimensions"][0] *= trials
    return json.dumps(parsed)


def cudnn_attention(
    queries: tf.Tensor, keys: tf.Tensor, values: tf.Tensor, causal: bool
) -> tf.Tensor:
    """Zeros pad each head to a size that the kernel takes. They change no score."""
    batch, heads, tokens, size = queries.shape
    options = {
        "algorithm": {"math_type": "TENSOR_OP_MATH", "is_cudnn_frontend": True},
        "fmha_scale": size**-0.5,
        "intermediate_tensor_shape": {
            "element_type": "F16" if queries.dtype == tf.float16 else "BF16",
            "dimensions": [batch, heads, tokens, tokens],
            "layout": {"minor_to_major": [3, 2, 1, 0]},
            "is_dynamic_dimension": [False] * 4,
        },
        "is_flash_attention": True,
        "mask_type": "CAUSAL" if causal else "NO_MASK",
        "dropout_rate": 0.0,
        "seed": 0,
        "max_seg_per_batch": 1,
    }

    def call(
        target: str,
        matmuls: dict[str, tuple[int, int]],
        operands: list[tf.Tensor],
        results: list[tf.TensorSpec],
    ) -> list[tf.Tensor]:
        axes = {
            f"{name}_dot_dimension_numbers": {
                "lhs_contracting_dimensions": [left],
                "rhs_contracting_dimensions": [right],
                "lhs_batch_dimensions": [0, 1],
                "rhs_batch_dimensions": [0, 1],
            }
            for name, (left, right) in matmuls.items()
        }
        text = json.dumps({"cudnn_fmha_backend_config": options | axes})
        workspace = tf.TensorSpec([0], tf.uint8)  # XLA gives it its size.
        return private.custom_call(target, operands, [*results, workspace], text)[:-1]

    @tf.custom_gradient
    def attend(*inputs: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], list[tf.Tensor]]]:
        specs = [tf.TensorSpec(x.shape, x.dtype) for x in inputs]
        results = [specs[0], tf.TensorSpec((batch, heads, tokens))]
        y, log_totals = call("__cudnn$fmhaSoftmax", _FORWARD, [*inputs], results)

        def gradient(upstream: tf.Tensor) -> list[tf.Tensor]:
            operands = [*inputs, log_totals, tf.ensure_shape(upstream, y.shape), y]
            return call("__cudnn$fmhaSoftmaxBackward", _BACKWARD, operands, specs)

        return y, gradient

    padding = [(0, 0)] * 3 + [(0, -size % _HEAD_MULTIPLE)]
    return attend(*(tf.pad(x, padding) for x in (queries, keys, values)))[..., :size]
