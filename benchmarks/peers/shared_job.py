"""Writes the lab's splits as arrays, and prints each case's full settings for the other peers."""

import json
import sys

import numpy as np

from ffn_lab.config import precedence, settings
from ffn_lab.system import startup


def main() -> None:
    path, cases = sys.argv[1], json.loads(sys.argv[2])
    startup.load_tensorflow()
    from ffn_lab.config import RuntimeConfig
    from ffn_lab.training import cluster
    from ffn_lab.workflows import train
    from ffn_lab.workflows.session import Session

    session = Session(cluster.start(RuntimeConfig()))
    runs = {
        name: train.prepare(session, precedence.resolve(given)) for name, given in cases.items()
    }
    data = next(iter(runs.values())).data
    splits = {"train": data.train, "val": data.validation, "test": data.test}
    arrays = {f"x_{name}": split.take(np.arange(len(split))) for name, split in splits.items()}
    np.savez(path, **arrays, **{f"y_{name}": split.labels for name, split in splits.items()})
    shared = {"data": path, "spec": data.spec.model_dump(mode="json")}
    shared["gpus"] = session.cluster.replicas if session.cluster.kind == "GPU" else 0
    shared["device"] = session.cluster.devices.name
    jobs = {
        name: shared | run.size().as_json() | {"config": settings.as_settings(run.config)}
        for name, run in runs.items()
    }
    print(json.dumps(jobs))


if __name__ == "__main__":
    main()
