"""The commands that compare models, and those that read what they stored.

Studies bring SciPy and Matplotlib, which would delay every other command by a second. So each
function imports its own work.
"""

from collections.abc import Sequence
from typing import Any

from ffn_lab.api.declaring import Command, fields
from ffn_lab.api.options import TRAINING
from ffn_lab.config.given import Changes, PathLike
from ffn_lab.store.answers import Listing, RunReport
from ffn_lab.store.base import Json
from ffn_lab.store.results import Results
from ffn_lab.store.study import DryRun
from ffn_lab.studies.challenge import Challenge, Ranking
from ffn_lab.studies.request import COMPARE, Request

_ALL_STUDIES = (
    *("config", "seeds", "max_seeds", "dry_run", "jobs", "together", "ray", "reuse"),
    *("workdir", "plugins", "resume"),
)
_ON_A_LADDER = (
    *("quick", "why", "ladder", "hours", "sizes", "data_per_param", "model"),
    *_ALL_STUDIES,
)


@Command(
    name="challenge",
    arguments=["block"],
    setting_flags=TRAINING,
    keywords=fields(Challenge, "rivals", "robust", *_ON_A_LADDER),
    help={
        "model": "The preset to put the part in. The default is modern, or the usual preset for "
        "data that is not text.",
        "seeds": "How many seeds each block trains with. By default they are added as needed.",
        "max_seeds": "The most seeds that a block may get. The default is 11. It is 8 with "
        "--quick, and 6 on the standard ladder, where a screening adds one more round.",
    },
    examples="""
    challenge examples/star_block.py --quick
    challenge examples/torch_attention.py --robust
    challenge examples/sandwich_norm.yaml
    challenge my_block.py --ladder=standard --hours=8 --dry_run
    challenge a.py b.py geglu --rivals=swiglu,old.py
    challenge my_block.py --model=mixer --dataset=fashion_mnist
    challenge my_block.py --resume --workdir=runs/NAME
    """,
)
def challenge(
    block: PathLike | Sequence[PathLike] | None = None, settings: Changes = None, **options: Any
) -> Results | DryRun:
    """Compare your block, or another part of it, with the standard ones at several sizes.

    A block or an activation meets GELU, SwiGLU and squared ReLU. A norm meets RMS norm and layer
    norm, a token mixer attention, a residual rule the plain sum, and a YAML file of settings the
    unchanged model.

    Each part is checked first. Several are screened, and the best are confirmed on fresh seeds and
    on the test split. The results are those of `scale`, and each of their "rivals" has a "verdict"
    and a "gap" over all sizes.
    """
    return _run(Challenge(block=block, settings=settings, **options))


@Command(
    name="leaderboard",
    arguments=["block"],
    setting_flags=TRAINING,
    keywords=fields(Ranking, *(name for name in _ON_A_LADDER if name != "max_seeds")),
    help={
        "block": "The blocks to rank beside GELU, as names or Python files. The default is every "
        "built-in block, squared ReLU, the catalogue and those of the plug-ins.",
        "model": "The preset to put the blocks in. The default is modern.",
        "seeds": "How many seeds each block trains with. The default is 4.",
    },
    examples="""
    leaderboard --sizes=23k,52k
    leaderboard swiglu xielu canon my_block.py --ladder=standard --hours=24
    """,
)
def leaderboard(
    block: PathLike | Sequence[PathLike] | None = None, settings: Changes = None, **options: Any
) -> Results | DryRun:
    """Rank all blocks by their loss, with their multipliers in compute and in time.

    The results are those of `scale`, and their "leaderboard" has the ranking.
    """
    return _run(Ranking(block=block, settings=settings, **options))


@Command(
    name="compare",
    setting_flags=TRAINING,
    keywords=fields(Request, "folds", "budget", "repeat", "split", *_ALL_STUDIES),
    help={
        "models": "The presets. The default is plain, residual and mixer. On a table or on "
        "vectors, a linear model and gradient-boosted trees join them."
    },
    examples="""
    compare --dataset=digits
    compare --dataset=FILE.csv --target=COLUMN --folds=5
    compare --models=mlp,residual --budget=flops:1M --dry_run
    compare --resume --workdir=runs/NAME --seeds=10
    """,
)
def compare(
    models: str | Sequence[str] | None = None, settings: Changes = None, **options: Any
) -> Results | DryRun:
    """Compare presets at equal parameters, each at its best learning rate."""
    return _run(Request(study=COMPARE, models=models, settings=settings, **options))


@Command(
    name="ablate",
    arguments=["study"],
    setting_flags=TRAINING,
    keywords=fields(Request, "folds", "budget", "repeat", "split", "models", *_ALL_STUDIES),
    help={
        "study": "A YAML file (see docs/studies.md), or one of ladder, depth, width_vs_depth, "
        "expansion, activation, gating, norm, token_mixing, pixel_shuffle, memorization, "
        "ffn_in_transformer, attention_vs_mixer, experts, balancing, facts, smooth and parity."
    },
    examples="""
    ablate gating --dry_run
    ablate ffn_in_transformer --seeds=auto
    ablate --resume --workdir=runs/NAME
    """,
)
def ablate(
    study: PathLike | None = None, settings: Changes = None, **options: Any
) -> Results | DryRun:
    """Run a study, and write its report.

    `settings` apply to all arms. If some trials could not run, the "status" is "incomplete".
    """
    return _run(Request(study=study, settings=settings, **options))


@Command(
    name="scale",
    arguments=["study"],
    setting_flags=TRAINING,
    keywords=fields(Request, "sizes", "data_per_param", "folds", "split", *_ALL_STUDIES),
    examples="""
    scale ffn_in_transformer --sizes=params:30k,params:60k,params:120k
    scale my_study.yaml --sizes=25k,75k,225k --data_per_param=5,10,20 --dry_run
    scale --resume --workdir=runs/NAME
    """,
)
def scale(
    study: PathLike | None = None, settings: Changes = None, **options: Any
) -> Results | DryRun:
    """Run a study at several sizes, and say whether its verdicts hold as the models grow.

    By default the smallest size trains as long as the study says, and the others longer in
    proportion. The results' "rivals" give each comparison's verdicts by size, and its compute
    multiplier.
    """
    return _run(Request(name="scale", study=study, settings=settings, **options))


@Command(
    name="report",
    arguments=["folder"],
    examples="report runs/NAME --split=test",
    uses_network=False,
)
def report(folder: PathLike, *, split: str | None = None) -> Results | RunReport:
    """Write the report of a run or a study again from its files, without training."""
    from ffn_lab.studies.run import commands

    return commands.report(folder, split)


@Command(
    name="list",
    arguments=["folder"],
    help={"folder": "Where to look, at any depth."},
    examples="""
    list
    list runs/NAME               # the trials of one study
    list --output=runs.csv       # every run and every trial, for your own analysis
    """,
    uses_network=False,
)
def list_runs(folder: PathLike = "runs", *, output: PathLike | None = None) -> Listing:
    """List the runs, the studies and the studies' trials under a folder.

    Each entry of "runs" has its folder, status, arm, seed, learning rate and scores.
    """
    from ffn_lab.studies.run import listing

    return listing.run(folder, output)


def fit_scaling_law(
    params: Sequence[float],
    tokens: Sequence[float],
    losses: Sequence[float],
    predict: Sequence[tuple[float, float]] = (),
) -> Json:
    """Fit L = E + A / N^alpha + B / D^beta, and return the five, with 95% "intervals" for each.

    It needs at least 8 points, in which the parameters and the tokens do not just grow in step.

    Args:
        params: N, for each trained model.
        tokens: D, for each.
        losses: L, for each.
        predict: Pairs of N and D. Each gets an entry in "predictions", with the loss of such a run
            as its "value" and a 95% "interval", which assumes that the law holds there.
    """
    from ffn_lab.studies.decide import scaling_law

    return scaling_law.fit(params, tokens, losses, predict).as_json()


def _run(request: Request) -> Results | DryRun:
    from ffn_lab.studies.run import why

    return why.run(request)
