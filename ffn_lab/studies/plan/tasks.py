"""What the study of a task can settle only once its blocks are built."""

from ffn_lab.config.kinds import TaskName
from ffn_lab.errors import InputError
from ffn_lab.runs.session import Session
from ffn_lab.studies.spec import Arm


def settled(task: TaskName, arms: list[Arm], session: Session) -> tuple[list[Arm], dict[str, str]]:
    """Without the blocks that cannot take part, and the cause for each of those."""
    data, arms = session.dataset(arms[0].config)[0].spec, [*arms]
    absent, sizes = dict[str, str](), dict[str, set[int]]()
    for at, arm in enumerate(arms):
        block = str(arm.factors["arm"])
        try:
            params = session.cost(arm.config.model, data).own("params")
        except InputError as error:
            # Its first sentence is the cause. The way out is for a single run.
            absent.setdefault(block, str(error).partition(". ")[0].rstrip("."))
            continue
        sizes.setdefault(block, set()).add(params)
        if task == "facts":  # A block of any size is then as full as the others.
            facts = round((arm.config.data.train_examples or 0) * params / 1000)
            arms[at] = arm.with_settings({"data.train_examples": facts})
    if task == "smooth":
        rigid = [block for block, seen in sizes.items() if len(seen) == 1 and block not in absent]
        absent |= dict.fromkeys(rigid, "Its size is the same at all of these values of `hidden`")
    if not (kept := [arm for arm in arms if arm.factors["arm"] not in absent]):
        raise InputError(f"No block can take part. {min(absent.values())}. Add one that can.")
    return kept, absent
