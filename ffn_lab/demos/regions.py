"""A ReLU network is linear in pieces. Width adds pieces; depth can multiply them."""

import itertools
from typing import Any

import matplotlib
import numpy as np
from matplotlib.collections import PolyCollection

from ffn_lab.demos import networks, polygons
from ffn_lab.demos.options import Options, Shown, Weights
from ffn_lab.report import figures
from ffn_lab.system.console import counted, say, show_table

DEEP, WIDE = [2, 4, 4, 4, 1], [2, 14, 1]  # Both have 57 parameters.
_WINDOW = 3
_TENT_DEPTHS = range(1, 7)


def run(options: Options) -> Shown:
    network = networks.build(options.network([2, 6, 6, 6, 1]), "relu")
    hidden = networks.weights_of(network)[:-1]
    counts = [len(layer) for layer in polygons.regions(hidden)]
    units = len(hidden[0][1])
    say("A region is where no unit switches on or off, so that the network is one affine map.")
    say(f"\nRegions of the plane after each hidden layer: {', '.join(map(str, counts))}")
    say(
        f"  k = {units} lines in general position make 1 + k + k(k-1)/2 = "
        f"{polygons.one_layer_maximum(units)}."
    )

    rivals = {
        "wide, random": networks.build(_random(WIDE, options.seed), "relu"),
        "deep, random": networks.build(_random(DEEP, options.seed), "relu"),
        "deep, folded": networks.build(folded(len(DEEP) - 2), "relu"),
    }
    budget = {
        name: {
            "params": net.count_params(),
            "regions": len(polygons.regions(networks.weights_of(net)[:-1])[-1]),
        }
        for name, net in rivals.items()
    }
    most, bound = (
        polygons.one_layer_maximum(WIDE[1]),
        polygons.montufar_bound(DEEP[1], len(DEEP) - 2),
    )
    say(f"\nWide ({'-'.join(map(str, WIDE))}) against deep ({'-'.join(map(str, DEEP))}):")
    show_table(
        ["network", "parameters", "regions"],
        [[n, *map(str, row.values())] for n, row in budget.items()],
    )
    say(f"The wide one cannot pass {most}. Montúfar's bound promises the deep one {bound} for some")
    say("weights, such as those that fold the plane; random weights give far fewer.")

    tents = [networks.build(tent(depth), "relu") for depth in _TENT_DEPTHS]
    pieces = [len(polygons.regions(networks.weights_of(net)[:-1], 0, 1)[-1]) for net in tents]
    say("\nThe tent map 2·relu(x) - 4·relu(x - 1/2) on [0, 1], composed with itself:")
    rows = [
        [str(n) for n in (d, 2 * d, count, 2 * d + 1)]
        for d, count in zip(_TENT_DEPTHS, pieces, strict=True)
    ]
    show_table(["layers", "units", "pieces", "at most, in one layer"], rows, ())

    record = {
        "regions_by_layer": counts,
        "budget": budget,
        "montufar_bound": bound,
        "tent_pieces": pieces,
    }
    by_layer = {f"after layer {n}": hidden[:n] for n in range(1, len(hidden) + 1)}
    by_shape = {name: networks.weights_of(net)[:-1] for name, net in rivals.items()}
    drawn = {
        "regions": _draw(by_layer, _WINDOW),
        "deep_and_wide": _draw(by_shape, 1),
        "tent": _draw_tents(tents[:4]),
    }
    return Shown(record, drawn)


def folded(layers: int) -> Weights:
    """Layers of four units. All but the last map each quadrant of [-1, 1]² onto all of it."""
    absolute = (np.array([[1, 0], [-1, 0], [0, 1], [0, -1]]), np.zeros(4))
    angles = (np.arange(4) + 0.3) * np.pi / 4
    lines = (np.stack([np.cos(angles), np.sin(angles)], 1), np.array([0.25, -0.2, 0.2, -0.25]))
    first, *later = [*[absolute] * (layers - 1), lines]
    stretch = np.array([[2, 2, 0, 0], [0, 0, 2, 2]])  # Reads (2|x| - 1, 2|y| - 1), with the bias.
    return [first, *((w @ stretch, b - w.sum(1)) for w, b in later), ([[1] * 4], [0])]


def tent(depth: int) -> Weights:
    """It ignores its second input, so that the plane's cutter can count its pieces."""
    first, later = ([[1, 0], [1, 0]], [0, -0.5]), ([[2, -4], [2, -4]], [0, -0.5])
    return [first, *[later] * (depth - 1), ([[2, -4]], [0])]


def _random(widths: list[int], seed: int) -> Weights:
    """Not rounded, so that the lines are in general position."""
    random = np.random.default_rng(seed)
    return [
        (random.normal(0, (2 / n) ** 0.5, (m, n)), random.normal(0, 0.4, m))
        for n, m in itertools.pairwise(widths)
    ]


@figures.style()
def _draw(hidden_layers: dict[str, Weights], half: float) -> bytes:
    columns = min(4, len(hidden_layers))
    rows = -(-len(hidden_layers) // columns)
    figure, panels = figures.panels(rows, columns, 3.2 * columns, 3.3 * rows)
    for axes in panels[len(hidden_layers) :]:
        axes.axis("off")
    for axes, (title, hidden) in zip(panels, hidden_layers.items(), strict=False):
        shapes = [
            np.array(region.corners, float) for region in polygons.regions(hidden, -half, half)[-1]
        ]
        shades = matplotlib.colormaps["Spectral"](
            np.random.default_rng(0).random(len(shapes)), alpha=0.6
        )
        axes.add_collection(
            PolyCollection(shapes, facecolors=shades, edgecolors=figures.INK, linewidths=0.4)
        )
        side, ticks = (-half, half), (-half, 0, half)
        axes.set(
            title=f"{title}: {len(shapes)} in view",
            xlim=side,
            ylim=side,
            xticks=ticks,
            yticks=ticks,
            aspect="equal",
        )
        axes.grid(False)
    return figures.png(figure)


@figures.style()
def _draw_tents(tents: list[Any]) -> bytes:
    figure, panels = figures.panels(1, len(tents), 9.6, 2, sharey=True)
    x = np.linspace(0, 1, 257)
    for depth, (axes, network) in enumerate(zip(panels, tents, strict=True), 1):
        axes.plot(x, networks.outputs(network, np.stack([x, x], 1))[:, 0], color=figures.NEUTRAL)
        axes.set_title(f"{counted(depth, 'layer')}, {2 * depth} units")
    return figures.png(figure)
