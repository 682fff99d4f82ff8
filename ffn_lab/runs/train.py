"""One run of any kind of model, from its settings to its folder."""

from ffn_lab.config import Config, ModelConfig
from ffn_lab.data import overview
from ffn_lab.models.builder import plugins_named
from ffn_lab.plugins import checks
from ffn_lab.runs import resolve
from ffn_lab.runs.network import Network
from ffn_lab.runs.session import Session
from ffn_lab.runs.trees import Trees
from ffn_lab.store.folders import RunFolder
from ffn_lab.store.run import Summary
from ffn_lab.system.console import say, warn
from ffn_lab.training import cluster

Run = Network | Trees  # One that suits its data and this machine.


def prepare(session: Session, config: Config, begun: RunFolder | None = None) -> Run:
    data, name = session.dataset(config, begun)
    config = resolve.with_data(config, data, name, session.cluster.devices.precision)
    if config.model.is_trees:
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
        for key in run.ignored() + checks.run(run.config, run.data.spec).unreached:
            name = key.removeprefix("model.")  # That of the activation has been warned of.
            if name != "activation" and getattr(config.model, name) != getattr(ModelConfig(), name):
                warn(f"{key} has no effect inside the {plugins_named(config.model)}.")
        say(run.introduction())
        return run.execute(folder, resume=resume, profile=profile)
