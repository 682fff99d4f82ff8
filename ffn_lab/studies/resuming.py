"""What `--resume` may change in a stored study: its seeds, where its data is, and more arms."""

import os
from dataclasses import replace

from ffn_lab.config import settings
from ffn_lab.errors import InputError, either
from ffn_lab.records.folders import StudyFolder
from ffn_lab.records.study import ArmPlan, Plan
from ffn_lab.studies import definition, looks
from ffn_lab.studies.definition import Study
from ffn_lab.studies.observed import Observations
from ffn_lab.studies.request import COMPARE, Request, check_size
from ffn_lab.studies.standing import Standing, next_trials
from ffn_lab.system import plugins

_WHERE_THE_DATA_IS = ("data.dataset", "data.data_dir")
_GROWING_KEYS = ("arms", "grid")
_FREE_KEYS = ("seeds", "max_seeds", "question")
_START_ANOTHER = "Undo that, or start a new study, which will reuse the trials that still apply."


def amended(plan: Plan, folder: StudyFolder, request: Request) -> tuple[Plan, Study | None]:
    """The plan as it is asked for now and, if that has more arms, the study to plan them from."""
    if edited := plugins.changed(plan.plugins, request.plugins):
        raise InputError(
            f"The plug-in {edited[0]} has changed since the study began. {_START_ANOTHER}"
        )
    moved = {key: request.given[key] for key in _WHERE_THE_DATA_IS if key in request.given}
    stored = definition.from_tree(folder.definition, plan.definition, moved)
    asked, changes = _asked(plan, folder, request)
    before = {arm.name: settings.as_settings(arm.config) for arm in stored.arms}
    after = {arm.name: settings.as_settings(arm.config) for arm in asked.arms}
    # `model` is compared below, as part of each arm's settings.
    changes += [k for k, v in asked.options if k != "model" and v != getattr(stored.options, k)]
    changes = [key for key in changes if key not in _FREE_KEYS]
    for name, own in before.items():
        now = after.get(name, own)
        changes += [f"the arm {name}, which is gone"] * (name not in after)
        changes += [key for key in {**own, **now} if own.get(key) != now.get(key)]
    grids = {arm.name: stored.grid(arm) for arm in stored.arms}
    changes += [
        "tune" for arm in asked.arms if asked.grid(arm) != grids.get(arm.name, asked.grid(arm))
    ]
    has_grown = list(after) != list(before)
    changes += ["its arms, which a study of format 1 cannot change"] * (
        has_grown and plan.is_format_1
    )
    if changes:
        raise InputError(
            f"--resume continues the study as it began, and this one differs in "
            f"{either(dict.fromkeys(changes), 'and')}. {_START_ANOTHER}"
        )
    schedule, options = plan.looks, asked.options
    is_asked = request.seeds is not None or request.max_seeds is not None
    if is_asked or (options.seeds, options.max_seeds) != (
        stored.options.seeds,
        stored.options.max_seeds,
    ):
        seeds = options.seeds or ("auto" if options.max_seeds else plan.least_seeds)
        schedule = looks.extended(schedule, seeds, options.max_seeds, plan.folds)
    check_size(
        [(a.learning_rates, a.weight_decays) for a in plan.arms],
        schedule[-1].seeds * (plan.folds or 1),
    )
    amendments = {
        "looks": schedule,
        "question": options.question,
        "definition": settings.as_json(asked.tree),
        "written": settings.as_json(asked.written),
        "arms": [_moved(arm, moved) for arm in plan.arms],
    }
    return plan.model_copy(update=amendments), request.checked(asked) if has_grown else None


def with_arms(plan: Plan, grown: Plan) -> Plan:
    """`grown` is the larger study, planned anew. Stored arms keep their folders and settings."""
    stored, runtime = {arm.name: arm for arm in plan.arms}, plan.arms[0].config.runtime
    if grown.metric != plan.metric:
        raise InputError(
            f"With the new arms, the study's metric would be {grown.metric}. {_START_ANOTHER}"
        )
    # A study of format 2 has no cap on the text that it scores, which today's recipe would add.
    is_uncapped = not any(arm.config.data.evaluation_bytes for arm in plan.arms)
    as_before: settings.Settings = {"data.evaluation_bytes": None} if is_uncapped else {}
    as_before["data.legacy"] = plan.arms[0].config.data.legacy  # All arms read the same rows.
    arms, number = [], len(stored)
    for arm in grown.arms:
        if arm.name not in stored:
            number += 1
            folder = f"{number:02}_{arm.folder.partition('_')[2]}"
            config = settings.replace(arm.config, as_before).model_copy(update={"runtime": runtime})
            arms.append(arm.model_copy(update={"folder": folder, "config": config}))
        elif arm.config.model != stored[arm.name].config.model:
            raise InputError(
                f"With the new arms, the arm {arm.name} would change. {_START_ANOTHER}"
            )
        else:
            arms.append(stored[arm.name])
    return plan.model_copy(
        update={"arms": arms, "contrasts": grown.contrasts, "dataset": grown.dataset}
    )


def with_digests(plan: Plan, folder: StudyFolder) -> Plan:
    """A plan of format 1 says nothing of its data, but each of its trials does."""

    def known(arm: ArmPlan) -> ArmPlan:
        paths = sorted((folder.path / "trials" / arm.folder).glob("*/data.json"))
        trials = (folder.trial(f"{arm.folder}/{path.parent.name}") for path in paths)
        spec = next((trial.spec() for trial in trials if not trial.config().data.fold), None)
        return arm.model_copy(update={"data_digest": spec.fingerprint if spec else ""})

    return (
        plan.model_copy(update={"arms": list(map(known, plan.arms))}) if plan.is_format_1 else plan
    )


def failures(plan: Plan, seen: Observations) -> list[str]:
    """The failed trials to run again. A search of format 1 is closed once a seed has used it."""
    names = []
    for arm in Standing(plan, seen).arms:
        ended = [trial for trial in arm.trials.values() if trial.name in seen]
        is_closed = plan.is_format_1 and any(trial.job == "seed" for trial in ended)
        names += [
            trial.name
            for trial in ended
            if seen[trial.name].status == "failed" and not (is_closed and trial.job == "search")
        ]
    return names


def is_complete(plan: Plan, seen: Observations) -> bool:
    return not (next_trials(plan, seen) or failures(plan, seen))


def _asked(plan: Plan, folder: StudyFolder, request: Request) -> tuple[Study, list[str]]:
    """The folder's study.yaml, with the edits that may be made to the file that the user names.

    The list names that file's other edits. The flags of the first run need not be given again.
    """
    keys = {key: value for key, value in request.study_keys().items() if key != "split"}
    path = definition.locate(request.study) if request.study else folder.definition
    before = now = plan.written
    if path not in (folder.definition, COMPARE):
        now = settings.as_json(definition.read(path, {}, {}, request.offline).written)
        if not before:  # Format 1 did not keep the file's content.
            before = now | {key: plan.definition.get(key) for key in _GROWING_KEYS}
    edited = [key for key in before | now if before.get(key) != now.get(key)]
    taken = {key: now[key] for key in (*_GROWING_KEYS, *_FREE_KEYS) if key in edited and key in now}
    study = definition.read(folder.definition, request.given, taken | keys, request.offline)
    bases = (tree.get("base") for tree in (before, now))
    old, new = (settings.flatten(base if isinstance(base, dict) else {}) for base in bases)
    refused = [key for key in edited if key not in (*taken, "base")]
    refused += [key for key in old | new if old.get(key) != new.get(key)]
    return replace(study, written=dict(now)), refused


def _moved(arm: ArmPlan, moved: settings.Settings) -> ArmPlan:
    paths = {key: os.path.expanduser(str(value)) for key, value in moved.items()}
    whole = {
        key: os.path.abspath(path) if os.path.exists(path) else path for key, path in paths.items()
    }
    return arm.model_copy(update={"config": settings.replace(arm.config, dict(whole))})
