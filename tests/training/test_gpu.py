"""For a machine with a card: `make test-gpu`."""

import json
import signal

import pytest
import tensorflow as tf

from ffn_lab.training import checkpoints
from tests.processes import WITH_GPUS, finish, launch, wait_for
from tests.support import TINY, as_flags

GPUS = len(tf.config.list_physical_devices("GPU"))
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="TensorFlow finds no GPU")]
MIXER = TINY | {"model.name": "mixer"}


def start(folder, changes, *flags):
    return launch(
        *as_flags(changes), *flags, f"--workdir={folder}", env=WITH_GPUS | {"XLA_FLAGS": None}
    )


def trained(folder, changes, *flags):
    process = start(folder, changes | {"runtime.tf32": False}, *flags, "--json")
    return json.loads(finish(process)[0])


def test_every_gpu_is_used_and_agrees_with_the_cpu(tmp_path):
    gpu, cpu = trained(tmp_path / "gpu", MIXER), trained(tmp_path / "cpu", MIXER, "--device=cpu")
    assert gpu["replicas"] == GPUS and "GPU" in gpu["environment"]["devices"]
    assert gpu["test"]["loss"] == pytest.approx(cpu["test"]["loss"], rel=1e-3)


@pytest.mark.parametrize("optimizer", ["adamw", "muon", "sgd"])
@pytest.mark.parametrize("precision", ["bfloat16_matmul", "bfloat16", "float16"])
def test_half_precision_learns(tmp_path, precision, optimizer):
    changes = {"train.optimizer": optimizer, "train.learning_rate": 0.02, "train.accumulate": 2}
    summary = trained(tmp_path, TINY | changes | {"train.steps": 400}, f"--precision={precision}")
    assert summary["test"]["accuracy"] > 0.85


def test_a_batch_too_large_for_the_card_gets_advice(tmp_path):
    changes = MIXER | {"model.width": 1024, "model.depth": 8, "train.batch_size": 200_000}
    _, err = finish(start(tmp_path, changes, "--replicas=1"), status=1)
    assert "ran out of memory" in err and "train.accumulate" in err


def test_a_run_stopped_on_gpus_goes_on_on_the_cpu(tmp_path):
    changes = MIXER | {"train.steps": 10_000, "train.checkpoint_every": 50}
    process = start(tmp_path, changes)
    wait_for(lambda: checkpoints.paths(tmp_path / "checkpoints"), process)
    process.send_signal(signal.SIGINT)
    finish(process, status=130)
    assert trained(tmp_path, {}, "--resume", "--device=cpu")["test"]["accuracy"] > 0.9
