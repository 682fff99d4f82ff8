"""What `--resume` may change in a stored study: its seeds, where its data is, and more arms."""

import os
from dataclasses import replace

from ffn_lab.config import settings
from ffn_lab.config.given import ON_THE_HUB
from ffn_lab.config.kinds import names_fineweb
from ffn_lab.errors import InputError, either
from ffn_lab.store.folders import StudyFolder
from ffn_lab.store.study import ArmPlan, Plan
from ffn_lab.studies.decide import rounds
from ffn_lab.studies.define import definition
from ffn_lab.studies.define.challenge import OnALadder
from ffn_lab.studies.define.definition import Arm, Study
from ffn_lab.studies.define.request import COMPARE, Request, check_size
from ffn_lab.system import hub, plugins

_WHERE_THE_DATA_IS = ("data.dataset", "data.data_dir")
_GROWING_KEYS = ("arms", "grid")
_FREE_KEYS = ("seeds", "max_seeds", "question")
_DEFAULTS_TO_KEEP = (
    *("model.multiple_of", "train.precision"),
    *("model.guess_roles", "model.keep_plugin_biases"),
    *("data.evaluation_bytes", "data.header", "data.last_year"),
)
_START_ANOTHER = "Undo that, or start a new study, which will reuse the trials that still apply."


def amended(plan: Plan, folder: StudyFolder, request: Request) -> tuple[Plan, Study | None]:
    """The plan as it is asked for now and, if that has more arms, the study to plan them from."""
    edited = plugins.changed(plan.plugins, request.plugins)
    if edited and not any(arm.computation for arm in plan.arms):  # Or a worker compares those.
        raise InputError(
            f"The plug-in {edited[0]} has changed since the study began. {_START_ANOTHER}"
        )
    moved = {key: request.given[key] for key in _WHERE_THE_DATA_IS if key in request.given}
    if names_fineweb(moved.get("data.dataset")):
        del moved["data.dataset"]  # Each arm keeps its own number of shards.
    stored = definition.from_tree(folder.definition, plan.definition, moved)
    asked, changes = _asked(plan, folder, request)
    before = {arm.name: settings.as_settings(arm.config) for arm in stored.arms}
    after = {arm.name: settings.as_settings(arm.config) for arm in asked.arms}
    # `model` is compared below, as part of each arm's settings.
    changes += [k for k, v in asked.options if k != "model" and v != getattr(stored.options, k)]
    changes = [key for key in changes if key not in _FREE_KEYS]
    for name, earlier in before.items():
        now = after.get(name, earlier)
        if name not in after:
            changes.append(f"the arm {name}, which is gone")
        changes += [key for key in {**earlier, **now} if earlier.get(key) != now.get(key)]
    grids = {arm.name: stored.grid(arm) for arm in stored.arms}
    changes += [
        "tune" for arm in asked.arms if asked.grid(arm) != grids.get(arm.name, asked.grid(arm))
    ]
    has_grown = list(after) != list(before)
    if changes:
        raise InputError(
            f"--resume continues the study as it began, and this one differs in "
            f"{either(dict.fromkeys(changes), 'and')}. {_START_ANOTHER}"
        )
    schedule, options = plan.rounds, asked.options
    is_asked = request.seeds is not None or request.max_seeds is not None
    if is_asked or (options.seeds, options.max_seeds) != (
        stored.options.seeds,
        stored.options.max_seeds,
    ):
        seeds = options.seeds or ("auto" if options.max_seeds else plan.least_seeds)
        schedule = rounds.extended(schedule, seeds, options.max_seeds, plan.folds)
    check_size(
        [(a.learning_rates, a.weight_decays) for a in plan.arms], schedule[-1].seeds, plan.folds
    )
    amendments = {
        "rounds": schedule,
        "question": options.question,
        "definition": settings.as_json(asked.tree),
        "written": settings.as_json(asked.written),
        "arms": [_moved(arm, moved) for arm in plan.arms],
    }
    if isinstance(request, OnALadder) and request.why and not plan.asks_why:
        amendments["command"] = [*plan.command, "--why"]
    grown = _like_stored(request.checked(asked), plan) if has_grown else None
    return plan.model_copy(update=amendments), grown


def _like_stored(study: Study, plan: Plan) -> Study:
    """New arms are trained and scored as the stored ones were, whatever today's defaults are."""
    stored = {arm.name: settings.as_settings(arm.config) for arm in plan.arms}
    defaults = {
        key: stored[arm.name][key]
        for arm in study.arms
        for key in _DEFAULTS_TO_KEEP
        if arm.name in stored and key not in arm.fixed
    }
    # A name on Hugging Face keeps the commit that the study began with.
    commits = {
        now: stored[arm.name][key]
        for arm in study.arms
        for key in ON_THE_HUB
        if arm.name in stored
        and str(now := settings.as_settings(arm.config)[key]).startswith(hub.PREFIX)
    }

    def with_defaults(arm: Arm) -> Arm:
        changes = {key: value for key, value in defaults.items() if key not in arm.fixed}
        named = settings.as_settings(arm.config)
        changes |= {key: commits[named[key]] for key in ON_THE_HUB if named[key] in commits}
        return replace(arm, config=settings.replace(arm.config, changes))

    return replace(study, arms=tuple(map(with_defaults, study.arms)))


def with_arms(plan: Plan, grown: Plan) -> Plan:
    """`grown` is the larger study, planned anew. Stored arms keep their folders and settings."""
    stored, runtime = {arm.name: arm for arm in plan.arms}, plan.arms[0].config.runtime
    if grown.metric != plan.metric:
        raise InputError(
            f"With the new arms, the study's metric would be {grown.metric}. {_START_ANOTHER}"
        )
    arms, number = [], len(stored)
    for arm in grown.arms:
        if arm.name not in stored:
            number += 1
            folder = f"{number:02}_{arm.folder.partition('_')[2]}"
            config = arm.config.model_copy(update={"runtime": runtime})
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


def _asked(plan: Plan, folder: StudyFolder, request: Request) -> tuple[Study, list[str]]:
    """The folder's study.yaml, with the edits that may be made to the file that the user names.

    The list names that file's other edits. The flags of the first run need not be given again.
    """
    keys = {key: value for key, value in request.study_keys().items() if key != "split"}
    path = definition.locate(request.study) if request.study else folder.definition
    before = now = plan.written
    if path not in (folder.definition, COMPARE):
        now = settings.as_json(definition.read(path, {}, {}).written)
        if not before:  # Then only a change in the arms can be told.
            before = now | {key: plan.definition.get(key) for key in _GROWING_KEYS}
    edited = [key for key in before | now if before.get(key) != now.get(key)]
    taken = {key: now[key] for key in (*_GROWING_KEYS, *_FREE_KEYS) if key in edited and key in now}
    study = definition.read(folder.definition, request.given, taken | keys)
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
    return arm.with_settings(whole)
