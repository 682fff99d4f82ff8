"""When a study looks at its results, and how much of its 5% each look may spend."""

from collections.abc import Sequence
from typing import Literal

from ffn_lab.errors import InputError
from ffn_lab.records.study import Look

ALPHA = 0.05
KEPT_BACK = 0.2  # Each request for seeds leaves this share of what is left for later requests.
FIRST_ROUND, DEFAULT_MAX_SEEDS = 4, 16

Seeds = int | Literal["auto"]


def extended(
    looks: Sequence[Look], seeds: Seeds, max_seeds: int | None, folds: int | None
) -> list[Look]:
    """The looks so far, and those that a request for seeds adds. Asking again adds none."""
    if seeds == "auto":
        if folds:
            raise InputError(
                "--seeds=auto does not apply to --folds, where the rows and not the seeds are the "
                "limit. Leave one of them out."
            )
        counts = _rounds(
            max((look.seeds for look in looks), default=0), max_seeds or DEFAULT_MAX_SEEDS
        )
    else:
        fixed = max((look.seeds for look in looks if not look.is_auto), default=0)
        if seeds < fixed:
            raise InputError(
                f"The study has {fixed} seeds, and none is ever dropped. "
                "--seeds can only raise that."
            )
        counts = [seeds] * (seeds > fixed)
    spendable = (1 - KEPT_BACK) * unspent(looks)
    # One seed gives no verdict, so it costs nothing.
    return [
        *looks,
        *(
            Look(
                seeds=n,
                alpha=spendable / len(counts) * bool(folds or n > 1),
                is_auto=seeds == "auto",
            )
            for n in counts
        ),
    ]


def unspent(looks: Sequence[Look]) -> float:
    """A study of format 1 spent all of its 5% at once, and goes on as if it had kept a share."""
    left = ALPHA
    for look in looks:
        left -= min(look.alpha, (1 - KEPT_BACK) * left)
    return left


def _rounds(seeds: int, most: int) -> list[int]:
    """4, 7, 10, 13, 17, 22 and so on, up to `most`."""
    counts: list[int] = []
    while seeds < most:
        seeds = min(most, max(FIRST_ROUND, seeds + max(3, seeds // 3)))
        counts.append(seeds)
    return counts
