"""A challenge of a block that is not made of Dense layers: its checks, and its rivals' sizes."""

import functools
import json
import re
from types import SimpleNamespace

import keras
import pytest
from keras import ops

from ffn_lab import api, layers
from ffn_lab.errors import InputError
from ffn_lab.models import builder, cost
from ffn_lab.plugins import checks, mup_check, specimen
from ffn_lab.report import ladder_text
from ffn_lab.store.study import Rung
from ffn_lab.studies import matching
from ffn_lab.studies.challenge import Challenge
from ffn_lab.studies.plan import fairness
from ffn_lab.studies.run.executors import turns
from ffn_lab.system.plugins import Part
from tests.models.plugged import TEXT, Block, ThreeLayers, config
from tests.support import in_this_process, verses

MUP = {"parametrization": "mup", "base_width": 16}


def block_with(change):
    """Its output goes through `change(y, tokens, training)`."""

    @layers.register_block("changed")
    class Changed(Block):
        def build(self, shape):
            self.up, self.down = keras.layers.Dense(self.hidden), keras.layers.Dense(shape[-1])

        def call(self, x, tokens, training=False):
            return change(self.down(ops.relu(self.up(x))), tokens, training)

    return config("changed", **MUP)


def check_before_training(chosen):
    checks.run(chosen, TEXT)


def challenged(chosen):
    return checks.run(chosen, TEXT, in_a_challenge=True).checks


def under_mup(chosen):
    return mup_check.fault(
        *specimen.of(builder.build_core(chosen.model, TEXT, seed=0), chosen, TEXT)
    )


def _next_token(y, tokens, _):
    return y + ops.cast(ops.roll(tokens, -1, 1), y.dtype)[..., None]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            lambda y, _, training: y if training else ops.roll(y, -1, 1),
            "causality: .* when the model is scored",
        ),
        (_next_token, "causality"),
        (lambda y, *_: y - ops.mean(y, 0), "independent examples"),
        (lambda y, *_: ops.cumsum(y, 0), "independent examples"),
        (
            lambda y, tokens, _: y * ops.take(ops.ones((5, 1)), tokens, 0),
            "has 11 different tokens",
        ),
    ],
    ids=["future when scored", "next id", "batch's mean", "earlier rows", "short table"],
)
def test_a_block_that_sees_too_much_is_refused(change, cause):
    chosen = block_with(change)
    with pytest.raises(InputError, match=cause):
        check_before_training(chosen)
    with pytest.raises(InputError, match=cause):
        challenged(chosen)


def test_a_batch_may_mix_in_training_unless_it_has_to_be_split():
    chosen = block_with(lambda y, _, training: y - ops.mean(y, 0) if training else y)
    check_before_training(chosen)
    assert checks.mixes_examples(chosen, TEXT) and not checks.mixes_examples(
        config("as_dense"), TEXT
    )


@pytest.mark.parametrize("block", ["as_fused", "short_conv", "diagonal", "memory"])
def test_each_kind_of_block_keeps_its_size_under_mup(block):
    chosen = config(block, **MUP)
    assert under_mup(chosen) is None


def test_a_block_that_reads_tokens_passes_every_check():
    assert challenged(config("by_token", **MUP))[-1] == "µP"


@pytest.mark.parametrize(("power", "word"), [(0.5, "grows"), (-0.5, "shrinks")])
def test_a_scale_that_follows_the_width_fails_the_check_of_mup(power, word):
    chosen = block_with(lambda y, *_: y * y.shape[-1] ** power)
    fault = under_mup(chosen)
    assert fault.startswith(f"its output {word}") and fault.endswith("from width 16 to 128")


def test_updates_that_follow_the_width_are_refused_before_a_challenge():
    @layers.register_block("misdeclared")
    class Misdeclared(Block):
        def build(self, shape):
            self.w = self.add_weight((shape[-1], shape[-1]), "zeros")

        def call(self, x):
            return x @ self.w

        def weight_roles(self):
            return [(self.w, "vector")]

    with pytest.raises(InputError, match=r"check of µP: the change .* grows"):
        challenged(config("misdeclared", **MUP))


def test_a_weight_whose_use_tells_nothing_trains_by_its_shape_and_is_refused_in_a_challenge():
    @layers.register_block("tropical")
    class Tropical(Block):
        def build(self, shape):
            self.w = self.add_weight((shape[-1], shape[-1]))

        def call(self, x):
            return ops.max(x[..., None] * self.w, -2)

    model = config("tropical").model
    (info,) = (w for w in cost.measure(model, TEXT).weights if "feedforward" in w.path)
    assert (info.role.name, info.is_known) == ("HIDDEN", False)
    with pytest.raises(InputError, match=r"shape \(64, 64\) is for. Declare it in .*weight_roles"):
        challenged(config("tropical"))


@layers.register_block("with_biases")
class WithBiases(ThreeLayers):
    def linear(self, units):
        return keras.layers.Dense(units, use_bias=True)


def test_a_norm_that_challenges_is_checked_itself():
    @layers.register_norm("logarithm")
    class Logarithm(keras.layers.Layer):
        def call(self, x):
            return ops.log(x)

    with pytest.raises(InputError, match="norm logarithm fails the check of finite gradients"):
        challenged(config("swiglu", norm="logarithm"))


def settled(block, settings=(), **options):
    request = Challenge(block=block, settings=dict(settings), **options)
    spec = request.knowing([Part("block", block, "")]).spec()
    session = SimpleNamespace(dataset=lambda _: [SimpleNamespace(spec=TEXT)], cost=cost.measure)
    return fairness.settled(spec, spec.models(), session).models()


def test_the_plan_names_a_block_that_cannot_start_at_zero(tmp_path, monkeypatch, capsys):
    in_this_process(monkeypatch)
    block_with(lambda y, *_: ops.relu(y))
    arms = {name: {"model.block": name} for name in ("ffn", "as_dense", "changed")}
    (path := tmp_path / "starts.yaml").write_text(json.dumps({"model": "modern", "arms": arms}))
    small = {"data.dataset": verses(tmp_path), "model.width": 16, "model.depth": 1}
    api.ablate(path, small | {"model.context": 8}, dry_run=True)
    named = re.findall(r"(\w+) does not start by adding nothing", capsys.readouterr().err)
    assert named == ["changed"]


@pytest.mark.parametrize(
    ("block", "sizes", "kind"),
    [("memory", "9k", "active"), ("memory", "params:9k", "params"), ("as_bare", "9k", "params")],
)
def test_a_block_with_tables_is_matched_by_its_active_size_unless_the_user_says(block, sizes, kind):
    assert {arm.rung.kind for arm in settled(block, sizes=sizes)} == {kind}


@pytest.mark.parametrize(
    ("block", "settings", "has_biases"),
    [
        ("as_dense", {}, False),
        ("with_biases", {}, True),
        ("as_bare", {"model.bias": True}, False),
    ],
)
def test_a_challenger_and_its_rivals_agree_on_biases(block, settings, has_biases):
    for arm in settled(block, settings, quick=True):
        paths = [weight.path for weight in cost.measure(arm.config.model, TEXT).weights]
        assert any("feedforward" in path and "bias" in path for path in paths) == has_biases


@pytest.mark.parametrize("kind", ["active", "params"])
def test_rivals_are_fitted_to_a_block_whose_size_is_its_own(kind):
    measure = functools.partial(cost.measure, spec=TEXT)
    arms = {name: (config(name).model, measure) for name in ("ffn", "swiglu")}
    arms["memory"] = config("memory", **{"block_args.slots": 4096}).model, measure
    models, amount = matching.match_near(arms, kind, 8000, dict.fromkeys([*arms][1:], "ffn"))
    sizes = [getattr(cost.measure(model, TEXT), kind) for model in models.values()]
    assert sizes == pytest.approx([amount] * 3, rel=0.02)
    (width,) = {model.width for model in models.values()}
    assert amount == pytest.approx(8000, rel=0.1) if kind == "active" else amount > 4096 * width


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("active", "active parameters are equal. .* The total parameters differ.$"),
        ("params", "' parameters are equal. .* can have 9k, so .* have 500k.$"),
    ],
)
def test_the_report_says_which_size_was_matched(kind, words):
    rung = Rung(line="memory", size="9k", kind=kind, amount=9000)
    arm = SimpleNamespace(rung=rung, params=500_000, active_params=9000, flops_per_example=None)
    arm.params_by_part = None
    assert re.search(words, ladder_text.matching(SimpleNamespace(arms=[arm], ladder=None)))


@pytest.mark.slow
def test_a_block_that_reads_tokens_trains_is_inspected_and_is_swapped_in(tmp_path):
    small = {"model.width": 16, "model.depth": 2, "model.context": 8, "train.steps": 30}
    small |= {"data.dataset": verses(tmp_path), "model.block": "by_token,swiglu"}
    summary = api.train("llama", small, workdir=tmp_path / "run")
    assert summary["active_params"] < summary["params"]
    assert api.evaluate(tmp_path / "run")["loss"] == pytest.approx(summary["test"]["loss"], 1e-4)
    assert api.inspect(tmp_path / "run")["blocks"][1]["dead_share"] is not None
    edited = api.edit(
        tmp_path / "run", {"train.steps": 200}, swap="1:by_token", workdir=tmp_path / "b"
    )
    assert edited["edit"]["fit_errors"]["1"] < 1


def test_blocks_that_take_turns_are_timed_alike_under_a_changing_load():
    """The load triples halfway, and one call meets a stall."""
    loads = iter([1.0] * 15 + [50.0] + [3.0] * 16)
    timed = turns.in_turns({"cheap": lambda: next(loads), "dear": lambda: 2 * next(loads)})
    assert timed.step_seconds["dear"] / timed.step_seconds["cheap"] == pytest.approx(2)
