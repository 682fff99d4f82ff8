"""The page of `inspect`, from its record and the arrays that it shows."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ffn_lab.report import block_roles, pictures, profiles, render, unit_ranking
from ffn_lab.store.inspection import BlockExperts, Expert, Inspection, Mistake, RankedUnit, Unit

_MAX_COLUMNS = 20
_MAX_MIXTURES, _MAX_EXPERTS = 6, 32


@dataclass(frozen=True)
class Exhibits:
    raw: np.ndarray  # The examples that the record's positions refer to.
    standardised: np.ndarray  # The same, as the model's stem reads them.
    filters: np.ndarray | None
    token_filters: dict[int, np.ndarray]
    table: tuple[list[str], list[list[str]]] | None = None  # The same examples, if they are rows.


def write(
    path: Path, result: Inspection, exhibits: Exhibits | None, units: list[RankedUnit]
) -> None:
    """A model of text has no exhibits: its passages are in the record."""
    lines = profiles.over_training(result.history) | {"the saved model": result.blocks}
    kind = "text" if exhibits is None else "rows" if exhibits.table else "images"
    render.page(
        path,
        f"inspect_{kind}.html",
        title=result.workdir,
        result=result,
        unit="examples" if exhibits else "tokens",
        health=profiles.section("Health across depth", lines),
        roles=block_roles.draw(result),
        ranking=unit_ranking.draw(units),
        experts=_experts(result, exhibits),
        **(_exhibits(result, exhibits) if exhibits else {}),
    )


def _experts(result: Inspection, exhibits: Exhibits | None) -> list[object]:
    """For a spread of the blocks, the busiest experts with any pictures of their patches."""

    def shown(group: BlockExperts, expert: Expert) -> tuple[Expert, bytes | None, bytes | None]:
        if not (exhibits and group.grid and expert.patches and expert.places):
            return expert, None, None
        patches = pictures.patches(exhibits.standardised, group.grid, expert.patches)
        return expert, pictures.shares(np.reshape(expert.places, group.grid)), patches

    groups = result.experts or []
    return [
        (
            group.block,
            [shown(group, expert) for expert in sorted(busiest, key=lambda expert: expert.expert)],
        )
        for group in groups[:: math.ceil(len(groups) / _MAX_MIXTURES) or 1]
        for busiest in [sorted(group.experts, key=lambda expert: -expert.load)[:_MAX_EXPERTS]]
    ]


def _exhibits(result: Inspection, exhibits: Exhibits) -> dict[str, object]:
    counts = result.confusion
    return {
        "token_filters": exhibits.token_filters and pictures.token_mixing(exhibits.token_filters),
        "confusion": counts and pictures.confusion(np.array(counts), result.classes or ()),
        **(_rows(result, *exhibits.table) if exhibits.table else _pictures(result, exhibits)),
    }


def _pictures(result: Inspection, exhibits: Exhibits) -> dict[str, object]:
    def strip(rows: list[int], width: int) -> bytes:
        return pictures.examples(exhibits.raw[rows], len(rows), width)

    assert exhibits.filters is not None
    return {
        "filters": pictures.filters(exhibits.filters),
        "units": [(g, [(u, strip(u.examples, 290)) for u in g.units]) for g in result.units],
        "mistakes": [(*_verdict(m), strip([m.example], 92)) for m in result.mistakes],
    }


def _rows(result: Inspection, header: list[str], rows: list[list[str]]) -> dict[str, object]:
    header, rows = header[:_MAX_COLUMNS], [row[:_MAX_COLUMNS] for row in rows]

    def exciting(units: list[Unit]) -> list[list[str]]:
        return [[str(unit.unit), *rows[at]] for unit in units for at in unit.examples[:3]]

    mistakes = [[*_verdict(mistake), *rows[mistake.example]] for mistake in result.mistakes]
    return {
        "units": [(g.block, (["unit", *header], exciting(g.units))) for g in result.units],
        "mistakes": (["is", "predicted", *header], mistakes),
    }


def _verdict(mistake: Mistake) -> tuple[str, str]:
    """The right answer, and the model's."""
    if mistake.confidence is None:
        return f"{mistake.label:.5g}", f"{mistake.predicted:.5g}"
    return str(mistake.label), f"{mistake.confidence:.0%} {mistake.predicted}"
