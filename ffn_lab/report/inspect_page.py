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


def write(path: Path, result: Record, exhibits: Exhibits | None) -> None:
    """A model of text has no exhibits: its passages are in the record."""
    lines = profiles.over_training(result["history"]) | {"the saved model": result["blocks"]}
    pages.write(
        path,
        "inspect_images.html" if exhibits else "inspect_text.html",
        title=result["workdir"],
        result=result,
        profiles=profiles.draw_all(lines),
        kinds=profiles.KINDS,
        roles=_roles(result),
        **(_pictures(result, exhibits) if exhibits else {}),
    )


def _pictures(result: Record, exhibits: Exhibits) -> Record:
    def strip(rows: list[int], width: int) -> bytes:
        return pictures.examples(exhibits.raw[rows], len(rows), width)

    return {
        "filters": pictures.filters(exhibits.filters),
        "token_filters": exhibits.token_filters and pictures.token_mixing(exhibits.token_filters),
        "units": [
            (g, [(u, strip(u["examples"], 290)) for u in g["units"]]) for g in result["units"]
        ],
        "mistakes": [(mistake, strip([mistake["example"]], 92)) for mistake in result["mistakes"]],
        "confusion": pictures.confusion(np.array(result["confusion"]), result["classes"]),
    }


@figures.style()
def _roles(result: Record) -> bytes:
    figure, (probe, removal, sparsity, similarity) = figures.panels(2, 2, 10, 6)
    blocks = result["blocks"]
    two_kinds = len({block["kind"] for block in blocks}) > 1
    names = ["stem", *(f"{b['block']}{b['kind'][0] * two_kinds}" for b in blocks)]
    accuracies = [result["stem_probe_accuracy"], *(block["probe_accuracy"] for block in blocks)]
    probe.plot(100 * figures.numbers(accuracies), "o-", color=figures.NEUTRAL, markersize=3)
    probe.axhline(100 * result["accuracy"], color=figures.MUTED, linestyle="--", label="the model")
    probe.set(title="linear probe's accuracy (%)", xlabel="after block")
    probe.legend()
    shades = [figures.colour(block["kind"] == "feedforward") for block in blocks]
    rises = figures.numbers([block["loss_without"] for block in blocks]) - result["loss"]
    removal.bar(
        range(1, len(names)),
        rises,
        color=shades,
    )
    removal.set(title="rise in loss without the block", xlabel="block removed")
    if np.isnan(rises).all():
        removal.text(0.5, 0.5, "no block keeps the width", ha="center", transform=removal.transAxes)
    sparsity.bar(
        range(1, len(names)), 100 * figures.numbers([b["sparsity"] for b in blocks]), color=shades
    )
    sparsity.set(title="sparsity: hidden units that are off (%)", xlabel="block", ylim=(0, 100))
    figure.colorbar(similarity.imshow(figures.numbers(result["cka"]), vmin=0, vmax=1, cmap="magma"))
    similarity.set(title="similarity of streams (CKA)", xlabel="after block")
    similarity.grid(False)
    ticks = range(0, len(names), 1 + len(names) // _MAX_TICKS)
    for axis in (probe.xaxis, removal.xaxis, sparsity.xaxis, similarity.xaxis, similarity.yaxis):
        own = ticks[1:] if axis in (removal.xaxis, sparsity.xaxis) else ticks
        axis.set_ticks(own, [names[tick] for tick in own], size=8)
    return figures.png(figure)
