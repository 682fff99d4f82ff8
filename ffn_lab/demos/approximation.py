"""One hidden layer can come as close as you like. Whether training gets there is another matter."""

from typing import Any

import keras
import numpy as np

from ffn_lab.demos import networks
from ffn_lab.demos.networks import outputs
from ffn_lab.demos.options import Options, Shown
from ffn_lab.report import figures
from ffn_lab.system.console import say, show_table

X = np.linspace(-1, 1, 513)[:, None]
TARGET = np.sin(2 * np.pi * X[:, 0])
WIDTHS = (2, 4, 8, 16, 32, 64, 128)
_STEPS, _RATE, _SHOWN_WIDTH = 2500, 0.05, 32


def run(options: Options) -> Shown:
    random = np.random.default_rng(options.seed)
    built = {width: constructed(width) for width in WIDTHS}
    trained = {width: _trained(random.uniform(-1, 1, width), random) for width in WIDTHS}
    # With every kink outside the data, each unit is a straight line there, or silent.
    stuck = _trained(
        random.choice([-1, 1], _SHOWN_WIDTH) * random.uniform(4, 5, _SHOWN_WIDTH), random
    )
    record: dict[str, Any] = {
        "widths": list(WIDTHS),
        "constructed_error": [error(network) for network in built.values()],
        "trained_error": [error(network) for network in trained.values()],
        "badly_initialised_error": error(stuck),
    }
    say("The RMS error of one ReLU layer on sin(2πx), for x from -1 to 1:")
    columns = zip(WIDTHS, record["constructed_error"], record["trained_error"], strict=True)
    show_table(
        ["width", "constructed", "trained"],
        [[str(w), f"{a:.2g}", f"{b:.2g}"] for w, a, b in columns],
        (),
    )
    say(f"""
Constructed: the kinks are evenly spaced and the output weights solved for, so twice the width
gives about a quarter of the error. Trained: {_STEPS:,} steps of Adam from random kinks.

{_SHOWN_WIDTH} units can represent the curve to {error(built[_SHOWN_WIDTH]):.2g}.
Started with every kink outside the data, the same network trains to {error(stuck):.2g}:
over the data it is a straight line, and no gradient asks for a kink.""")
    fits = {"kinks start inside the data": trained[_SHOWN_WIDTH], "kinks start outside": stuck}
    return Shown(record, {"approximation": _draw(record, fits)})


def constructed(width: int) -> keras.Sequential:
    hidden = (np.ones((width, 1)), -np.linspace(-1, 1, width, endpoint=False))
    features = outputs(networks.build([hidden, (np.zeros((1, width)), [0])], "relu").layers[0], X)
    solution = np.linalg.lstsq(np.hstack([features, np.ones_like(X)]), TARGET)[0]
    return networks.build([hidden, (solution[None, :-1], solution[-1:])], "relu")


def error(network: keras.Sequential) -> float:
    return float(np.sqrt(np.mean(np.square(outputs(network, X)[:, 0] - TARGET))))


def _trained(kinks: np.ndarray, random: np.random.Generator) -> keras.Sequential:
    slopes = 3 * random.choice([-1, 1], len(kinks))
    readout = random.normal(0, 0.1 / len(kinks) ** 0.5, (1, len(kinks)))
    network = networks.build([(slopes[:, None], -slopes * kinks), (readout, [0])], "relu")
    networks.fit(network, X, TARGET, _STEPS, _RATE)
    return network


@figures.style()
def _draw(record: dict[str, Any], fits: dict[str, keras.Sequential]) -> bytes:
    figure, (errors, curves) = figures.panels(1, 2, 9.6, 3.3)
    for index, kind in enumerate(("constructed", "trained")):
        errors.plot(WIDTHS, record[f"{kind}_error"], label=kind, **figures.line(index + 1))
    figures.log_axis(errors.xaxis)
    figures.log_axis(errors.yaxis)
    errors.set(title="RMS error against width", xlabel="hidden units", xticks=WIDTHS)
    errors.legend()
    curves.plot(X, TARGET, color="#d5d8de", linewidth=6, label="sin(2πx)")
    for shade, (name, network) in zip((figures.GOOD, figures.BAD), fits.items(), strict=True):
        curves.plot(X, outputs(network, X), color=shade, label=name)
    curves.set(title=f"{_SHOWN_WIDTH} units, trained from two starts", xlabel="x", ylim=(-1.15, 2))
    curves.legend(loc="upper right")
    return figures.png(figure)
