"""The table from PyTorch's ATen operations to `keras.ops`.

A key is an operation's name, or its name and one overload. A function takes the arguments of the
operation's schema, and gets `dtype`, the type of its result, if it names that. PyTorch writes
hundreds of other operations in terms of these.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from ffn_lab.backend.tensors import Tensor, gelu, on_rows
from ffn_lab.torch_blocks import attention, indexing, norms

Table = dict[str, Callable[..., Any]]


def _add(x: Tensor, y: Tensor, alpha: float = 1, dtype: str = "") -> Tensor:
    if dtype == "bool":
        return ops.logical_or(x, y)
    return ops.add(x, y if alpha == 1 else alpha * y)


def _divide(x: Tensor, y: Tensor, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode == "floor":
        return ops.floor_divide(x, y)
    if rounding_mode == "trunc":
        whole = ops.floor_divide(ops.abs(x), ops.abs(y))
        return ops.where(ops.logical_xor(ops.less(x, 0), ops.less(y, 0)), -whole, whole)
    return ops.divide(x, y)


def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    x = x if min is None else ops.maximum(x, min)
    return x if max is None else ops.minimum(x, max)


def _hardtanh(x: Tensor, low: float = -1, high: float = 1) -> Tensor:
    """Unlike a clamp, it has no gradient at its ends, which 16 bits or a zero start often hit."""
    return ops.where((x > low) & (x < high), x, ops.stop_gradient(_clamp(x, low, high)))


def _sinc(x: Tensor) -> Tensor:
    angle = math.pi * ops.where(x == 0, 1.0, x)
    return ops.where(x == 0, 1.0, ops.sin(angle) / angle)


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    """Its gradient at the origin is zero."""
    is_origin = (x == 0) & (y == 0)
    return ops.arctan2(ops.where(is_origin, 0.0, y), ops.where(is_origin, 1.0, x))


def _sharing_ties(choose: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    """Where two values are equal, PyTorch gives each half of the gradient."""

    def chosen(x: Tensor, y: Tensor, dtype: str) -> Tensor:
        if not keras.backend.is_float_dtype(dtype):
            return choose(x, y)
        return 0.5 * choose(x, y) + 0.5 * choose(y, x)

    return chosen


def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    # The side that is not chosen must not overflow, or its gradient would be NaN.
    return scale * ops.where(x > 0, x, alpha * ops.expm1(input_scale * ops.minimum(x, 0)))


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return ops.where(beta * x > threshold, x, ops.softplus(beta * x) / beta)


def _matmul(x: Tensor, y: Tensor) -> Tensor:
    if len(y.shape) == 1:
        return ops.squeeze(_matmul(x, ops.expand_dims(y, -1)), -1)
    if len(y.shape) == 2:
        return on_rows(lambda rows: ops.matmul(rows, y), x)
    return ops.matmul(x, y) if len(x.shape) > 1 else ops.einsum("i,...ij->...j", x, y)


def _convolution(
    x: Tensor,
    kernel: Tensor,
    bias: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    """PyTorch has the channels first, and a kernel of (outputs, inputs, *window)."""
    rank = len(x.shape) - 2
    stride, padding, dilation = (
        (*each,) * (rank // len(each)) for each in (stride, padding, dilation)
    )
    x = ops.pad(ops.moveaxis(x, 1, -1), [(0, 0), *((size, size) for size in padding), (0, 0)])
    kernel = ops.transpose(kernel, [*range(2, rank + 2), 1, 0])
    convolve = ops.conv
    if 1 < groups == x.shape[-1] and rank < 3:
        kernel, convolve = ops.reshape(kernel, (*kernel.shape[:-2], groups, -1)), ops.depthwise_conv
    y = convolve(x, kernel, stride, data_format="channels_last", dilation_rate=dilation)
    return ops.moveaxis(norms.affine(y, None, bias), -1, 1)


def _bitwise(logical: Callable[..., Tensor], bitwise: Callable[..., Tensor]) -> Callable[..., Any]:
    return lambda *operands, dtype: (logical if dtype == "bool" else bitwise)(*operands)


def _named(names: str) -> Table:
    return {name: getattr(ops, name) for name in names.split()}


# Their tensors are first cast to the type of the result.
ARITHMETIC: Table = {
    **_named("abs ceil cos cosh erf erfc erfinv exp expm1 floor log log10 log1p log2"),
    **_named("reciprocal relu rsqrt sigmoid sign silu sin sinh sqrt tan tanh trunc"),
    **{name: getattr(ops, f"arc{name[1:]}") for name in ("acos", "asin", "atan")},
    "atan2": _atan2,
    "sinc": _sinc,
    **{name: getattr(ops, f"arc{name[1:]}") for name in ("acosh", "asinh", "atanh")},
    "round": lambda x, decimals=0: ops.stop_gradient(ops.round(x, decimals)),
    "neg": ops.negative,
    "add": _add,
    "sub": lambda x, y, alpha=1: ops.subtract(x, y if alpha == 1 else alpha * y),
    "mul": _bitwise(ops.logical_and, ops.multiply),
    "div": _divide,
    "remainder": ops.mod,
    "fmod": lambda x, y: x - y * ops.stop_gradient(_divide(x, y, "trunc")),
    "pow": norms.power,
    "clamp": _clamp,
    "hardtanh": _hardtanh,
    "hardsigmoid": lambda x: _hardtanh(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * _hardtanh(x + 3, 0, 6) / 6,
    "maximum": _sharing_ties(ops.maximum),
    "minimum": _sharing_ties(ops.minimum),
    "gelu": lambda x, approximate="none": ops.gelu(x) if approximate == "tanh" else gelu(x),
    "silu_backward": lambda gradient, x: gradient * ops.sigmoid(x) * (1 + x * ops.sigmoid(-x)),
    "leaky_relu": lambda x, slope=0.01: ops.where(x > 0, x, slope * x),
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "softplus": _softplus,
    "mish": lambda x: x * ops.tanh(ops.softplus(x)),
    "log_sigmoid": ops.log_sigmoid,
    "_softmax": lambda x, dim, half_to_float: ops.softmax(x, dim),
    "_log_softmax": lambda x, dim, half_to_float: ops.log_softmax(x, dim),
    "layer_norm": norms.layer_norm,
    "group_norm": norms.group_norm,
    "sum": norms.reduction(ops.sum),
    "mean": norms.reduction(ops.mean),
    "prod": norms.reduction(ops.prod),
    "amax": norms.reduction(ops.max),
    "amin": norms.reduction(ops.min),
    "max.default": ops.max,
    "min.default": ops.min,
    "logsumexp": norms.reduction(ops.logsumexp),
    "var.correction": norms.variance_of,
    "std.correction": lambda x, dim=None, **options: norms.root(
        norms.variance_of(x, dim, **options)
    ),
    "linalg_vector_norm": norms.vector_norm,
    "cumsum": lambda x, dim: ops.cumsum(x, dim),
    "cumprod": lambda x, dim: ops.cumprod(x, dim),
    "cdist": lambda x, y, p=2, compute_mode=None: norms.vector_norm(
        ops.expand_dims(x, -2) - ops.expand_dims(y, -3), p, -1
    ),
    "cat": lambda tensors, dim=0: ops.concatenate(tensors, dim),
    "copy": lambda x, source, non_blocking=False: ops.broadcast_to(source, ops.shape(x)),
    "bitwise_and": _bitwise(ops.logical_and, ops.bitwise_and),
    "bitwise_or": _bitwise(ops.logical_or, ops.bitwise_or),
    "bitwise_xor": _bitwise(ops.logical_xor, ops.bitwise_xor),
    "bitwise_not": _bitwise(ops.logical_not, ops.bitwise_not),
    "__lshift__": ops.left_shift,
    "__rshift__": ops.right_shift,
}

# Their tensors are first cast to the layer's precision. All else is computed in PyTorch's types.
PRODUCTS: Table = {
    "linear": lambda x, weight, bias=None: norms.affine(
        _matmul(x, ops.transpose(weight)), None, bias
    ),
    "matmul": _matmul,
    "mm": _matmul,
    "bmm": _matmul,
    "addmm": lambda bias, x, y, beta=1, alpha=1: _add(
        bias if beta == 1 else beta * bias, _matmul(x, y), alpha
    ),
    "einsum": lambda text, tensors, path=None: ops.einsum(text.replace(" ", ""), *tensors),
    "convolution": _convolution,
    attention.OPERATION: attention.translated,
}

# They get a `seed`, and the `shape` of their result.
DRAWS: Table = {
    "rand": lambda _, shape, seed: keras.random.uniform(shape, seed=seed),
    "randn": lambda _, shape, seed: keras.random.normal(shape, seed=seed),
    "bernoulli": lambda x, p=None, *, shape, seed: (
        keras.random.uniform(shape, seed=seed) < (x if p is None else p)
    ),
    "uniform": lambda _, low=0, high=1, *, shape, seed: keras.random.uniform(
        shape, low, high, seed=seed
    ),
    "normal_functional": lambda _, mean=0, std=1, *, shape, seed: keras.random.normal(
        shape, mean, std, seed=seed
    ),
    "normal.Tensor_float": lambda mean, std=1, *, shape, seed: ops.stop_gradient(
        mean + std * keras.random.normal(shape, seed=seed)
    ),
    "exponential": lambda _, rate=1, *, shape, seed: (
        -ops.log(keras.random.uniform(shape, 1e-20, seed=seed)) / rate
    ),
}
DRAWS |= {"rand_like": DRAWS["rand"], "randn_like": DRAWS["randn"]}

OTHERS: Table = {
    **_named("isinf isnan logical_and logical_not logical_or logical_xor"),
    "eq": ops.equal,
    "ne": ops.not_equal,
    "lt": ops.less,
    "le": ops.less_equal,
    "gt": ops.greater,
    "ge": ops.greater_equal,
    "where.self": ops.where,
    "any": norms.reduction(ops.any),
    "argmax": norms.reduction(ops.argmax),
    "argmin": norms.reduction(ops.argmin),
    "max.dim": indexing.extreme(largest=True),
    "min.dim": indexing.extreme(largest=False),
    "var_mean.correction": lambda x, dim=None, correction=None, keepdim=False: (
        norms.variance_of(x, dim, correction, keepdim),
        ops.mean(x, norms.axes_of(dim), keepdims=keepdim),
    ),
    "_native_batch_norm_legit_functional": norms.batch_norm,
    "_native_batch_norm_legit.no_stats": lambda x, weight, bias, *rest: norms.batch_norm(
        x, weight, bias, None, None, *rest
    ),
    "_native_batch_norm_legit_no_training": lambda x, weight, bias, mean, variance, *rest: (
        norms.batch_norm(x, weight, bias, mean, variance, False, *rest)
    ),
    "kthvalue": indexing.kth_value,
    "topk": indexing.top_k,
    "sort": lambda x, dim=-1, descending=False, stable=True: indexing.top_k(
        x, ops.shape(x)[dim], dim, descending
    ),
    "detach": ops.stop_gradient,
    "alias": lambda x: x,
    "clone": lambda x: x,
    "_to_copy": lambda x, non_blocking=False: x,
    "view.default": lambda x, sizes: ops.reshape(x, sizes),
    "permute": lambda x, dims: ops.transpose(x, [dim % len(dims) for dim in dims]),
    "unsqueeze": ops.expand_dims,
    "squeeze": indexing.squeeze,
    "expand": indexing.expand,
    "repeat": lambda x, times: ops.tile(x, times),
    "flip": lambda x, dims: ops.flip(x, tuple(dims)),
    "diagonal": lambda x, offset=0, dim1=0, dim2=1: ops.diagonal(x, offset, dim1, dim2),
    "slice": indexing.sliced,
    "unfold": indexing.unfold,
    "select": lambda x, dim, index: x[(*[slice(None)] * (dim % len(x.shape)), index)],
    "split_with_sizes": indexing.split,
    "slice_scatter": indexing.slice_scatter,
    "select_scatter": lambda x, part, dim, index: indexing.slice_scatter(
        x, ops.expand_dims(part, dim), dim, index, None if index == -1 else index + 1
    ),
    "constant_pad_nd": indexing.pad,
    "embedding": indexing.embedding,
    "embedding_bag": indexing.embedding_bag,
    "index_select": lambda x, dim, index: ops.take(x, index, axis=dim),
    "index": indexing.indexed,
    "index_put": indexing.index_put,
    "gather": indexing.gather,
    "scatter.src": indexing.scatter(accumulate=False),
    "scatter.value": indexing.scatter(accumulate=False),
    "scatter_add": indexing.scatter(accumulate=True),
    "arange.start_step": lambda start, end, step=1: ops.arange(start, end, step),
    "scalar_tensor": lambda value, dtype: ops.full((), value, dtype),
    "full": lambda sizes, value, dtype: ops.full(sizes, value, dtype),
    "full_like": lambda x, value, dtype: ops.full(ops.shape(x), value, dtype),
    "empty": lambda sizes, dtype: ops.zeros(sizes, dtype),
    "empty_like": lambda x, dtype: ops.zeros(ops.shape(x), dtype),
    # Sizes are Python's numbers, or tensors where an axis of the input is unknown.
    "sym_size": lambda x, dim: ops.shape(x)[dim],
    "sym_numel": lambda x: math.prod(ops.shape(x)),
    "sym_min": ops.minimum,
    "sym_max": ops.maximum,
    "sym_float": lambda size: ops.cast(size, "float32"),
    "sym_sum": sum,
    **{
        f"operator.{name}": getattr(operator, name)
        for name in ("getitem", "add", "sub", "mul", "neg", "floordiv", "truediv", "mod", "pow")
    },
}

# The places of the arguments that the table has only at their defaults.
LACKING = {
    "convolution": {6: "transposed"},
    "embedding": {3: "scale_grad_by_freq"},
    "embedding_bag": {3: "scale_grad_by_freq", 8: "padding_idx"},
}

TABLE = ARITHMETIC | PRODUCTS | DRAWS | OTHERS
