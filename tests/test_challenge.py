"""`challenge` and `scale`, from a user's file to the page."""

import re
import shlex
from pathlib import Path

import keras
import pytest

from ffn_lab import api, cli
from ffn_lab.config import precedence, settings
from ffn_lab.data import sources
from ffn_lab.errors import InputError, InterruptError
from ffn_lab.plugins import checks, loading
from ffn_lab.store.spec import DataSpec
from ffn_lab.studies.challenge import Challenge, Ranking
from tests.support import ROOT, in_this_process, verses, without_timing

BLOCK = """
import keras, numpy as np, tensorflow as tf, ffn_lab.layers
from keras import ops

@ffn_lab.layers.register_block("mine")
class Mine(keras.layers.Layer):
    def __init__(self, hidden, **kwargs):
        super().__init__(**kwargs)
        self.hidden = hidden

    def build(self, shape):
        self.up = keras.layers.Dense(self.hidden)
        self.down = keras.layers.Dense(shape[-1])
        {build}

    def call(self, x):
        h = self.up(x)
        {call}
        return self.down(h)
"""
ACTIVATION = """
import keras, ffn_lab.layers

@ffn_lab.layers.register_activation("cube")
def cube(x):
    return x * keras.ops.relu(x) ** 2
"""
SOUND = BLOCK.format(build="", call="h = ops.tanh(h)")
TEXT = DataSpec(name="text", input_shape=(8,), classes=tuple("abc"), tokens="characters")
SMALL = {"data.dataset": "digits", "model.depth": 1, "train.learning_rate": 0.01}


@pytest.fixture(autouse=True)
def trials(monkeypatch):
    without_timing(monkeypatch)
    return in_this_process(monkeypatch)


def file(folder, text, name="mine.py"):
    (folder / name).write_text(text)
    return folder / name


def check(path, **changes):
    loading.load([path])
    chosen = {"model.name": "llama", "model.context": 8, "model.block": "mine"} | changes
    return checks.run(precedence.resolve(chosen), TEXT, in_a_challenge=True).checks


@pytest.mark.parametrize(("block", "count"), [("mine", 11), ("moe", 9)])
def test_a_sound_block_passes_every_check(tmp_path, block, count):
    assert len(check(file(tmp_path, SOUND), **{"model.block": block})) == count


@pytest.mark.parametrize(
    ("name", "build", "call"),
    [
        ("shape", "", "h = h @ ops.ones((3, 3))"),
        ("causality", "", "h = h - ops.mean(h, 1, keepdims=True)"),
        ("finite gradients", "", "h = ops.log(h)"),
        ("finite gradients", "", "h = ops.where(h > 0, h**0.5, 0)"),
        ("every weight reached", "self.unused = self.add_weight((2,), 'ones')", ""),
        ("shape: Using a symbolic", "", "h = h if tf.reduce_sum(h * h) > 0 else -h"),
        ("XLA", "", "h = h * tf.strings.to_number(tf.strings.as_string(0 * h + 1))"),
        ("bfloat16", "", "h = tf.multiply(h, tf.ones((), tf.float32))"),
    ],
)
def test_a_failed_check_names_the_users_line(tmp_path, name, build, call):
    path = file(tmp_path, BLOCK.format(build=build, call=call))
    with pytest.raises(InputError, match=f"block mine fails the check of {name}") as refusal:
        check(path)
    assert str(refusal.value).endswith(f"{path}, line {14 if build else 18}: {build or call}")


def test_a_wrong_output_shape_and_state_that_is_not_saved_are_caught(tmp_path):
    with pytest.raises(InputError, match=r"(?s)check of shape.*line 19: return self.down"):
        check(file(tmp_path, SOUND.replace("Dense(shape[-1])", "Dense(5)")))
    unsaved = BLOCK.format(
        build="self.gain = np.random.default_rng().random()", call="h *= self.gain"
    )
    with pytest.raises(InputError, match=r"(?s)check of saving.*line 7: def __init__"):
        check(file(tmp_path, unsaved))


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("import keras", {}, "registers no part"),
        (SOUND + ACTIVATION, {}, "--set model.block=mine or --set model.activation=cube"),
        (SOUND, {"settings": {"model.block": "other"}}, "registers no block other"),
        (SOUND, {"quick": True, "sizes": "9k"}, "Give one"),
        (SOUND, {"settings": {"model.block": "mine", "model.activation": "relu"}}, "Leave out"),
        (SOUND, {"model": "mlp"}, "no feedforward block"),
        (SOUND, {"settings": SMALL, "sizes": "10"}, "params:10 cannot be met"),
        (SOUND, {"settings": SMALL, "sizes": "9000,9001"}, "further apart"),
    ],
)
def test_what_cannot_be_challenged_is_refused_before_anything_is_written(
    tmp_path, text, options, cause
):
    with pytest.raises(InputError, match=cause):
        api.challenge(file(tmp_path, text), **options, workdir=tmp_path / "out", offline=True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("challenge", "needs a part"),
        ("challenge swigly", "Did you mean swiglu?"),
        ("challenge absent.py", "Cannot read"),
        ("leaderboard --seeds=auto", "the same seeds"),
        ("leaderboard --set model.block=geglu", "chooses each block itself"),
        ("scale gating", "needs sizes"),
        ("scale gating --sizes=9k --data_per_param=2 --steps=5", "Leave out --steps"),
    ],
)
def test_bad_commands_are_refused(words, cause, capsys):
    assert cli.main(words.split()) == 2 and cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("blocks", "options", "cause"),
    [
        (["a.py", "b.py"], {}, "a.py and .*b.py each register mine"),
        (["a.py"], {"rivals": ["b.py"]}, "each register mine"),
        (["a.py", "mine"], {}, "mine is named twice"),
        (["geglu", "reglu"], {"settings": {"model.block_args.dropout": 0.1}}, "single challenger"),
        (["geglu", "both.py"], {}, r"Choose one with --plugin=.*both.py and the name mine or cube"),
        (["geglu"], {"rivals": "GEGLU"}, "Every rival is also a challenger"),
        (["geglu"], {"rivals": "gelu,swigly"}, "Did you mean swiglu"),
        (["geglu"], {"rivals": " , "}, "--rivals is empty"),
    ],
)
def test_blocks_that_cannot_be_told_apart_are_refused(
    tmp_path, monkeypatch, blocks, options, cause
):
    monkeypatch.chdir(tmp_path)
    for name, text in {"a": SOUND, "b": SOUND + "\n", "both": SOUND + ACTIVATION}.items():
        file(tmp_path, text, f"{name}.py")
    with pytest.raises(InputError, match=cause):
        api.challenge(blocks, **options, dry_run=True)


def test_a_block_has_the_same_size_whoever_its_rivals_are(tmp_path):
    wide = SOUND.replace("Dense(self.hidden)", "Dense(2 * self.hidden)")
    options = {"settings": SMALL, "model": "residual", "sizes": "9k", "dry_run": True}
    usual = api.challenge("geglu", **options)["arms"][:4]
    own = api.challenge("geglu", rivals=f"{file(tmp_path, wide)}, SwiGLU", **options)["arms"][:3]
    assert [arm["rung"]["line"] for arm in own] == ["mine", "swiglu", "geglu"]
    assert [arm["config"] for arm in own[1:]] == [arm["config"] for arm in usual[1::2]]
    assert own[0]["params"] == usual[0]["params"]


COARSE = SOUND.replace("Dense(self.hidden)", "Dense(self.hidden // 20 * 20 + 1)")


def test_blocks_match_in_their_own_parameters_where_embeddings_are_most_of_the_model(tmp_path):
    text = file(tmp_path, "".join(map(chr, range(200, 2200))) * 20, "text.txt")
    options = {"settings": {"data.dataset": text}, "sizes": "153k", "dry_run": True}
    arms = api.challenge(file(tmp_path, COARSE), **options)["arms"][:4]
    assert {arm["config"]["model"]["width"] for arm in arms} == {32}
    own = [arm["params_by_part"]["blocks"] - 2 * (4 * 32 + 2) * 32 for arm in arms]
    assert own == pytest.approx([2 * 2 * 32 * 121] * 4, rel=0.02)
    with pytest.raises(InputError, match=r"brings mine, 153k within 2%.* Challenge it alone"):
        api.challenge([tmp_path / "mine.py", "geglu"], **options)


def test_a_leaderboard_has_every_block_and_a_challenge_takes_the_catalogues_names():
    entered = [*Ranking(quick=True).spec().arms]
    built_in = ["gelu", "swiglu", "relu2", "moe", "glu", "reglu", "geglu", "bilinear"]
    assert entered == built_in + [block["name"] for block in api.blocks()["blocks"]]
    study = Challenge(block=["XIELU", "kan"], rivals="canon", quick=True).spec()
    assert [arm.config.model.block for arm in study.models()] == ["canon", "xielu", "kan"]
    assert study.pairs(study.models()) == [(1, 0), (2, 0)] and study.scored_split == "test"


def test_a_challenge_says_which_default_text_it_uses(capsys):
    api.challenge("swiglu", quick=True, dry_run=True, offline=True)
    printed = capsys.readouterr()
    assert "default text" in printed.out and "NOT Tiny Shakespeare" in printed.err
    assert len(sources.python_reference().read_text(encoding="utf-8")) > 100_000


def test_the_default_ladder_matches_its_arms_and_spans_16_times_the_compute(tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("".join(map(chr, range(48, 48 + 65))) * 500)  # Tiny Shakespeare has 65 too.
    plan = api.challenge("swiglu", {"data.dataset": str(text)}, dry_run=True)
    assert [arm["rung"]["line"] for arm in plan["arms"]] == ["gelu", "swiglu", "relu2"] * 3
    seeds = [arm["config"]["seed"] for arm in plan["arms"]]
    assert seeds == [23_000] * 3 + [0] * 3 + [105_000] * 3
    compute = []
    for at in (0, 3, 6):
        first, *others = plan["arms"][at : at + 3]
        steps = first["config"]["train"]["steps"]
        assert steps * 16 * 32 == pytest.approx(10 * first["params"], rel=0.01)
        for arm in others:
            assert arm["params"] == pytest.approx(first["params"], rel=0.02)
            assert arm["config"]["model"]["width"] == first["config"]["model"]["width"]
        compute.append(steps * first["flops_per_example"])
    assert compute[2] >= 16 * compute[0] and plan["arms"][3]["params"] >= 50_000


def test_each_condition_changes_one_thing_at_the_smallest_size(tmp_path):
    text, options = {"data.dataset": verses(tmp_path)}, {"rivals": "gelu", "dry_run": True}
    arms = api.challenge("geglu", text, sizes="9k,20k", robust=True, **options)["arms"][1::2]
    smallest, _, *others = (settings.flatten(arm["config"]) for arm in arms)
    changed = {
        arm["rung"]["condition"]: {key: its[key] for key in its if its[key] != smallest[key]}
        for arm, its in zip(arms[2:], others, strict=True)
    }
    assert changed["longer"]["train.steps"] == 4 * smallest["train.steps"]
    assert not any(key.startswith("model.") for key in changed["longer"])
    assert changed["adamw"] == {"train.optimizer": "adamw"} and changed["high_rate"] == {}
    plain = api.challenge("geglu", text, model="llama", sizes="9k", robust=True, **options)["arms"]
    assert arms[3]["config"]["model"] == plain[1]["config"]["model"]
    assert arms[3]["config"]["train"]["schedule"] == plain[1]["config"]["train"]["schedule"]
    assert "llama" not in {arm["rung"].get("condition") for arm in plain}


def test_planning_the_small_challenge_builds_few_models(tmp_path, monkeypatch):
    """With an earlier study beside it, so that the plug-in's graphs are needed too."""
    (stamp := tmp_path / "earlier" / "trials" / "01" / "seed_0" / "trial.json").parent.mkdir(
        parents=True
    )
    stamp.write_text("{}")
    built, new = [], keras.Model.__init__
    monkeypatch.setattr(keras.Model, "__init__", lambda m, *a, **k: built.append(new(m, *a, **k)))
    text = {"data.dataset": file(tmp_path, "".join(map(chr, range(48, 48 + 65))) * 500, "text.txt")}
    star = ROOT / "examples" / "star_block.py"
    plan = api.challenge(star, text, dry_run=True, workdir=tmp_path / "new")
    assert plan["arms"][-1]["computation"] and 12 <= len(built) <= 20


def test_a_block_that_splits_its_hidden_units_gets_an_even_number_of_them(tmp_path):
    path = file(tmp_path, BLOCK.format(build="", call="h = ops.multiply(*ops.split(h, 2, -1))"))
    plan = api.challenge(path, SMALL, model="residual", sizes="20k", dry_run=True)
    *rivals, mine = plan["arms"][:4]
    model = mine["config"]["model"]
    assert round(model["expansion"] * model["width"]) % 2 == 0
    assert model["width"] == rivals[0]["config"]["model"]["width"]
    assert mine["params"] == pytest.approx(rivals[0]["params"], rel=0.02)


def test_scale_lengthens_training_with_the_size_and_warns_of_repeated_data(tmp_path, capsys):
    study = file(tmp_path, "model: llama\ngrid: {model.block: [ffn, geglu]}", "study.yaml")
    small = {"data.dataset": verses(tmp_path), "model.depth": 1, "train.steps": 20}
    arms = api.scale(study, small, sizes=["10k", "40k"], dry_run=True)["arms"]
    steps = [arm["config"]["train"]["steps"] for arm in arms]
    assert steps[:2] == [20, 20] and steps[2] == steps[3]
    assert steps[2] == pytest.approx(20 * arms[2]["params"] / arms[0]["params"], abs=1)
    assert re.search(r"repeated \d+ times at 40k\.", capsys.readouterr().err)


@pytest.mark.slow
def test_a_challenge_resumes_and_the_next_one_reuses_its_rivals(tmp_path, trials, monkeypatch):
    options = {"model": "residual", "sizes": "3k,9k", "seeds": 2}
    star, first = ROOT / "examples" / "star_block.py", tmp_path / "first"
    with monkeypatch.context() as patch, pytest.raises(InterruptError) as stop:
        patch.setattr(trials, "mishaps", {"08_star_9k/seed_9001": KeyboardInterrupt()})
        api.challenge(star, SMALL, **options, workdir=first)
    words = shlex.split(str(stop.value).partition("Continue with:")[2])
    assert cli.main(words[words.index("challenge") :]) == 0
    assert len(trials.started) == 4 * 2 * 2 + 1
    found = api.challenge(star, SMALL, **options, workdir=first, resume=True)
    for other in ({"block": "geglu"}, {"block": star, "settings": {"model.block_args.scale": 2}}):
        with pytest.raises(InputError, match="continues challenge star as it began"):
            api.challenge(**other, workdir=first, resume=True)
    assert [rival["name"] for rival in found["rivals"]] == ["gelu", "swiglu", "relu2"]
    for rival in found["rivals"]:
        assert "compute_multiplier" in rival and len(rival["sizes"]) == 2
        assert {"params", "mean", "interval"} <= rival["sizes"][0].keys()
        assert rival["verdict"] and "verdict" not in rival["sizes"][0]
    means = {arm["name"]: arm["mean"] for arm in found["arms"]}
    gap = found["rivals"][1]["sizes"][1]["mean"]
    assert gap == pytest.approx(means["star, 9k"] - means["swiglu, 9k"])
    small, large = (found["arms"][at]["step_memory_mb"] for at in (0, 4))
    assert 0 < small < large
    assert "star passed these checks" in Path(first, "report.html").read_text()

    chosen = SMALL | {"model.activation": "cube"}
    second = api.challenge(
        file(tmp_path, SOUND + ACTIVATION), chosen, **options, workdir=tmp_path / "b"
    )
    assert [each["name"] for each in second["challengers"]] == ["cube"]
    assert second["trials"] == {"run": 4, "reused": 12}
    # Reused rivals are timed again, beside the block.
    assert [arm.get("step_seconds", 0) > 0 for arm in second["arms"]] == [True] * 8
    page = (tmp_path / "b" / "report.html").read_text()
    assert "timed in turns" in page and "has seen 1 other challenger" in page
    robust = api.challenge(star, resume=True, robust=True, workdir=first)
    assert robust["trials"]["run"] == 4 * 2 * 2 + 4 * 3 * 2 and "--robust" in robust["command"]
    assert [rival["gap"] for rival in robust["rivals"]] == [r["gap"] for r in found["rivals"]]
    names = [condition["name"] for condition in robust["rivals"][0]["conditions"]]
    assert names == ["longer", "adamw", "high_rate"]
    assert robust["arms"][-1]["learning_rate"] == pytest.approx(3 * 0.01)
