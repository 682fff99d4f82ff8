"""`challenge`: the study of some blocks against their rivals, made from the blocks alone."""

import abc
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, get_args

from ffn_lab.config.given import PathLike
from ffn_lab.config.settings import Settings
from ffn_lab.errors import InputError, either
from ffn_lab.store.folders import StudyFolder
from ffn_lab.store.given import gather
from ffn_lab.store.study import LadderName, Plan
from ffn_lab.studies.define import definition, entrants
from ffn_lab.studies.define.definition import Study
from ffn_lab.studies.define.request import Request
from ffn_lab.studies.define.sizes import ladders, parsing
from ffn_lab.system.plugins import Part

Arms = dict[str, Settings]  # By their labels.
# Settings that describe the challenger, and so must not reach its rivals.
_OF_THE_CHALLENGER = ("model.block", "model.activation")


@dataclass(frozen=True)
class ChallengeStudy(Study):
    """As it is before its blocks have been built."""

    asked: dict[str, object] = field(default_factory=dict)  # The tree that it was read from.
    given: Settings = field(default_factory=dict)

    @classmethod
    def of(cls, tree: dict[str, object], given: Settings, name: str) -> Self:
        study = definition.from_tree(Path("challenge.yaml"), tree, given)
        fields: dict[str, Any] = vars(study) | {"name": name}
        return cls(**fields, asked=tree, given=given)

    def knowing(self, *, is_sparse: bool, changes: Arms) -> Study:
        """A block with tables or experts is matched by what a token uses of them."""
        tree: dict[str, Any] = dict(self.asked)
        if is_sparse:
            tree.setdefault("budget", "active")
        tree["arms"] = {name: arm | changes.get(name, {}) for name, arm in tree["arms"].items()}
        return replace(self.of(tree, self.given, self.name), is_outline=self.is_outline)


@dataclass(frozen=True, kw_only=True)
class OnALadder(Request, abc.ABC):
    """What `challenge` and `leaderboard` share."""

    block: PathLike | Sequence[PathLike] | None = None
    model: str | None = None
    quick: bool = False
    ladder: str | None = None
    hours: float | None = None
    why: bool = False
    registered: Sequence[Part] = ()  # What the plug-ins hold. Only a worker can tell.

    def __post_init__(self) -> None:
        super().__post_init__()
        files = {str(file): file for file in (*self.plugins, *self.files)}
        object.__setattr__(self, "plugins", tuple(files.values()))
        if self.quick and (self.sizes or self.hours is not None):
            other = "--sizes" if self.sizes else "--hours"
            raise InputError(f"--quick and {other} both choose the sizes. Give one.")
        if self.sizes is not None:
            parsing.parse(self.sizes)
        if self.ladder is not None and self._named_ladder is None:
            raise InputError(f"There is no ladder named {self.ladder}. Use small or standard.")
        if self._named_ladder == "standard" and self.quick:
            raise InputError("--quick is a size of the small ladder. Leave out --ladder=standard.")
        if self._named_ladder == "standard" and not (self.sizes or self.resume):
            hours = ladders.USUAL_HOURS if self.hours is None else self.hours
            object.__setattr__(self, "hours", hours)
        if self.hours is not None:
            if not (isinstance(self.hours, int | float) and 0 < self.hours < math.inf):
                raise InputError(f"--hours={self.hours} is refused: it should be above 0.")
            if self._named_ladder == "small":
                raise InputError("--hours is for the standard ladder. Leave out --ladder=small.")
            if self.ray is not None:
                raise InputError(
                    "The lab cannot tell how far a cluster gets in so many hours. Give --sizes, "
                    "such as blocks:0.8M,blocks:2.7M, and no --hours."
                )

    @cached_property
    def everything(self) -> Settings:
        return gather(self.settings, self.model, self.config)

    @cached_property
    def given(self) -> Settings:
        return {k: v for k, v in self.everything.items() if not k.startswith(_OF_THE_CHALLENGER)}

    def knowing(self, registered: Sequence[Part]) -> Self:
        return replace(self, registered=registered)

    @abc.abstractmethod
    def continues(self, plan: Plan) -> bool:
        """Whether it has the plan's blocks. Other changes are refused as they are for any study."""

    def up_to(self, plan: Plan) -> Self:
        """With the sizes that its hours were found to allow."""
        sizes = {f"{arm.rung.kind}:{arm.rung.amount}": None for arm in plan.arms if arm.rung}
        return replace(self, ladder=plan.ladder, hours=None, sizes=list(sizes))

    def study_keys(self) -> dict[str, object]:
        keys = super().study_keys() | ({"sizes": [ladders.QUICK_SIZE]} if self.quick else {})
        if self.resume and self.hours is not None:  # They chose among the sizes at the start.
            keys.pop("sizes", None)
        return keys | ({"ladder": self._named_ladder} if self._named_ladder else {})

    @property
    def blocks(self) -> list[PathLike]:
        given = self.block if isinstance(self.block, list | tuple) else [self.block]
        return [word for block in given for word in entrants.listed(block)]

    @property
    def files(self) -> list[PathLike]:
        return list(filter(entrants.is_file, self.blocks))

    def arms(self, words: Sequence[PathLike]) -> Arms:
        found = Counter(entrants.find(word, self.registered) for word in words)
        if twice := [entrant.name for entrant, count in found.items() if count > 1]:
            raise InputError(f"{twice[0]} is named twice. Keep one.")
        return {entrant.label: entrant.settings for entrant in found}

    def command_with(self, flags: list[str]) -> list[str]:
        words = [self.name, *map(str, self.blocks), *flags]
        words += ["--quick"] if self.quick else []
        words += ["--why"] if self.why else []
        words += [f"--ladder={self._named_ladder}"] if self._named_ladder else []
        others = [f"--plugin={file}" for file in self.plugins if file not in self.files]
        return ["python", "run.py", *words, *self.flags(self.everything), *others]

    def on_its_ladder(self, arms: Arms, tree: dict[str, object], name: str) -> Study:
        """`tree` has what is to be asked of the arms."""
        keys, ladder = self.study_keys(), self._named_ladder
        if ladder is None and self.hours is not None:
            ladder = "standard"
        sizes = keys.get("sizes") or (
            ladders.STANDARD_SIZES if ladder == "standard" else ladders.SMALL_SIZES
        )
        ladder = ladder or ladders.suited(parsing.parse(sizes), self.given)
        tree = tree | {"arms": arms, "metric": "loss", "ladder": ladder, "sizes": sizes}
        if "seeds" not in tree and str(self.seeds).lower() in ("auto", "none"):
            tree |= {"seeds": "auto", "max_seeds": ladders.max_seeds(ladder, len(self.blocks))}
        if any(arm.get("model.block") == "moe" for arm in arms.values()):
            tree["budget"] = "active"
        tree |= keys
        tree["base"] = base = ladders.backbone(ladder, parsing.parse(sizes)[0], self.given)
        if not self.given.keys() & {"train.steps", "train.epochs"}:
            is_text = "model.context" in base
            length = ladders.TOKENS_PER_PARAM[ladder] if is_text else ladders.EXAMPLES_PER_PARAM
            tree.setdefault("data_per_param", length)
        return self.checked(ChallengeStudy.of(tree, self.given, name))

    @property
    def _named_ladder(self) -> LadderName | None:
        asked = str(self.ladder).strip().lower()
        return next((name for name in get_args(LadderName) if name == asked), None)


@dataclass(frozen=True, kw_only=True)
class Challenge(OnALadder):
    """The arguments of `api.challenge`."""

    rivals: str | Sequence[PathLike] | None = None
    name: str = "challenge"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.blocks or self.resume):
            raise InputError("challenge needs a block: a Python file, or a name such as geglu.")
        if not self._rivals:
            raise InputError("--rivals is empty. Name blocks or files, as in gelu,mine.py.")
        if len(self.blocks) + len(self._rivals) > entrants.MAX_ENTRANTS:
            raise InputError(f"A challenge has at most {entrants.MAX_ENTRANTS} blocks and rivals.")

    def continues(self, plan: Plan) -> bool:
        stored = plan.definition.get("arms")
        arms = stored if isinstance(stored, dict) else {}
        if self.rivals is not None and {*self.arms(self._rivals), *plan.challengers} != arms.keys():
            return False
        if not self.blocks:
            return self.given == self.everything
        return self._challengers() == {name: arms.get(name) for name in plan.challengers}

    def new_study(self) -> Study:
        """A rival that is also a challenger is only that."""
        challengers, rivals = self._challengers(), self.arms(self._rivals)
        if rivals.keys() <= challengers.keys():
            raise InputError("Every rival is also a challenger. Name another with --rivals.")
        labels = list(challengers)
        subject = "any of these blocks" if labels[1:] else labels[0]
        others = "the standard feedforward blocks"
        if self.rivals is not None:
            others = either([name for name in rivals if name not in challengers], "and")
        tree: dict[str, object] = {
            "question": f"Is {subject} better than {others}?",
            "contrasts": {"challenger": labels if labels[1:] else labels[0]},
        }
        if not self.quick:
            tree["longer"] = ladders.TIMES_LONGER
        title = f"{len(labels)} blocks" if labels[1:] else labels[0]
        return self.on_its_ladder(rivals | challengers, tree, f"challenge {title}")

    def command(self, folder: StudyFolder) -> list[str]:
        rivals = ",".join(map(str, self._rivals))
        return self.command_with([] if self.rivals is None else [f"--rivals={rivals}"])

    @property
    def files(self) -> list[PathLike]:
        return [*super().files, *filter(entrants.is_file, self._rivals)]

    @property
    def _rivals(self) -> list[PathLike]:
        return entrants.listed(entrants.RIVALS if self.rivals is None else self.rivals)

    def _challengers(self) -> Arms:
        own = {key: value for key, value in self.everything.items() if key not in self.given}
        if len(self.blocks) > 1:
            if own:
                raise InputError(
                    f"{min(own)} is for a single challenger. Put the value in that block's file."
                )
            return self.arms(self.blocks)
        (word,) = self.blocks
        entrant = entrants.find(word, self.registered, own)
        arguments = {key: value for key, value in own.items() if key.startswith("model.block_args")}
        choice = {f"model.{entrant.kind}"} if entrants.is_file(word) else set()
        if others := own.keys() - {*arguments, *choice}:
            raise InputError(
                f"The challenger is {entrant.name}, and --rivals names its rivals. "
                f"Leave out {min(others)}."
            )
        choices, rivals = entrant.settings | arguments, self.arms(self._rivals)
        label = entrant.label + (" (yours)" if entrant.label in rivals else "")
        return {next((name for name in rivals if rivals[name] == choices), label): choices}
