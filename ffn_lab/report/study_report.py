"""Everything that is written and printed about a study, from its results alone."""

import shlex
from pathlib import Path

from ffn_lab.report import (
    block_names,
    figures,
    ladder_figures,
    ladder_tables,
    ladder_text,
    leaderboard,
    pages,
    paper,
    profiles,
    study_board,
    study_figures,
    study_notes,
    study_text,
    tables,
    tasks,
)
from ffn_lab.store import files
from ffn_lab.store.results import Results
from ffn_lab.system.console import say, show_table


def write(path: Path, results: Results) -> None:
    files.write_record(path / "results.json", results)
    files.write_text(path / "results.csv", _csv(results))
    study_board.write(path / "tensorboard", results)
    if results.leaderboard:
        leaderboard.write(path, results, results.leaderboard)
        return
    results = block_names.with_readable(results)
    all_tables = [
        (*study_text.arms_table(results), study_notes.arms_caption(results)),
        (*study_text.differences_table(results), study_notes.differences_caption(results)),
    ]
    if results.rivals:
        all_tables.append(
            (*ladder_tables.multipliers_table(results), ladder_tables.levels(results))
        )
    files.write_text(
        path / "results.md", "\n".join(tables.markdown(*table) for table in all_tables)
    )
    latex = "\n".join(tables.latex(*table) for table in all_tables)
    files.write_text(
        path / "results.tex", paper.result_tables(results) if results.rivals else latex
    )
    # A ladder's own picture covers its sizes. The others show its largest.
    shown = ladder_text.at_largest(results) if results.rivals else results
    drawn = {
        "scaling": ladder_figures.scaling(results) if results.rivals else None,
        "differences": None if results.rivals else study_figures.differences(results),
        "by_factor": study_figures.by_factor(shown),
        "curves": study_figures.curves(shown),
        "costs": study_figures.costs(shown),
        "sensitivity": study_figures.sensitivity(shown),
    }
    depth = profiles.draw_all({arm.name: arm.profile for arm in shown.arms})
    pngs = {}
    for name, figure in (
        drawn | {f"depth_{kind}": figure for kind, figure in depth.items()}
    ).items():
        if figure:
            pngs[name] = figures.png(figure)
            files.write_bytes(path / "figures" / f"{name}.png", pngs[name])
            in_print = figures.in_a_column(figure) if results.rivals else figure
            files.write_bytes(path / "figures" / f"{name}.pdf", figures.saved(in_print, "pdf"))
    if results.rivals:
        files.write_text(path / "figures" / "figures.tex", paper.figure_floats(results, [*pngs]))
    pages.write(
        path / "report.html",
        "ladder.html" if results.rivals else "study.html",
        answer=_answer(results),
        where=f", at {ladder_text.largest(results)}" if results.rivals else "",
        ladder=ladder_text,
        ladder_tables=ladder_tables,
        tasks=tasks.write(path, results.tasks),
        title=results.study,
        results=results,
        figures={name: pngs.get(name) for name in drawn},
        text=study_text,
        notes=study_notes,
        depth={kind: pngs[f"depth_{kind}"] for kind in depth},
        kinds=profiles.KINDS,
    )


def show(path: Path, results: Results) -> None:
    say("")
    if results.leaderboard:
        show_table(*leaderboard.table(results.leaderboard), left=3)
        say("\n".join(["", leaderboard.answer(results.leaderboard), study_notes.effort(results)]))
        say(f"Report: {path / 'report.html'}\nData: {path / leaderboard.FILE}")
        return
    show_table(*study_text.arms_table(results))
    say("")
    if results.tasks and not results.rivals:
        say(f"{_answer(results)}\n{study_notes.effort(results)}\nReport: {path / 'report.html'}")
        return
    if results.challengers:
        show_table(*ladder_tables.screening_table(results))
        say("")
    if results.rivals:
        show_table(*ladder_tables.verdicts_table(results), left=2)
        say("")
        show_table(*ladder_tables.multipliers_table(results))
    else:
        show_table(*study_text.differences_table(results), left=2)
    say(
        "\n".join(
            [
                "",
                _answer(results),
                *ladder_text.further_findings(results),
                *map(tasks.sentence, results.tasks or ()),
                *study_notes.cautions(results),
            ]
        )
    )
    say(study_notes.effort(results))
    say(f"Report: {path / 'report.html'}")
    say(f"Curves: tensorboard --logdir {shlex.quote(results.workdir + '/tensorboard')}")


def _answer(results: Results) -> str:
    if results.tasks and not results.rivals:
        return tasks.sentence(results.tasks[0])
    return (ladder_text if results.rivals else study_text).answer(results)


def _csv(results: Results) -> str:
    """One row an arm, with its values by seed or by fold."""
    keys = (
        "params",
        "flops_per_example",
        "learning_rate",
        "weight_decay",
        "training_seconds",
        "latency_ms",
        "mean",
    )
    header = ["arm", "metric", "split", *keys, "interval_low", "interval_high"]
    header += [f"value_{n}" for n in range(1, (results.folds or results.seeds) + 1)]
    is_unbalanced = any(arm.balanced_accuracy for arm in results.arms)
    if is_unbalanced:
        header.append("balanced_accuracy")
    rows = []
    for arm in results.arms:
        row = [arm.name, results.metric, results.split, *(getattr(arm, key) for key in keys)]
        row += [*(arm.interval or (None, None)), *arm.values]
        row += [None] * ((results.folds or results.seeds) - len(arm.values))
        if is_unbalanced:
            row.append(arm.balanced_accuracy and arm.balanced_accuracy.mean)
        rows.append([*row, arm.active_params or arm.params])
    return tables.comma_separated([*header, "active_params"], rows)
