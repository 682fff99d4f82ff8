"""The search of product keys."""

from keras import ops

from ffn_lab.backend.tensors import Tensor


def top_pairs(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k largest sums of one score from each of two sets (Lample et al. 2019).

    `scores` has the shape (..., 2, n). It returns the sums and their indices, both of the shape
    (..., k). The pair of i from the first set and j from the second has the index i·n + j. The
    gradient reaches the chosen scores, and trials that use it can train in groups.
    """
    n = scores.shape[-1]
    if not 1 <= k <= n * n:
        raise ValueError(f"Two sets of {n} keys have {n * n} pairs, so {k} cannot be chosen.")
    best, keys = _top(ops.stop_gradient(scores), min(k, n))
    # The pair of the i-th and the j-th best is no better than i·j − 1 others, so few can win.
    ranks = [(i, j) for i in range(min(k, n)) for j in range(min(k // (i + 1), n))]
    first, second = ([pair[side] for pair in ranks] for side in (0, 1))

    def paired(left: Tensor, right: Tensor) -> Tensor:
        return ops.take(left, first, axis=-1) + ops.take(right, second, axis=-1)

    def pick(x: Tensor, places: Tensor) -> Tensor:
        return ops.take_along_axis(x, places, axis=-1)

    _, winners = _top(paired(best[..., 0, :], best[..., 1, :]), k)
    indices = pick(paired(keys[..., 0, :] * n, keys[..., 1, :]), winners)
    sums = pick(scores[..., 0, :], indices // n) + pick(scores[..., 1, :], indices % n)
    return sums, indices


def _top(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """In float32, since sums in 16 bits would often tie."""
    values, places = ops.top_k(ops.reshape(ops.cast(x, "float32"), (-1, x.shape[-1])), k)
    shape = (*ops.shape(x)[:-1], k)
    return ops.reshape(values, shape), ops.reshape(places, shape)
