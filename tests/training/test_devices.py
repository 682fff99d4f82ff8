"""What the lab makes of a machine's cards and driver. test_gpu.py has what needs a real card."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import tensorflow as tf

from ffn_lab import cli
from ffn_lab.backend import devices
from ffn_lab.config import RuntimeConfig, precedence
from ffn_lab.errors import InputError
from ffn_lab.runs import train
from ffn_lab.runs.session import Session
from ffn_lab.store.folders import RunFolder
from ffn_lab.training import cluster
from tests.support import ROOT, TINY, verses


def program(folder, name, script):
    (folder / name).write_text(f"#!/bin/bash\n{script}\n")
    (folder / name).chmod(0o755)


@pytest.mark.parametrize("value", ["", "-1"])
def test_gpus_that_the_user_has_hidden_are_no_fault_until_one_is_asked_for(
    monkeypatch, capsys, value
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    assert str(cluster.start(RuntimeConfig())) == "CPU (GPUs are hidden), 1 replica"
    assert capsys.readouterr().err == ""
    with pytest.raises(
        InputError, match=r"(CUDA_VISIBLE_DEVICES|set_visible_devices).* hides them"
    ):
        cluster.start(RuntimeConfig(device="gpu"))


def test_cards_that_differ_are_used_as_the_oldest_allows():
    new = {"device_name": "NVIDIA L4", "compute_capability": (8, 9)}
    old = {"device_name": "Tesla T4", "compute_capability": (7, 5)}
    found = devices.of_cards([new, old], RuntimeConfig())
    assert (found.count, found.precision, found.peak_flops) == (2, "float32", None)


@pytest.mark.parametrize(
    ("capability", "tf32", "is_used", "is_too_new"),
    [
        ((7, 5), True, False, False),
        ((8, 0), True, True, False),
        ((9, 0), False, False, False),
        ((12, 0), True, True, True),
    ],
)
def test_tf32_is_recorded_and_a_card_too_new_gets_a_warning(capability, tf32, is_used, is_too_new):
    chosen = devices.of_cards([{"compute_capability": capability}], RuntimeConfig(tf32=tf32))
    assert chosen.uses_tf32 == is_used == ("TF32" in chosen.name)
    assert ("compute capability 12.0" in "".join(chosen.cautions)) == is_too_new


@pytest.mark.parametrize("tf32", [False, True])
def test_turning_tf32_off_reaches_the_matmuls_that_xla_compiles(tf32):
    devices.set_up(RuntimeConfig(tf32=tf32))
    matmul = tf.function(lambda x: x @ x, jit_compile=True)
    assert ("highest" in matmul.experimental_get_compiler_ir(tf.ones((4, 4)))("hlo")) != tf32


@pytest.mark.parametrize(
    ("driver", "has_libraries", "cause"),
    [
        ("echo GPU 0: X1", False, 'pip install ".[gpu]"'),
        ("echo GPU 0: X1", True, "--verbose shows"),
        ("echo Driver/library version mismatch; exit 18", True, "version mismatch"),
    ],
)
def test_a_driver_without_a_usable_gpu_is_explained(
    tmp_path, monkeypatch, capsys, driver, has_libraries, cause
):
    if tf.config.list_physical_devices("GPU"):
        pytest.skip("TensorFlow finds a GPU here.")
    program(tmp_path, "nvidia-smi", driver)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr("importlib.metadata.distributions", lambda name: [name] * has_libraries)
    assert cluster.start(RuntimeConfig()).kind == "CPU"
    assert cause in capsys.readouterr().err
    assert cli.main(["--device=gpu", f"--workdir={tmp_path}"]) == 2
    assert cause in capsys.readouterr().err
    cluster.start(RuntimeConfig(device="cpu"))
    assert capsys.readouterr().err == ""


@pytest.mark.slow
def test_the_short_cuts_of_loading_tensorflow_leave_python_as_it_was():
    script = """
import gc, sys
from ffn_lab.backend import startup
startup.claim_process()
startup.load_tensorflow()
assert gc.isenabled() and "scipy.signal" not in sys.modules
import scipy.signal
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@pytest.mark.parametrize("has_driver", [True, False])
def test_make_run_installs_cuda_only_where_there_is_a_driver(tmp_path, has_driver):
    for name in ("Makefile", "requirements.txt"):
        (tmp_path / name).write_bytes((ROOT / name).read_bytes())
    if has_driver:
        program(tmp_path, "nvidia-smi", "echo GPU 0: X1")
    command = [shutil.which("make"), "-n", "run"]
    plan = subprocess.check_output(command, cwd=tmp_path, env={"PATH": str(tmp_path)}, text=True)
    assert ("and-cuda" in plan) == has_driver and "run.py" in plan


@pytest.mark.parametrize(("status", "is_requeued"), [(143, True), (0, False), (1, False)])
def test_the_slurm_script_requeues_at_the_time_limit_alone(tmp_path, status, is_requeued):
    program(tmp_path, "scontrol", '[ $1 = show ] && printf "a\\nb\\n" || echo "$@" > requeued')
    program(tmp_path, "srun", 'echo $1 > cores; shift; SLURM_PROCID=1 "$@"')
    program(tmp_path, "python", f'echo "$@" > flags; echo "$TF_CONFIG" > job; exit {status}')
    (tmp_path / "config.yaml").touch()
    slurm = {"SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "16", "PATH": f"{tmp_path}:/usr/bin:/bin"}
    command = [ROOT / "examples" / "slurm.sh", ".", "--seed=3"]
    assert subprocess.run(command, cwd=tmp_path, env=slurm).returncode == status
    assert (tmp_path / "requeued").exists() == is_requeued
    assert (tmp_path / "cores").read_text() == "--cpus-per-task=16\n"
    assert (tmp_path / "flags").read_text() == "run.py --workdir=. --seed=3 --resume\n"
    assert json.loads((tmp_path / "job").read_text()) == {
        "cluster": {"worker": ["a:2222", "b:2222"]},
        "task": {"type": "worker", "index": 1},
    }


@pytest.mark.parametrize(
    ("name", "capability", "precision", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", (9, 0), "bfloat16", 989),
        ("NVIDIA H100 PCIe", (9, 0), "bfloat16", 756),
        ("NVIDIA A100-SXM4-40GB", (8, 0), "bfloat16", 312),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", (8, 0), "bfloat16", None),
        ("NVIDIA L40S", (8, 9), "bfloat16", 362),
        ("NVIDIA RTX A4000", (8, 6), "bfloat16", None),
        ("Tesla T4", (7, 5), "float32", 65),
    ],
)
def test_the_card_decides_the_precision_and_the_peak(name, capability, precision, tflops):
    card = {"device_name": name, "compute_capability": capability}
    found = devices.of_cards([card], RuntimeConfig())
    assert (found.precision, found.peak_flops) == (precision, tflops and tflops * 1e12)


def test_a_run_takes_the_devices_precision_and_reports_its_share_of_the_peak(tmp_path, capsys):
    cpus = cluster.start(RuntimeConfig(device="cpu", replicas=2))
    session = Session(
        replace(cpus, devices=replace(cpus.devices, has_bfloat16=True, peak_flops=1e11))
    )
    text = {"model.name": "llama", "model.context": 8, "data.dataset": str(verses(tmp_path))}
    run = train.prepare(session, precedence.resolve(TINY | text | {"probes.enabled": False}))
    summary = run.execute(RunFolder(tmp_path / "run"), resume=False)
    assert RunFolder(tmp_path / "run").config().train.precision == "bfloat16"
    examples = 20 * 32 / summary.training_seconds
    assert summary.tokens_per_second == pytest.approx(8 * examples)
    assert summary.peak_share == pytest.approx(3 * summary.flops_per_example * examples / 2e11)
    assert re.search(r"[\d,]+ tokens/s \([\d.]+% of peak\)", capsys.readouterr().out)
