"""What runs in one process share: the devices, a data set and a compiled model."""

from dataclasses import dataclass, replace

import keras

from ffn_lab import settings
from ffn_lab.config import Config
from ffn_lab.data import sources
from ffn_lab.data.rows import Dataset, Readers
from ffn_lab.errors import InputError, LabError, first_line
from ffn_lab.layers import registry
from ffn_lab.models import builder, cost
from ffn_lab.training import batches
from ffn_lab.training.cluster import Cluster
from ffn_lab.training.trainer import Trainer
from ffn_lab.workflows import prepare, saved

# Settings that are values to the compiled step, or that it never sees.
_NOT_COMPILED = ("seed", "train.learning_rate", "train.weight_decay", "probes.")


@dataclass(frozen=True)
class Prepared:
    """A run that has passed every check."""

    config: Config
    data: Dataset
    cost: cost.Cost


class Session:
    """The devices, with the last data set and compiled model, which the next run may share."""

    def __init__(self, cluster: Cluster, offline: bool = False) -> None:
        self.cluster = cluster
        self._offline = offline
        self._data: tuple[object, Dataset, str] | None = None
        self._trainer: tuple[object, Trainer] | None = None

    def dataset(self, config: Config) -> tuple[Dataset, str]:
        """The data, and the value of `data.dataset` that names it."""
        context = config.model.context
        if self._data is None or self._data[0] != (config.data, context):
            self._data = None
            readers = Readers(self.cluster.worker, self.cluster.workers, self.cluster.total)
            loaded = sources.load(
                config.data, offline=self._offline, readers=readers, context=context
            )
            self._data = (config.data, context), *loaded
        return self._data[1:]

    def first_model(self, run: Prepared) -> keras.Model:
        """A model newly built under the run's seed, since Keras cannot initialise one again."""
        core = builder.build_core(run.config.model, run.data.spec, seed=run.config.seed)
        if origin := run.config.model.init_from:
            saved.initialise(core, origin, run.data.spec, self._offline)
        return core

    def prepare(self, config: Config) -> Prepared:
        data, name = self.dataset(config)
        if origin := config.model.init_from:
            data = replace(data, spec=saved.input_statistics(origin, data.spec, self._offline))
        config = prepare.resolve(config, data, name)
        if config.model.is_trees:
            prepare.check_trees(data, self.cluster)
            return Prepared(config, data, cost.Cost(data.spec.input_shape, ()))
        measured = cost.measure(config.model, data.spec)
        prepare.check_memory(config, measured, self.cluster)
        prepare.check_causal(config, data)
        return Prepared(config, data, measured)

    def trainer(self, run: Prepared) -> Trainer:
        """A trainer that has taken a trial step: it is compiled, and the model fits and runs."""
        key = {
            k: v
            for k, v in settings.as_settings(run.config).items()
            if not k.startswith(_NOT_COMPILED)
        }
        if self._trainer is None or self._trainer[0] != key:
            self._trainer = None
            trainer = Trainer(run.config, run.data.spec, self.cluster)
            feed = batches.training_batches(run.data.train, run.config, self.cluster, [range(1)])
            try:
                with self.cluster.explaining_failures():
                    trainer.train(*next(feed), decay=0.0)
            except Exception as error:
                if run.config.model.block in registry.BUILT_IN or isinstance(error, LabError):
                    raise
                raise InputError(
                    f"The block {run.config.model.block} fails in a compiled training step: "
                    f"{first_line(error)}."
                ) from error
            self._trainer = key, trainer
        return self._trainer[1]
