"""Compiles the training step for an H100, on a machine without one. See docs/performance.md.

    python3 -m venv .venv/h100
    .venv/h100/bin/pip install jax==0.10.2 jax-cuda12-plugin==0.10.2 jax-cuda12-pjrt==0.10.2 \\
        nvidia-cuda-nvcc-cu12
    python benchmarks/h100.py [KEY=VALUE ...]     # changes to the 17M language model
    python benchmarks/h100.py together=32 ...     # a group of trials

JAX's CUDA plug-in holds the same compiler as TensorFlow, and it can be run without a card.
"""

import mmap
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

from speed import LANGUAGE_MODELS, PEERS, ROOT

sys.path.insert(0, str(ROOT))
from ffn_lab.backend import startup
from ffn_lab.config import precedence, settings

CARD = "NVIDIA H100 80GB HBM3"


def lowered(given: settings.Settings, vocabulary: int, trials: int) -> str:
    """One call of the trainer, as the lab would trace it on that card."""
    import numpy as np
    import tensorflow as tf

    from ffn_lab.backend import devices
    from ffn_lab.models import builder
    from ffn_lab.store.spec import DataSpec
    from ffn_lab.training import batches, cluster
    from ffn_lab.training.fused_attention import FusedAttention
    from ffn_lab.training.trainer import Trainer

    config = precedence.resolve(given)
    card = devices.of_cards([{"device_name": CARD, "compute_capability": (9, 0)}], config.runtime)
    if config.train.precision == "auto":
        config = settings.replace(config, {"train.precision": card.precision})
    group = (trials,) if trials > 1 else ()
    shape = (1, 10, config.train.accumulate, *group, config.train.batch_size, config.model.context)
    spec = DataSpec(
        name="", input_shape=shape[-1:], classes=("",) * vocabulary, tokens="bytes"
    )  # fmt: skip
    machine = replace(cluster.start(config.runtime), devices=card)
    built = builder.build(config.model, spec, config.seed)
    built = builder.computing_in(config.train.precision, built, config.model, spec, config.seed)
    trainer = Trainer(config, spec, machine, built, steps_a_call=shape[1], trials=trials)
    ids = np.zeros(shape, np.int32)
    batch = batches.Batch(ids, ids, tf.ones(shape[:-1]), tf.zeros((*shape[:-1], 9)), ids[..., 0, 0])
    rates, decays = tf.zeros((10, *group)), tf.zeros(group)
    arguments = tf.nest.map_structure(tf.constant, (batch, rates, 10, decays, 0.0))
    with mock.patch.object(FusedAttention, "_fault", return_value=None):  # It needs the card.
        return str(trainer.steps_in_xla.experimental_get_compiler_ir(*arguments, 1)("stablehlo"))


def card_description() -> bytes:
    """TensorFlow's library holds XLA's descriptions of several cards, as text."""
    import tensorflow as tf

    with Path(tf.sysconfig.get_lib(), "libtensorflow_framework.so.2").open("rb") as file:
        library = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    name = library.find(f'name: "{CARD}"'.encode())
    return library[library.rfind(b"gpu_device_info {", 0, name) : library.find(b"\0", name)]


def main() -> None:
    shape, vocabulary = LANGUAGE_MODELS["17M"]
    given = {"model.name": "llama"} | shape | settings.assignments(sys.argv[1:])
    vocabulary, trials = given.pop("vocabulary", vocabulary), given.pop("together", 1)
    startup.load_tensorflow()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "card.txt").write_bytes(card_description())
        Path(folder, "step.mlir").write_text(lowered(given, vocabulary, trials))
        python = ROOT / ".venv" / "h100" / "bin" / "python"
        subprocess.run([python, PEERS / "gpu_compiler.py", folder], check=True, env={})


if __name__ == "__main__":
    main()
