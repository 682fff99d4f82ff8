"""Finds a trained model and its settings, before TensorFlow is loaded."""

from ffn_lab.config import Config, given, precedence, settings
from ffn_lab.config.given import Changes, PathLike, Plugins
from ffn_lab.config.model import MAX_CONTEXT
from ffn_lab.errors import InputError
from ffn_lab.pretrained import architectures
from ffn_lab.pretrained.repository import Repository
from ffn_lab.store.folders import RunFolder
from ffn_lab.store.given import gather


def open_model(
    name: PathLike,
    changes: Changes,
    plugins: Plugins,
    *,
    needs_data: bool = False,
    also_free: tuple[str, ...] = (),
) -> tuple[RunFolder | Repository, Config]:
    """A trained model and its settings, with the changes that leave its weights' meaning alone."""
    asked = gather(changes)
    if not architectures.is_checkpoint(str(name)):
        folder = RunFolder.existing(name)
        check_is_network(stored := folder.config())
        return folder, given.reopened_config(stored, asked, plugins, also_free)
    if needs_data and "data.dataset" not in asked:
        raise InputError(f"{name} comes with no data. Add --dataset.")
    repository = Repository(str(name))
    architecture = architectures.read(repository)
    recipe = precedence.recipe(precedence.kind_given(architecture.settings))
    usual: settings.Settings = {"train.batch_size": 8}
    if architecture.longest and not needs_data:  # A corpus is cut into short windows, for speed.
        usual["model.context"] = min(architecture.longest, MAX_CONTEXT)
    config = settings.validate(recipe | architecture.settings | usual)
    return repository, given.reopened_config(config, asked, plugins, (*also_free, "model.context"))


def check_is_network(config: Config) -> None:
    if config.model.is_trees:
        raise InputError(
            "Trees are not a Keras model, and are not saved, since loading them would run code. "
            "They only train and take part in studies."
        )
