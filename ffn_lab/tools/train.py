"""One run of any kind of model, from its settings to its folder."""

from collections.abc import Callable
from typing import Protocol

from ffn_lab.config import Config, ModelConfig
from ffn_lab.data import overview
from ffn_lab.data.dataset import Dataset
from ffn_lab.models.builder import plugins_named
from ffn_lab.store.folders import RunFolder
from ffn_lab.store.run import Size, Summary
from ffn_lab.store.study import Timing
from ffn_lab.system.console import say, warn
from ffn_lab.tools import resolve
from ffn_lab.tools.network import Network
from ffn_lab.tools.session import Session
from ffn_lab.training import cluster


class Run(Protocol):
    """A run that has passed every check: of a network, or of a baseline."""

    @property
    def config(self) -> Config: ...

    @property
    def data(self) -> Dataset: ...

    def size(self) -> Size: ...

    def ignored(self) -> list[str]:
        """The settings of a block that this one does not read."""

    def introduction(self) -> str: ...

    def timing(self, flops_a_second: float) -> Timing: ...

    def execute(
        self,
        folder: RunFolder,
        *,
        resume: bool,
        profile: bool = False,
        on_progress: Callable[[int], None] | None = None,
    ) -> Summary: ...


def prepare(session: Session, config: Config, begun: RunFolder | None = None) -> Run:
    data, name = session.dataset(config, begun)
    config = resolve.with_data(config, data, name, session.cluster.devices.precision)
    if config.model.is_trees:
        from ffn_lab.tools.trees import Trees  # scikit-learn takes a second to import.

        return Trees(config, data, session.cluster)
    return Network.checked(session, config, data)


def train(config: Config, folder: RunFolder, *, resume: bool, profile: bool) -> Summary:
    session = Session(cluster.start(config.runtime))
    say(f"Devices: {session.cluster}")
    with session.cluster.explaining_failures():
        run = prepare(session, config, folder if resume else None)
        say("\n".join(overview.lines(run.data)))
        for caution in run.data.cautions:
            warn(caution)
        for key in run.ignored():
            name = key.removeprefix("model.")  # That of the activation came with the first checks.
            if name != "activation" and getattr(config.model, name) != getattr(ModelConfig(), name):
                warn(f"{key} has no effect inside the {plugins_named(config.model)}.")
        say(run.introduction())
        return run.execute(folder, resume=resume, profile=profile)
