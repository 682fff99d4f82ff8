"""Writes the lab's splits as arrays, and prints each case's full settings for the other peers."""

import json
import sys

import numpy as np

from ffn_lab.backend import startup
from ffn_lab.config import precedence, settings


def main() -> None:
    folder, cases = sys.argv[1], json.loads(sys.argv[2])
    startup.load_tensorflow()
    from ffn_lab.config import RuntimeConfig
    from ffn_lab.runs import train
    from ffn_lab.runs.session import Session
    from ffn_lab.training import cluster

    session = Session(cluster.start(RuntimeConfig()))
    jobs = {}
    for name, given in cases.items():
        run = train.prepare(session, precedence.resolve(given))
        arrays, path = {}, f"{folder}/{name}.npz"
        for part in ("train", "validation", "test"):
            split = getattr(run.data, part)
            # A text's windows overlap. Those that are written cover it about once.
            rows = np.arange(0, len(split), len(split) // run.data.epoch if part == "train" else 1)
            arrays |= {f"x_{part}": split.take(rows), f"y_{part}": split.labels_at(rows)}
        np.savez(path, **arrays)
        jobs[name] = run.size().as_json() | {
            "data": path,
            "epoch": run.data.epoch,
            # A job goes on a command line, which a vocabulary's tokens would not fit.
            "spec": run.data.spec.model_dump(mode="json", exclude={"classes"}),
            "classes": len(run.data.spec.classes),
            "config": settings.as_settings(run.config),
            "gpus": session.cluster.replicas if session.cluster.kind == "GPU" else 0,
            "peak_flops": session.cluster.devices.peak_flops,
            "device": session.cluster.devices.name,
        }
    print(json.dumps(jobs))


if __name__ == "__main__":
    main()
