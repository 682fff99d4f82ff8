"""Stores the fingerprints of a run's plug-ins, and refuses a run whose plug-ins have changed."""

from collections.abc import Callable

import keras

from ffn_lab.config import Config
from ffn_lab.errors import InputError
from ffn_lab.models import builder
from ffn_lab.plugins import fingerprints
from ffn_lab.store.folders import RunFolder
from ffn_lab.store.run import Fingerprints
from ffn_lab.store.spec import DataSpec
from ffn_lab.system import source
from ffn_lab.system.console import warn
from ffn_lab.system.names import CATALOGUE, REGISTERED


def store_graph(folder: RunFolder, core: keras.Model, config: Config, spec: DataSpec) -> None:
    """As a run begins. A study holds its trials to the graphs in its plan instead."""
    if config.model.plugin_parts and not folder.stamp():
        graph = fingerprints.graph(builder.Built(core), config.model, spec)
        folder.write_fingerprints(Fingerprints(graph=graph, code=source.of_training()))


def store_outputs(folder: RunFolder, core: keras.Model, config: Config, spec: DataSpec) -> None:
    """Beside its model.keras."""
    if config.model.plugin_parts:
        outputs = {"outputs": fingerprints.outputs(core, spec)}
        folder.write_fingerprints(folder.fingerprints().model_copy(update=outputs))


def check_opened(
    folder: RunFolder, core: keras.Model, spec: DataSpec, by_scores: Callable[[], bool | None]
) -> None:
    """`core` has the run's weights. `by_scores` is for a finished run that stored no outputs."""
    if not folder.config().model.plugin_parts:
        return
    if not folder.model.exists():
        return check_resumed(folder, core)
    if not (stored := folder.fingerprints().outputs):
        return _judge(folder, by_scores())
    found = fingerprints.outputs(core, spec)
    if not fingerprints.agree(stored, found):
        is_random = not fingerprints.agree(found, fingerprints.outputs(core, spec))
        _judge(folder, None if is_random else False)


def check_resumed(folder: RunFolder, core: keras.Model) -> None:
    """`core` was built with the run's seed."""
    model, spec, stored = folder.config().model, folder.spec(), folder.fingerprints()
    if not (model.plugin_parts and spec):
        return
    if not stored.graph or stored.graph != fingerprints.graph(builder.Built(core), model, spec):
        _judge(folder, False if stored.code == source.of_training() else None)


def _judge(folder: RunFolder, is_same: bool | None) -> None:
    """Where nothing can tell, the files' own hashes decide."""
    config = folder.config()
    named, edited = builder.plugins_named(config.model), fingerprints.edited(config)
    if is_same is None and edited:
        raise InputError(
            f"The plug-in {edited[0]} has changed since {folder.path} was trained, and nothing "
            "that the run stored can show that it still computes the same. Restore the file."
        )
    if is_same is None:
        warn(
            f"Nothing that {folder.path} stored can be compared with the {named} here. So the lab "
            "cannot tell if a module or a file that it reads has changed."
        )
    elif not is_same:
        raise InputError(
            f"The {named} no longer computes what it did when {folder.path} was trained. Restore "
            "its file and any module, file or environment variable that it reads, or train again."
            + namesake_advice(config)
        )


def check_same_constants(origin: object, config: Config, draws: Callable[[], bool]) -> None:
    """For a new run that takes over the weights of another. `draws` is `draws_constants`."""
    if not (config.model.plugin_parts and isinstance(origin, RunFolder)):
        return
    if (seed := origin.config().seed) != config.seed and draws():
        raise InputError(
            f"The {builder.plugins_named(config.model)} draws constants from the seed, and the "
            f"weights of {origin.path} fit only those of its own. Use --seed={seed}."
        )


def namesake_advice(config: Config) -> str:
    """To follow a refusal, where a user's block and a published one may have changed places."""
    for name in config.model.all_blocks:
        if name in CATALOGUE and name in REGISTERED["block"]:
            return f" If the run used the catalogue's {name}, leave out the plug-in of that name."
        if name in CATALOGUE:
            return f" If the run used a {name} of your own, give it with --plugin=FILE."
    return ""
