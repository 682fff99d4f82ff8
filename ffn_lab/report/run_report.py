"""The report of one run."""

import shlex

from matplotlib.figure import Figure

from ffn_lab.config import settings
from ffn_lab.report import figures, profiles, render, tables
from ffn_lab.report.document import Code, Picture, Points, Report, Section, Table
from ffn_lab.store.answers import RunReport
from ffn_lab.store.folders import RunFolder
from ffn_lab.store.run import MetricsLine, Summary
from ffn_lab.system.console import say

_COUNTS = {
    "params": "parameters",
    "active_params": "active parameters",
    "flops_per_example": "FLOPs per example",
    "steps": "steps",
    "best_step": "best step on validation",
    "replicas": "replicas",
    "seconds": "seconds",
    "examples_per_second": "examples per second",
}
_OF_TRAINING = ("steps", "best_step", "examples_per_second")


def write(folder: RunFolder) -> RunReport:
    config, summary = folder.config(), folder.summary()
    headline = f"{config.model.name}: the run is {summary.status if summary else 'unfinished'}."
    facts = [["data set", str(config.data.dataset)]]
    notes = [summary.message] if summary else []
    if isinstance(summary, Summary):
        notes += [summary.diagnosis, summary.routing_diagnosis]
        if summary.test:
            headline = f"{config.model.name} on the test split: {tables.scores(summary.test)}."
        splits = {"train": summary.train, "validation": summary.validation, "test": summary.test}
        facts += [[f"{name} split", tables.scores(s)] for name, s in splits.items() if s]
        facts += [
            [label, f"{value:,.0f}"]
            for key, label in _COUNTS.items()
            if (value := getattr(summary, key)) is not None
        ]
    edit = summary.edit if isinstance(summary, Summary) else None
    if edit:
        facts = [fact for fact in facts if fact[0] not in map(_COUNTS.get, _OF_TRAINING)]
        facts += [["edited from", edit.source], *(["", step] for step in edit.steps())]
        facts += [
            ["validation split before", tables.scores(edit.validation_before)],
            ["test split before", tables.scores(edit.test_before)],
            ["parameters before", f"{edit.params_before:,}"],
        ]
    command = ["python", "run.py", f"--config={folder.path / folder.MARKER}"]
    sections = [
        Section(
            "",
            Points([*filter(None, notes)], are_cautions=True),
            Table(["", ""], facts, text=(0, 1)),
        )
    ]
    if not edit:
        caption = "Training values are those of the augmented batches, with label smoothing."
        sections += [
            Section("Learning curves", Picture("curves", curves(folder.metrics()), caption)),
            profiles.section("Health across depth", profiles.over_training(folder.probes())),
            Section(
                "Repeat it",
                Code(shlex.join([*command, *(f"--plugin={n}" for n in config.plugins)])),
            ),
        ]
    sections.append(Section("", Code(settings.as_yaml(config), "Its settings")))
    path, title = folder.path / "report.html", str(folder.path)
    render.page(path, "report.html", title=title, report=Report(title, headline, sections))
    say(f"{headline}\nReport: {path}")
    return RunReport(summary=summary, report=str(path))


@figures.style()
def curves(metrics: list[MetricsLine]) -> Figure:
    score = "rmse" if any(line.rmse is not None for line in metrics) else "accuracy"
    names = ["loss", score, "learning_rate", "gradient_norm"]
    if any(line.auxiliary_loss for line in metrics):
        names.append("auxiliary_loss")
    figure, panels = figures.panels(1, len(names), 10, 2.7)
    for axes, name in zip(panels, names, strict=True):
        for index, split in enumerate(("train", "validation")):
            lines = [line for line in metrics if line.split == split and name in line.numbers()]
            values = figures.numbers([line.numbers()[name] for line in lines])
            axes.plot(
                [line.step for line in lines], values, color=figures.colour(index), label=split
            )
        axes.set(title=name.replace("_", " "), xlabel="step")
    panels[0].legend()
    return figure
