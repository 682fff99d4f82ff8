"""The lab as a user gets it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.processes import ROOT, finish, launch

pytestmark = pytest.mark.slow


def test_a_wheel_and_a_git_install_each_train_on_a_bare_machine(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    pip = [tmp_path / "env" / "bin" / "python", "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, ROOT], check=True)
    bare = {"XDG_DATA_DIRS": str(tmp_path), "TFDS_DATA_DIR": str(tmp_path / "tfds")}
    bare["PYTHONDONTWRITEBYTECODE"] = ""  # pip is spared compiling what is never imported.
    for source in (next(tmp_path.glob("*.whl")), f"git+{ROOT.as_uri()}"):
        subprocess.run([*pip, "install", "--no-compile", source], check=True)
        done = subprocess.run(
            [tmp_path / "env" / "bin" / "ffn-lab", "--model=mlp", "--offline", "--json"],
            cwd=tmp_path,
            env=os.environ | bare,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        assert done.stderr.startswith("Devices: ") and "NOT Fashion-MNIST" in done.stderr
        summary = json.loads(done.stdout)
        assert summary["dataset"] == "digits" and summary["test"]["accuracy"] > 0.95
        subprocess.run([*pip, "uninstall", "--yes", "ffn-lab"], check=True)


@pytest.mark.skipif(
    not Path("/usr/share/datasets/fashion-mnist").is_dir(), reason="needs dataset-fashion-mnist"
)
def test_the_residual_preset_learns_fashion_mnist(tmp_path):
    out, _ = finish(
        launch("--model=residual", f"--workdir={tmp_path}", "--json", env={"XLA_FLAGS": None})
    )
    test = json.loads(out)["test"]
    assert test["examples"] == 10_000 and test["accuracy"] >= 0.885
