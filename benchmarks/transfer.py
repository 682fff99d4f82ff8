"""Whether the best learning rate stays in place as the width grows eightfold. See docs/mup.md.

    python benchmarks/transfer.py TEXT [--workdir=runs/transfer]

It is one study, whose arms search a grid in steps of two. Its figure goes into the study's folder.
"""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from ffn_lab import api
from ffn_lab.report import figures

WIDTHS = (24, 48, 96, 192)
CASES = [(optimizer, kind) for optimizer in ("adamw", "muon") for kind in ("standard", "mup")]
STUDY = f"""
model: llama
seeds: 1
margin: 1  # So wide that the search never leaves its grid for a value in between.
tune: {{learning_rates: [0.004, 0.008, 0.016, 0.032]}}
base:
  model: {{depth: 2, heads: 2, context: 32, base_width: {WIDTHS[0]}}}
  train: {{steps: 300, batch_size: 16, evaluate_every: 300}}
  probes.enabled: false
grid:
  train.optimizer: [adamw, muon]
  model.parametrization: [standard, mup]
  model.width: {list(WIDTHS)}
"""


@figures.style()
def draw(arms: list[dict]) -> bytes:
    figure, panels = figures.panels(1, len(CASES), 10.5, 3.2, sharey=True, sharex=True)
    for index, arm in enumerate(arms):
        case, width = divmod(index, len(WIDTHS))
        losses = {trial["learning_rate"]: trial["value"] for trial in arm["search"]}
        axes, best = panels[case], arm["learning_rate"]
        axes.plot(losses.keys(), figures.numbers([*losses.values()]), **figures.line(width), ms=3)
        axes.plot(best, losses[best], "o", ms=10, fillstyle="none", color=figures.colour(width))
        axes.set(title=", ".join(CASES[case]).replace("mup", "µP"), xlabel="learning rate")
    figures.log_axis(panels[0].xaxis)
    panels[0].set_ylabel("validation loss")
    figures.legend(figure, [f"width {width}" for width in WIDTHS])
    return figures.png(figure)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--workdir")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (study := Path(folder, "transfer.yaml")).write_text(STUDY)
        results = api.ablate(study, {"data.dataset": options.text}, workdir=options.workdir)
    Path(results["workdir"], "figures", "transfer.png").write_bytes(draw(results["arms"]))
    print(f"\nThe best learning rate at the widths {', '.join(map(str, WIDTHS))}:")
    for at, case in enumerate(CASES):
        arms = results["arms"][at * len(WIDTHS) :][: len(WIDTHS)]
        print(*case, *(f"{arm['learning_rate']:g}" for arm in arms))


if __name__ == "__main__":
    main()
