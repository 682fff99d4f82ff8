"""The commands that take one model. Each refuses bad input before it loads TensorFlow."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from ffn_lab.api.declaring import Command
from ffn_lab.api.loading import load_model
from ffn_lab.api.options import DATA, TRAINING
from ffn_lab.config import given, surgery
from ffn_lab.config.fields import word
from ffn_lab.config.given import Changes, PathLike, Plugins
from ffn_lab.data.tables import limits
from ffn_lab.errors import InputError, either
from ffn_lab.plugins import loading
from ffn_lab.pretrained import architectures, families
from ffn_lab.report import tables
from ffn_lab.store import files
from ffn_lab.store.answers import (
    Description,
    Evaluation,
    Export,
    Predictions,
    TorchExport,
    TransformersExport,
)
from ffn_lab.store.folders import Folder, RunFolder, StudyFolder
from ffn_lab.store.given import gather
from ffn_lab.store.inspection import Inspection
from ffn_lab.store.run import Summary, split_name
from ffn_lab.system import environment, resuming
from ffn_lab.system.console import say
from ffn_lab.system.plugins import hashes
from ffn_lab.use.opening import check_is_network, open_model

_FORMATS = ("savedmodel", "hf", "torch")


@Command(
    name="train",
    setting_flags=("init_from", "train_only", *TRAINING),
    examples="""
    --model=mixer
    --model=residual --set model.depth=8 --epochs=2
    --resume --workdir=runs/NAME
    """,
)
def train(
    model: str | None = None,
    settings: Changes = None,
    *,
    config: PathLike | None = None,
    workdir: PathLike | None = None,
    plugins: Plugins = (),
    resume: bool = False,
    profile: bool = False,
) -> Summary:
    """Train one model.

    It returns the run's summary: its scores, its size and its folder.
    """
    asked = gather(settings, model, config)
    is_chief = environment.place_in_job()[0] == 0
    if resume:
        folder = RunFolder.to_resume(workdir)
        chosen = given.resumed_config(folder.config(), asked, plugins)
        if is_chief:
            with folder.locked():
                pass  # Refuses a live folder now, and not after TensorFlow has loaded.
        if (summary := folder.summary()) and summary.status == "finished":
            if chosen.model.plugin_parts and folder.has_weights:
                load_model(folder.path, plugins=plugins)  # Its scores may be another block's.
            say("This run has already finished.")
            return summary.model_copy(update={"workdir": str(folder.path)})
        study = folder.path.resolve().parent.parent.parent
        if (study / StudyFolder.MARKER).exists():
            raise InputError(
                f"{workdir} is a trial of a study, whose trials must all run the same code. Resume "
                f"the study instead, with ablate --resume --workdir={study}."
            )
    else:
        chosen = given.new_config(architectures.with_origin(asked), plugins)
        # The chief may have filled the folder by the time that another worker looks.
        folder = RunFolder.new(workdir if is_chief else None, chosen.model.name)
        if chosen.data.is_table:
            limits.check_early(Path(str(chosen.data.dataset)).expanduser())
    loading.load(plugins, chosen.model.earlier_rules)
    from ffn_lab.runs.train import train

    with resuming.advised(folder.path, plugins):
        return train(chosen, folder, resume=resume, profile=profile)


@Command(
    name="describe",
    setting_flags=DATA,
    help={
        "weights": "Also list each weight's role, fan-in and fan-out, optimizer, weight decay and "
        "factor on the learning rate."
    },
    examples="describe --model=mixer_b16",
)
def describe(
    model: str | None = None,
    settings: Changes = None,
    *,
    config: PathLike | None = None,
    input_shape: str | Sequence[int] | None = None,
    classes: int | None = None,
    weights: bool = False,
    plugins: Plugins = (),
) -> Description:
    """Show a model's shapes, parameters and FLOPs, layer by layer. It needs no data set."""
    chosen = given.new_config(gather(settings, model, config), plugins)
    shape = None if input_shape is None else _shape(input_shape)
    if classes is not None and not 2 <= classes <= 10**6:
        raise InputError(f"--classes={classes} is refused: it should be from 2 to a million.")
    check_is_network(chosen)
    loading.load(plugins, chosen.model.earlier_rules)
    from ffn_lab.use.describe import describe

    return describe(chosen, shape, classes, weights)


@Command(
    name="evaluate",
    arguments=["run"],
    setting_flags=(*DATA, "batch_size", "precision", "device", "replicas"),
    help={
        "split": "The split to score. The default is test. A new data set that has no test split "
        "is scored whole."
    },
    examples="""
    evaluate runs/NAME --split=validation
    evaluate runs/NAME --dataset=new.csv
    evaluate hf:distilbert/distilgpt2 --dataset=FILE.txt
    """,
)
def evaluate(
    run: PathLike, settings: Changes = None, *, split: str | None = None, plugins: Plugins = ()
) -> Evaluation:
    """Score the best model of a run, or a pretrained checkpoint."""
    asked = gather(settings)
    name = split_name(split) if split else None if "data.dataset" in asked else "test"
    if name is None:  # Training's limit is there for speed.
        asked = {"data.evaluation_bytes": None} | asked
    origin, config = open_model(run, asked, plugins, needs_data=True)
    loading.load(plugins, config.model.earlier_rules)
    from ffn_lab.use.evaluate import evaluate

    return evaluate(origin, config, name)


@Command(
    name="inspect",
    arguments=["run"],
    setting_flags=(*DATA, "device"),
    help={
        "split": "The split that the examples come from.",
        "workdir": "The folder to write. The default is the run's own.",
    },
    examples="""
    inspect runs/NAME
    inspect hf:distilbert/distilgpt2 --dataset=FILE.txt
    """,
)
def inspect(
    run: PathLike,
    settings: Changes = None,
    *,
    split: str = "validation",
    workdir: PathLike | None = None,
    plugins: Plugins = (),
) -> Inspection:
    """Measure what each block and each hidden unit of a trained model does.

    It writes inspect.html, inspect.json and units.csv.
    """
    name = split_name(split)
    origin, config = open_model(run, settings, plugins, needs_data=True)
    out = (
        origin
        if isinstance(origin, RunFolder) and workdir is None
        else Folder.new(workdir, "inspect")
    )
    loading.load(plugins, config.model.earlier_rules)
    from ffn_lab.use.inspect import inspect

    return inspect(origin, config, out, name)


@Command(
    name="predict",
    arguments=["run", "inputs"],
    setting_flags=("batch_size", "seed", "device"),
    examples="""
    predict runs/NAME photo.jpg more_photos/
    predict runs/NAME new.csv --output=predictions.csv
    predict runs/NAME "ROMEO:" --length=100
    """,
)
def predict(
    run: PathLike,
    inputs: PathLike | Sequence[PathLike],
    settings: Changes = None,
    *,
    output: PathLike | None = None,
    length: int = 200,
    temperature: float = 0.8,
    plugins: Plugins = (),
) -> Predictions:
    """Give classes or values for new inputs, in their order, or continue a text."""
    if not (1 <= length <= 100_000 and 0 <= temperature <= 100):
        raise InputError("--length goes from 1 to 100,000, and --temperature from 0 to 100.")
    origin, config = open_model(run, settings, plugins, also_free=("seed",))
    inputs = [inputs] if isinstance(inputs, str | Path) else inputs
    path = None if output is None else files.new_path(output)
    if config.model.stem == "tokens":
        loading.load(plugins, config.model.earlier_rules)
        from ffn_lab.use.generate import generate

        result = generate(origin, config, list(map(str, inputs)), length, temperature)
    else:
        paths = _existing(inputs)
        loading.load(plugins, config.model.earlier_rules)
        from ffn_lab.use.predict import predict

        result = predict(origin, config, paths)
    if path:
        files.write_bytes(path, tables.predictions(result).encode(errors="surrogateescape"))
    return result


@Command(
    name="edit",
    arguments=["run"],
    setting_flags=(*DATA, "steps", "seed", "batch_size", "device"),
    examples="""
    edit runs/NAME --prune=0.25
    edit hf:distilbert/distilgpt2 --dataset=FILE.txt --drop=2,3
    edit hf:distilbert/distilgpt2 --dataset=FILE.txt --swap=2:swiglu
    """,
)
def edit(
    run: PathLike,
    settings: Changes = None,
    *,
    prune: float | str | None = None,
    drop: surgery.Layers = None,
    swap: surgery.Swaps = None,
    workdir: PathLike | None = None,
    plugins: Plugins = (),
) -> Summary:
    """Drop, swap and prune feedforward layers, counted from 0, and write a new run.

    The edits are made in that order, and the source is never changed. `swap` may also be a dict,
    such as {2: "swiglu"}. It returns the new run's summary. Its "validation" and "test" are the
    scores after the edit, and its "edit" has "validation_before" and "test_before".
    """
    asked = gather(settings)
    for_swaps = {key: asked.pop(key) for key in [*asked] if key.startswith(surgery.OF_SWAPS)}
    planned = surgery.Surgery.read(prune, drop, swap, for_swaps)
    origin, config = open_model(run, asked, plugins, needs_data=True, also_free=("seed",))
    planned.check(config.model)
    if not plugins:
        given.check_names(planned.applied(config.model))
    folder = RunFolder.new(workdir, "edit", can_resume=False)
    if folder.path.resolve() == Path(run).expanduser().resolve():
        raise InputError(f"{run} is the source, which is never changed. Choose another --workdir.")
    loading.load(plugins, config.model.earlier_rules)
    from ffn_lab.use.edit import edit

    config = config.model_copy(update={"plugins": config.plugins | hashes(plugins)})
    return edit(origin, config, planned, folder, str(run))


@Command(
    name="export",
    arguments=["run"],
    help={
        "format": "savedmodel takes raw inputs, and needs only TensorFlow. hf is a language model "
        "with its tokenizer, for transformers. torch is a state_dict for each block that was "
        "written in PyTorch.",
        "output": "A new folder. The default is inside the run's folder: export for a SavedModel, "
        "and otherwise export_FORMAT.",
    },
    examples="""
    export runs/NAME
    export runs/NAME --output=served/1
    export runs/NAME --format=hf --output=my_model
    export runs/NAME --format=torch --plugin=examples/torch_block.py
    """,
)
def export(
    run: PathLike,
    *,
    format: str = "savedmodel",
    output: PathLike | None = None,
    plugins: Plugins = (),
) -> Export | TransformersExport | TorchExport:
    """Write a model that runs without the lab, in TensorFlow, transformers or PyTorch."""
    if (kind := word(format)) not in _FORMATS:
        raise InputError(f"--format={format} is unknown. Choose from {either(_FORMATS)}.")
    origin, config = open_model(run, None, plugins)
    if kind == "hf":
        families.equal_of(config.model)  # It refuses a model that has none.
    if output is None and not isinstance(origin, RunFolder):
        raise InputError(f"{run} is not a run folder to write into. Add --output=DIR.")
    usual = "export" if kind == "savedmodel" else f"export_{kind}"
    path = files.new_path(Path(run, usual) if output is None else output)
    loading.load(plugins, config.model.earlier_rules)
    if kind == "hf":
        from ffn_lab.use.export_hf import export_hf

        return export_hf(origin, config, path)
    if kind == "torch":
        from ffn_lab.use.export_torch import export_torch

        return export_torch(origin, config, path)
    from ffn_lab.use.export import export

    return export(origin, config, path)


def _shape(sizes: str | Sequence[int]) -> tuple[int, ...]:
    words = re.split("[,x×]", sizes.lower().strip("()[], ")) if isinstance(sizes, str) else sizes
    try:
        shape = tuple(map(int, words))
    except ValueError:
        raise InputError(
            f"--input_shape={sizes} is not a list of sizes, such as 224,224,3."
        ) from None
    if not (1 <= len(shape) <= 3 and all(1 <= size <= 10**6 for size in shape)):
        raise InputError("--input_shape takes one to three sizes up to a million, as in 224,224,3.")
    return shape


def _existing(paths: Sequence[PathLike]) -> list[Path]:
    if not paths:
        raise InputError("There is nothing to predict. Name a file or a folder.")
    if absent := [path for path in paths if not os.path.exists(os.path.expanduser(path))]:
        raise InputError(f"There is no folder or file {absent[0]}.")
    return [Path(path).expanduser() for path in paths]
