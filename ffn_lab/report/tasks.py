"""The tasks with known answers: a picture and a sentence for each."""

from collections.abc import Iterator
from typing import NamedTuple

from matplotlib.figure import Figure

from ffn_lab.config.kinds import TaskName
from ffn_lab.errors import either
from ffn_lab.report import figures
from ffn_lab.report.block_names import readable
from ffn_lab.report.document import Picture, Section
from ffn_lab.store.results import Quantity, Results, TaskResult


class Wording(NamedTuple):
    title: str
    column: str
    opening: str
    form: str
    axes: tuple[str, str]
    method: str


WORDS: dict[TaskName, Wording] = {
    "facts": Wording(
        "Storing facts",
        "bits a parameter",
        "The bits of random facts that each parameter stores are",
        ".2f",
        ("bits offered for each parameter", "bits stored for each parameter"),
        "The block alone learns the values of random keys by heart. On the dotted line it knows "
        "them all. Its figure is the top of its curve.",
    ),
    "smooth": Wording(
        "Approximating a function",
        "error's slope",
        "The error on a smooth curve falls as the number of hidden units to the power",
        "z.2f",
        ("hidden units", "RMSE"),
        "With many units, the best weights give −2 for ReLU and −3 for ReGLU. Training stalls "
        "short of those weights, so read the heights of the curves too.",
    ),
    "parity": Wording(
        "Learning features",
        "examples for the parity",
        "The examples needed to learn the parity of 3 bits among 40 are",
        ",.0f",
        ("training examples", "validation accuracy"),
        "It counts as learned at 90% accuracy. Each block has the learning rate that needs the "
        "fewest examples, and its curve is the mean over the seeds.",
    ),
}


def number(task: TaskName, value: float) -> str:
    return format(float(f"{value:.3g}"), WORDS[task].form).replace("-", "−")


def cell(task: TaskName, found: dict[TaskName, Quantity | None] | None) -> str:
    """On a leaderboard."""
    if not found or task not in found:
        return "n/a"
    return number(task, known.value) if (known := found[task]) else "none"


def sentence(result: TaskResult) -> str:
    task, sign = result.task, -1 if result.task == "facts" else 1
    found = {b.name: (b.figure.value, *b.figure.interval) for b in result.blocks if b.figure}
    clauses = [
        "{} ({} to {}) for {}".format(*(number(task, n) for n in found[name]), readable(name))
        for name in sorted(found, key=lambda name: sign * found[name][0])
    ]
    said = [f"{WORDS[task].opening} {either(clauses, 'and')}."] if clauses else []
    if task == "smooth" and clauses[1:]:  # A steep line may only have started high.
        best = min((block for block in result.blocks if block.figure), key=lambda b: b.y[-1])
        said.append(f"With {best.x[-1]:g} units, {readable(best.name)} has the lowest error.")
    for block in result.blocks:
        if task == "parity" and block.x and not block.figure:
            said.append(
                f"After {block.x[-1]:,.0f} examples, {readable(block.name)} has a mean accuracy of "
                f"{block.y[-1]:.0%}. A figure needs two seeds or more, which all learn the parity."
            )
        elif not block.figure:
            said.append(f"Too few runs of {readable(block.name)} have finished for a figure.")
    said += [f"The task cannot measure {readable(n)}. {why}." for n, why in result.absent.items()]
    return " ".join(said)


@figures.style()
def figure(result: TaskResult) -> Figure:
    drawn, (axes,) = figures.panels(1, 1, 6.5, 3.2 + 0.06 * len(result.blocks))
    for index, block in enumerate(result.blocks):
        size = 0 if result.task == "parity" else 4
        axes.plot(block.x, block.y, **figures.line(index), markersize=size)
    x, y = WORDS[result.task].axes
    axes.set(xlabel=x, ylabel=y)
    if result.task == "facts":
        axes.axline((0, 0), slope=1, color=figures.MUTED, linestyle=":")
    elif any(block.x for block in result.blocks):
        figures.log_axis(axes.xaxis)
        if result.task == "smooth":
            figures.log_axis(axes.yaxis)
            axes.set_xticks(sorted({x for block in result.blocks for x in block.x}))
    names = [readable(block.name) for block in result.blocks]
    drawn.legend(axes.lines[: len(names)], names, loc="outside right upper")
    return drawn


def picture(result: TaskResult) -> Picture:
    words = WORDS[result.task]
    caption = f"{words.title}. {words.method} The intervals are 95% intervals over the seeds."
    return Picture(result.task, figure(result), caption)


def sections(results: Results) -> Iterator[Section]:
    """Of --why."""
    for result in results.tasks or ():
        yield Section(f"Why: {WORDS[result.task].title.lower()}", sentence(result), picture(result))
    if results.tasks:
        note = "The block is tiny and alone in these tasks, so they give a clue and not a proof."
        yield Section("", f"{note} All of their runs are in the folder why/.", is_detail=True)
