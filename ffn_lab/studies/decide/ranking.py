"""A leaderboard: each block's loss as a mean over the sizes, and which blocks cannot be told apart.

docs/blocks.md has the method.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from ffn_lab.store.results import Leaderboard, Quantity, Rival, Standing, TaskResult
from ffn_lab.store.run import SplitName
from ffn_lab.studies.decide import rounds, stats
from ffn_lab.studies.decide.state import StudyState
from ffn_lab.studies.decide.stats import Reading, Spread

_Sizes = list[tuple[Reading, ...]]  # A block's seeds at each size.
# As in a single round of verdicts, since the lowest of several noisy means flatters a block.
_ALPHA = rounds.MOST_FOR_A_ROUND * rounds.ALPHA


def of(
    state: StudyState,
    split: SplitName,
    rivals: Sequence[Rival],
    devices: list[str],
    tasks: Sequence[TaskResult] = (),
) -> Leaderboard:
    seeds = min(arm.seeds for arm in state.arms)
    lines = {name: arms for (name, _), arms in state.lines.items()}
    found = {
        name: [arm.readings(seeds, split) or (None,) for arm in arms]
        for name, arms in lines.items()
    }
    whole = {
        name: [tuple(filter(None, readings)) for readings in sizes]
        for name, sizes in found.items()
        if seeds > 1 and all(None not in readings for readings in sizes)
    }
    ahead = _clearly_ahead(whole, seeds)
    baseline, against = next(iter(lines)), {rival.challenger: rival for rival in rivals}

    def standing(name: str) -> Standing:
        better = {other for other in whole if (other, name) in ahead}
        worse = {other for other in whole if (name, other) in ahead}
        is_ranked, rival = name in whole, against.get(name)
        has_gap = is_ranked and baseline in whole and name != baseline
        return Standing(
            name=name,
            losses=[
                None if None in at else float(np.mean([r.value for r in at if r]))
                for at in found[name]
            ],
            params=[arm.arm.params for arm in lines[name]],
            loss=_quantity(_mean(whole[name])) if is_ranked else None,
            gap=_quantity(_mean(whole[name], whole[baseline])) if has_gap else None,
            ranks=(1 + len(better), len(whole) - len(worse)) if is_ranked else None,
            tied_with=[b for b in whole if is_ranked and b not in {name, *better, *worse}],
            compute_multiplier=rival.compute_multiplier if rival else None,
            withheld=rival.withheld if rival else None,
            time_multiplier=rival.time_multiplier if rival else None,
            time_withheld=rival.time_withheld if rival else None,
            tasks={t.task: b.figure for t in tasks for b in t.blocks if b.name == name} or None,
        )

    first = [arm.arm for arm in lines[baseline]]
    return Leaderboard(
        dataset=state.plan.dataset,
        tokens=first[0].config.data.tokens if first[0].config.model.window else "",
        sizes=[arm.rung.size for arm in first if arm.rung],
        training_data=[arm.training_data for arm in first],
        seeds=seeds,
        baseline=baseline,
        devices=devices,
        blocks=sorted(map(standing, lines), key=lambda b: b.loss.value if b.loss else math.inf),
    )


def _clearly_ahead(blocks: dict[str, _Sizes], seeds: int) -> set[tuple[str, str]]:
    """The pairs whose first block has the lower loss, by Tukey's test over all pairs.

    A few seeds say little of one pair's noise, so it counts as at least the mean over all pairs.
    """
    gaps = {(a, b): _mean(blocks[a], blocks[b]) for a, b in itertools.combinations(blocks, 2)}
    if not gaps:
        return set()
    usual = float(np.mean([gap.seeds for gap in gaps.values()]))
    critical = _critical(len(blocks), seeds)
    return {
        (a, b) if gap.mean < 0 else (b, a)
        for (a, b), gap in gaps.items()
        if abs(gap.mean) > critical * math.sqrt(max(gap.seeds, usual) + gap.rows)
    }


@functools.cache
def _critical(blocks: int, seeds: int) -> float:
    from scipy.stats import studentized_range  # Its import would delay every other report.

    return float(studentized_range.isf(_ALPHA, blocks, (blocks - 1) * (seeds - 1))) / math.sqrt(2)


def _mean(block: _Sizes, minus: _Sizes | None = None) -> Spread:
    signs = np.repeat([1, -1] if minus else [1], len(block))
    return stats.combined(signs / len(block), [*block, *(minus or ())], are_folds=False)


def _quantity(spread: Spread) -> Quantity:
    return Quantity(value=spread.mean, interval=spread.interval(rounds.ALPHA))
