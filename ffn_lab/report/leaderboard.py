"""The sections of a leaderboard."""

import string
from collections.abc import Iterator

from matplotlib.figure import Figure

from ffn_lab.errors import either
from ffn_lab.report import figures, ladder_text, study_notes, tasks
from ffn_lab.report.block_names import readable
from ffn_lab.report.document import Picture, Points, Section, Table
from ffn_lab.store.results import Leaderboard, Quantity, Results, Standing, Withheld

_WITHHELD = {"too far": "out of range", "no gain": "no gain with size"}


def sections(results: Results) -> Iterator[Section]:
    if board := results.leaderboard:
        caption = "Each block's loss and multipliers, with bars that join tied blocks."
        cautions = Points(study_notes.cautions(results), are_cautions=True)
        yield Section("", Picture("leaderboard", figure(board), caption), cautions)
        yield Section("The ranking", table(board))
        yield Section("At each size", _by_size(board, ladder_text.method(results)), is_detail=True)


def answer(board: Leaderboard) -> str:
    if not (ranked := [block for block in board.blocks if block.ranks]):
        return "No block has a place yet. Each needs two finished seeds at every size."
    tied = [readable(block.name) for block in ranked if block.name in ranked[0].tied_with]
    rest = f"it is tied with {either(tied, 'and')}" if tied else "it is ahead of all the others"
    return (
        f"On {board.dataset}, at {either(board.sizes, 'and')} parameters, "
        f"{readable(ranked[0].name)} has the lowest loss of {len(board.blocks)} blocks, and {rest}."
    )


def _method(board: Leaderboard) -> str:
    baseline = readable(board.baseline)
    return (
        f"The loss is a mean over {board.seeds} seeds and over the sizes, with each block read at "
        "its own best learning rate. It and its difference have 95% intervals. Blocks that share a "
        "letter are tied: if all blocks were equally good, any two would be told apart in at most "
        f"5% of leaderboards. A multiplier is the training compute or time that {baseline} needs "
        "for the block's loss, divided by what the block needs, with a 98% interval. It is out of "
        f"range if the block's losses hardly overlap with those of {baseline}. A place is a range, "
        "from the best to the worst that the ties allow."
    )


def table(board: Leaderboard) -> Table:
    def times(block: Standing, found: Quantity | None, withheld: Withheld | None) -> str:
        if block.name == board.baseline:
            return "1"
        return _ranged(found, ".2f") if found else _WITHHELD.get(withheld or "", withheld or "n/a")

    header = ["place", "tied", "block", "loss", f"minus {readable(board.baseline)}'s"]
    letters = _letters(board)
    header += ["compute multiplier", "time multiplier"]
    done = [task for task in tasks.WORDS if any(task in (b.tasks or ()) for b in board.blocks)]
    header += [tasks.WORDS[task].column for task in done]
    rows = [
        [
            "–".join(map(str, dict.fromkeys(block.ranks))) if block.ranks else "none",
            letters[block.name],
            readable(block.name),
            _ranged(block.loss, ".3f") if block.loss else "diverged or unfinished",
            _ranged(block.gap, "+z.3f") if block.gap else "",
            times(block, block.compute_multiplier, block.withheld),
            times(block, block.time_multiplier, block.time_withheld),
            *(tasks.cell(task, block.tasks) for task in done),
        ]
        for block in board.blocks
    ]
    return Table(header, rows, _method(board), (0, 1, 2))


@figures.style()
def figure(board: Leaderboard) -> Figure:
    blocks, baseline = board.blocks, readable(board.baseline)
    drawn, (loss, ties, times) = figures.panels(
        1, 3, 6.75, 1.1 + 0.2 * len(blocks), sharey=True, width_ratios=[4, 1.3, 4]
    )
    for row, block in enumerate(blocks):
        marks = [(loss, block.gap, 0.0, figures.INK)]
        marks += [(times, block.compute_multiplier, -0.17, figures.colour(0))]
        marks += [(times, block.time_multiplier, 0.17, figures.colour(1))]
        for axes, found, shift, colour in marks:
            if found:
                axes.plot(found.interval, [row + shift] * 2, color=colour, linewidth=1)
                axes.plot(found.value, row + shift, "o", color=colour, markersize=3)
        if block.withheld and not block.time_multiplier:
            place = {"transform": times.get_yaxis_transform(), "va": "center", "size": 7}
            times.text(0.02, row, _WITHHELD.get(block.withheld, block.withheld), **place)
        if block.name == board.baseline:
            loss.plot(0, row, "o", color=figures.INK, markersize=3, fillstyle="none")
    groups = _groups(board)
    for column, group in enumerate(groups):
        ties.plot([column] * 2, [group[0], group[-1]], color=figures.MUTED, linewidth=2.5)
    ties.set(xlim=(-1, len(groups)), xticks=[], title="tied")
    ties.grid(False)
    ties.spines[:].set_visible(False)
    ties.tick_params(left=False)
    loss.set_yticks(range(len(blocks)), [readable(block.name) for block in blocks])
    loss.set(
        ylim=(len(blocks) - 0.4, -0.6),
        title=f"loss minus {baseline}'s",
        xlabel="nats; lower is better",
    )
    loss.axvline(0, color=figures.INK, linewidth=0.6)
    times.axvline(1, color=figures.INK, linewidth=0.6)
    times.set(title=f"multiplier over {baseline}", xlabel="higher is better")
    times.set_xscale("log")
    figures.log_axis(times.xaxis)
    figures.legend(drawn, ["in compute", "in time"])
    return drawn


def _by_size(board: Leaderboard, caption: str) -> Table:
    header = [f"{what} at {size}" for what in ("loss", "total parameters") for size in board.sizes]
    rows = [
        [
            readable(block.name),
            *("n/a" if loss is None else f"{loss:.3f}" for loss in block.losses),
            *(f"{params or 0:,}" for params in block.params),
        ]
        for block in board.blocks
    ]
    return Table(["block", *header], rows, caption)


def _groups(board: Leaderboard) -> list[range]:
    """The longest runs of neighbours that are all tied with each other, by their rows."""
    blocks, groups = board.blocks, list[range]()
    for start in range(len(blocks)):
        stop = start + 1
        while stop < len(blocks) and all(
            blocks[stop].name in b.tied_with for b in blocks[start:stop]
        ):
            stop += 1
        if stop - start > 1 and not (groups and stop <= groups[-1].stop):
            groups.append(range(start, stop))
    return groups


def _letters(board: Leaderboard) -> dict[str, str]:
    named = list(zip(string.ascii_letters, _groups(board), strict=False))
    return {
        block.name: "".join(letter for letter, group in named if row in group)
        for row, block in enumerate(board.blocks)
    }


def _ranged(found: Quantity, form: str) -> str:
    low, high = found.interval
    return f"{found.value:{form}} ({low:{form}} to {high:{form}})"
