"""What a reader should know before trusting a study's tables."""

from collections.abc import Iterator

from ffn_lab.errors import either
from ffn_lab.records.results import ArmResult, Results
from ffn_lab.report import study_text


def cautions(results: Results) -> list[str]:
    notes = [
        *results.data_cautions,
        *(note for arm in results.arms for note in _of_arm(results, arm)),
    ]
    marked = {
        "{} were still improving when training ended, so longer training may change the order": [
            arm.name for arm in results.arms if arm.still_improving
        ],
        "{} reached the limit of the search, so a better learning rate may lie beyond it": [
            arm.name for arm in results.arms if arm.rate_at_edge
        ],
        "{} had a learning rate that was fixed, not tuned": [
            arm.name for arm in results.arms if arm.learning_rate and not arm.search
        ],
    }
    for meaning, names in marked.items():
        if len(names) == len(results.arms):
            notes.append(f"{meaning.format('All arms')}.")
        elif names:
            notes.append(f"{meaning.format('These arms')}: {'; '.join(names)}.")
    if any(d.limit == "rate" or d.seeds_needed for d in results.differences):
        flag = "--seeds=auto"
        if results.max_seeds or results.seeds > 8:
            flag += f" --max_seeds={2 * results.seeds}"
        notes.append(f"More seeds may settle what is undecided. Resume the study with {flag}.")
    if results.seeds_added_later and not results.max_seeds:
        notes.append(
            f"{results.seeds_added_later} of the {results.seeds} seeds were added later, which the "
            "intervals of the differences allow for."
        )
    if results.is_format_1:
        notes.append(
            "This study began in format 1. Its intervals do not cover the choice of evaluation "
            "rows, and its winners were not tried against the losers' other learning rates, so a "
            "false winner is likelier than 5%. Run it again as a new study to have both."
        )
    kinds = sorted({place.device for place in results.places})
    if len(kinds) > 1:
        notes.append(_of_devices(results, kinds))
    if results.builds > max(1, len(kinds)):  # Each kind of device is a build of its own.
        notes.append(
            "The lab, a library or the kind of device changed during this study. The trials that "
            "had finished were kept."
        )
    return notes


def effort(results: Results) -> str:
    counts = results.trials
    origins = f" from {either(results.reused_from, 'and')}" if counts.reused else ""
    nodes = len({place.node for place in results.places})
    return (
        f"Trials: {counts.run} were run for this study, and {counts.reused} were reused{origins}."
        + f" They ran on {nodes} nodes." * (nodes > 1)
    )


def places_table(results: Results) -> study_text.Table:
    rows = [[place.node, place.device, str(place.trials)] for place in results.places]
    return ["node", "device", "trials"], rows


def arms_caption(results: Results) -> str:
    return (
        f"Each value is the mean over the arm's {_units(results)}. Each arm's interval is a 95% "
        f"confidence interval on its own, over {_sources(results)}."
    )


def differences_caption(results: Results) -> str:
    return (
        f"Each difference is paired over the stated number of {_units(results)}, "
        f"and its interval covers {_sources(results)}. The stated levels are chosen so that all "
        "intervals, at every look at the results, hold together with at least 95% confidence. "
        f"The margin for equivalence is {study_text.change(results, results.margin, '')} "
        f"{study_text.unit(results)}."
    )


def _of_devices(results: Results, kinds: list[str]) -> str:
    start = f"The trials ran on {either(kinds, 'and')}, so their times are not comparable."
    if not (seeds := results.seeds_on_different_devices):
        return f"{start} Within each seed, the arms that are compared ran on one kind of device."
    return (
        f"{start} For seed(s) {either(seeds, 'and')}, arms that are compared ran on different "
        "kinds of device, so their differences include the devices' rounding."
    )


def _units(results: Results) -> str:
    return "folds" if results.folds else "seeds"


def _sources(results: Results) -> str:
    return "the seeds" if results.is_format_1 and not results.folds else "seeds and evaluation rows"


def _of_arm(results: Results, arm: ArmResult) -> Iterator[str]:
    if arm.collapsed:
        yield (
            f"{arm.name} collapsed in {arm.collapsed} of {len(arm.values)} "
            f"{_units(results)}: it diverged, or fell far behind its others."
        )
    lost = [f"seed {trial.seed} ({trial.status})" for trial in arm.trials if trial.value is None]
    if lost or not arm.trials:
        yield f"{arm.name} has no mean, because it lacks {', '.join(lost) or 'a finished search'}."
    if told := [trial.message for trial in arm.trials if trial.message]:
        yield f"{arm.name}, in {len(told)} seed(s): {told[0]}"
    if failed := [trial for trial in (*arm.search, *arm.rivals) if trial.status == "failed"]:
        yield f"{arm.name}, in {len(failed)} trial(s) of its learning rates: {failed[0].message}"
