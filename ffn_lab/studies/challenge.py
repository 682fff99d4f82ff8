"""The flags of `challenge` and `leaderboard`, which make a spec from parts alone."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from ffn_lab.config import settings
from ffn_lab.config.given import PathLike
from ffn_lab.config.settings import Settings
from ffn_lab.errors import InputError, either
from ffn_lab.store.given import gather
from ffn_lab.store.run import Metric
from ffn_lab.store.study import Plan
from ffn_lab.studies import entrants, ladders, sizes
from ffn_lab.studies.decide import rounds
from ffn_lab.studies.entrants import SETTINGS
from ffn_lab.studies.request import Request
from ffn_lab.studies.spec import Against, StudySpec
from ffn_lab.system.plugins import Part

Entrants = dict[str, Settings]  # By their labels.
_USUAL_RIVALS = {  # In the study's question.
    "block": "the standard feedforward blocks",
    "norm": "the standard norms",
    "token_mixing": "the standard token mixing",
    "residual": "the plain sum",
    SETTINGS: "the unchanged model",
}
_WHY = "--why measures feedforward blocks alone, on tasks without a norm, tokens or a skip."


@dataclass(frozen=True, kw_only=True)
class OnALadder(Request):
    """What the two commands share."""

    block: PathLike | Sequence[PathLike] | None = None
    rivals: str | Sequence[PathLike] | None = None
    model: str | None = None
    quick: bool = False
    ladder: str | None = None
    hours: float | None = None
    why: bool = False
    robust: bool = False
    registered: Sequence[Part] = ()  # What the plug-ins hold, which only a worker can tell.

    def __post_init__(self) -> None:
        own = filter(entrants.is_plugin, [*self.blocks, *entrants.listed(self.rivals)])
        object.__setattr__(
            self, "plugins", tuple({str(f): f for f in (*self.plugins, *own)}.values())
        )
        super().__post_init__()
        for file in self.settings_files:  # Its faults need no worker.
            entrants.find(file, ())
        if self.quick and (self.sizes or self.hours is not None):
            other = "--sizes" if self.sizes else "--hours"
            raise InputError(f"--quick and {other} both choose the sizes. Give one.")
        if self.sizes is not None:
            sizes.parse(self.sizes)
        if self.ladder is not None:
            if (name := str(self.ladder).strip().lower()) not in ladders.FIXED:
                raise InputError(f"There is no ladder named {self.ladder}. Use small or standard.")
            object.__setattr__(self, "ladder", name)
        if self.ladder == "standard" and self.quick:
            raise InputError("--quick is a size of the small ladder. Leave out --ladder=standard.")
        if self.ladder == "standard" and self.hours is None and not (self.sizes or self.resume):
            object.__setattr__(self, "hours", ladders.USUAL_HOURS)
        if self.hours is None:
            return
        if not (isinstance(self.hours, int | float) and 0 < self.hours < math.inf):
            raise InputError(f"--hours={self.hours} is refused: it should be above 0.")
        if self.ladder == "small":
            raise InputError("--hours is for the standard ladder. Leave out --ladder=small.")
        if self.ray is not None:
            raise InputError(
                "The lab cannot tell how far a cluster gets in so many hours. Give --sizes, "
                "such as blocks:0.8M,blocks:2.7M, and no --hours."
            )

    def knowing(self, registered: Sequence[Part]) -> Self:
        return replace(self, registered=registered)

    @property
    def settings_files(self) -> list[PathLike]:
        return [*filter(entrants.is_yaml, [*self.blocks, *entrants.listed(self.rivals)])]

    @property
    def replacing(self) -> str:
        """The kind of part in which its entrants differ."""
        return "block"

    @cached_property
    def everything(self) -> Settings:
        return gather(self.settings, self.model, self.config)

    @cached_property
    def given(self) -> Settings:
        """Without those that describe the challenger, and so must not reach its rivals."""
        own = ("model.block", "model.activation") if self.replacing == "block" else ()
        kept = {key: value for key, value in self.everything.items() if not key.startswith(own)}
        return {key: value for key, value in kept.items() if key != f"model.{self.replacing}"}

    @property
    def blocks(self) -> list[PathLike]:
        given = self.block if isinstance(self.block, list | tuple) else [self.block]
        return [word for block in given for word in entrants.listed(block)]

    def changes(self) -> dict[str, object]:
        fields = super().changes() | ({"sizes": [ladders.QUICK_SIZE]} if self.quick else {})
        if self.resume and self.hours is not None:  # They chose among the sizes at the start.
            fields.pop("sizes", None)
        return fields | {k: v for k in ("ladder", "why", "robust") if (v := getattr(self, k))}

    def command(self, plan: Plan, kept: Mapping[str, str]) -> list[str]:
        """With the sizes that its hours were found to allow."""
        if self.hours:
            found = {f"{arm.rung.kind}:{arm.rung.amount}": None for arm in plan.arms if arm.rung}
            return replace(self, ladder=plan.ladder, hours=None, sizes=[*found]).command(plan, kept)
        blocks, rivals = (
            [kept.get(str(word), str(word)) for word in words]
            for words in (self.blocks, entrants.listed(self.rivals))
        )
        words = [self.name, *blocks]
        words += [f"--rivals={','.join(rivals)}"] if rivals else []
        words += [f"--{flag}" for flag in ("quick", "why", "robust") if getattr(self, flag)]
        words += [f"--ladder={self.ladder}"] if self.ladder else []
        others = [f"--plugin={f}" for f in kept.values() if f not in (*blocks, *rivals)]
        return ["python", "run.py", *words, *self.flags(self.everything), *others]

    def _named(self, words: Sequence[PathLike], *, are_rivals: bool = False) -> Entrants:
        """A file of settings can change anything, so it can meet any rival, and be one."""
        found = [entrants.find(word, self.registered, None, self.replacing) for word in words]
        for name, count in Counter(entry.label for entry in found).items():
            if count > 1:
                raise InputError(f"{name} is named twice. Keep one.")
        for entry in (entry for entry in found if entry.replaces != self.replacing):
            if not (are_rivals and SETTINGS in (entry.kind, self.replacing)):
                raise InputError(
                    f"This {self.name} is for a {entrants.WORDS[self.replacing]}, and {entry.name} "
                    f"is a {entrants.WORDS[entry.replaces]}. Give that a challenge of its own."
                )
        return {entry.label: entry.settings for entry in found}

    def _on_its_ladder(self, spec: StudySpec) -> StudySpec:
        """The flags go over the `spec`, which has what is to be asked of its entrants."""
        layers = (*spec.arms.values(), self.given)
        has_experts = any(
            "moe" in re.findall(r"\w+", str(own.get("model.block")).lower()) for own in layers
        )
        spec = spec.changed(budget="active" if has_experts else None).changed(**self.changes())
        usual = ladders.suited(spec.rungs[0], spec.base) if spec.sizes else "small"
        name = spec.ladder or ("standard" if self.hours else usual)
        ladder = ladders.FIXED[name]
        if spec.seeds in ("auto", None):
            is_screened = len(self.blocks) > 1
            is_short = self.quick and not is_screened
            most = ladders.QUICK_SEEDS if is_short else ladder.MAX_SEEDS[is_screened]
            spec = spec.changed(seeds="auto", max_seeds=spec.max_seeds or most)
        chosen = spec.sizes or ladder.SIZES
        return spec.changed(ladder=name, sizes=chosen, hours=self.hours, metric=Metric.LOSS)


@dataclass(frozen=True, kw_only=True)
class Challenge(OnALadder):
    """The arguments of `api.challenge`."""

    name: str = "challenge"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.blocks or self.resume):
            raise InputError(
                "challenge needs a part: a Python file, a YAML file of settings, or a name such as "
                "geglu."
            )
        if self.rivals is not None and not entrants.listed(self.rivals):
            raise InputError("--rivals is empty. Name parts or files, as in gelu,mine.py.")
        rivals = entrants.listed(self.rivals or entrants.RIVALS["block"])
        if len(self.blocks) + len(rivals) > entrants.MAX_ENTRANTS:
            raise InputError(f"A challenge has at most {entrants.MAX_ENTRANTS} parts and rivals.")

    @cached_property
    def replacing(self) -> str:
        if not self.blocks:
            return "block"
        choice = None if self.blocks[1:] else self.everything
        return entrants.find(self.blocks[0], self.registered, choice).replaces

    def continues(self, plan: Plan) -> bool:
        stored = plan.definition.get("arms")
        arms = stored if isinstance(stored, dict) else {}
        if self.why and not all(map(_is_a_block, arms.values())):
            raise InputError(_WHY)
        if self.rivals is not None and {*self._rival_names(), *plan.challengers} != arms.keys():
            return False
        if not self.blocks:
            return self.given == self.everything
        asked = {name: settings.as_json(own) for name, own in self._challengers().items()}
        return asked == {name: arms.get(name) for name in plan.challengers}

    def _asked(self) -> StudySpec:
        """A rival that is also a challenger is only that."""
        challengers, rivals = self._challengers(), self._rivals()
        if not (others := [name for name in rivals if name not in challengers]):
            raise InputError("Every rival is also a challenger. Name another with --rivals.")
        if self.why and not all(map(_is_a_block, (rivals | challengers).values())):
            raise InputError(_WHY)
        first, *later = challengers
        against = either(others, "and") if self.rivals else _USUAL_RIVALS[self.replacing]
        several = "changes" if self.replacing == SETTINGS else f"{entrants.WORDS[self.replacing]}s"
        spec = StudySpec(
            name=f"challenge {f'{len(challengers)} {several}' if later else first}",
            question=f"Is {f'any of these {several}' if later else first} better than {against}?",
            arms=rivals | challengers,
            contrasts=Against(challenger=tuple(challengers)),
        )
        return self._on_its_ladder(spec)

    def _rivals(self) -> Entrants:
        if self.rivals is not None:
            return self._named(entrants.listed(self.rivals), are_rivals=True)
        is_text = self.replacing == "token_mixing" and ladders.backbone(self.given).model.window
        return self._named(["attention"] if is_text else entrants.RIVALS[self.replacing])

    def _rival_names(self) -> list[str]:
        """Of any kind, since a challenge can be resumed without naming its challenger."""
        words = entrants.listed(self.rivals)
        return [entrants.find(w, self.registered, None, self.replacing).label for w in words]

    def _challengers(self) -> Entrants:
        own = {key: value for key, value in self.everything.items() if key not in self.given}
        if len(self.blocks) > 1:
            if own:
                raise InputError(
                    f"{min(own)} is for a single challenger. Put the value in that part's file."
                )
            return self._named(self.blocks)
        (word,) = self.blocks
        entry = entrants.find(word, self.registered, own, self.replacing)
        arguments = {key: value for key, value in own.items() if key.startswith("model.block_args")}
        choice = {f"model.{entry.kind}"} if entrants.is_plugin(word) else set()
        if others := own.keys() - {*arguments, *choice}:
            raise InputError(
                f"The challenger is {entry.name}, and --rivals names its rivals. "
                f"Leave out {min(others)}."
            )
        choices, rivals = entry.settings | arguments, self._rivals()
        label = entry.label + (" (yours)" if entry.label in rivals else "")
        return {next((name for name in rivals if rivals[name] == choices), label): choices}


@dataclass(frozen=True, kw_only=True)
class Ranking(OnALadder):
    """The arguments of `api.leaderboard`: every block against GELU."""

    name: str = "leaderboard"

    def __post_init__(self) -> None:
        super().__post_init__()
        if own := self.everything.keys() - self.given.keys():
            raise InputError(f"A leaderboard chooses each block itself. Leave out {min(own)}.")
        if str(self.seeds).lower() == "auto":
            raise InputError("A leaderboard gives all blocks the same seeds. Give a number.")

    def continues(self, plan: Plan) -> bool:
        return not self.blocks or self._asked().arms.keys() == {arm.line for arm in plan.arms}

    def _asked(self) -> StudySpec:
        blocks = [name for name, kind in entrants.built_in().items() if kind == "block"]
        plugged = [part.name for part in self.registered if part.kind in ("block", "activation")]
        usual = list(dict.fromkeys([*entrants.RIVALS["block"], *blocks, *plugged]))
        spec = StudySpec(
            name="leaderboard",
            question="Which block is best?",
            arms=self._named(["gelu"]) | self._named(self.blocks or usual),
            ranked=True,
            seeds=rounds.FIRST_ROUND,
        )
        return self._on_its_ladder(spec)


def _is_a_block(own: object) -> bool:
    return isinstance(own, dict) and all(key.startswith("model.block") for key in own or [""])
