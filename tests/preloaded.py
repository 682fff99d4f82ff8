"""What `processes.Fork` has imported before it forks. TensorFlow's runtime is not started."""

import gc
import importlib

from ffn_lab.backend import startup

startup.load_tensorflow()
for module in ("sklearn.datasets", "ffn_lab.api", "ffn_lab.runs.train"):
    importlib.import_module(module)
gc.freeze()
