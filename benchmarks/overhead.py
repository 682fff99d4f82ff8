"""The time that a run of 400 steps spends outside training, in turn with an earlier checkout.

    python benchmarks/overhead.py ../before

That is the whole command's wall time, less the `training_seconds` of its summary.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FLAGS = ("--model=mixer", "--dataset=fashion_mnist", "--steps=400", "--json")


def timed(checkout: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, checkout / "run.py", *FLAGS, f"--workdir={folder}/run"]
        began = time.perf_counter()
        printed = subprocess.run(command, capture_output=True, check=True).stdout
        whole = time.perf_counter() - began
    training = json.loads(printed)["training_seconds"]
    return {"whole command": whole, "training": training, "outside training": whole - training}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("before", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    # The first round only fills the caches of files and of bytecode.
    _, *rounds = [(timed(ROOT), timed(options.before)) for _ in range(1 + options.rounds)]
    print("| part | seconds | before | ratio |\n|---|---|---|---|")
    for part in rounds[0][0]:
        now, before = ([own[part] for own in side] for side in zip(*rounds, strict=True))
        ratios = [a / b for a, b in zip(now, before, strict=True)]
        print(
            f"| {part} | {statistics.median(now):.1f} | {statistics.median(before):.1f} "
            f"| {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) |"
        )


if __name__ == "__main__":
    main()
