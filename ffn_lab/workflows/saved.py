"""Opens a trained model: one of our runs, or a checkpoint of someone else's."""

import zipfile
from dataclasses import dataclass

import keras

from ffn_lab.config import Config
from ffn_lab.console import warn
from ffn_lab.data import sources, text
from ffn_lab.data.rows import Dataset
from ffn_lab.errors import InputError, first_line
from ffn_lab.models import builder, cost
from ffn_lab.pretrained import architectures, weights
from ffn_lab.pretrained.checkpoint import Checkpoint
from ffn_lab.pretrained.tokenizer import HubTokenizer
from ffn_lab.records import RunFolder
from ffn_lab.spec import DataSpec, dimensions
from ffn_lab.training import checkpoints, state
from ffn_lab.workflows import prepare

Source = RunFolder | Checkpoint


@dataclass(frozen=True)
class Trained:
    core: keras.Model
    config: Config
    spec: DataSpec  # Of the data that it was trained on.
    tokenizer: text.Tokenizer | None

    def whole_model(self) -> keras.Model:
        return builder.with_preprocessor(self.core, self.config, self.spec)

    def load_data(self, offline: bool) -> Dataset:
        """The data set that the settings name, if this model can read it."""
        data, _ = sources.load(
            self.config.data,
            offline=offline,
            context=self.config.model.context,
            tokenizer=self.tokenizer,
        )
        ours, theirs = self.spec, data.spec
        if (ours.input_shape, len(ours.classes)) != (theirs.input_shape, len(theirs.classes)):
            raise InputError(
                f"The model takes {dimensions(ours.input_shape)} inputs of {len(ours.classes)} "
                f"classes; {theirs.name} has {dimensions(theirs.input_shape)} "
                f"of {len(theirs.classes)}."
            )
        if theirs.name == ours.name and theirs.fingerprint != ours.fingerprint:
            warn(
                f"This copy of {ours.name} differs from the one that the run was trained on, so "
                "its validation split may hold examples that the run has seen."
            )
        return data


def load(source: Source, config: Config) -> Trained:
    """The model is built from settings and given its weights, so no stored file names any code."""
    return _run(source, config) if isinstance(source, RunFolder) else _checkpoint(source, config)


def input_statistics(origin: str, data: DataSpec, offline: bool) -> DataSpec:
    """The data as the model of `--init_from` expects it: standardised as its own inputs were."""
    if architectures.is_run(origin):
        theirs = _spec(RunFolder.existing(origin))
        shape, statistics = theirs.input_shape, {"mean": theirs.mean, "std": theirs.std}
        if theirs.tokens and theirs.classes != data.classes:
            raise InputError(
                f"{data.name} has other characters than {origin} knows. "
                "Use data.tokens=bytes for both."
            )
    else:
        architecture = architectures.read(Checkpoint(origin, offline))
        if architecture.kind != "timm_mixer":
            raise InputError(
                "--init_from takes a run or a Mixer. GPT-2 opens in inspect, evaluate and predict."
            )
        shape, statistics = architecture.input_shape, architecture.statistics
    if shape != data.input_shape:
        raise InputError(
            f"{origin} takes {dimensions(shape)} inputs, "
            f"and {data.name} has {dimensions(data.input_shape)}."
        )
    return data.model_copy(update=statistics)


def initialise(core: keras.Model, origin: str, spec: DataSpec, offline: bool) -> None:
    """Give a new model the weights of `--init_from`. Its head stays new, unless the classes are
    those of the run that it starts from."""
    if not architectures.is_run(origin):
        weights.fill_timm_mixer(core, Checkpoint(origin, offline), with_head=False)
        return
    folder = RunFolder.existing(origin)
    trained = _run(folder, folder.config())
    for ours, theirs in zip(core.layers, trained.core.layers, strict=True):
        if ours.name != "head" or trained.spec.classes == spec.classes:
            ours.set_weights(theirs.get_weights())


def _spec(folder: RunFolder) -> DataSpec:
    if (spec := folder.spec()) is None:
        raise InputError(f"{folder.path} has no data.json, so its run never started.")
    return spec


def _run(folder: RunFolder, config: Config) -> Trained:
    spec = _spec(folder)
    core = builder.build_core(config.model, spec)
    try:
        if folder.model.exists():
            builder.with_preprocessor(core, config, spec).load_weights(folder.model)
        elif checkpoint := checkpoints.newest(folder.checkpoints):
            warn(
                f"The run is unfinished. Using its checkpoint of step {checkpoint.position.step:,}."
            )
            state.load_weights(core, checkpoint.best_weights or checkpoint.weights)
        else:
            raise InputError(f"{folder.path} holds no weights: its run ended before it saved any.")
    except (OSError, ValueError, KeyError, zipfile.BadZipFile) as error:
        raise InputError(
            f"The weights in {folder.path} are damaged, or do not fit its config.yaml: "
            f"{first_line(error)}."
        ) from error
    return Trained(core, config, spec, text.tokenizer_of(spec) if spec.tokens else None)


def _checkpoint(checkpoint: Checkpoint, config: Config) -> Trained:
    architecture, tokenizer = architectures.read(checkpoint), None
    if architecture.kind == "gpt2":
        tokenizer = HubTokenizer(checkpoint, architecture.classes)
        facts = {
            "input_shape": (config.model.context,),
            "input_dtype": "int32",
            "classes": tokenizer.vocabulary,
            "tokens": tokenizer.kind,
        }
    elif architecture.classes:
        facts = {
            "input_shape": architecture.input_shape,
            "classes": tuple(map(str, range(architecture.classes))),
            **architecture.statistics,
        }
    else:
        raise InputError(f"{checkpoint.name} has no head. Train one with --init_from.")
    spec = DataSpec.model_validate({"name": checkpoint.source} | facts)
    prepare.check_weights_fit(cost.measure(config.model, spec))
    core = builder.build_core(config.model, spec)
    if tokenizer:
        weights.fill_gpt2(core, checkpoint)
    else:
        weights.fill_timm_mixer(core, checkpoint, with_head=True)
    return Trained(core, config, spec, tokenizer)
