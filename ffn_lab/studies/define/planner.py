"""From a study's definition to its plan. It needs the data and the models, so a worker runs it."""

import re
from collections.abc import Callable

from ffn_lab.backend import devices
from ffn_lab.config import Config, RuntimeConfig, settings
from ffn_lab.config.given import Plugins
from ffn_lab.config.model import NO_BLOCKS
from ffn_lab.data import overview
from ffn_lab.data.text import fineweb
from ffn_lab.errors import InputError
from ffn_lab.models import cost
from ffn_lab.store.run import Metric
from ffn_lab.store.spec import DataSpec
from ffn_lab.store.study import ArmPlan, Machine, Plan, Proposal
from ffn_lab.studies.decide import screening
from ffn_lab.studies.define import digests, fairness, tasks, texts, unchanged
from ffn_lab.studies.define.definition import DEFAULT_MARGIN, Arm, Study
from ffn_lab.studies.define.sizes import assigning, ladders, matching
from ffn_lab.system import environment
from ffn_lab.system.console import warn
from ffn_lab.tools import block_checks, train
from ffn_lab.tools.session import Session
from ffn_lab.training import estimate


def machine(runtime: RuntimeConfig, jobs: int | None) -> Machine:
    gpus, cores = len(devices.usable_gpus(runtime)), environment.usable_cores()
    on_gpus = max(1, gpus // (runtime.replicas or 1))
    jobs = jobs or (on_gpus if gpus else environment.cpu_jobs(runtime.threads))
    return Machine(
        jobs=jobs,
        gpus=gpus,
        threads=runtime.threads or max(1, cores // jobs),
        builds=frozenset([digests.build(runtime)]),
    )


def propose(
    study: Study,
    command: list[str],
    jobs: int | None,
    files: Plugins,
    start: Callable[[RuntimeConfig], Session],
) -> Proposal:
    """Every check of the study has passed once this returns."""
    runtime = study.arms[0].config.runtime
    offered = machine(runtime, jobs)
    shared: settings.Settings = {
        "runtime.threads": offered.threads,
        "runtime.replicas": runtime.replicas or 1,
    }
    if study.options.sizes and "probes.memory" not in study.arms[0].fixed:
        shared["probes.memory"] = True
    session = start(settings.replace(study.arms[0].config, shared).runtime)
    if study.is_outline:
        session = texts.Outlining(session.cluster)
    checks = _check_blocks(study, session)
    study, absent = tasks.settled(fairness.settled(study, session), session)
    configs = {arm.name: settings.replace(arm.config, shared) for arm in study.arms}
    data, default = session.dataset(study.arms[0].config)
    if study.arms[0].config.data.dataset is None:  # Which one it is may depend on the network.
        configs = {
            name: settings.replace(config, {"data.dataset": config.data.dataset or default})
            for name, config in configs.items()
        }
    metric, margin = _measure(study, data.spec)
    configs = {
        arm.name: settings.replace(
            configs[arm.name],
            {"train.select_by": metric} if "train.select_by" not in arm.fixed else {},
        )
        for arm in study.arms
    }
    for caution in session.cluster.devices.cautions:
        warn(caution)
    configs, amount = assigning.sized(study, configs, session)
    configs = {name: texts.with_shards(config) for name, config in configs.items()}
    speed, arms = estimate.flops_a_second(), []
    seen: dict[tuple[str, str], tuple[list[str], DataSpec]] = {}
    cautions: list[str] = []
    held_out: dict[str, list[float]] = {}
    for number, arm in enumerate(study.arms, 1):
        try:
            run = train.prepare(session, configs[arm.name])
        except InputError as error:
            raise InputError(f"In the arm {arm.name}: {error}") from None
        source = run.data.origin, run.config.data.tokens
        seen.setdefault(source, (overview.lines(run.data), run.data.spec))
        cautions += run.data.cautions
        first = next(iter(seen.values()))[1]
        if run.data.spec.metric != first.metric:
            raise InputError(f"The arm {arm.name} has no {first.metric}, so it cannot be compared.")
        for key in arm.fixed.intersection(run.ignored()):
            warn(
                f"In the arm {arm.name}, {key} has no effect inside the block "
                f"{run.config.model.block}."
            )
        if (sizes := run.data.validation.text_bytes()) is not None:
            held_out.setdefault(run.data.origin, []).append(float(sizes.sum()))
        elif metric == "bits_per_byte":
            raise InputError(
                f"The tokenizer of {arm.name} drops or changes some of the text, so it has no bits "
                "per byte to compare. Choose another data.tokens."
            )
        examples = (run.config.train.steps or 0) * run.config.train.examples_per_step
        rates, decays = study.grid(arm)
        planned = ArmPlan(
            name=arm.name,
            folder=f"{number:02}_{re.sub('[^A-Za-z0-9]+', '_', arm.name).strip('_')[:40]}",
            factors=settings.as_json(arm.factors),
            config=run.config,
            ignored=run.ignored(),
            learning_rates=rates,
            weight_decays=decays,
            rung=arm.rung,
            is_costly=_is_costly(study, arm, run.config),
            passes=examples / run.data.epoch if arm.rung else None,
            **dict(run.size()),
            **dict(run.timing(speed)),
        )
        arms.append(planned)
    if study.options.ladder != "standard":
        cautions += texts.repetition(arms)
    elif not study.is_outline:
        cautions += texts.check_enough(arms, data)
    cautions += _unequal_blocks(study, arms, data.spec) + _unequal_starts(study, arms)
    if not study.is_outline:
        arms = [unchanged.recorded(arm, session, files) for arm in arms]
    if any(max(sizes) > 1.01 * min(sizes) for sizes in held_out.values()):
        cautions.append(
            "The arms are not scored on quite the same text. With data.tokens=bytes, a single file "
            "keeps its own encoding and line ends, and is split by bytes."
        )
    plan = Plan(
        name=study.name,
        question=study.options.question,
        definition=settings.as_json(study.tree),
        written=settings.as_json(study.written),
        command=command,
        data_cautions=list(dict.fromkeys(cautions)),
        dataset=", ".join(dict.fromkeys(spec.name for _, spec in seen.values())),
        metric=metric,
        split=study.split,
        margin=margin,
        budget=(study.budget[0], amount) if study.budget else None,
        contrasts=list(study.contrasts),
        folds=study.options.folds,
        tunes_each_fold=bool(study.options.folds),
        rounds=study.rounds,
        arms=arms,
        ladder=study.options.ladder,
        is_ranked=study.options.ranked,
        challengers=study.challengers,
        screening=screening.schedule(len(study.challengers)),
        checks=checks,
        task=study.options.task,
        absent=absent,
    )
    lines = [line for lines, _ in seen.values() for line in lines]
    shards = {name: fineweb.shards(name) for name in {a.config.data.dataset or "" for a in arms}}
    return Proposal(
        plan=plan,
        machine=offered,
        device=session.cluster.devices.name,
        overview=[] if study.is_outline else lines,
        needs={name: fineweb.needs(count) for name, count in shards.items() if count},
        is_outline=study.is_outline,
    )


def pace(arm: ArmPlan, session: Session) -> float:
    """A trial's time on this machine, over the plan's estimate. One too large for it is refused."""
    timing = train.prepare(session, arm.config).timing(estimate.flops_a_second())
    return timing.trial_seconds / arm.trial_seconds


def _check_blocks(study: Study, session: Session) -> list[str] | None:
    """The challengers, and plug-ins among the rivals. Sizing them would fail with less to say."""
    passed = None
    for arm in study.smallest if study.challengers else ():
        model, is_challenger = arm.config.model, arm.line in study.challengers
        if (is_challenger or model.plugin_parts) and model.block not in NO_BLOCKS:
            checks = block_checks.run(model, session.dataset(arm.config)[0].spec, arm.config.train)
            if is_challenger:
                passed = [name for name in passed or checks if name in checks]
    return passed


def _is_costly(study: Study, arm: Arm, config: Config) -> bool:
    """The smallest size has no other to tell it where its best learning rate lies."""
    first = study.arms[0].rung
    is_larger = bool(arm.rung and first and arm.rung.amount > first.amount)
    is_deep = config.model.depth >= ladders.COSTLY_FROM_DEPTH
    return study.options.ladder == "standard" and is_larger and is_deep


def _unequal_blocks(study: Study, arms: list[ArmPlan], spec: DataSpec) -> list[str]:
    """Very narrow rivals may not be able to follow a block whose size is its own."""
    if not study.challengers:
        return []
    shapes = {(arm.rung.label, arm.config.model.widths) for arm in arms if arm.rung}
    if len(shapes) > study.repeats:
        return [
            "The arms' widths differ, because their hidden widths alone could not match their "
            "sizes. So they differ in more than their blocks."
        ]
    if not (study.options.ladder and (rung := arms[0].rung)):
        return []
    smallest = arms[: len(study.smallest)]
    own = [cost.measure(arm.config.model, spec).own(rung.kind) for arm in smallest]
    if max(own) - min(own) <= matching.TOLERANCE * (max(own) + min(own)):
        return []
    return [
        f"At {rung.size}, the blocks' own sizes differ by {max(own) / min(own) - 1:.0%}, because "
        "such narrow models grow in coarse steps."
    ]


def _unequal_starts(study: Study, arms: list[ArmPlan]) -> list[str]:
    lines = {
        arm.line: None
        for arm, planned in zip(study.arms, arms, strict=True)
        if "model.zero_branch" in planned.ignored
    }
    return [
        f"{line} does not start by adding nothing, as the other blocks do, because it ends in no "
        "weight that could start at zero and still learn. That may account for some of its gap. "
        "To start all blocks at random, add --set model.zero_branch=false."
        for line in lines
    ]


def _measure(study: Study, spec: DataSpec) -> tuple[Metric, float]:
    """The metric, and the margin in it."""
    metric, margin = study.options.metric or spec.metric, study.options.margin
    if metric not in spec.metrics:
        raise InputError(f"This data has no {metric}. Use metric: {spec.metric}.")
    if spec.tokens and len({arm.config.data.tokens for arm in study.arms}) > 1:
        if study.options.metric not in (None, "bits_per_byte"):
            warn(f"The arms' tokens differ, so they are compared in bits per byte, not {metric}.")
        metric = "bits_per_byte"
    usual = DEFAULT_MARGIN[metric] * (spec.target_std if metric == "rmse" else 1)
    return metric, float(f"{usual:.2g}") if margin is None else margin
