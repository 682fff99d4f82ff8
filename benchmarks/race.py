"""Wall time to 89% test accuracy on Fashion-MNIST: `run.py --model=mixer` against a PyTorch script.

    make race

Each side makes whole runs, ever longer, until one crosses the line; that run's time counts. The lab
keeps its preset's learning rate. The script gets the one that is best on validation.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

from speed import PEERS, ROOT, TORCH, Job, shared_jobs

EPOCHS = (1, 1.5, 2, 3, 4, 5, 6, 8, 12)
RATES = (0.0006, 0.00125, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08)


def timed(name: str, command: list[str | Path], params: int) -> Job:
    began = time.perf_counter()
    printed = subprocess.run(command, capture_output=True, check=True).stdout
    seconds, result = time.perf_counter() - began, json.loads(printed)
    if result["params"] != params:
        sys.exit(f"{name} has {result['params']:,} parameters, not {params:,}.")
    scores = {split: result[split]["accuracy"] for split in ("validation", "test")}
    print(f"| {name} | {scores['validation']:.2%} | {scores['test']:.2%} | {seconds:.0f} |")
    sys.stdout.flush()
    return scores | {"seconds": seconds}


def best_rate(score: Callable[[float], float]) -> float:
    """Climb from the middle of `RATES` until both neighbours are worse."""
    place = len(RATES) // 2
    while True:
        best = max(RATES[max(place - 1, 0) : place + 2], key=score)
        if best == RATES[place]:
            return best
        place = RATES.index(best)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--line", type=float, default=0.89)
    parser.add_argument("--search_epochs", type=float, default=2, help="of the script's search")
    parser.add_argument("--torch", default=str(TORCH), help="a Python that has PyTorch")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        case = {"model.name": "mixer", "data.dataset": "fashion_mnist"}
        job = shared_jobs({"mixer": case}, folder)["mixer"]

        def lab(epochs: float) -> Job:
            flags = ["--model=mixer", "--dataset=fashion_mnist", f"--epochs={epochs}", "--json"]
            command = [sys.executable, ROOT / "run.py", *flags, f"--workdir={folder}/{epochs}"]
            return timed(f"lab, {epochs:g} epochs", command, job["params"])

        @cache
        def script(epochs: float, rate: float) -> Job:
            own = json.dumps(job | {"epochs": epochs, "rate": rate})
            command = [options.torch, PEERS / "torch_script.py", own]
            return timed(f"PyTorch, {epochs:g} epochs at {rate:g}", command, job["params"])

        def first_across(run: Callable[[float], Job]) -> float:
            for epochs in EPOCHS:
                if (result := run(epochs))["test"] >= options.line:
                    return float(result["seconds"])
            sys.exit(f"No run reached {options.line:.1%}.")

        print("| run | validation | test | seconds |\n|---|---|---|---|")
        ours = first_across(lab)
        rate = best_rate(lambda rate: script(options.search_epochs, rate)["validation"])
        searched = script(options.search_epochs, rate)
        # A run no longer than the search's cannot be expected to cross where that one did not.
        skipped = options.search_epochs if searched["test"] < options.line else 0
        theirs = first_across(lambda n: searched if n <= skipped else script(n, rate))
    print(f"\nThe lab took {ours:.0f} s and the script {theirs:.0f} s: {ours / theirs:.2f} of it.")


if __name__ == "__main__":
    main()
