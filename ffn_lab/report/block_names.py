"""Blocks under the names that papers give them."""

from ffn_lab.store.results import ArmResult, Difference, Results, Rival

_NAMES = {"relu2": "squared ReLU", "gelu_tanh": "GELU (tanh)", "moe": "MoE"}
_NAMES |= {"leaky_relu2": "squared leaky ReLU", "star_relu": "StarReLU", "low_rank": "low-rank"}
_NAMES |= {"clamped_swiglu": "clamped SwiGLU", "sparse_geglu": "sparse GEGLU"}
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
    names = {
        arm.name: f"{lines[arm.rung.line]}, {arm.rung.label}" for arm in results.arms if arm.rung
    }

    def arm(old: ArmResult) -> ArmResult:
        rung = old.rung and old.rung.model_copy(update={"line": lines[old.rung.line]})
        return old.model_copy(update={"name": names[old.name], "rung": rung})

    def gap(old: Difference) -> Difference:
        return old.model_copy(update={"arm": names[old.arm], "baseline": names[old.baseline]})

    def rival(old: Rival) -> Rival:
        changes = {"name": lines[old.name], "challenger": lines[old.challenger]}
        return old.model_copy(update=changes)

    challengers = [
        each.model_copy(update={"name": lines[each.name]}) for each in results.challengers or ()
    ]
    return results.model_copy(
        update={
            "arms": [*map(arm, results.arms)],
            "differences": [*map(gap, results.differences)],
            "rivals": [*map(rival, results.rivals or ())] or None,
            "challenger": results.challenger and lines[results.challenger],
            "challengers": challengers or None,
            "laws": [law.model_copy(update={"name": lines[law.name]}) for law in results.laws or ()]
            or None,
        }
    )
