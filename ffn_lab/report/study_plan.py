"""A study's plan, as it is printed before the trials start."""

from ffn_lab.records.study import ArmPlan, DryRun, Proposal
from ffn_lab.system.console import duration, say, show_table, warn


def show(proposal: Proposal) -> DryRun:
    plan, jobs = proposal.plan, proposal.machine.jobs
    say("\n".join(proposal.overview))
    for caution in plan.data_cautions:
        warn(caution)
    say(f"Devices: {proposal.device}, {jobs} trial(s) at a time")
    header = ["arm", "width", "parameters", "FLOPs", "steps", "learning rates", "time per trial"]
    show_table(header, [_row(arm) for arm in plan.arms])
    trials = sum(plan.trials_an_arm + arm.first_points for arm in plan.arms)
    seconds = plan.estimated_seconds(jobs)
    say(
        f"The study has {trials} trials on {plan.dataset}, with {plan.least_seeds} seed(s) per arm"
        f"{f' in each of {plan.folds} folds' if plan.folds else ''}, which should take "
        f"{duration(seconds)}. It adds trials to refine a learning rate or to check a winner"
        f"{', and seeds until every comparison is decided' * plan.looks[-1].is_auto}."
    )
    return DryRun(trials=trials, estimated_seconds=seconds, arms=plan.arms)


def _row(arm: ArmPlan) -> list[str]:
    sizes = ["n/a"] * 3
    if arm.params is not None:
        flops = "unknown" if arm.flops_per_example is None else f"{arm.flops_per_example:,}"
        active = f" ({arm.active_params:,} active)" if arm.active_params != arm.params else ""
        sizes = [f"{arm.params:,}{active}", flops, f"{arm.config.train.steps:,}"]
    widths = ",".join(map(str, arm.config.model.widths)) or "n/a"
    rates = " ".join(f"{rate:g}" for rate in arm.learning_rates)
    return [arm.name, widths, *sizes, rates, duration(arm.trial_seconds)]
