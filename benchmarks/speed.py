"""Training speed on images and text, against Keras's `fit` and PyTorch. See docs/performance.md.

    make benchmark [ARGS="--cases=reference,deep --peers=fit"]

A case's peers are started one after another, and then timed in turn, several rounds each.
"""

import argparse
import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
PEERS = ROOT / "benchmarks" / "peers"
TORCH = ROOT / ".venv" / "peers" / "bin" / "python"

# Every peer takes AdamW, and none augments.
_RECIPE = {"data.dataset": "fashion_mnist", "data.augment": False, "train.optimizer": "adamw"}
_RECIPE |= {"runtime.replicas": 1}
_MIXER = _RECIPE | {"model.name": "mixer", "model.patch": 7, "model.patch_overlap": 0}
_MIXER |= {"model.positions": False, "model.zero_branch": False, "model.expansion": 4}
_MIXER |= {"model.width": 64, "model.token_hidden": 64, "model.depth": 4}
_TEXT = {"model.name": "llama", "train.optimizer": "adamw", "runtime.replicas": 1}
CASES = {
    "llama": _TEXT,
    "subwords": _TEXT | {"data.tokens": "bpe:4096"},
    "reference": _MIXER,
    "large": _MIXER | {"model.width": 256, "model.token_hidden": 128},
    "residual": _RECIPE | {"model.name": "residual"},
    "deep": _RECIPE | {"model.name": "residual", "model.width": 32, "model.depth": 32},
    "replicas": _MIXER | {"runtime.replicas": 2},
}
# glibc keeps what is freed, as the lab's allocator does.
TUNED = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**32)}
LAB = "lab"

Job = dict[str, Any]
Plan = tuple[str, str, Job, dict[str, str]]  # Name, script, its own job, its environment.


def environment(more: dict[str, str]) -> dict[str, str]:
    quiet = {"TF_CPP_MIN_LOG_LEVEL": "3", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
    return os.environ | quiet | {"PYTHONPATH": str(ROOT)} | more


def shared_jobs(cases: dict[str, Job], folder: str) -> dict[str, Job]:
    command = [sys.executable, PEERS / "shared_job.py", folder, json.dumps(cases)]
    printed = subprocess.run(command, env=environment({}), stdout=subprocess.PIPE, check=True)
    jobs: dict[str, Job] = json.loads(printed.stdout.splitlines()[-1])
    return {name: job | {"settings": cases[name], "folder": folder} for name, job in jobs.items()}


def precisions_for(job: Job) -> dict[str, str]:
    """Those that this machine has instructions for, by what they add to a peer's name."""
    info = Path("/proc/cpuinfo")
    has_bfloat16 = job["gpus"] or (info.exists() and "bf16" in info.read_text())
    return {"": "float32"} | ({", bfloat16": "bfloat16"} if has_bfloat16 else {})


def plans(case: str, job: Job) -> Iterator[Plan]:
    precisions = precisions_for(job)
    # PyTorch's compiler starts with an empty cache.
    caches = {"TORCHINDUCTOR_CACHE_DIR": f"{job['folder']}/inductor"}
    yield LAB, "with_lab.py", {"precision": "float32"}, {}
    for precision in ("bfloat16_matmul", "bfloat16") if len(precisions) > 1 else ():
        yield f"{LAB}, {precision}", "with_lab.py", {"precision": precision}, {}
    yield "Keras fit", "with_fit.py", {"xla": False}, {}
    yield "Keras fit, XLA", "with_fit.py", {"xla": True}, {}
    for suffix, precision in precisions.items():
        for mode in ("eager", "compile"):
            own = {"compile": mode == "compile", "precision": precision}
            yield f"PyTorch {mode}{suffix}", "with_torch.py", own, caches | TUNED
    if case in ("reference", "large"):
        for suffix, precision in precisions.items():
            own = {"precision": precision}
            yield f"products, XLA{suffix}", "products.py", own | {"library": "tensorflow"}, {}
            yield f"products, PyTorch{suffix}", "products.py", own | {"library": "torch"}, TUNED


class Peer:
    """A process that has warmed up, and waits for its turn."""

    def __init__(self, plan: Plan, job: Job, torch: str, stack: contextlib.ExitStack) -> None:
        self.name, script, own, more = plan
        self._errors = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        python = torch if "PyTorch" in self.name else sys.executable
        began = time.perf_counter()
        self._process = subprocess.Popen(
            [python, PEERS / script, json.dumps(job | own)],
            # Every peer is on the kind of device that the lab found.
            env=environment(more | ({} if job["gpus"] else {"CUDA_VISIBLE_DEVICES": ""})),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
            start_new_session=True,
        )
        stack.callback(self._end)
        params = self._read()["params"]
        self.first_step_seconds = time.perf_counter() - began
        if params not in (None, job["params"]):
            sys.exit(f"{self.name} has {params:,} parameters, and the lab {job['params']:,}.")
        self.peak_mb = self._read()["peak_mb"]
        self.rates: list[float] = []

    def time(self, seconds: float) -> None:
        time.sleep(0.25)  # The last peer's threads spin for a while after their work.
        print(seconds, file=self._process.stdin, flush=True)
        reply = self._read()
        self.rates.append(reply["rate"])
        self.peak_mb = reply["peak_mb"]

    def _read(self) -> Job:
        for line in self._process.stdout or ():
            if line.startswith("rounds: "):
                return dict(json.loads(line.removeprefix("rounds: ")))
        self._errors.seek(0)
        raise ChildProcessError(["", *self._errors.read().strip().splitlines()][-1])

    def _end(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def measure(case: str, job: Job, options: argparse.Namespace) -> list[Peer]:
    peers = []
    with contextlib.ExitStack() as stack:
        for plan in plans(case, job):
            if plan[0] == LAB or any(word in plan[0] for word in options.peers.split(",")):
                try:
                    peers.append(Peer(plan, job, options.torch, stack))
                except (ChildProcessError, FileNotFoundError) as error:
                    if plan[0] == LAB:
                        raise
                    print(f"{plan[0]} did not run: {str(error)[:200]}", flush=True)
        for _ in range(options.rounds):
            for peer in peers:
                peer.time(options.seconds)
    return peers


def show(peers: list[Peer], job: Job) -> None:
    def spread(values: list[float], form: str) -> str:
        return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"

    lab, products = peers[0], [peer for peer in peers if peer.name.startswith("products")]
    print("\n| peer | examples/s | the lab over it | first step (s) | peak memory (MB) |")
    print("|---|---|---|---|---|")
    for peer in peers:
        if peer not in products:
            ratios = [ours / theirs for ours, theirs in zip(lab.rates, peer.rates, strict=True)]
            cells = [spread(peer.rates, ",.0f"), "" if peer is lab else spread(ratios, ".2f")]
            cells += [f"{peer.first_step_seconds:.1f}", f"{peer.peak_mb:,.0f}"]
            print(f"| {peer.name} | {' | '.join(cells)} |")
    for peer in products:
        print(f"\n{peer.name}: {spread([rate / 1e9 for rate in peer.rates], ',.0f')} GFLOP/s")
    if in_float32 := [peer for peer in products if "bfloat16" not in peer.name]:
        best = max(in_float32, key=lambda peer: statistics.median(peer.rates))
        work = 3 * job["flops_per_example"]  # The backward pass has two products for each one.
        shares = [work * ours / most for ours, most in zip(lab.rates, best.rates, strict=True)]
        print(f"\nThe lab reaches {spread(shares, '.0%')} of the best float32 rate.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", default=",".join(CASES), help="of %(default)s")
    parser.add_argument("--peers", default="", help="only those with one of these words, as in a,b")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0.7, help="of one peer in one round")
    parser.add_argument("--torch", default=str(TORCH), help="a Python that has PyTorch")
    parser.add_argument("--text", default="tiny_shakespeare", help="for llama and subwords")
    options = parser.parse_args()
    if unknown := set(options.cases.split(",")) - set(CASES):
        parser.error(f"there is no case {unknown.pop()}")
    with tempfile.TemporaryDirectory() as folder:
        cases = {
            name: {"data.dataset": options.text} | CASES[name] for name in options.cases.split(",")
        }
        for case, job in shared_jobs(cases, folder).items():
            print(f"\n## {case}: {job['params']:,} parameters, on {job['device']}\n", flush=True)
            if 0 < job["gpus"] < job["settings"]["runtime.replicas"]:
                print("It needs more GPUs.")
            else:
                show(measure(case, job, options), job)


if __name__ == "__main__":
    main()
