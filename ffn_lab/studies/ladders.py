"""Every study has a ladder, which gives its models their backbone, shapes, sizes and lengths.

On the two fixed ladders, no model depends on what else is in the study. So results can be compared,
and any two challenges share their rivals' trials.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace

from ffn_lab.config import Config, ModelConfig, precedence
from ffn_lab.config.fields import word
from ffn_lab.config.kinds import FINEWEB
from ffn_lab.config.model import NO_BLOCKS
from ffn_lab.config.settings import Settings
from ffn_lab.errors import InputError
from ffn_lab.store.study import UNITS, LadderName, Rung
from ffn_lab.studies import matching, sizes
from ffn_lab.studies.matching import Matched, Measure, Models
from ffn_lab.studies.spec import Arm, StudySpec
from ffn_lab.system.console import short, warn

SMALL_SIZES, QUICK_SIZE = (23_000, 52_000, 105_000), 52_000
STANDARD_SIZES = ("blocks:0.8M", "blocks:2.7M", "blocks:6.3M", "blocks:21M", "blocks:50M")
USUAL_HOURS, QUICK_SEEDS = 1.0, 8
INSIDE_ATTENTION = {"qk_norm": "QK-norm", "value_residual": "the value residual"}
_PARTS = ("norm", "token_mixing", "residual")
_SHAPE = ("model.depth", "model.width", "model.heads", "model.head_size")
_HEAD_SIZE, _WIDTH_A_BLOCK, _WINDOWS_A_BLOCK = 64, 32, 16
_COSTLY_FROM_DEPTH, _MAX_DEPTH = 8, 64
_STANDARD_FROM = 750_000
_EXAMPLES_PER_PARAM = 2

Scales = Callable[[Config], Measure]  # For the data of these settings.


class Ladder:
    """A study's own: its sizes, or else one size, which is that of its budget or of each arm."""

    def __init__(self, spec: StudySpec) -> None:
        self.spec = spec
        self.budget = None if spec.sizes else sizes.parse_budget(spec.budget)

    def with_backbone(self) -> StudySpec:
        """The spec, with what all of its models share. The user's settings go over that."""
        return self.spec

    def is_costly(self, arm: Arm) -> bool:
        """Whether it starts with only the learning rates that a curve needs."""
        return False

    def sized(
        self, arms: list[Arm], scales: Scales, usual_steps: Callable[[Config], int]
    ) -> tuple[list[Arm], int | None]:
        """The arms at their sizes and lengths, and the amount of a budget that has only one."""
        if not (self.budget or self.spec.sizes):
            return arms, None
        if any(arm.config.model.init_from for arm in arms):
            remedy = "Use --budget=none." if self.budget else "Leave it out."
            raise InputError(f"A model from --init_from cannot be resized. {remedy}")
        groups = [[*group] for _, group in itertools.groupby(arms, lambda arm: arm.place)]
        if not self.budget:
            return self._climbed(groups, scales, usual_steps), None
        sized, amount = [], None
        for group in groups:
            if models := _resizable(group, scales):
                matched, amount = matching.match(models, *self.budget, self._baselines(group))
                group = _with_models(group, matched)
            sized += group
        return sized, None if groups[1:] else amount

    def _climbed(
        self, groups: list[list[Arm]], scales: Scales, usual_steps: Callable[[Config], int]
    ) -> list[Arm]:
        sized: list[Arm] = []
        met: dict[int, int] = {}  # For each size that was asked for, the one that its arms have.
        for group, rung in zip(groups, self.spec.rungs, strict=True):
            smallest = sized[: len(group)]  # The same entrants, once the first size has them.
            group = self._shaped(group, rung, scales)
            if not (models := _resizable(group, scales)):
                raise InputError("None of these arms has a width, so they cannot be given sizes.")
            matched, amount = self._matched(models, rung, self._baselines(group))
            if any(reached >= amount for asked, reached in met.items() if asked < rung.amount):
                raise InputError(
                    f"The size {rung.size} gives no larger models than the one before it. "
                    "Give --sizes that are further apart."
                )
            met.setdefault(rung.amount, amount)
            (model, *_), ((_, measure), *_) = matched.values(), models.values()
            size = self._counted(rung, model, measure, amount)
            if not sized:
                least = size
            for arm, first in zip(_with_models(group, matched), smallest or group, strict=True):
                if rung.condition:
                    examples: float = rung.times_longer * _examples(first.config)
                elif rung.data_per_param:
                    examples = rung.data_per_param * size / (arm.config.model.window or 1)
                else:
                    usual = usual_steps(first.config) * first.config.train.examples_per_step
                    examples = usual * size / least
                steps = math.ceil(examples / arm.config.train.examples_per_step)
                seed = (arm.config.seed + self.seed_offset(rung)) % 2**31
                sized.append(arm.with_settings({"train.steps": steps, "seed": seed}))
        return sized

    def seed_offset(self, rung: Rung) -> int:
        """A challenge pools its sizes, so each has its own seeds.

        They follow from the size and not from its place, so that all studies on a fixed ladder
        share trials. The size of --quick has the plain ones.
        """
        has_own = (self.spec.challengers or self.spec.ladder) and rung.amount != QUICK_SIZE
        return rung.amount if has_own else 0

    def _shaped(self, group: list[Arm], rung: Rung, scales: Scales) -> list[Arm]:
        return group

    def _matched(self, models: Models, rung: Rung, baselines: dict[str, str]) -> Matched:
        first, *others = models
        baselines = dict.fromkeys(others, first) | baselines
        matched, amount = matching.match_near(models, rung.kind, rung.amount, baselines)
        if amount > (1 + matching.NOMINAL_TOLERANCE) * rung.amount:
            warn(f"One block cannot shrink to {rung.size}, so the others grow to its {amount:,}.")
        return matched, amount

    def _counted(self, rung: Rung, model: ModelConfig, measure: Measure, amount: int) -> int:
        """The size that sets the length of training."""
        counts_parameters = rung.kind in ("params", "active")
        return amount if counts_parameters or not rung.data_per_param else measure(model).active

    def _baselines(self, group: list[Arm]) -> dict[str, str]:
        """For each arm, the first of the earlier arms that it is compared with."""
        pairs = sorted(self.spec.pairs(group), key=lambda pair: (pair[0], -pair[1]))
        return {group[i].name: group[j].name for i, j in pairs if j < i}


class SmallLadder(Ladder):
    """Only the width grows. GELU's block sets each size, even where it is no rival."""

    SIZES: tuple[object, ...] = SMALL_SIZES
    TOKENS_PER_PARAM = 10
    MAX_SEEDS = 11, 11  # For one challenger, and after a screening.

    def with_backbone(self) -> StudySpec:
        spec, config = self.spec, backbone(self.spec.base)
        if config.model.block in NO_BLOCKS:
            raise InputError(
                f"The model {config.model.name} has no feedforward block to replace. Use modern, "
                "llama, transformer, mixer or residual."
            )
        base = _model(spec.base) | self._shared(config) | self._left_out(config) | spec.base
        usual = self.TOKENS_PER_PARAM if config.model.window else _EXAMPLES_PER_PARAM
        has_a_length = spec.data_per_param or base.keys() & {"train.steps", "train.epochs"}
        return spec.changed(
            base=base, data_per_param=spec.data_per_param if has_a_length else usual
        )

    def _left_out(self, config: Config) -> Settings:
        """Another token mixer would lack what the backbone does inside attention, so all do."""
        mixers = {word(own.get("model.token_mixing", "none")) for own in self.spec.arms.values()}
        keys = INSIDE_ATTENTION if self.spec.challengers and mixers - {"attention", "none"} else ()
        return {f"model.{key}": False for key in keys if getattr(config.model, key)}

    def _with_gelu(self, model: ModelConfig) -> ModelConfig:
        """The first entrant's model, as the one that sets the sizes whoever the rivals are."""
        own = self.spec.entrants()[0].settings if self.spec.challengers else {}
        usual = {
            k: getattr(backbone(self.spec.base).model, k) for k in _PARTS if f"model.{k}" in own
        }
        return model.model_copy(update={"block": "ffn", "block_args": {}, **usual})

    def _shared(self, config: Config) -> Settings:
        if not config.model.window:
            return {}
        first = self.spec.rungs[0]
        depth = 2 if first.kind == "flops" else max(2, round(_depth_for(first.amount)))
        shape = {"model.depth": depth, "model.context": 16 * depth, "train.batch_size": 8 * depth}
        return {**shape, "model.heads": depth * (config.model.kv_heads or 1)}

    def _shaped(self, group: list[Arm], rung: Rung, scales: Scales) -> list[Arm]:
        gelu, measure = self._with_gelu(group[0].config.model), scales(group[0].config)
        width = matching.estimated_width(gelu, measure, rung.kind, rung.amount)
        return _with_models(group, {arm.name: arm.config.model.at_width(width) for arm in group})

    def _matched(self, models: Models, rung: Rung, baselines: dict[str, str]) -> Matched:
        """A single challenger whose size is its own has the rivals fitted to it."""
        (model, measure), *_ = models.values()
        after_gelu = {"": (self._with_gelu(model), measure), **models}
        return matching.match_blocks(
            after_gelu, rung.kind, may_lead=len(self.spec.challengers) == 1
        )


class StandardLadder(SmallLadder):
    """The depth, the width and the batch grow together."""

    SIZES = STANDARD_SIZES
    TOKENS_PER_PARAM = 20
    MAX_SEEDS = 6, 8  # Larger models are quieter.

    def is_costly(self, arm: Arm) -> bool:
        """The smallest size has no other to tell it where its best learning rate lies."""
        is_larger = bool(arm.rung and arm.rung.amount > self.spec.rungs[0].amount)
        return is_larger and arm.config.model.depth >= _COSTLY_FROM_DEPTH

    def _shared(self, config: Config) -> Settings:
        if not config.model.window:
            raise InputError("The standard ladder is for language models. Use --ladder=small.")
        varied = (key for name in self.spec.challengers for key in self.spec.arms.get(name, ()))
        if taken := {*self.spec.base, *varied}.intersection(_SHAPE):
            raise InputError(
                f"The standard ladder sets {min(taken)}. Leave it out, or use --ladder=small."
            )
        return {
            "data.dataset": f"{FINEWEB}:auto",
            "data.tokens": "bpe:2048",
            "data.evaluation_bytes": 10**7,  # Over 2M tokens.
            "model.context": 256,
            "model.rotary_base": 10_000,
            "train.keep_checkpoints": 1,
        }

    def _shaped(self, group: list[Arm], rung: Rung, scales: Scales) -> list[Arm]:
        """The nearest with an even depth, so that the width holds a whole number of heads."""
        first = group[0].config
        params = rung.amount / (2 * first.model.context if rung.kind == "flops" else 1)
        if (deepest := 2 * math.ceil(_depth_for(params) / 2)) > _MAX_DEPTH:
            raise InputError(f"The size {rung.size} needs more than {_MAX_DEPTH} blocks. Lower it.")
        misses = {}
        for depth in range(deepest, 0, -2):
            measured = scales(first)(self._with_gelu(_at_depth(group[0], depth).config.model))
            misses[depth] = math.log(getattr(measured, rung.kind) / rung.amount)
            if misses[depth] <= 0:
                break
        depth = min(misses, key=lambda each: abs(misses[each]))
        if abs(misses[depth]) > math.log(1.5):
            nearest = f"{short(rung.amount * math.exp(misses[depth]))} {UNITS[rung.kind]}"
            warn(f"The standard shape that is nearest to {rung.size} has {nearest}.")
        return [_at_depth(arm, depth) for arm in group]

    def _counted(self, rung: Rung, model: ModelConfig, measure: Measure, amount: int) -> int:
        """With the head, which is as large as the embeddings, or is those."""
        return measure(model).blocks + measure(model).layers[0].params


FIXED: dict[LadderName, type[SmallLadder]] = {"small": SmallLadder, "standard": StandardLadder}


def of(spec: StudySpec) -> Ladder:
    return FIXED[spec.ladder](spec) if spec.ladder else Ladder(spec)


def suited(smallest: Rung, given: Settings) -> LadderName:
    """The fixed ladder for sizes that come without one."""
    is_large = smallest.kind != "flops" and smallest.amount >= _STANDARD_FROM
    is_free = not given.keys() & _SHAPE and backbone(given).model.window
    return "standard" if is_large and is_free else "small"


def _model(given: Settings) -> Settings:
    kind = precedence.kind_given(given)
    is_ours = kind == "text" or "data.dataset" not in given
    is_sgd = word(given.get("train.optimizer")) == "sgd"
    return {
        "model.name": "modern" if is_ours else precedence.default_model(kind),
        "model.parametrization": "standard" if is_sgd else "mup",
    }


def backbone(given: Settings) -> Config:
    """The model that a fixed ladder puts its entrants in."""
    return precedence.resolve(_model(given) | given, in_study=True)


def _examples(config: Config) -> int:
    return (config.train.steps or 1) * config.train.examples_per_step


def _depth_for(params: float) -> float:
    """A block has 12 × width² parameters, and the width is 32 × the depth."""
    return math.cbrt(params / 12 / _WIDTH_A_BLOCK**2)


def _at_depth(arm: Arm, depth: int) -> Arm:
    """A batch size that the user has set stays."""
    width, model = _WIDTH_A_BLOCK * depth, arm.config.model
    shape: Settings = {
        "model.depth": depth,
        "model.width": width,
        "model.heads": width // _HEAD_SIZE,
    }
    # µP softens attention as a head grows with the width. These heads do not grow.
    shape["model.attention_scale"] = (
        model.attention_scale * model.at_width(width).width_ratio ** 0.5
    )
    if "train.batch_size" not in arm.fixed:
        shape["train.batch_size"] = _WINDOWS_A_BLOCK * depth
    return arm.with_settings(shape)


def _resizable(group: list[Arm], scales: Scales) -> Models:
    return {a.name: (a.config.model, scales(a.config)) for a in group if a.config.model.widths}


def _with_models(group: list[Arm], models: dict[str, ModelConfig]) -> list[Arm]:
    changes = ({"model": models.get(arm.name, arm.config.model)} for arm in group)
    return [
        replace(arm, config=arm.config.model_copy(update=change))
        for arm, change in zip(group, changes, strict=True)
    ]
