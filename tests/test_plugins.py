import keras
import numpy as np
import pytest

from ffn_lab import api
from ffn_lab.errors import InputError
from tests.support import TINY, ready, take_steps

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
    with pytest.raises(InputError, match="has changed"):
        api.train(workdir=run, resume=True, plugins=plugin(tmp_path, BLOCK + "# edited"))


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
    take_steps(trainer, run, 1)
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
        (BLOCK.replace('"mine"', '"ffn"'), "lab's own blocks"),
        (BLOCK.replace("shape[-1]", "3"), "must keep its input's shape"),
        (BLOCK.replace("hidden, penalty=0.0", "units, penalty=0.0"), "units"),
    ],
    ids=range(5),
)
def test_a_broken_plugin_is_refused_before_anything_is_written(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        api.train(None, MINE, workdir=tmp_path / "run", plugins=plugin(tmp_path, text))
    assert not (tmp_path / "run").exists()
