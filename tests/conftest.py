import functools
import gc
import os
import socket
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

import tests.processes  # noqa: F401  (it notes which GPUs the user shows)
from ffn_lab.backend import startup

# The tests in these folders run on made-up scores, and without TensorFlow.
WITHOUT_TENSORFLOW = [Path(__file__).parent / name for name in ("studies", "report", "config")]

os.environ.pop("TF_CONFIG", None)
_CACHE = tempfile.TemporaryDirectory()
os.environ["FFN_LAB_CACHE"] = _CACHE.name
# Two test processes share two cores, where OpenMP's waiting threads would take up both.
os.environ["OMP_NUM_THREADS"] = "1"
settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_collectstart(collector):
    if isinstance(collector, pytest.Module) and collector.path.parent not in WITHOUT_TENSORFLOW:
        set_up_tensorflow()


@functools.cache
def set_up_tensorflow():
    startup.load_tensorflow()
    import tensorflow as tf

    # Any GPU is hidden from this process and from those that it starts.
    tf.config.set_visible_devices([], "GPU")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # Devices can be divided only before TensorFlow's first operation.
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 8
    )
    gc.freeze()  # Every full collection would go through TensorFlow's million objects again.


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
