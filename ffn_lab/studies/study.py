"""A study from start to end: plan it, run what is missing, report."""

import re
import signal
from collections.abc import Sequence

from ffn_lab import plugins, records, yaml_text
from ffn_lab.console import duration, say, show_table, warn
from ffn_lab.errors import InputError, InterruptError, RunError
from ffn_lab.records import Record, StudyFolder
from ffn_lab.report import study_report
from ffn_lab.studies import definition, pool, results, tuning
from ffn_lab.studies.definition import Arm, Study
from ffn_lab.studies.plan import ArmPlan, Plan, first_points, trials_of
from ffn_lab.studies.scheduler import Scheduler


def make_plan(
    study: Study, command: list[str], launch: pool.Launch, jobs: int | None
) -> tuple[Plan, Record]:
    """The plan, and what this machine offers it. Every check of the study has passed by then."""
    options = study.options
    grids = [_grid(study, arm) for arm in study.arms]
    _check_size(grids, study.seeds * (options.folds or 1))
    for name in plugins.changed(study.arms[0].config.plugins, launch.plugins):
        warn(f"The plug-in {name} has changed since these settings were stored.")
    _warn_of_twins(study.arms)
    hashes = {"plugins": plugins.fingerprints(launch.plugins)}
    configs = {arm.name: arm.config.model_dump(mode="json") | hashes for arm in study.arms}
    say(f"Planning {len(configs)} arms...")
    machine = pool.ask(
        launch, "plan", configs=configs, budget=study.budget, repeats=study.repeats, jobs=jobs
    )
    planned = machine.pop("arms")
    say("\n".join(machine["overview"]))
    for caution in machine["cautions"]:
        warn(caution)
    metric = options.metric or machine["metric"]
    if metric != "loss" and (metric == "rmse") != (machine["metric"] == "rmse"):
        raise InputError(f"This data has no {metric}. Use metric: {machine['metric']}.")
    margin = definition.DEFAULT_MARGIN[metric] * (machine["target_std"] if metric == "rmse" else 1)
    arms = [
        ArmPlan(
            name=arm.name,
            folder=f"{number:02}_{re.sub('[^A-Za-z0-9]+', '_', arm.name).strip('_')[:40]}",
            factors=arm.factors,
            learning_rates=rates,
            weight_decays=decays,
            **found,
        )
        for number, (arm, (rates, decays), found) in enumerate(
            zip(study.arms, grids, planned, strict=True), 1
        )
    ]
    plan = Plan(
        name=study.name,
        question=options.question,
        definition=study.tree,
        command=command,
        data_cautions=machine["cautions"],
        dataset=", ".join(dict.fromkeys(found["dataset"] for found in planned)),
        metric=metric,
        split=study.split,
        margin=float(f"{margin:.2g}") if options.margin is None else options.margin,
        budget=study.budget and (study.budget[0], machine["amount"]),
        contrasts=list(study.contrasts),
        folds=options.folds,
        seeds=study.seeds,
        first_seeds=study.seeds,
        arms=arms,
    )
    return plan, machine


def show_plan(plan: Plan, machine: Record) -> Record:
    rows = [
        [
            arm.name,
            *_sizes(arm),
            " ".join(f"{rate:g}" for rate in arm.learning_rates),
            duration(arm.trial_seconds),
        ]
        for arm in plan.arms
    ]
    say(f"Devices: {machine['device']}, {machine['jobs']} trial(s) at a time")
    show_table(["arm", "width", "parameters", "FLOPs", "steps", "learning rates", "a trial"], rows)
    trials = sum(plan.trials_an_arm + first_points(arm) for arm in plan.arms)
    seconds = plan.estimated_seconds(machine["jobs"])
    say(
        f"{trials} trials on {plan.dataset}, with {plan.seeds} seed(s) an arm"
        f"{f' in each of {plan.folds} folds' if plan.folds else ''}; more if a search "
        f"widens. Estimated time: {duration(seconds)}."
    )
    arms = [arm.model_dump(mode="json") for arm in plan.arms]
    return {"status": "planned", "trials": trials, "estimated_seconds": seconds, "arms": arms}


def start(plan: Plan, folder: StudyFolder, launch: pool.Launch, machine: Record) -> Record:
    with folder.locked():
        folder.check_unused()
        records.write_text(folder.path / "study.yaml", yaml_text.dump(plan.definition))
        folder.write_plan(plan.model_dump(mode="json"))
        return _complete(plan, folder, launch, machine, None)


def resume(
    plan: Plan,
    folder: StudyFolder,
    launch: pool.Launch,
    *,
    seeds: int | None,
    jobs: int | None,
    split: str | None,
) -> Record:
    config = plan.arms[0].config
    if edited := plugins.changed(config.plugins, launch.plugins):
        raise InputError(f"The plug-in {edited[0]} has changed since the study began. Restore it.")
    if seeds is not None and not plan.seeds <= seeds <= definition.MAX_SEEDS:
        raise InputError(
            f"The study has {plan.seeds} seeds, and none is ever dropped. "
            f"--seeds can raise that, up to {definition.MAX_SEEDS}."
        )
    plan.seeds = seeds or plan.seeds
    _check_size([(arm.learning_rates, arm.weight_decays) for arm in plan.arms], plan.trials_an_arm)
    with folder.locked():
        folder.write_plan(plan.model_dump(mode="json"))
        for arm in plan.arms:
            _reopen_failures(plan, arm, folder)
        machine = {"jobs": 0, "gpus": 0}
        if any(trials_of(plan, arm, folder).pending for arm in plan.arms):
            machine = pool.ask(launch, "machine", runtime=config.runtime.model_dump(), jobs=jobs)
        return _complete(plan, folder, launch, machine, split)


def report(folder: StudyFolder, split: str | None) -> Record:
    gathered = results.gather(folder, split)
    study_report.write(folder, gathered)
    study_report.show(gathered)
    return gathered


def _complete(
    plan: Plan, folder: StudyFolder, launch: pool.Launch, machine: Record, split: str | None
) -> Record:
    say(f"Folder: {folder.path}")
    try:
        Scheduler(plan, folder, launch, machine).run()
    except (KeyboardInterrupt, InterruptError) as stop:
        raise InterruptError(
            f"Stopped, and saved. Go on with: ablate --resume --workdir={folder.path}",
            stop.exit_status - 128 if isinstance(stop, InterruptError) else signal.SIGINT,
        ) from None
    gathered = report(folder, split)
    if all(trial["status"] == "failed" for arm in gathered["arms"] for trial in arm["trials"]):
        raise RunError("Every trial failed. Mend the cause above, then add --resume.")
    return gathered


def _sizes(arm: ArmPlan) -> list[str]:
    """Width, parameters, FLOPs and steps."""
    model = arm.config.model
    if model.is_trees:
        return ["n/a"] * 4
    widths = model.hidden if model.block == "dense" else [model.width]
    width = ",".join(map(str, widths)) or "n/a"
    flops = "unknown" if arm.flops_per_example is None else f"{arm.flops_per_example:,}"
    return [width, f"{arm.params:,}", flops, f"{arm.config.train.steps:,}"]


def _reopen_failures(plan: Plan, arm: ArmPlan, folder: StudyFolder) -> None:
    """Let failed trials run again. A search stays closed once a seed has used its choice."""
    trials = trials_of(plan, arm, folder)
    is_used = any(trial.folder.spec() for trial in trials.seeds)
    for trial in (*trials.seeds, *(() if is_used else trials.searched)):
        if trial.status == "failed":
            trial.folder.forget_summary()


def _grid(study: Study, arm: Arm) -> tuple[list[float], list[float]]:
    """The values to search. A setting that the study or the user fixed is not searched."""
    tune, train = study.options.tune, arm.config.train
    search = tune if isinstance(tune, definition.Search) else definition.Search()
    rates = search.learning_rates or tuning.default_rates(arm.config)
    if tune is False or "train.learning_rate" in arm.fixed:
        rates = [train.learning_rate]
    decays = search.weight_decays
    if not decays or arm.config.model.is_trees or "train.weight_decay" in arm.fixed:
        decays = (train.weight_decay,)
    return sorted(set(rates)), sorted(set(decays))


def _check_size(grids: Sequence[tuple[list[float], list[float]]], seeds: int) -> None:
    trials = sum(seeds + tuning.most_trials(*grid) for grid in grids)
    if trials > definition.MAX_TRIALS:
        raise InputError(
            f"This study could take {trials:,} trials, and the limit is {definition.MAX_TRIALS:,}. "
            "Use fewer arms, seeds or values to tune."
        )


def _warn_of_twins(arms: Sequence[Arm]) -> None:
    seen: dict[str, str] = {}
    for arm in arms:
        effective = arm.config.model_dump_json(
            exclude={"model": {"name", *arm.config.model.unused}}
        )
        if seen.setdefault(effective, arm.name) != arm.name:
            warn(f"The arms {seen[effective]} and {arm.name} differ in nothing that has an effect.")
