"""Profiles across depth: one chart a measure, with the block's number along the x axis."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ffn_lab.records.run import BlockHealth, ProbeLine
from ffn_lab.report import figures
from ffn_lab.report.events import EventLog

# Each measure's title, and whether it is drawn on a logarithmic axis.
MEASURES = {
    "gradient_norm": ("gradient norm", True),
    "update_ratio": ("update / weights", True),
    "stream_rms": ("size of the activations (RMS)", True),
    "branch_ratio": ("branch output / block input", True),
    "variation": ("variation between examples", True),
    "effective_rank": ("effective rank", False),
    "dead_share": ("dead units", False),
    "saturated_share": ("saturated units", False),
}
KINDS = {"feedforward": "Feedforward blocks", "token_mixing": "Token-mixing blocks"}


def to_tensorboard(
    log: EventLog,
    blocks: list[BlockHealth],
    histograms: list[dict[str, tuple[np.ndarray, np.ndarray]]],
) -> None:
    """One moment of training as one run whose "step" is the block, so depth adds no charts."""
    for block, drawn in zip(blocks, histograms, strict=True):
        group = f"{block.kind}_by_block"
        log.scalars(
            {f"{group}/{m}": v for m, v in block.measures().items() if v is not None}, block.block
        )
        for name, (counts, edges) in drawn.items():
            log.histogram(f"{group}/{name}", counts, edges, block.block)


def draw_all(lines: Mapping[str, Sequence[BlockHealth]]) -> dict[str, Figure]:
    """For each kind of block that occurs, a figure with a line for each named profile."""
    present = {block.kind for blocks in lines.values() for block in blocks}
    return {kind: _draw(lines, kind) for kind in KINDS if kind in present}


def over_training(probes: list[ProbeLine]) -> dict[str, Sequence[BlockHealth]]:
    return {f"step {line.step:,}": line.blocks for line in probes}


@figures.style()
def _draw(lines: Mapping[str, Sequence[BlockHealth]], kind: str) -> Figure:
    def values(blocks: Sequence[BlockHealth], measure: str) -> np.ndarray:
        found = figures.numbers([b.measures()[measure] for b in blocks if b.kind == kind])
        return np.where(found > 0, found, np.nan) if MEASURES[measure][1] else found

    series = {m: [values(blocks, m) for blocks in lines.values()] for m in MEASURES}
    series = {m: own for m, own in series.items() if np.isfinite(np.concatenate(own)).any()}
    rows = max(1, math.ceil(len(series) / 4))
    columns = max(1, math.ceil(len(series) / rows))
    figure, panels = figures.panels(rows, columns, 10, 2.45 * rows + 0.2 * (len(lines) // 4))
    for axes in panels[len(series) :]:
        axes.remove()
    for axes, (measure, own) in zip(panels, series.items(), strict=False):
        for index, (blocks, drawn) in enumerate(zip(lines.values(), own, strict=True)):
            numbers = [block.block for block in blocks if block.kind == kind]
            axes.plot(numbers, drawn, **figures.line(index), markersize=2.5, linewidth=1.3)
        title, logarithmic = MEASURES[measure]
        axes.set(title=title, xlabel="block")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        if logarithmic:
            everything = np.concatenate(own)
            axes.set_ylim(np.nanmin(everything) / 1.3, np.nanmax(everything) * 1.3)
            figures.log_axis(axes.yaxis)
        elif measure.endswith("share"):
            axes.set_ylim(-0.03, 1.03)
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        else:
            axes.set_ylim(bottom=0)
    figures.legend(figure, list(lines))
    return figure
