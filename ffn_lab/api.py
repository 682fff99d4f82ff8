"""One function a command, for scripts and notebooks. Each returns what `--json` prints.

`settings` takes the keys of `--set`, as in `{"model.width": 64, "train.epochs": 2}`. Bad input
raises `ffn_lab.errors.InputError`, before TensorFlow is loaded wherever that is possible.
"""

import importlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ffn_lab import plugins as plugin_files
from ffn_lab import requests, startup
from ffn_lab import settings as known
from ffn_lab.config import Config
from ffn_lab.console import say
from ffn_lab.errors import InputError
from ffn_lab.pretrained import architectures
from ffn_lab.pretrained.checkpoint import Checkpoint
from ffn_lab.records import Folder, Record, RunFolder, StudyFolder, write_bytes
from ffn_lab.report import tables
from ffn_lab.requests import PathLike

__all__ = [
    "ablate",
    "compare",
    "demo",
    "describe",
    "evaluate",
    "export",
    "inspect",
    "load_feedforward",
    "load_model",
    "predict",
    "report",
    "train",
]

Changes = Mapping[str, Any] | None


def train(
    model: str | None = None,
    settings: Changes = None,
    *,
    config: PathLike | None = None,
    workdir: PathLike | None = None,
    plugins: Sequence[PathLike] = (),
    resume: bool = False,
    offline: bool = False,
    profile: bool = False,
) -> Record:
    """Train one model, and return its summary. `profile` traces a few steps for TensorBoard."""
    given = requests.gather(model, config, settings)
    is_chief = startup.place_in_job()[0] == 0
    if resume:
        folder = RunFolder.existing(requests.folder_to_resume(workdir))
        chosen = requests.resumed_config(folder.config(), given, plugins)
        if is_chief:
            with folder.locked():
                pass  # Refuses a live folder now, and not after TensorFlow has loaded.
        if (summary := folder.summary()) and summary["status"] == "finished":
            say("This run has already finished.")
            return summary | {"workdir": str(folder.path)}
    else:
        chosen = requests.new_config(architectures.with_origin(given, offline), plugins)
        # The chief may have filled the folder by the time that another worker looks.
        folder = RunFolder.new(workdir if is_chief else None, chosen.model.name)
    result: Record = _load("workflows.train", plugins).train(
        chosen, folder, resume=resume, offline=offline, profile=profile
    )
    return result


def evaluate(
    run: PathLike,
    settings: Changes = None,
    *,
    split: str | None = None,
    plugins: Sequence[PathLike] = (),
    offline: bool = False,
) -> Record:
    """Score a saved run's best model, or a checkpoint, on the train, validation or test split.

    The default is the test split; or, of a `data.dataset` given here that has none, every example.
    """
    is_new = "data.dataset" in requests.gather(None, None, settings)
    split = requests.split_name(split) if split else None if is_new else "test"
    source, chosen = _trained(run, settings, plugins, offline, needs_data=True)
    result: Record = _load("workflows.evaluate", plugins).evaluate(source, chosen, split, offline)
    return result


def inspect(
    run: PathLike,
    settings: Changes = None,
    *,
    split: str = "validation",
    workdir: PathLike | None = None,
    plugins: Sequence[PathLike] = (),
    offline: bool = False,
) -> Record:
    """Write inspect.html and inspect.json, on what each block of a run or a checkpoint does."""
    split = requests.split_name(split)
    source, chosen = _trained(run, settings, plugins, offline, needs_data=True)
    out = (
        source
        if isinstance(source, RunFolder) and workdir is None
        else Folder.new(workdir, "inspect")
    )
    result: Record = _load("workflows.inspect", plugins).inspect(
        source, chosen, out, split, offline
    )
    return result


def predict(
    run: PathLike,
    inputs: PathLike | Sequence[PathLike],
    settings: Changes = None,
    *,
    output: PathLike | None = None,
    length: int = 200,
    temperature: float = 0.8,
    plugins: Sequence[PathLike] = (),
    offline: bool = False,
) -> Record:
    """Classes with probabilities, or values, for images, folders, .npz files or tables.

    A model of text takes prompts, and adds `length` tokens to each. `output` is a new CSV file.
    """
    if not (1 <= length <= 100_000 and 0 <= temperature <= 100):
        raise InputError("--length goes from 1 to 100,000, and --temperature from 0 to 100.")
    source, chosen = _trained(run, settings, plugins, offline, also_free=("seed",))
    inputs = [inputs] if isinstance(inputs, str | Path) else inputs
    path = None if output is None else requests.new_path(output)
    if chosen.model.stem == "tokens":
        result: Record = _load("workflows.generate", plugins).generate(
            source, chosen, list(map(str, inputs)), length, temperature
        )
    else:
        files = requests.existing_paths(inputs)
        result = _load("workflows.predict", plugins).predict(source, chosen, files)
    if path:
        with Folder(path.parent).writing():
            text = tables.predictions(result["predictions"])
            write_bytes(path, text.encode(errors="surrogateescape"))
    return result


def export(
    run: PathLike,
    *,
    output: PathLike | None = None,
    plugins: Sequence[PathLike] = (),
    offline: bool = False,
) -> Record:
    """Write a SavedModel that takes raw inputs to `output`, by default `export` in the run."""
    source, chosen = _trained(run, None, plugins, offline)
    if output is None and not isinstance(source, RunFolder):
        raise InputError(f"{run} is no run of ours to write into. Add --output=DIR.")
    path = requests.new_path(Path(run, "export") if output is None else output)
    result: Record = _load("workflows.export", plugins).export(source, chosen, path)
    return result


def load_feedforward(checkpoint: PathLike, *, offline: bool = False) -> list[Any]:
    """The feedforward layers of a Llama-style checkpoint, `hf:OWNER/NAME` or a folder, each as a
    `GatedFeedForward`."""
    layers: list[Any] = _load("pretrained.weights", ()).llama_feedforward(
        Checkpoint(str(checkpoint), offline)
    )
    return layers


def load_model(
    source: PathLike,
    settings: Changes = None,
    *,
    plugins: Sequence[PathLike] = (),
    offline: bool = False,
) -> Any:
    """A run, a GPT-2 or a timm Mixer as a Keras model from raw inputs to logits or values."""
    opened, chosen = _trained(source, settings, plugins, offline)
    return _load("workflows.saved", plugins).load(opened, chosen).whole_model()


def describe(
    model: str | None = None,
    settings: Changes = None,
    *,
    config: PathLike | None = None,
    input_shape: Sequence[int] | None = None,
    classes: int | None = None,
    plugins: Sequence[PathLike] = (),
    offline: bool = False,
) -> Record:
    """Print and return a model's shapes, parameters and FLOPs. It needs no data set."""
    chosen = requests.new_config(requests.gather(model, config, settings), plugins)
    shape = None if input_shape is None else tuple(input_shape)
    if shape is not None and not (1 <= len(shape) <= 3 and all(1 <= n <= 10**6 for n in shape)):
        raise InputError("--input_shape takes one to three sizes up to a million, as in 224,224,3.")
    if classes is not None and not 2 <= classes <= 10**6:
        raise InputError(f"--classes={classes} is refused: it should be from 2 to a million.")
    result: Record = _load("workflows.describe", plugins).describe(chosen, shape, classes, offline)
    return result


def ablate(study: PathLike | None = None, settings: Changes = None, **options: Any) -> Record:
    """Run a study, named or in a YAML file, and return its results. `settings` go to all arms.

    The options are the command's flags: `config`, `seeds`, `folds`, `budget`, `repeat`, `split`,
    `dry_run`, `jobs`, `workdir`, `plugins`, `resume` and `offline`.
    """
    from ffn_lab.studies.request import Request

    return Request(study, settings, **options).run()


def compare(
    models: Sequence[str] | None = None, settings: Changes = None, **options: Any
) -> Record:
    """Compare presets at equal parameters, each with each. The options are those of `ablate`.

    On a table or on vectors, the default models include a linear one and trees.
    """
    from ffn_lab.studies.request import Request

    return Request(known.CONFIGS / "studies" / "compare.yaml", settings, models, **options).run()


def report(folder: PathLike, *, split: str | None = None) -> Record:
    """Write the report of a run or a study again, from its files."""
    from ffn_lab.report import run_report
    from ffn_lab.studies import study

    if Path(folder, StudyFolder.MARKER).expanduser().exists():
        stored = StudyFolder.existing(folder)
        with stored.writing():
            return study.report(stored, split and requests.split_name(split))
    run = RunFolder.existing(folder)
    with run.writing():
        return run_report.write(run)


def demo(name: str, *, workdir: PathLike | None = None, **options: Any) -> Record:
    """Print a demonstration's numbers, and write its figures.

    The options are the command's flags: `seed`, `widths`, `weights`, `input` and `activation`.
    """
    from ffn_lab.demos.options import check

    name = name.lower()
    checked, folder = check(name, options), Folder.new(workdir, name)
    shown = _load(f"demos.{name}", ()).run(checked)
    paths = [folder.path / "figures" / f"{figure}.png" for figure in shown.figures]
    with folder.writing():
        for path, png in zip(paths, shown.figures.values(), strict=True):
            write_bytes(path, png)
    say(f"\nFigures: {' '.join(map(str, paths))}")
    return {"demo": name, **shown.record, "figures": list(map(str, paths))}


def _load(module: str, plugins: Sequence[PathLike]) -> Any:
    """A module that needs TensorFlow."""
    startup.load_tensorflow()
    plugin_files.load(plugins)
    return importlib.import_module(f"ffn_lab.{module}")


def _trained(
    name: PathLike,
    changes: Changes,
    plugins: Sequence[PathLike],
    offline: bool,
    *,
    needs_data: bool = False,
    also_free: tuple[str, ...] = (),
) -> tuple[RunFolder | Checkpoint, Config]:
    """A trained model and its settings, with the changes that leave its weights' meaning alone."""
    given = requests.gather(None, None, changes)
    if not architectures.is_checkpoint(str(name)):
        folder = RunFolder.existing(name)
        return folder, requests.reopened_config(folder.config(), given, plugins, also_free)
    if needs_data and "data.dataset" not in given:
        raise InputError(f"{name} comes with no data. Add --dataset.")
    checkpoint = Checkpoint(str(name), offline)
    own = known.validate(architectures.read(checkpoint).settings | {"train.batch_size": 8})
    return checkpoint, requests.reopened_config(own, given, plugins, (*also_free, "model.context"))
