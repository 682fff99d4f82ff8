"""What is printed of a study before it has results: its plan, and a ladder's early gaps."""

from collections.abc import Mapping, Sequence

from ffn_lab.errors import either
from ffn_lab.report import study_text
from ffn_lab.store.results import Gap
from ffn_lab.store.study import HIGH_RATE, ArmPlan, DryRun, Grouping, Plan, Proposal
from ffn_lab.system.console import counted, duration, in_bytes, say, short, show_table, warn


def show(proposal: Proposal, reused: Mapping[str, int]) -> DryRun:
    """`reused` counts each arm's trials that other studies have run."""
    plan, jobs, word = proposal.plan, proposal.machine.jobs, study_text.arm_word(proposal.plan)
    for line in proposal.overview:
        say(line)
    for caution in plan.data_cautions:
        warn(caution)
    for block, cause in plan.absent.items():
        say(f"{block} cannot take part. {cause}.")
    if plan.checks:
        passes = "pass" if plan.screening else "passes"
        say(f"{either(plan.challengers, 'and')} {passes} the checks: {', '.join(plan.checks)}.")
    say(f"Devices: {proposal.machine.device}, {counted(jobs, 'training run')} at a time")
    header = [word, "width", "parameters", "FLOPs", "steps", "learning rates", "time per run"]
    show_table(header, [_row(arm, plan) for arm in plan.arms])
    if plan.arms[0].rung:
        say("")
        show_table(*_sizes_table(plan, jobs, reused))
    trials, seconds = sum(plan.foreseen().values()), plan.estimated_seconds(jobs, reused)
    seconds += proposal.seconds_to_download
    if count := sum(reused.values()):
        say(f"Earlier studies have made {counted(count, 'run')} that this one will reuse.")
    if plan.screening:
        rounds = (f"{each.kept} after {counted(each.seeds, 'seed')}" for each in plan.screening)
        say(
            f"Of {len(plan.challengers)} challengers, the screening keeps at most "
            f"{either(rounds, 'and')}. The rest are dropped, and the verdicts come from other "
            f"seeds and the {plan.split} split."
        )
    folds = f" in each of {plan.folds} folds" if plan.folds else ""
    added = ["learning rates where the best is at an end"] if _is_tuned(plan) else []
    added += ["seeds while a comparison is undecided"] if plan.rounds[-1].is_auto else []
    say(
        f"The study has {trials} training runs on {plan.dataset}, with "
        f"{counted(plan.least_seeds, 'seed')} per {word}{folds}."
        + (f" It adds {', and '.join(added)}." if added else "")
    )
    longest = proposal.seconds_to_download + plan.longest_seconds(jobs, reused)
    at_most = f", or {duration(longest)} if every {word} needs all {plan.rounds[-1].seeds} seeds"
    say(f"It should take {duration(seconds)}{at_most if plan.rounds[-1].is_auto else ''}.")
    needs, downloads = proposal.needs, proposal.downloads
    fetched, disk = sum(downloads.values()), in_bytes(plan.estimated_bytes())
    if needs:
        cached = fetched + sum(each.tokens for each in needs)
        say(
            f"It downloads {counted(len(downloads), 'shard')} of {plan.dataset} "
            f"({in_bytes(fetched)}), which takes about "
            f"{duration(proposal.seconds_to_download)} of that. It needs about {disk} of disk in "
            f"its folder, and up to {in_bytes(cached)} in the cache."
        )
    else:
        say(f"It needs about {disk} of disk, and has nothing more to download.")
    for line in group_lines(proposal.machine.groups):
        say(line)
    return DryRun(
        trials=trials,
        estimated_seconds=seconds,
        download_bytes=fetched,
        disk_bytes=plan.estimated_bytes(),
        why=plan.why,
        arms=plan.arms,
    )


def show_rest(plan: Plan, jobs: int, left: Mapping[str, int], most: Mapping[str, int]) -> DryRun:
    """What resuming a study would cost. Each arm has so many trials `left`, or at `most`."""
    seconds, trials = plan.seconds_for(left, jobs), sum(left.values())
    if trials:
        header = [study_text.arm_word(plan), "runs left", "time per run"]
        arms = (arm for arm in plan.arms if left.get(arm.name))
        show_table(header, [[a.name, str(left[a.name]), duration(a.trial_seconds)] for a in arms])
        say(
            f"Resuming takes {counted(trials, 'more training run')}, and about {duration(seconds)}."
        )
    else:
        say("The study has no training run left to make. --seeds or --max_seeds can add some.")
    if trials and sum(most.values()) > trials:
        say(
            f"If what is undecided needs all {plan.rounds[-1].seeds} seeds, expect "
            f"{sum(most.values())} runs and {duration(plan.seconds_for(most, jobs))}."
        )
    return DryRun(
        trials=trials,
        estimated_seconds=seconds,
        download_bytes=0,
        disk_bytes=plan.estimated_bytes(left),
        why=plan.why,
        arms=plan.arms,
    )


def _is_tuned(plan: Plan) -> bool:
    return any(len(arm.learning_rates) > 1 for arm in plan.arms)


def group_lines(groups: Mapping[str, Grouping]) -> list[str]:
    said = []
    if sizes := [group.size for group in groups.values() if group.size > 1]:
        said.append(
            f"Up to {max(sizes)} runs that differ only in seed, learning rate and weight decay "
            "train as one group, and each is given its share of the group's time."
        )
    for reason in dict.fromkeys(group.reason for group in groups.values() if group.reason):
        arms = [name for name, group in groups.items() if group.reason == reason]
        said.append(f"Each run of {either(arms, 'and')} trains alone, because {reason}.")
    return said


def _sizes_table(
    plan: Plan, jobs: int, reused: Mapping[str, int]
) -> tuple[list[str], list[list[str]]]:
    sizes: dict[str, list[ArmPlan]] = {}
    for arm in plan.arms:
        sizes.setdefault(arm.rung.label if arm.rung else "", []).append(arm)
    is_text = plan.arms[0].config.model.window
    header = ["size", "depth", "width", *(["heads", "context"] if is_text else []), "batch"]
    header += ["tokens" if is_text else "examples", "passes", "runs", "time"]
    rows, trials, likely = [], plan.foreseen(), plan.foreseen(plan.likely_extra_seeds)
    for label, arms in sizes.items():
        first, keys = arms[0], ["depth", "width", *(["heads", "context"] if is_text else [])]
        shape = [[getattr(arm.config.model, key) for arm in arms] for key in keys]
        shape.append([arm.config.train.examples_per_step for arm in arms])
        work = sum(a.trial_seconds * max(0, likely[a.name] - reused.get(a.name, 0)) for a in arms)
        row = [label, *(", ".join(map(str, dict.fromkeys(values))) for values in shape)]
        row += [short(first.training_data), f"{first.passes or 0:.2f}"]
        rows.append([*row, str(sum(trials[arm.name] for arm in arms)), duration(work / jobs)])
    return header, rows


def gaps_at(size: str, plan: Plan, gaps: Sequence[Gap]) -> str:
    lines = [f"At {size}, the difference in {plan.split} {plan.metric.label} is:"]
    for (i, j), gap in zip(plan.contrasts, gaps, strict=True):
        ours, theirs = plan.arms[i].rung, plan.arms[j].rung
        if ours and theirs and ours.label == size:
            mean = "unknown" if gap.mean is None else f"{gap.mean:+.4f}"
            verdict = f" ({study_text.VERDICTS[gap.verdict]})" if gap.verdict else ""
            lines.append(f"  {ours.line} minus {theirs.line}: {mean}{verdict}")
    return "\n".join(lines)


def _row(arm: ArmPlan, plan: Plan) -> list[str]:
    sizes = ["n/a"] * 3
    if arm.params is not None:
        flops = "unknown" if arm.flops_per_example is None else f"{arm.flops_per_example:,}"
        active = f" ({arm.active_params:,} active)" if arm.active_params != arm.params else ""
        sizes = [f"{arm.params:,}{active}", flops, f"{arm.config.train.steps:,}"]
    widths = ",".join(map(str, arm.config.model.widths)) or "n/a"
    rates = " ".join(f"{rate:g}" for rate in arm.learning_rates)
    if len(arm.learning_rates) > 1 and not plan.scouts(arm):
        rates = "from the smaller runs"
    if arm.condition == "high_rate":
        rates = f"{HIGH_RATE} times the best"
    return [arm.name, widths, *sizes, rates, duration(arm.trial_seconds)]
