"""XOR: what no line can separate, one hidden layer can."""

from typing import Any

import keras
import numpy as np

from ffn_lab.demos import networks
from ffn_lab.demos.networks import outputs, text
from ffn_lab.demos.options import Options, Shown, Weights
from ffn_lab.report import figures
from ffn_lab.system.console import say

POINTS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]], float)
XOR = np.array([0, 1, 1, 0])
CANCELLATION: Weights = [([[1, 1], [1, 1]], [0, -1]), ([[1, -2]], [0])]
FOLD = ([[1, 1], [-1, -1]], [-1, 2])
READOUT, MISPRINTED_READOUT = ([[-2, -1]], [1.5]), ([[-1, -1]], [1.5])
_STARTS, _PASSES, _LEARNED_UNITS = 20, 20, 12


def run(options: Options) -> Shown:
    perceptron, right = _perceptron(options.seed)
    cancellation = networks.build(CANCELLATION, "relu")
    folding = networks.build([FOLD, READOUT], "relu")
    learned = _learned(options.seed)
    sums = np.arange(-16, 49) / 16
    off = sums[outputs(cancellation, np.stack([sums / 2, sums / 2], 1))[:, 0] <= 0]
    record: dict[str, Any] = {
        "perceptron_most_right": right,
        "cancellation": outputs(cancellation, POINTS)[:, 0].tolist(),
        "positive_between": [off[off < 1].max(), off[off > 1].min()],
        "hidden_points": outputs(folding.layers[0], POINTS).tolist(),
        "folding": outputs(folding, POINTS)[:, 0].tolist(),
        "misprinted": outputs(networks.build([FOLD, MISPRINTED_READOUT], "relu"), POINTS)[
            :, 0
        ].tolist(),
        "learned": outputs(learned, POINTS)[:, 0].tolist(),
    }
    low, high = record["positive_between"]
    say(f"""XOR of {text(POINTS)} is {text(XOR)}.

A perceptron draws one line. Trained from {_STARTS} starts, it had at most {right} of 4 right.

By cancellation: relu(x1 + x2) - 2·relu(x1 + x2 - 1) gives {text(record["cancellation"])}.
  It is positive in the strip {low:g} < x1 + x2 < {high:g}.

By folding: h1 = relu(x1 + x2 - 1) and h2 = relu(2 - x1 - x2) move the points to
  {text(record["hidden_points"])}, where a line does separate them:
  -2·h1 - h2 + 1.5 gives {text(record["folding"])}, and its sign is XOR.
  The readout -h1 - h2 + 1.5, which some tutorials print, fails: {text(record["misprinted"])}.

Learned by {_LEARNED_UNITS} ReLU units from a random start:
  {text(np.round(record["learned"], 3))}.""")
    return Shown(record, {"xor": _draw(perceptron, cancellation, folding, learned)})


def _perceptron(seed: int) -> tuple[keras.Sequential, int]:
    """Rosenblatt's rule never settles here. Returns its best line, and how many that got right."""
    random = np.random.default_rng(seed)
    visited = []
    for weights in random.normal(size=(_STARTS, 3)):
        for index in np.concatenate([random.permutation(4) for _ in range(_PASSES)]):
            point = np.append(POINTS[index], 1)
            weights = weights + 0.3 * (XOR[index] - (weights @ point > 0)) * point
            visited.append(weights)
    lines = np.array(visited)
    right = (
        (outputs(networks.build([(lines[:, :2], lines[:, 2])], "none"), POINTS).T > 0) == XOR
    ).sum(1)
    best = lines[right.argmax()]
    return networks.build([([best[:2]], best[2:])], "none"), int(right.max())


def _learned(seed: int) -> keras.Sequential:
    """Each kink starts inside the square, since a unit that is off at all four points stays off."""
    random = np.random.default_rng(seed)
    slopes, through = random.normal(size=(_LEARNED_UNITS, 2)), random.random((_LEARNED_UNITS, 2))
    readout = random.normal(0, 0.1, (1, _LEARNED_UNITS))
    network = networks.build([(slopes, -(slopes * through).sum(1)), (readout, [0])], "relu")
    networks.fit(network, POINTS, XOR.astype(float), steps=1000, rate=0.02)
    return network


@figures.style()
def _draw(perceptron: Any, cancellation: Any, folding: Any, learned: Any) -> bytes:
    figure, panels = figures.panels(1, 5, 12, 2.9)
    hidden = outputs(folding.layers[0], POINTS)
    _panel(panels[0], "a perceptron fails", perceptron, 0, POINTS, "x")
    _panel(panels[1], "cancellation: a strip", cancellation, 1e-9, POINTS, "x")
    _panel(panels[2], "folding, in input space", folding, 0, POINTS, "x")
    _panel(panels[3], "folding, in hidden space", folding.layers[1], 0, hidden, "h")
    _panel(panels[4], "learned", learned, 0.5, POINTS, "x")
    figure.supxlabel("Filled points have XOR = 1. The network says 1 where it is shaded.", size=9)
    return figures.png(figure)


def _panel(
    axes: Any, title: str, network: Any, threshold: float, points: np.ndarray, letter: str
) -> None:
    side = np.linspace(-0.5, points.max() + 0.5, 201)
    grid = np.stack(np.meshgrid(side, side), -1)
    values = outputs(network, grid.reshape(-1, 2)).reshape(201, 201) - threshold
    axes.contourf(side, side, values, [0, np.inf], colors=["#cfe2f5"])
    axes.contour(side, side, values, [0], colors=[figures.NEUTRAL], linewidths=1.2)
    fills = [figures.INK if label else "white" for label in XOR]
    axes.scatter(*points.T, s=70, c=fills, edgecolors=figures.INK, zorder=3)
    ticks = range(int(points.max()) + 1)
    axes.set(
        title=title,
        xlabel=f"{letter}1",
        ylabel=f"{letter}2",
        aspect="equal",
        xticks=ticks,
        yticks=ticks,
    )
