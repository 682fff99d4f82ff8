"""Kills a run with SIGKILL at random moments, resumes each, and compares with a run never stopped.

    python benchmarks/kill_and_resume.py [--kills=20] [--seed=0]

Every other kill waits, after its random moment, for a checkpoint to be half written.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

RUN = [sys.executable, str(Path(__file__).parent.parent / "run.py")]
FLAGS = ["--model=residual", "--dataset=digits", "--device=cpu", "--steps=600", "--batch_size=50"]
FLAGS += [
    f"--set={setting}"
    for setting in (
        *("model.width=32", "model.dropout=0.1", "model.stochastic_depth=0.1"),
        *("data.shift=1", "data.erase=0.2", "data.mixup=0.2", "train.checkpoint_every=37"),
    )
]


def outcome(folder: Path) -> tuple[dict[str, bytes], list[dict[str, object]]]:
    """Every array of the last checkpoint, and every metric but the speed."""
    with np.load(max((folder / "checkpoints").glob("step_*.npz"))) as archive:
        arrays = {name: archive[name].tobytes() for name in archive if name != "header"}
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return arrays, [json.loads(line) | {"examples_per_second": None} for line in lines]


def start(folder: Path) -> subprocess.Popen[bytes]:
    """A run that has begun to train."""
    process = subprocess.Popen([*RUN, *FLAGS, f"--workdir={folder}"], stdout=subprocess.DEVNULL)
    while process.poll() is None and not (folder / "config.yaml").exists():
        time.sleep(0.005)
    return process


def saving(folder: Path) -> bool:
    return any((folder / "checkpoints").glob(".partial-*"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    moments = random.Random(options.seed)
    with tempfile.TemporaryDirectory() as root:
        whole = start(Path(root, "whole"))
        began = time.monotonic()
        while whole.poll() is None and not Path(root, "whole", "summary.json").exists():
            time.sleep(0.005)
        seconds = time.monotonic() - began
        whole.wait()
        expected = outcome(Path(root, "whole"))
        kills = during_saves = equal = 0
        while kills < options.kills:
            folder = Path(tempfile.mkdtemp(dir=root))
            process, moment = start(folder), moments.uniform(0, seconds)
            time.sleep(moment)
            while kills % 2 and process.poll() is None and not saving(folder):
                time.sleep(0.0002)
            process.kill()
            process.wait()
            if (folder / "summary.json").exists():
                continue  # Too late: it had finished.
            mid_save = saving(folder)
            subprocess.run(
                [*RUN, "--resume", f"--workdir={folder}"], check=True, capture_output=True
            )
            same = outcome(folder) == expected
            kills, during_saves, equal = kills + 1, during_saves + mid_save, equal + same
            when = f"{moment / seconds:4.0%} in{', during a save' * mid_save}"
            print(f"kill {kills:2}: {'equal' if same else 'DIFFERENT'} ({when})", flush=True)
    print(f"{equal} of {kills} runs ended bit for bit equal; {during_saves} died during a save.")
    return int(equal < kills)


if __name__ == "__main__":
    sys.exit(main())
