import os
import socket

import pytest
from hypothesis import settings

from ffn_lab import startup

os.environ.pop("TF_CONFIG", None)
# Compiling takes most of the time of these tiny models, and optimising takes most of that.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
startup.load_tensorflow()

import tensorflow as tf  # noqa: E402

import tests.support  # noqa: E402, F401  (it notes which GPUs the user shows)

# Devices can be divided only before TensorFlow's first operation. Any GPU is hidden from this
# process and from those that it starts, unless a test marked `gpu` passes WITH_GPUS on.
tf.config.set_visible_devices([], "GPU")
os.environ["CUDA_VISIBLE_DEVICES"] = ""
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 8
)

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch, request):
    resolve = socket.getaddrinfo
    if request.node.get_closest_marker("hub"):
        return

    def guarded(host, *args, **kwargs):
        if host not in ("127.0.0.1", "localhost", "::1"):
            pytest.fail(f"A test tried to reach {host}")
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)


@pytest.fixture(scope="session")
def digits():
    from ffn_lab.config import DataConfig
    from ffn_lab.data import sources

    return sources.load(DataConfig(dataset="digits"))[0]


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    """A small Mixer, trained once for the tests that only read a run."""
    from ffn_lab import api

    folder = tmp_path_factory.mktemp("finished") / "run"
    small = {"model.width": 16, "model.depth": 2, "model.token_hidden": 8, "train.batch_size": 32}
    api.train("mixer", small | {"data.dataset": "digits", "train.steps": 203}, workdir=folder)
    return folder
