"""The page of `inspect`, from its record and the arrays that it shows."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ffn_lab.records import Record
from ffn_lab.report import figures, pages, pictures, profiles

_MAX_TICKS = 12


@dataclass(frozen=True)
class Exhibits:
    raw: np.ndarray  # The examples that the record's positions refer to.
    filters: np.ndarray
    token_filters: dict[int, np.ndarray]


def write(path: Path, result: Record, exhibits: Exhibits) -> None:
    lines = profiles.over_training(result["history"]) | {"the saved model": result["blocks"]}
    units = [
        (
            group,
            [
                (
                    unit,
                    pictures.examples(exhibits.raw[unit["examples"]], len(unit["examples"]), 290),
                )
                for unit in group["units"]
            ],
        )
        for group in result["units"]
    ]
    mistakes = [
        (m, pictures.examples(exhibits.raw[[m["example"]]], 1, 92)) for m in result["mistakes"]
    ]
    pages.write(
        path,
        "inspect.html",
        title=result["workdir"],
        result=result,
        profiles=profiles.draw_all(lines),
        kinds=profiles.KINDS,
        roles=_roles(result),
        filters=pictures.filters(exhibits.filters),
        token_filters=exhibits.token_filters and pictures.token_mixing(exhibits.token_filters),
        units=units,
        mistakes=mistakes,
        confusion=pictures.confusion(np.array(result["confusion"]), result["classes"]),
    )


@figures.style()
def _roles(result: Record) -> bytes:
    figure, (probe, removal, similarity) = figures.panels(1, 3, 10, 3.3)
    blocks = result["blocks"]
    two_kinds = len({block["kind"] for block in blocks}) > 1
    names = ["stem", *(f"{b['block']}{b['kind'][0] * two_kinds}" for b in blocks)]
    accuracies = [result["stem_probe_accuracy"], *(block["probe_accuracy"] for block in blocks)]
    probe.plot(100 * figures.numbers(accuracies), "o-", color=figures.NEUTRAL, markersize=3)
    probe.axhline(100 * result["accuracy"], color=figures.MUTED, linestyle="--", label="the model")
    probe.set(title="linear probe's accuracy (%)", xlabel="after block")
    probe.legend()
    rises = figures.numbers([block["loss_without"] for block in blocks]) - result["loss"]
    removal.bar(
        range(1, len(names)),
        rises,
        color=[figures.colour(b["kind"] == "feedforward") for b in blocks],
    )
    removal.set(title="rise in loss without the block", xlabel="block removed")
    if np.isnan(rises).all():
        removal.text(0.5, 0.5, "no block keeps the width", ha="center", transform=removal.transAxes)
    figure.colorbar(similarity.imshow(figures.numbers(result["cka"]), vmin=0, vmax=1, cmap="magma"))
    similarity.set(title="similarity of streams (CKA)", xlabel="after block")
    similarity.grid(False)
    ticks = range(0, len(names), 1 + len(names) // _MAX_TICKS)
    for axis in (probe.xaxis, removal.xaxis, similarity.xaxis, similarity.yaxis):
        own = ticks[1:] if axis is removal.xaxis else ticks
        axis.set_ticks(own, [names[tick] for tick in own], size=8)
    return figures.png(figure)
