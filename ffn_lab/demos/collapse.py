"""Without activations, any stack is one affine map."""

from typing import Any

import numpy as np

from ffn_lab.demos import networks
from ffn_lab.demos.networks import outputs, text
from ffn_lab.demos.options import Options, Shown, Weights
from ffn_lab.report import figures
from ffn_lab.system.console import say

EXAMPLE: Weights = [([[2, 0], [1, 3]], [1, -1]), ([[1, -1]], [4])]
_TRIED = 1000


def fold(weights: Weights) -> tuple[np.ndarray, np.ndarray]:
    """W2·(W1·x + b1) + b2 = (W2·W1)·x + (W2·b1 + b2), layer after layer."""
    matrix, bias = (np.array(part, float) for part in weights[0])
    for later, shift in weights[1:]:
        matrix, bias = np.array(later) @ matrix, np.array(later) @ bias + shift
    return matrix, bias


def run(options: Options) -> Shown:
    is_default = not (options.weights or options.widths)
    weights = EXAMPLE if is_default else options.network([])
    matrix, bias = fold(weights)
    stack, single = networks.build(weights, "none"), networks.build([(matrix, bias)], "none")
    x = options.vector(matrix.shape[1])
    values = [x]
    for layer in stack.layers:
        values.append(outputs(layer, values[-1][None])[0])
    tried = np.random.default_rng(options.seed).normal(size=(_TRIED, len(x)))
    gap = float(np.abs(outputs(stack, tried) - outputs(single, tried)).max())
    say(f"A stack of {len(weights)} layers with no activation, at x = {text(x)}:")
    for number, ((w, b), value) in enumerate(zip(weights, values[1:], strict=True), 1):
        say(f"  layer {number}: W = {text(w)}, b = {text(b)} gives {text(value)}")
    say(f"Its {stack.count_params()} parameters fold into one layer of {single.count_params()}:")
    for number, (row, shift) in enumerate(zip(matrix, bias, strict=True), 1):
        terms = [*(f"{text(w)}·x{i}" for i, w in enumerate(row, 1)), text(shift)]
        say(f"  y{number} = {' + '.join(terms).replace('+ -', '- ')}")
    say(
        f"That gives {text(outputs(single, x[None])[0])} too. "
        f"On {_TRIED:,} random inputs the two differ by at most {gap:.1g}."
    )
    record = {
        "matrix": matrix.tolist(),
        "bias": bias.tolist(),
        "values": [value.tolist() for value in values],
        "largest_difference": gap,
    }
    return Shown(record, {"collapse": _draw(stack, single, networks.build(weights, "relu"), x)})


@figures.style()
def _draw(stack: Any, single: Any, with_relu: Any, x: np.ndarray) -> bytes:
    figure, (axes,) = figures.panels(1, 1, 6.5, 3)
    along = np.linspace(-2, 2, 201)
    line = along[:, None] * x
    axes.plot(along, outputs(stack, line)[:, 0], color="#a9cdf0", linewidth=6, label="the stack")
    axes.plot(
        along, outputs(single, line)[:, 0], "--", color=figures.INK, label="the one affine map"
    )
    axes.plot(along, outputs(with_relu, line)[:, 0], color=figures.BAD, label="the stack with ReLU")
    axes.set(xlabel="t, for the input t·x", ylabel="first output")
    axes.legend()
    return figures.png(figure)
