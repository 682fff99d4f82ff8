"""Opens a trained model: one of our runs, or a checkpoint of someone else's."""

import os
import zipfile
from dataclasses import dataclass

import keras

from ffn_lab.config import Config
from ffn_lab.data import fitting, sources
from ffn_lab.data.rows import Dataset, Split
from ffn_lab.data.text import tokenizers
from ffn_lab.errors import InputError, first_line
from ffn_lab.models import builder, cost, whole
from ffn_lab.pretrained import architectures, weights
from ffn_lab.pretrained.repository import Repository
from ffn_lab.records.folders import RunFolder
from ffn_lab.records.spec import DataSpec
from ffn_lab.system.console import warn
from ffn_lab.training import checkpoints, state
from ffn_lab.workflows import checks

Origin = RunFolder | Repository


@dataclass(frozen=True)
class Trained:
    core: keras.Model
    config: Config
    spec: DataSpec  # Of the data that it was trained on.
    tokenizer: tokenizers.Tokenizer | None

    def whole_model(self) -> keras.Model:
        return whole.model(self.core, self.config, self.spec)

    def load_data(self, offline: bool) -> Dataset:
        """The data set that the settings name, as this model takes it."""
        data, _ = sources.load(
            self.config.data,
            offline=offline,
            context=self.config.model.window,
            tokenizer=self.tokenizer,
            known=self.spec,
        )
        for caution in data.cautions:
            warn(caution)
        if data.spec.name == self.spec.name and data.spec.fingerprint != self.spec.fingerprint:
            warn(
                f"This copy of {self.spec.name} differs from the one that the run was trained on, "
                "so its validation split may hold examples that the run has seen."
            )
        return data

    def load_new_data(self, offline: bool) -> tuple[str, str, Split]:
        """The name of the data, and which part of it to score: its test split, or else all."""
        name = sources.canonical(str(self.config.data.dataset))
        if self.tokenizer or not os.path.isabs(name):
            data = self.load_data(offline)
            return data.spec.name, "test", data.test
        source = sources.read(name, self.config.data, offline, None, self.spec)
        unseen = source.features.unseen(self.spec.columns) if source.features else ()
        for caution in (*source.notes, *source.cautions, *unseen):
            warn(caution)
        held_out = source.validation if source.test is None else source.test
        if held_out is None and source.name == self.spec.name:
            warn(
                f"The run was trained on a {source.name}. If this is that one, most of these "
                "examples are not new to it; --split=test scores those that are."
            )
        rows = fitting.as_taken(source.train if held_out is None else held_out, source, self.spec)
        return source.name, "all" if held_out is None else "test", rows


def load(origin: Origin, config: Config) -> Trained:
    """The model is built from settings and given its weights, so no stored file names any code."""
    return _run(origin, config) if isinstance(origin, RunFolder) else _checkpoint(origin, config)


def spec_of(folder: RunFolder) -> DataSpec:
    if (spec := folder.spec()) is None:
        raise InputError(f"{folder.path} has no data.json, so its run never started.")
    return spec


def _run(folder: RunFolder, config: Config) -> Trained:
    spec = spec_of(folder)
    core = builder.build_core(config.model, spec)
    try:
        if folder.model.exists():
            whole.model(core, config, spec).load_weights(folder.model)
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
    return Trained(core, config, spec, tokenizers.of_run(folder, spec) if spec.tokens else None)


def _checkpoint(checkpoint: Repository, config: Config) -> Trained:
    architecture, tokenizer = architectures.read(checkpoint), None
    facts: dict[str, object]
    if architecture.kind == "gpt2":
        if (path := checkpoint.file("tokenizer.json")) is None:
            raise InputError(f"{checkpoint.name} has no tokenizer.json.")
        tokenizer = tokenizers.Subwords.read(path, architecture.classes)
        facts = {
            "input_shape": (config.model.context,),
            "input_dtype": "int32",
            "classes": tokenizer.vocabulary,
            "tokens": tokenizer.kind,
            "separator": tokenizer.separator,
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
    checks.check_weights_fit(cost.measure(config.model, spec))
    core = builder.build_core(config.model, spec)
    if tokenizer:
        weights.fill_gpt2(core, checkpoint)
    else:
        weights.fill_timm_mixer(core, checkpoint, with_head=True)
    return Trained(core, config, spec, tokenizer)
