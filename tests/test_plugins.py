import sys

import keras
import numpy as np
import pytest

from ffn_lab import api, layers
from ffn_lab.config import precedence
from ffn_lab.errors import InputError
from ffn_lab.models import builder
from ffn_lab.store.folders import StudyFolder
from ffn_lab.store.spec import DataSpec
from tests.support import ROOT, TINY, events, in_this_process, ready, take_steps, verses

BLOCK = """
import keras, ffn_lab.layers

@ffn_lab.layers.register_block("mine")
class Mine(keras.layers.Layer):
    def __init__(self, hidden, penalty=0.0, **kwargs):
        super().__init__(**kwargs)
        self.hidden, self.penalty = hidden, penalty

    def build(self, shape):
        self.up = keras.layers.Dense(self.hidden, "tanh")
        self.down = keras.layers.Dense(shape[-1])
        self.pulled = self.add_weight((), "zeros", name="pulled")

    def call(self, x):
        self.add_loss(self.penalty * (self.pulled - 1) ** 2)
        return self.down(self.up(x))
"""
MINE = TINY | {"model.block": "mine"}


def plugin(folder, text=BLOCK):
    (folder / "mine.py").write_text(text)
    return [folder / "mine.py"]


def test_a_plugin_works_in_every_command_and_is_needed_again(tmp_path):
    files, run = plugin(tmp_path), tmp_path / "run"
    summary = api.train(None, MINE | {"model.block_args.penalty": 0.1}, workdir=run, plugins=files)
    assert summary["flops_per_example"] == 2 * (64 * 16 + 2 * 16 * 64 + 16 * 10)
    assert api.evaluate(run, plugins=files)["test"] == pytest.approx(summary["test"])
    assert api.inspect(run, plugins=files)["blocks"][0]["saturated_share"] is not None
    block = keras.saving.load_model(run / "model.keras").get_layer("core").get_layer("block_1")
    assert block.branch.penalty == 0.1
    for command in (api.evaluate, api.inspect, lambda run: api.train(config=run / "config.yaml")):
        with pytest.raises(InputError, match=r"Add --plugin=mine\.py"):
            command(run)
    with pytest.raises(InputError, match="no longer computes"):
        api.evaluate(run, plugins=plugin(tmp_path, BLOCK.replace("tanh", "relu")))


def test_a_pytorch_block_without_pytorch_gets_the_command_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(InputError, match=r'ffn-lab\[torch\].*pip install "\.\[torch\]"'):
        api.describe("llama", plugins=[ROOT / "examples" / "torch_block.py"])


def test_add_loss_is_trained_once_however_the_batch_is_spread(tmp_path):
    api.describe("residual", plugins=plugin(tmp_path))
    changes = MINE | {
        "model.block_args.penalty": 2,
        "train.optimizer": "sgd",
        "train.clip_norm": None,
    }
    changes |= {
        "train.learning_rate": 0.1,
        "train.warmup": 0,
        "train.batch_size": 7,
        "train.accumulate": 2,
    }
    trainer, run, core = ready(changes, replicas=2)
    log = take_steps(trainer, run, 1)
    assert log.auxiliary_loss[0] == pytest.approx(2) and 2 < log.loss[0] < 4  # About ln 10.
    place = [variable.name for variable in core.trainable_variables].index("pulled")
    np.testing.assert_allclose(trainer.state.weights()[place], 0.1 * 2 * 2, rtol=1e-6)


def test_flops_are_unknown_unless_they_can_be_counted_or_are_declared(tmp_path):
    fourier = BLOCK.replace("self.up(x)", "self.up(keras.ops.fft((x, x))[0])")
    assert api.describe(None, MINE, plugins=plugin(tmp_path, fourier))["flops_per_example"] is None
    declared = fourier + "\n    def multiply_adds(self, shape):\n        return 7\n"
    layers = api.describe(None, MINE, plugins=plugin(tmp_path, declared))["layers"]
    assert [layer["flops"] for layer in layers if layer["kind"] == "Mine"] == [14]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("import absent_module", "line 1 failed with ModuleNotFoundError"),
        ("def (", "SyntaxError"),
        (BLOCK.replace('"mine"', '"moe"'), "lab's own blocks"),
        (BLOCK.replace("shape[-1]", "3"), "must keep its input's shape"),
        (BLOCK.replace("hidden, penalty=0.0", "units, penalty=0.0"), "units"),
    ],
    ids=range(5),
)
def test_a_broken_plugin_is_refused_before_anything_is_written(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        api.train(None, MINE, workdir=tmp_path / "run", plugins=plugin(tmp_path, text))
    assert not (tmp_path / "run").exists()


def test_every_kind_of_plugin_gets_its_place_if_it_asks_and_keeps_it_when_saved(tmp_path):
    class Placed(keras.layers.Layer):
        def __init__(self, index, depth, hidden=None, causal=None, **kwargs):
            super().__init__(**kwargs)
            self.told = index, depth, hidden, causal

        def call(self, x):
            return x

    class OwnDepth(Placed):
        def __init__(self, hidden, depth=7, **kwargs):
            super().__init__(None, depth, hidden, **kwargs)

    for kind in ("block", "activation", "norm", "token_mixer"):
        getattr(layers, f"register_{kind}")("placed")(Placed)
    layers.register_block("own_depth")(OwnDepth)
    changes = dict.fromkeys(("model.activation", "model.norm", "model.token_mixing"), "placed")
    changes |= {"model.name": "mixer", "model.block": "ffn,placed,own_depth", "model.depth": 3}
    config = precedence.resolve(changes | {"model.width": 4, "model.token_hidden": 5})
    spec = DataSpec(name="toy", input_shape=(8, 8, 1), classes=("a", "b"))
    builder.build_core(config.model, spec).save(tmp_path / "model.keras")
    core = keras.saving.load_model(tmp_path / "model.keras")
    first, second, third = (core.get_layer(f"block_{number}") for number in (1, 2, 3))
    assert first.channels.branch.activate.told == (0, 3, None, None)
    assert second.channels.branch.told == (1, 3, 16, None)
    assert second.tokens.branch.told == (1, 3, 5, False)
    assert third.tokens.norms[0].told == (2, 3, None, None)
    assert third.channels.branch.told == (None, 3, 16, None)


def test_a_function_is_an_activation_and_the_labs_own_names_are_taken():
    layers.register_activation("Sine")(keras.ops.sin)
    layer, x = layers.FeedForward(3, activation="sine", use_bias=False), np.ones((1, 2), "float32")
    y, (up, down) = layer(x), layer.get_weights()
    np.testing.assert_allclose(y, np.sin(x @ up) @ down, atol=1e-6)
    with pytest.raises(ValueError, match="lab's own activations"):
        layers.register_activation("swish")


def test_weights_that_a_plugin_shares_between_its_blocks_count_and_train_once():
    shared = {}

    @layers.register_block("sharing")
    class Sharing(keras.layers.Layer):
        def __init__(self, hidden, index, **kwargs):
            super().__init__(**kwargs)
            if index == 0:
                shared["map"] = keras.layers.Dense(16, use_bias=False)
            self.map = shared["map"]

        def call(self, x):
            return self.map(x)

    trainer, run, core = ready({"model.block": "sharing", "model.depth": 3})
    assert run.cost.params == core.count_params() == 65 * 16 + 16 * 16 + 4 * 32 + 17 * 10
    loss = take_steps(trainer, run, 20).loss
    assert loss[-1] < loss[0]


@pytest.mark.slow
def test_the_example_activation_and_norm_work_in_a_study_and_show_their_numbers(
    tmp_path, monkeypatch
):
    in_this_process(monkeypatch)
    files = [ROOT / "examples" / f"{name}.py" for name in ("leaky_activation", "tanh_norm")]
    small = {"model.width": 8, "model.depth": 1, "model.context": 8, "train.steps": 10}
    small |= {"data.dataset": verses(tmp_path), "train.learning_rate": 0.02}
    out = tmp_path / "out"
    results = api.ablate(
        ROOT / "examples" / "parts_study.yaml", small, seeds=1, plugins=files, workdir=out
    )
    standard, leaky, dyt = (arm["profile"][1].get("plugin_values") for arm in results["arms"])
    trial = out / results["arms"][1]["trials"][0]["folder"]
    block = keras.saving.load_model(trial / "model.keras").get_layer("core").get_layer("block_1")
    slope = float(block.channels.branch.activate.slope.numpy())
    assert standard is None and set(dyt) == {"norm.alpha", "norm.gain (mean)"}
    assert leaky["activation.slope"] == pytest.approx(slope) != 0.25
    assert 0.2 < leaky["share below zero"] < 0.8
    curve = events(trial / "tensorboard" / "weights").Scalars("plugin/activation.slope/block_1")
    assert [point.step for point in curve] == [1, 10]
    assert (out / "figures" / "depth_plugin.png").exists()
    planned = StudyFolder(out).plan().arms
    assert [list(arm.config.plugins) for arm in planned] == [[], *([file.name] for file in files)]
