"""The lab as a peer: its real loop, with logs and checkpoints, and without evaluation or probes."""

import json
import sys
import tempfile
from pathlib import Path

from rounds import Rounds

from ffn_lab.backend import startup
from ffn_lab.config import precedence
from ffn_lab.store.folders import RunFolder


def main() -> None:
    job = json.loads(sys.argv[1])
    endless = {"train.steps": 200_000, "train.evaluate_every": 200_000, "probes.enabled": False}
    config = precedence.resolve(job["settings"] | endless | {"train.precision": job["precision"]})
    startup.load_tensorflow()
    from ffn_lab.runs import session, train
    from ffn_lab.training import cluster

    running = session.Session(cluster.start(config.runtime))
    run = train.prepare(running, config)
    rounds, done = Rounds(run.size().params), 0

    def on_progress(step: int) -> None:
        nonlocal done
        rounds.tick((step - done) * config.train.batch_size)
        done = step

    folder = RunFolder(Path(tempfile.mkdtemp(dir=job["folder"])))
    run.execute(folder, resume=False, on_progress=on_progress)


if __name__ == "__main__":
    main()
