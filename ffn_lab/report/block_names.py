"""Blocks under the names that papers give them."""

import json
from typing import Any

from ffn_lab.store.results import Results

_NAMING = ("name", "line", "baseline", "challenger", "arm")  # The fields that name a block.
_NAMES = {"relu2": "squared ReLU", "gelu_tanh": "GELU (tanh)", "moe": "MoE"}
_NAMES |= {"leaky_relu2": "squared leaky ReLU", "star_relu": "StarReLU", "low_rank": "low-rank"}
_NAMES |= {"clamped_swiglu": "clamped SwiGLU", "sparse_geglu": "sparse GEGLU"}
_NAMES |= {"rms": "RMS norm", "layer": "layer norm", "mlp": "the token MLP", "sum": "the plain sum"}
_NAMES |= {"unchanged": "the unchanged model"}
_NAMES |= {
    name.lower(): name
    for name in (
        *("GELU", "ReLU", "SiLU", "GLU", "ReGLU", "GEGLU", "SwiGLU"),
        *("xIELU", "PolyNorm", "Canon", "PEER", "Monarch", "KAN"),
    )
}


def readable(name: str) -> str:
    return _NAMES.get(name, name.replace("_", " "))


def with_readable(results: Results) -> Results:
    """For the page, the figures and the tables of a fixed ladder, whose arms are blocks."""
    lines = {arm.rung.line: readable(arm.rung.line) for arm in results.arms if arm.rung}
    lines |= {each.name: readable(each.name) for each in results.challengers or ()}
    if not results.ladder or len(set(lines.values())) < len(lines):
        return results
    names = lines | {
        a.name: f"{lines[a.rung.line]}, {a.rung.label}" for a in results.arms if a.rung
    }

    def renamed(found: dict[str, Any]) -> dict[str, Any]:
        return found | {k: names.get(found[k], found[k]) for k in _NAMING if k in found}

    shown = Results.model_validate(json.loads(results.model_dump_json(), object_hook=renamed))
    return shown.model_copy(update={"leaderboard": results.leaderboard})  # Its ties go by name.
