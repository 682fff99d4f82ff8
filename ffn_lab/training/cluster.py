"""The devices and machines that a run is spread over."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from ffn_lab.config import RuntimeConfig
from ffn_lab.errors import InputError, RunError, first_line
from ffn_lab.startup import place_in_job
from ffn_lab.training import rendezvous


@dataclass(frozen=True)
class Cluster:
    strategy: tf.distribute.Strategy
    kind: str  # CPU or GPU
    device_name: str
    worker: int = 0
    workers: int = 1

    @property
    def replicas(self) -> int:
        return int(self.strategy.num_replicas_in_sync)

    @property
    def local_replicas(self) -> slice:
        count = self.replicas // self.workers
        return slice(self.worker * count, (self.worker + 1) * count)

    @property
    def is_chief(self) -> bool:
        return self.worker == 0

    def __str__(self) -> str:
        spread = f"{self.replicas} replica{'s' * (self.replicas > 1)}"
        if self.workers > 1:
            spread += f" on {self.workers} workers (this is worker {self.worker})"
        return f"{self.device_name}, {spread}"

    def distribute(self, arrays: Any) -> Any:
        """A structure of arrays whose first axis is this worker's replicas, one slice to each."""

        def spread(array: Any) -> Any:
            first = self.local_replicas.start
            return self.strategy.experimental_distribute_values_from_function(
                lambda context: tf.identity(array[context.replica_id_in_sync_group - first])
            )

        return tf.nest.map_structure(spread, arrays)

    def first(self, values: Any) -> Any:
        """This worker's first replica's copy of a value that all replicas hold."""
        return self.strategy.experimental_local_results(values)[0]

    def total(self, array: np.ndarray) -> np.ndarray:
        """The sum of one array from each worker. It waits for all of them."""
        if self.workers == 1:
            return array
        shares = np.zeros((self.replicas // self.workers, *array.shape))
        shares[0] = array
        return (
            self.strategy.reduce("SUM", self.distribute(shares), None).numpy().astype(array.dtype)
        )

    @contextlib.contextmanager
    def explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except (tf.errors.ResourceExhaustedError, MemoryError) as error:
            raise RunError(
                f"The {self.kind} ran out of memory. Halve --batch_size and double "
                "train.accumulate, which gives the same result; or use --precision=bfloat16, "
                "more --replicas, or a smaller model."
            ) from error
        except tf.errors.OpError as error:
            if self.workers == 1:
                raise
            raise RunError(
                f"Lost contact with another worker ({first_line(error)}). "
                "Start all workers again with --resume."
            ) from error


def start(runtime: RuntimeConfig) -> Cluster:
    """Set up the devices. TensorFlow allows it once a process, before its first operation."""
    worker, addresses = place_in_job()
    gpus = tf.config.list_physical_devices("GPU")
    if runtime.device == "gpu" and not gpus:
        raise InputError(
            "--device=gpu, but TensorFlow finds no GPU. Check that `nvidia-smi` shows one, and "
            'install the CUDA libraries: pip install ".[gpu]". Or use --device=cpu.'
        )
    kind = "GPU" if gpus and runtime.device != "cpu" else "CPU"
    count = runtime.replicas or (len(gpus) if kind == "GPU" else 1)
    if kind == "GPU" and count > len(gpus):
        raise InputError(
            f"--replicas={count}, but there are {len(gpus)} GPUs. Lower it, or add --device=cpu."
        )
    with contextlib.suppress(RuntimeError):  # Already running: what follows checks that it fits.
        _configure(kind, count, gpus, runtime.threads)
    if kind == "GPU":
        name = f"GPU {tf.config.experimental.get_device_details(gpus[0]).get('device_name', '')}"
    else:
        name = "CPU (no GPU found)" if runtime.device == "auto" else "CPU"
    if len(addresses) > 1:
        strategy = rendezvous.join(worker, addresses, runtime.worker_timeout)
        return Cluster(strategy, kind, name, worker, len(addresses))
    devices = [device.name for device in tf.config.list_logical_devices(kind)]
    if len(devices) < count:
        raise InputError(
            f"TensorFlow is already running with {len(devices)} {kind} device(s), and {count} "
            "replicas need more. Start a new Python process."
        )
    reducer = tf.distribute.ReductionToOneDevice() if kind == "CPU" else None
    return Cluster(tf.distribute.MirroredStrategy(devices[:count], reducer), kind, name)


def _configure(kind: str, count: int, gpus: list[Any], threads: int | None) -> None:
    if threads:
        tf.config.threading.set_intra_op_parallelism_threads(threads)
    used = gpus[:count] if kind == "GPU" else []
    tf.config.set_visible_devices(used, "GPU")
    for gpu in used:
        tf.config.experimental.set_memory_growth(gpu, True)
    if kind == "CPU" and count > 1:
        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * count
        )
