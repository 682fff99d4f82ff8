"""One pass makes a plan: it checks plug-ins, settles biases, sizes entrants and cuts to the hours.

`outline` and `timed` need only the shape of the data. `with_data` then reads what has to be
downloaded.
"""

import functools
import itertools
import re

from ffn_lab.config import Config, settings
from ffn_lab.config.kinds import names_fineweb
from ffn_lab.config.model import NO_BLOCKS
from ffn_lab.data import overview
from ffn_lab.data.text import fineweb
from ffn_lab.errors import InputError
from ffn_lab.models.builder import plugins_named
from ffn_lab.plugins import checks
from ffn_lab.runs import resolve, train
from ffn_lab.runs.session import Session
from ffn_lab.store.run import Metric
from ffn_lab.store.spec import DataSpec
from ffn_lab.store.study import ArmPlan, Machine, Plan, Proposal
from ffn_lab.studies import ladders, matching
from ffn_lab.studies.decide import screening
from ffn_lab.studies.plan import fairness, texts
from ffn_lab.studies.plan.sharing import Sharing
from ffn_lab.studies.spec import Arm, StudySpec
from ffn_lab.system.console import warn


def outline(
    spec: StudySpec, sharing: Sharing, machine: Machine, *, keeps_auto: bool = False
) -> Proposal:
    """Without its times. It `keeps_auto` as the precision, for other machines' devices."""
    arms = spec.models()
    if names_fineweb(arms[0].config.data.dataset):
        sharing.session = texts.Outlining(sharing.session)
    session = sharing.session
    data, default = session.dataset(arms[0].config)
    # Sizing a faulty block would fail with less to say. In a task, it only takes no part.
    passed = {} if spec.task else _checked(spec, arms, session)
    spec = fairness.settled(spec, arms, session)
    arms, absent = spec.models(), dict[str, str]()
    if spec.task:
        arms, absent = fairness.in_a_task(spec.task, arms, session)
        passed = _checked(spec, arms, session)
    metric, margin = _measure(spec, arms, data.spec)
    arms = [arm.with_settings(_filled_in(arm, machine, metric, default)) for arm in arms]
    for caution in session.cluster.devices.cautions:
        warn(caution)

    def scales(config: Config) -> matching.Measure:
        return functools.partial(session.cost, spec=session.dataset(config)[0].spec)

    ladder = ladders.of(spec)
    arms, amount = ladder.sized(
        arms, scales, lambda c: resolve.steps_on(session.dataset(c)[0], c.train)
    )
    planned = [
        _planned(spec, arm, number, passed[arm.entrant].unreached, session)
        for number, arm in enumerate(arms, 1)
    ]
    for at, arm in enumerate(arms if keeps_auto else ()):
        planned[at] = planned[at].with_settings({"train.precision": arm.config.train.precision})
    of_challengers = [passed[name].checks for name in spec.challengers if passed[name].checks]
    plan = Plan(
        name=spec.name,
        question=spec.question,
        definition=spec.model_dump(mode="json", exclude_defaults=True),
        dataset=data.spec.name,
        data_cautions=fairness.cautions(spec, arms, scales, passed),
        metric=metric,
        split=spec.scored_split,
        margin=margin,
        budget=(ladder.budget[0], amount) if ladder.budget else None,
        contrasts=spec.pairs(arms),
        folds=spec.folds,
        rounds=spec.rounds,
        arms=planned,
        ladder=spec.ladder,
        is_ranked=spec.ranked,
        challengers=spec.challengers,
        screening=screening.schedule(len(spec.challengers)),
        checks=[c.name for c in checks.ALL if all(c.name in own for own in of_challengers)]
        if of_challengers
        else None,
        task=spec.task,
        absent=absent,
        why=spec.why,
    )
    return Proposal(plan=plan, machine=sharing.arranged(plan, machine, may_measure=False))


def timed(outlined: Proposal, sharing: Sharing, hours: float | None) -> Proposal:
    """With the sizes that fit the `hours` even if all seeds are needed, or else the smallest."""

    def proposal(plan: Plan) -> Proposal:
        plan, machine = sharing.timed(plan, outlined.machine)
        shards = {fineweb.shards(arm.config.data.dataset) for arm in plan.arms}
        needs = [fineweb.needs(count) for count in shards if count]
        return Proposal(plan=plan, machine=machine, needs=needs)

    whole = outlined.plan
    if not hours:
        return proposal(whole)
    amounts = sorted({arm.amount for arm in whole.arms})
    climbed = (proposal(whole.up_to(amount)) for amount in amounts)
    fitting = [next(climbed)]
    if fitting[0].longest_seconds <= 3600 * hours:
        fitting += itertools.takewhile(lambda each: each.longest_seconds <= 3600 * hours, climbed)
    sizes = whole.definition["sizes"]
    assert isinstance(sizes, list)
    definition = whole.definition | {"sizes": sizes[: len(fitting)]}
    plan = fitting[-1].plan.model_copy(update={"definition": definition})
    return fitting[-1].model_copy(update={"plan": plan})


def with_data(proposal: Proposal, session: Session) -> Proposal:
    """Every check of the study has passed once this returns."""
    plan, arms, cautions = proposal.plan, list[ArmPlan](), list[str]()
    seen: dict[tuple[str, str], tuple[list[str], DataSpec]] = {}
    held_out: dict[str, list[float]] = {}
    for arm in plan.arms:
        run = _prepared(arm.name, arm.config, session)
        data = run.data
        if (source := (data.origin, arm.config.data.tokens)) not in seen:
            seen[source] = overview.lines(data), data.spec
        if data.spec.metric != (first := next(iter(seen.values()))[1].metric):
            raise InputError(f"The arm {arm.name} has no {first}, so it cannot be compared.")
        if (sizes := data.validation.text_bytes()) is not None:
            held_out.setdefault(data.origin, []).append(float(sizes.sum()))
        elif plan.metric == Metric.BITS_PER_BYTE:
            raise InputError(
                f"The tokenizer of {arm.name} drops or changes some of the text, so it has no bits "
                "per byte to compare. Choose another data.tokens."
            )
        cautions += data.cautions
        arms.append(arm.model_copy(update={"passes": _passes(arm.rung, run), **dict(run.size())}))
    cautions += (
        texts.check_enough(arms, data) if plan.ladder == "standard" else texts.repetition(arms)
    )
    if any(max(sizes) > 1.01 * min(sizes) for sizes in held_out.values()):
        cautions.append(
            "The arms are not scored on quite the same text. With data.tokens=bytes, a single file "
            "keeps its own encoding and line ends, and is split by bytes."
        )
    found = {
        "arms": arms,
        "dataset": ", ".join(dict.fromkeys(spec.name for _, spec in seen.values())),
        "data_cautions": [*dict.fromkeys(cautions + plan.data_cautions)],
    }
    lines = [line for lines, _ in seen.values() for line in lines]
    return Proposal(plan=plan.model_copy(update=found), machine=proposal.machine, overview=lines)


def _checked(spec: StudySpec, arms: list[Arm], session: Session) -> dict[str, checks.Passed]:
    """For each entrant. A challenge tries its challengers and any plug-in in every way."""
    passed = {}
    for arm in (arm for arm in arms if not arm.place):
        model, data = arm.config.model, session.dataset(arm.config)[0]
        is_tried = arm.entrant in spec.challengers or (spec.challengers and model.plugin_parts)
        in_a_challenge = bool(is_tried) and model.block not in NO_BLOCKS
        passed[arm.entrant] = checks.run(arm.config, data.spec, in_a_challenge=in_a_challenge)
    return passed


def _filled_in(arm: Arm, machine: Machine, metric: Metric, dataset: str) -> settings.Settings:
    """Which data set is the default may depend on the network, so all arms get the same."""
    filled: settings.Settings = {"runtime.threads": machine.threads}
    filled["runtime.replicas"] = arm.config.runtime.replicas or 1
    filled["data.dataset"] = arm.config.data.dataset or dataset
    usual = {"train.select_by": metric.value} | ({"probes.memory": True} if arm.rung else {})
    return filled | {key: value for key, value in usual.items() if key not in arm.fixed}


def _prepared(name: str, config: Config, session: Session) -> train.Run:
    try:
        return train.prepare(session, config)
    except InputError as error:
        raise InputError(f"In the arm {name}: {error}") from None


def _planned(
    spec: StudySpec, arm: Arm, number: int, unreached: list[str], session: Session
) -> ArmPlan:
    run = _prepared(arm.name, texts.with_shards(arm.config), session)
    ignored, (rates, decays) = run.ignored() + unreached, spec.search(arm)
    for key in arm.fixed.intersection(ignored):
        inside = plugins_named(arm.config.model)
        warn(f"In the arm {arm.name}, {key} has no effect inside the {inside}.")
    return ArmPlan(
        name=arm.name,
        folder=f"{number:02}_{re.sub('[^A-Za-z0-9]+', '_', arm.name).strip('_')[:40]}",
        factors=settings.as_json(arm.factors),
        config=run.config,
        ignored=ignored,
        learning_rates=rates,
        weight_decays=decays,
        rung=arm.rung,
        is_costly=ladders.of(spec).is_costly(arm),
        passes=_passes(arm.rung, run),
        **dict(run.size()),
        trial_seconds=0,
        setup_seconds=0,
    )


def _passes(rung: object, run: train.Run) -> float | None:
    examples = (run.config.train.steps or 0) * run.config.train.examples_per_step
    return examples / run.data.epoch if rung else None


def _measure(spec: StudySpec, arms: list[Arm], data: DataSpec) -> tuple[Metric, float]:
    """The metric, and the margin in it."""
    if (metric := spec.metric or data.metric) not in data.metrics:
        raise InputError(f"This data has no {metric}. Use metric: {data.metric}.")
    if data.tokens and len({arm.config.data.tokens for arm in arms}) > 1:
        if spec.metric not in (None, Metric.BITS_PER_BYTE):
            warn(f"The arms' tokens differ, so they are compared in bits per byte, not {metric}.")
        metric = Metric.BITS_PER_BYTE
    return metric, metric.margin(data.target_std) if spec.margin is None else spec.margin
