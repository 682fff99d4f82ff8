"""The report of one run."""

import shlex

from ffn_lab import yaml_text
from ffn_lab.console import say
from ffn_lab.records import Record, RunFolder
from ffn_lab.report import figures, pages, profiles, tables


def write(folder: RunFolder) -> Record:
    config = folder.config()
    summary = folder.summary() or {"status": "unfinished"}
    headline = f"{config.model.name}: the run is {summary['status']}."
    if test := summary.get("test"):
        headline = f"{config.model.name} on the test split: {tables.scores(test)}."
    facts = [["data set", str(config.data.dataset)]]
    facts += [
        [f"{split} split", tables.scores(s)]
        for split in ("train", "validation", "test")
        if (s := summary.get(split))
    ]
    keys = (
        "params",
        "flops_per_example",
        "steps",
        "best_step",
        "replicas",
        "seconds",
        "examples_per_second",
    )
    facts += [
        [key.replace("_", " "), f"{summary[key]:,.0f}"]
        for key in keys
        if summary.get(key) is not None
    ]
    command = ["python", "run.py", f"--config={folder.path / folder.MARKER}"]
    path = folder.path / "report.html"
    pages.write(
        path,
        "run.html",
        title=str(folder.path),
        headline=headline,
        notes=[summary[key] for key in ("message", "diagnosis") if key in summary],
        depth=profiles.draw_all(profiles.over_training(folder.lines("probes"))),
        kinds=profiles.KINDS,
        facts=(["", ""], facts),
        curves=curves(folder.lines("metrics")),
        command=shlex.join([*command, *(f"--plugin={name}" for name in config.plugins)]),
        config=yaml_text.dump(config.model_dump(mode="json")),
    )
    say(f"{headline}\nReport: {path}")
    return summary | {"report": str(path)}


@figures.style()
def curves(metrics: list[Record]) -> bytes:
    figure, panels = figures.panels(1, 4, 10, 2.7)
    score = "rmse" if any("rmse" in line for line in metrics) else "accuracy"
    for axes, name in zip(panels, ("loss", score, "learning_rate", "gradient_norm"), strict=True):
        for index, split in enumerate(("train", "validation")):
            lines = [line for line in metrics if line["split"] == split and name in line]
            values = figures.numbers([line[name] for line in lines])
            axes.plot(
                [line["step"] for line in lines], values, color=figures.colour(index), label=split
            )
        axes.set(title=name.replace("_", " "), xlabel="step")
    panels[0].legend()
    return figures.png(figure)
