"""What the `modern` backbone gains on `llama`, and how much its comparisons vary by chance.

    python benchmarks/backbone.py TEXT FOLDER [noise gain embedding preset]

The studies stay in FOLDER, and a second run reuses their trials. See docs/models.md.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from ffn_lab import api
from ffn_lab.config import precedence

SEEDS, FIRST_SEED = 8, 500  # None of them had a part in choosing the recipe.
Arms = dict[tuple[str, str], dict[str, Any]]  # By the size and the block.


def board(
    options: argparse.Namespace, blocks: list[str], sizes: str, changes: dict[str, object]
) -> Arms:
    settings = {"data.dataset": options.text, "seed": FIRST_SEED} | changes
    workdir = tempfile.mkdtemp(dir=options.folder)
    found = api.leaderboard(blocks, settings, sizes=sizes, seeds=SEEDS, workdir=workdir)
    return {(arm["rung"]["size"], arm["rung"]["line"]): arm for arm in found["arms"]}


def gaps(arms: Arms, size: str, block: str) -> np.ndarray:
    """For each seed, with each block at its best learning rate, as a verdict reads them."""
    return np.subtract(arms[size, block]["values"], arms[size, "gelu"]["values"])


def noise(options: argparse.Namespace) -> list[str]:
    arms = board(options, ["swiglu", "relu2"], "23k,52k,105k", {})
    lines, read, single = [], [], []
    for size, block in (key for key in arms if key[1] != "gelu"):
        ours, gelu = ([t["value"] for t in arms[size, b]["trials"]] for b in (block, "gelu"))
        read.append((found := gaps(arms, size, block)).std(ddof=1))
        single.append(np.subtract(ours, gelu).std(ddof=1))
        lines.append(
            f"{block} minus GELU at {size}: {found.mean():+.4f}, with a standard deviation of "
            f"{read[-1]:.4f}, or {single[-1]:.4f} for single runs"
        )
    read_rms, single_rms = np.sqrt(np.mean(np.square([read, single]), 1))
    return [*lines, f"Root mean square: {read_rms:.4f}, or {single_rms:.4f} for single runs"]


def gain(options: argparse.Namespace) -> list[str]:
    lines = []
    for model in ("llama", "modern"):
        arms = board(options, ["swiglu"], "52k", {"model.name": model})
        gelu, gap = arms["52k", "gelu"]["mean"], gaps(arms, "52k", "swiglu").mean()
        lines.append(f"{model} at 52k: GELU has {gelu:.4f}, and SwiGLU {gap:+.4f}")
    return lines


def embedding(options: argparse.Namespace) -> list[str]:
    usual: dict[str, Any] = precedence.preset("modern")
    keys = ("model.embedding_deviation", "train.embedding_rate")
    cases = [{}, *({key: factor * usual[key]} for key in keys for factor in (0.5, 2))]
    found = [gaps(board(options, ["swiglu"], "52k", case), "52k", "swiglu") for case in cases]
    return [
        f"SwiGLU minus GELU at 52k, with {case or 'no change'}: {gap.mean():+.4f}"
        for case, gap in zip(cases, found, strict=True)
    ]


def preset(options: argparse.Namespace) -> list[str]:
    lines = []
    for model in ("llama", "modern"):
        runs = [
            api.train(
                model,
                {"data.dataset": options.text, "seed": seed},
                workdir=tempfile.mkdtemp(dir=options.folder),
            )
            for seed in range(3)
        ]
        for split in ("validation", "test"):
            losses = [run[split]["loss"] for run in runs]
            each = ", ".join(f"{loss:.4f}" for loss in losses)
            lines.append(f"{model} on {split}: {statistics.fmean(losses):.4f} ({each})")
    return lines


def main() -> None:
    parts = {part.__name__: part for part in (noise, gain, embedding, preset)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {min(unknown)}")
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in options.parts or parts:
        print("\n".join(["", *parts[name](options), ""]), flush=True)


if __name__ == "__main__":
    main()
