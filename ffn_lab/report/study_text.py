"""A study's results in words and in rows of text."""

import math
from collections.abc import Sequence

from ffn_lab.errors import either
from ffn_lab.records.results import ArmResult, Difference, Results

Table = tuple[list[str], list[list[str]]]
# How each verdict is printed.
VERDICTS = {name: name for name in ("better", "worse", "equivalent")}
VERDICTS |= {"no detectable difference": "undecided", "none": "no verdict"}


def value(results: Results, number: float | None) -> str:
    if number is None:
        return "n/a"
    if results.metric == "accuracy":
        return f"{number:.2%}"
    return f"{number:.{_decimals(results)}f}"


def _decimals(results: Results) -> int:
    """An RMSE is in the target's units, and gets about four digits."""
    scale = max(arm.mean or 0 for arm in results.arms)
    return max(0, 4 - math.floor(math.log10(scale))) if results.metric == "rmse" and scale else 4


def possible(results: Results, interval: Sequence[float]) -> list[float]:
    """A mean's interval, cut to the values that the metric can take."""
    most = 1 if results.metric == "accuracy" else math.inf
    return [min(max(end, 0), most) for end in interval]


def change(results: Results, number: float | None, sign: str = "+") -> str:
    """A difference: in points for an accuracy."""
    if number is None:
        return "n/a"
    if results.metric == "accuracy":
        return f"{100 * number:{sign}z.2f}"
    return f"{number:{sign}z.{_decimals(results)}f}"


def unit(results: Results) -> str:
    if results.metric == "loss":
        return "nats"
    return "points" if results.metric == "accuracy" else "target units"


def measure(results: Results) -> str:
    is_crossed = results.folds and results.split == "test"
    metric = results.metric.replace("rmse", "RMSE")
    return f"{'cross-validated' if is_crossed else results.split} {metric}"


def repeats(results: Results) -> str:
    """What the values of an arm are of."""
    return (
        f"{results.folds} folds"
        if results.folds
        else f"{results.seeds} seed{'s' * (results.seeds > 1)}"
    )


def answer(results: Results) -> str:
    """The finding in one sentence."""
    differences = results.differences
    opening = f"In {measure(results)} on {results.dataset},"
    decided = [d for d in differences if d.has_winner]
    withheld = sum(d.verdict == "none" for d in differences)
    if results.seeds < 2 and not results.folds:
        return "One seed gives no verdict: the figures below may be chance."
    if withheld == len(differences):
        return "There is no verdict, because seeds diverged, failed or have not run."
    if not decided:
        if all(d.verdict == "equivalent" for d in differences):
            margin = change(results, results.margin, "")
            return f"{opening} the arms are equivalent, to within {margin} {unit(results)}."
        return f"{opening} no arm is clearly better after {repeats(results)}."
    if len(differences) == math.comb(len(results.arms), 2) > 3 and not withheld:
        return f"{opening} {_leader_against_all(results)}."
    decided.sort(key=lambda d: -abs(d.mean or 0))
    clauses = []
    for d in decided[:3]:
        names = [_quoted(d.arm), _quoted(d.baseline)]
        winner, loser = names if d.verdict == "better" else reversed(names)
        clauses.append(
            f"{winner} beats {loser} by {change(results, abs(d.mean or 0), '')} {unit(results)}"
        )
    others = {
        "also found a winner": len(decided[3:]),
        "found no winner": len(differences) - len(decided) - withheld,
        "had no verdict": withheld,
    }
    clauses += [f"{n} other comparison{'s' * (n > 1)} {what}" for what, n in others.items() if n]
    return f"{opening} {'; '.join(clauses)}."


def _leader_against_all(results: Results) -> str:
    """Among many pairs, the largest gaps are all against the worst arm, and say little."""
    pick = max if results.metric == "accuracy" else min
    leader = pick(results.arms, key=lambda arm: arm.mean or 0).name
    beaten, level = [], []
    for d in sorted(results.differences, key=lambda d: abs(d.mean or 0)):
        if leader in (d.arm, d.baseline):
            other = _quoted(d.baseline if d.arm == leader else d.arm)
            if d.has_winner:
                beaten.append(f"{other} by {change(results, abs(d.mean or 0), '')}")
            else:
                level.append(other)
    clauses = [f"{_quoted(leader)} has the best mean"]
    if beaten:
        clauses.append(f"it beats {either(beaten, 'and')} {unit(results)}")
    if level:
        clauses.append(f"it is not shown to beat {either(level)}")
    return "; ".join(clauses)


def _quoted(name: str) -> str:
    return f"“{name}”" if " " in name else name


def arms_table(results: Results) -> Table:
    header = ["arm", measure(results), "95% interval", "parameters", "FLOPs", "learning rate"]
    rows = [
        [
            arm.name,
            value(results, arm.mean),
            _span([value(results, end) for end in possible(results, arm.interval or ())]),
            _count(arm, arm.params),
            _count(arm, arm.flops_per_example),
            "n/a" if arm.learning_rate is None else f"{arm.learning_rate:g}",
        ]
        for arm in results.arms
    ]
    if any(arm.balanced_accuracy for arm in results.arms):
        header.insert(3, "balanced accuracy")
        for row, arm in zip(rows, results.arms, strict=True):
            balanced = arm.balanced_accuracy
            row.insert(3, f"{balanced.mean:.2%}" if balanced else "n/a")
    return header, rows


def differences_table(results: Results) -> Table:
    header = ["arm", "against", f"difference ({unit(results)})", "95% interval", "verdict"]
    rows = [
        [
            d.arm,
            d.baseline,
            change(results, d.mean),
            _span([change(results, end) for end in d.interval or ()]),
            _verdict(results, d),
        ]
        for d in results.differences
    ]
    return header, rows


def costs_table(results: Results) -> Table:
    header = [
        "arm",
        "stem",
        "blocks",
        "head",
        "FLOPs per parameter",
        "training (s)",
        "latency (ms)",
    ]
    rows = [
        [
            arm.name,
            *(_count(arm, (arm.params_by_part or {}).get(p)) for p in ("stem", "blocks", "head")),
            _count(arm, None)
            if arm.flops_per_example is None or not arm.params
            else f"{arm.flops_per_example / arm.params:.1f}",
            *(
                "n/a" if getattr(arm, key) is None else f"{getattr(arm, key):.1f}"
                for key in ("training_seconds", "latency_ms")
            ),
        ]
        for arm in results.arms
    ]
    return header, rows


def seeds_table(results: Results) -> Table:
    rows = [
        [
            arm.name,
            ", ".join(t.status if t.value is None else value(results, t.value) for t in arm.trials),
        ]
        for arm in results.arms
    ]
    return [
        "arm",
        f"{measure(results)}, {'trial by trial' if results.folds else 'seed by seed'}",
    ], rows


def settings_table(results: Results) -> Table:
    differing = results.differing_settings
    names = [arm.name for arm in results.arms]
    return ["setting", *names], [[key, *map(setting, values)] for key, values in differing.items()]


def setting(value: object) -> str:
    return str(value).lower() if isinstance(value, bool | None) else str(value)


def cautions(results: Results) -> list[str]:
    """What a reader should know before trusting the table."""
    notes = list(results.data_cautions)
    for arm in results.arms:
        lost = [f"seed {t.seed} ({t.status})" for t in arm.trials if t.value is None]
        if lost or not arm.trials:
            missing = ", ".join(lost) or "a finished learning-rate search"
            notes.append(f"{arm.name} has no verdict, because it lacks {missing}.")
        if told := [trial.message for trial in arm.trials if trial.message]:
            notes.append(f"{arm.name}, in {len(told)} seed(s): {told[0]}")
        if failed := sum(trial.status == "failed" for trial in arm.search):
            notes.append(
                f"{failed} trial(s) failed in the search for the best learning rate of {arm.name}."
            )
    marks = {
        "still_improving": "These arms were still improving when training ended, "
        "so longer training may change the order",
        "rate_at_edge": "For these arms the best learning rate was the last one tried, "
        "so a better one may lie beyond it",
    }
    for key, meaning in marks.items():
        if names := [arm.name for arm in results.arms if getattr(arm, key)]:
            which = "all of them" if len(names) == len(results.arms) else "; ".join(names)
            notes.append(f"{meaning}: {which}.")
    if untuned := [arm.name for arm in results.arms if not arm.search]:
        notes.append(f"The learning rate was fixed, not tuned, for: {'; '.join(untuned)}.")
    if added := results.seeds_added_later:
        notes.append(
            f"{added} of the {results.seeds} seeds were added later. If seeds were added "
            "until a verdict appeared, the intervals are too narrow."
        )
    return notes


def _verdict(results: Results, difference: Difference) -> str:
    if difference.verdict == "equivalent":
        return f"equivalent within {change(results, results.margin, '')}"
    if difference.sought is not None:
        seeds = f"About {difference.seeds_needed}" if difference.seeds_needed else "Over 1,000"
        sought = change(results, difference.sought, "")
        return f"Undecided after {repeats(results)}. {seeds} would detect a gap of {sought}."
    return VERDICTS[difference.verdict]


def _count(arm: ArmResult, number: int | None) -> str:
    """Trees have no size, and a user's block may have unknown FLOPs."""
    return "n/a" if arm.params is None else "unknown" if number is None else f"{number:,}"


def _span(ends: Sequence[str]) -> str:
    return " to ".join(ends) or "n/a"
