"""Wall time from the command to its answer, against a plain PyTorch script.

    make race [ARGS="--races=study --rounds=3"]

accuracy: each side makes whole runs on Fashion-MNIST, ever longer, until one reaches 89% on the
test split, and that run's time counts. The lab keeps its preset's learning rate. The script gets
the one that is best on validation.

study: the lab compares two blocks in a small Llama, with a search and five seeds. The script then
runs the same trials one after another. Every round starts with nothing compiled.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from speed import PEERS, ROOT, TORCH, TUNED, Job, environment, precisions_for, shared_jobs

sys.path.insert(0, str(ROOT))

from ffn_lab.config import settings
from ffn_lab.store.folders import StudyFolder

EPOCHS = (1, 1.5, 2, 3, 4, 5, 6, 8, 12)
RATES = (0.0006, 0.00125, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08)
BACKBONE = {"model.name": "llama", "model.width": 48, "model.depth": 2}
BACKBONE |= {"train.steps": 1000, "train.optimizer": "adamw"}


def timed(command: list[str | Path], more: dict[str, str]) -> tuple[Any, float]:
    with tempfile.TemporaryDirectory() as cache:
        began = time.perf_counter()
        ended = subprocess.run(
            command, capture_output=True, text=True, env=environment(cache, more)
        )
        seconds = time.perf_counter() - began
    if ended.returncode:
        sys.exit(ended.stderr)
    return json.loads(ended.stdout), seconds


def with_lab(*words: str) -> tuple[Job, float]:
    return timed([sys.executable, ROOT / "run.py", *words, "--json"], {})


def with_script(jobs: list[Job], torch: str) -> tuple[list[Job], float]:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "jobs.json")).write_text(json.dumps(jobs))
        more = TUNED | {"TORCHINDUCTOR_CACHE_DIR": folder}
        results, seconds = timed([torch, PEERS / "torch_script.py", path], more)
    if [own["params"] for own in results] != [own["params"] for own in jobs]:
        sys.exit("The script's models do not have the lab's numbers of parameters.")
    return results, seconds


def best_rate(score: Callable[[float], float]) -> float:
    """Climb from the middle of `RATES` until both neighbours are worse."""
    place = len(RATES) // 2
    while True:
        best = max(RATES[max(place - 1, 0) : place + 2], key=score)
        if best == RATES[place]:
            return best
        place = RATES.index(best)


def to_accuracy(options: argparse.Namespace, folder: str) -> None:
    case = {"model.name": "mixer", "data.dataset": "fashion_mnist"}
    job = shared_jobs({"mixer": case}, folder)["mixer"]
    config = job["config"]

    def shown(name: str, result: Job, seconds: float) -> Job:
        scores = {split: result[split]["accuracy"] for split in ("validation", "test")}
        print(f"| {name} | {scores['validation']:.2%} | {scores['test']:.2%} | {seconds:.0f} |")
        sys.stdout.flush()
        return scores | {"seconds": seconds}

    def lab(epochs: float) -> Job:
        flags = ["--model=mixer", "--dataset=fashion_mnist", f"--epochs={epochs}"]
        return shown(f"lab, {epochs:g} epochs", *with_lab(*flags, f"--workdir={folder}/{epochs}"))

    @cache
    def script(epochs: float, rate: float) -> Job:
        steps = math.ceil(epochs * job["epoch"] / config["train.batch_size"])
        own = config | {"train.steps": steps, "train.learning_rate": rate}
        (result,), seconds = with_script([job | {"config": own}], options.torch)
        return shown(f"PyTorch, {epochs:g} epochs at {rate:g}", result, seconds)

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


def to_verdict(options: argparse.Namespace, folder: str) -> None:
    base = BACKBONE | ({"data.dataset": str(Path(options.text).resolve())} if options.text else {})
    job = shared_jobs({"text": base}, folder)["text"]
    study = {"base": base, "grid": {"model.block": ["ffn", "swiglu"]}, "seeds": 5}
    (path := Path(folder, "race.yaml")).write_text(json.dumps(study))
    peers = {
        f"PyTorch {mode}{suffix}": {"compile": mode == "compile", "precision": precision}
        for suffix, precision in precisions_for(job).items()
        for mode in ("eager", "compile")
    }
    ratios = []
    print("| side | trials | mean test loss | seconds |\n|---|---|---|---|")

    def shown(name: str, results: list[Job], seconds: float) -> float:
        loss = statistics.mean(own["test"]["loss"] for own in results if own.get("test"))
        print(f"| {name} | {len(results)} | {loss:.3f} | {seconds:.0f} |", flush=True)
        return seconds

    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as alone:  # No study lies beside it to reuse.
            _, seconds = with_lab("ablate", str(path), f"--workdir={alone}/study")
            stored = StudyFolder.existing(f"{alone}/study")
            outcomes = {name: own.as_json() for name, own in stored.outcomes().items()}
            trials = [
                job
                | {
                    "config": settings.as_settings(stored.trial(name).config()),
                    "params": own["params"],
                }
                for name, own in outcomes.items()
            ]
        ours = shown("lab", list(outcomes.values()), seconds)
        theirs = {
            name: shown(name, *with_script([trial | own for trial in trials], options.torch))
            for name, own in peers.items()
        }
        fastest = min(theirs, key=theirs.__getitem__)
        peers = {fastest: peers[fastest]}  # The first round settles which one that is.
        ratios.append(ours / theirs[fastest])
    print(
        f"\nThe lab took {statistics.median(ratios):.2f} of the time of {fastest} "
        f"({min(ratios):.2f} to {max(ratios):.2f})."
    )


def main() -> None:
    races = {"accuracy": to_accuracy, "study": to_verdict}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--races", default=",".join(races))
    parser.add_argument("--line", type=float, default=0.89, help="the accuracy to reach")
    parser.add_argument("--search_epochs", type=float, default=2, help="of the script's search")
    parser.add_argument("--rounds", type=int, default=3, help="of the study")
    parser.add_argument("--text", help="the study's file, by default Tiny Shakespeare")
    parser.add_argument("--torch", default=str(TORCH), help="a Python that has PyTorch")
    options = parser.parse_args()
    if unknown := set(options.races.split(",")) - set(races):
        parser.error(f"there is no race {min(unknown)}")
    for name in options.races.split(","):
        with tempfile.TemporaryDirectory() as folder:
            races[name](options, folder)


if __name__ == "__main__":
    main()
