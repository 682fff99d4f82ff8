"""Ranks a trained model's hidden units on the training split, for `inspect` and `edit`."""

import numpy as np

from ffn_lab.data.dataset import Dataset
from ffn_lab.errors import InputError
from ffn_lab.probes import units
from ffn_lab.probes.samples import Sampler
from ffn_lab.probes.taps import Anatomy
from ffn_lab.probes.units import Ranking, Units
from ffn_lab.store.inspection import RankedUnit
from ffn_lab.system.console import Bar


def rank(anatomy: Anatomy, sampler: Sampler, data: Dataset) -> Ranking:
    sample = sampler.of_training(data, units.EXAMPLES)
    with Bar(total := len(sample.x)) as bar:
        ranking = units.measure(
            anatomy, sample, lambda done: bar.update(done, f"Ranking the units: {done / total:.0%}")
        )
    if not all(np.isfinite(layer.loss_change).all() for layer in ranking.blocks):
        raise InputError("The model overflows. `report` shows how it got there.")
    return ranking


def rows(ranking: Ranking) -> list[RankedUnit]:
    """Every unit, from the one with the highest loss without it."""
    found = (
        row(ranking, layer, unit)
        for layer in ranking.blocks
        for unit in range(len(layer.mean_size))
    )
    return sorted(found, key=lambda unit: -unit.loss_change)


def row(ranking: Ranking, layer: Units, unit: int) -> RankedUnit:
    return RankedUnit(
        layer=layer.block.number - 1,
        block=layer.block.number,
        kind=layer.block.kind,
        unit=unit,
        firing_share=layer.firing_share[unit],
        mean_size=layer.mean_size[unit],
        loss_without=ranking.loss + layer.loss_change[unit],
        loss_change=layer.loss_change[unit],
    )
