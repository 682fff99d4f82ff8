"""The commands that take one model. Each refuses bad input before it loads TensorFlow."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ffn_lab.config import Config, given, precedence, settings, surgery
from ffn_lab.config.given import PathLike
from ffn_lab.config.model import MAX_CONTEXT
from ffn_lab.errors import InputError
from ffn_lab.pretrained import architectures
from ffn_lab.pretrained.repository import Repository
from ffn_lab.records import files
from ffn_lab.records.answers import Description, Evaluation, Export, Predictions
from ffn_lab.records.folders import Folder, RunFolder
from ffn_lab.records.inspection import Inspection
from ffn_lab.records.run import Summary, split_name
from ffn_lab.report import tables
from ffn_lab.system import resuming, startup
from ffn_lab.system.console import say
from ffn_lab.system.plugins import fingerprints

Changes = Mapping[str, object] | None
Plugins = Sequence[PathLike]


def train(
    model: str | None,
    changes: Changes,
    file: PathLike | None,
    workdir: PathLike | None,
    plugins: Plugins,
    *,
    resume: bool,
    offline: bool,
    profile: bool,
) -> Summary:
    asked = given.gather(model, file, changes)
    is_chief = startup.place_in_job()[0] == 0
    if resume:
        folder = RunFolder.to_resume(workdir)
        config = given.resumed_config(folder.config(), asked, plugins)
        if is_chief:
            with folder.locked():
                pass  # Refuses a live folder now, and not after TensorFlow has loaded.
        if (summary := folder.summary()) and summary.status == "finished":
            say("This run has already finished.")
            return summary.model_copy(update={"workdir": str(folder.path)})
    else:
        config = given.new_config(architectures.with_origin(asked, offline), plugins)
        # The chief may have filled the folder by the time that another worker looks.
        folder = RunFolder.new(workdir if is_chief else None, config.model.name)
    startup.load_tensorflow(plugins)
    from ffn_lab.workflows.train import train

    with resuming.advised(folder.path, plugins):
        return train(config, folder, resume=resume, offline=offline, profile=profile)


def evaluate(
    run: PathLike, changes: Changes, split: str | None, plugins: Plugins, offline: bool
) -> Evaluation:
    is_new = "data.dataset" in given.gather(None, None, changes)
    name = split_name(split) if split else None if is_new else "test"
    origin, config = open_model(run, changes, plugins, offline, needs_data=True)
    startup.load_tensorflow(plugins)
    from ffn_lab.workflows.evaluate import evaluate

    return evaluate(origin, config, name, offline)


def inspect(
    run: PathLike,
    changes: Changes,
    split: str,
    workdir: PathLike | None,
    plugins: Plugins,
    offline: bool,
) -> Inspection:
    name = split_name(split)
    origin, config = open_model(run, changes, plugins, offline, needs_data=True)
    out = (
        origin
        if isinstance(origin, RunFolder) and workdir is None
        else Folder.new(workdir, "inspect")
    )
    startup.load_tensorflow(plugins)
    from ffn_lab.workflows.inspect import inspect

    return inspect(origin, config, out, name, offline)


def predict(
    run: PathLike,
    inputs: PathLike | Sequence[PathLike],
    changes: Changes,
    output: PathLike | None,
    plugins: Plugins,
    *,
    length: int,
    temperature: float,
    offline: bool,
) -> Predictions:
    if not (1 <= length <= 100_000 and 0 <= temperature <= 100):
        raise InputError("--length goes from 1 to 100,000, and --temperature from 0 to 100.")
    origin, config = open_model(run, changes, plugins, offline, also_free=("seed",))
    inputs = [inputs] if isinstance(inputs, str | Path) else inputs
    path = None if output is None else files.new_path(output)
    if config.model.stem == "tokens":
        startup.load_tensorflow(plugins)
        from ffn_lab.workflows.generate import generate

        result = generate(origin, config, list(map(str, inputs)), length, temperature)
    else:
        paths = _existing(inputs)
        startup.load_tensorflow(plugins)
        from ffn_lab.workflows.predict import predict

        result = predict(origin, config, paths)
    if path:
        files.write_bytes(path, tables.predictions(result).encode(errors="surrogateescape"))
    return result


def edit(
    run: PathLike,
    changes: Changes,
    prune: float | str | None,
    drop: surgery.Layers,
    swap: surgery.Swaps,
    workdir: PathLike | None,
    plugins: Plugins,
    offline: bool,
) -> Summary:
    asked = given.gather(None, None, changes)
    for_swaps = {key: asked.pop(key) for key in [*asked] if key.startswith(surgery.OF_SWAPS)}
    planned = surgery.Surgery.read(prune, drop, swap, for_swaps)
    origin, config = open_model(run, asked, plugins, offline, needs_data=True, also_free=("seed",))
    planned.check(config.model)
    if not plugins:
        given.check_names(planned.applied(config.model))
    folder = RunFolder.new(workdir, "edit")
    if folder.path.resolve() == Path(run).expanduser().resolve():
        raise InputError(f"{run} is the source, which is never changed. Choose another --workdir.")
    startup.load_tensorflow(plugins)
    from ffn_lab.workflows.edit import edit

    config = config.model_copy(update={"plugins": config.plugins | fingerprints(plugins)})
    return edit(origin, config, planned, folder, str(run), offline)


def export(run: PathLike, output: PathLike | None, plugins: Plugins, offline: bool) -> Export:
    origin, config = open_model(run, None, plugins, offline)
    if output is None and not isinstance(origin, RunFolder):
        raise InputError(f"{run} is not a run folder to write into. Add --output=DIR.")
    path = files.new_path(Path(run, "export") if output is None else output)
    startup.load_tensorflow(plugins)
    from ffn_lab.workflows.export import export

    return export(origin, config, path)


def describe(
    model: str | None,
    changes: Changes,
    file: PathLike | None,
    input_shape: Sequence[int] | None,
    classes: int | None,
    plugins: Plugins,
    offline: bool,
) -> Description:
    config = given.new_config(given.gather(model, file, changes), plugins)
    shape = None if input_shape is None else tuple(input_shape)
    if shape is not None and not (1 <= len(shape) <= 3 and all(1 <= n <= 10**6 for n in shape)):
        raise InputError("--input_shape takes one to three sizes up to a million, as in 224,224,3.")
    if classes is not None and not 2 <= classes <= 10**6:
        raise InputError(f"--classes={classes} is refused: it should be from 2 to a million.")
    _check_network(config)
    startup.load_tensorflow(plugins)
    from ffn_lab.workflows.describe import describe

    return describe(config, shape, classes, offline)


def load_model(source: PathLike, changes: Changes, plugins: Plugins, offline: bool) -> Any:
    origin, config = open_model(source, changes, plugins, offline)
    startup.load_tensorflow(plugins)
    from ffn_lab.workflows.trained import load

    return load(origin, config, reads_text=False).whole_model()


def load_tokenizer(source: PathLike, offline: bool) -> Any:
    is_checkpoint = architectures.is_checkpoint(str(source))
    origin = Repository(str(source), offline) if is_checkpoint else RunFolder.existing(source)
    startup.load_tensorflow()
    from ffn_lab.workflows.activations import Tokenizer
    from ffn_lab.workflows.trained import tokenizer_of

    return Tokenizer(tokenizer_of(origin))


def activations(
    source: PathLike, text: str, layers: surgery.Layers, plugins: Plugins, offline: bool
) -> dict[str, object]:
    origin, config = open_model(source, None, plugins, offline)
    chosen = None if layers is None else surgery.layers(layers, "layers")
    if absent := [layer for layer in chosen or () if not 0 <= layer < config.model.depth]:
        raise InputError(f"There is no layer {absent[0]}. {config.model.lacks(absent[0])}")
    startup.load_tensorflow(plugins)
    from ffn_lab.workflows.activations import activations

    return activations(origin, config, text, chosen)


def load_feedforward(checkpoint: PathLike, offline: bool) -> list[Any]:
    startup.load_tensorflow()
    from ffn_lab.pretrained.weights import llama_feedforward

    return llama_feedforward(Repository(str(checkpoint), offline))


def open_model(
    name: PathLike,
    changes: Changes,
    plugins: Plugins,
    offline: bool,
    *,
    needs_data: bool = False,
    also_free: tuple[str, ...] = (),
) -> tuple[RunFolder | Repository, Config]:
    """A trained model and its settings, with the changes that leave its weights' meaning alone."""
    asked = given.gather(None, None, changes)
    if not architectures.is_checkpoint(str(name)):
        folder = RunFolder.existing(name)
        _check_network(stored := folder.config())
        return folder, given.reopened_config(stored, asked, plugins, also_free)
    if needs_data and "data.dataset" not in asked:
        raise InputError(f"{name} comes with no data. Add --dataset.")
    repository = Repository(str(name), offline)
    architecture = architectures.read(repository)
    recipe = precedence.recipe(precedence.kind_given(architecture.settings))
    usual: settings.Settings = {"train.batch_size": 8}
    if architecture.longest and not needs_data:  # A corpus is cut into short windows, for speed.
        usual["model.context"] = min(architecture.longest, MAX_CONTEXT)
    own = settings.validate(recipe | architecture.settings | usual)
    return repository, given.reopened_config(own, asked, plugins, (*also_free, "model.context"))


def _check_network(config: Config) -> None:
    if config.model.is_trees:
        raise InputError(
            "Trees are not a Keras model, and are not saved, since loading them would run code. "
            "They only train and take part in studies."
        )


def _existing(paths: Sequence[PathLike]) -> list[Path]:
    if not paths:
        raise InputError("There is nothing to predict. Name a file or a folder.")
    if absent := [path for path in paths if not os.path.exists(os.path.expanduser(path))]:
        raise InputError(f"There is no folder or file {absent[0]}.")
    return [Path(path).expanduser() for path in paths]
