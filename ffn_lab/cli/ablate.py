"""Run a study: a YAML file of your own (see docs/studies.md), or one of these.

ladder, depth, width_vs_depth, expansion, activation, gating, norm, token_mixing,
pixel_shuffle, memorization, ffn_in_transformer, attention_vs_mixer, experts, balancing

python run.py ablate gating --dry_run
python run.py ablate ffn_in_transformer --seeds=auto
python run.py ablate --resume --workdir=runs/NAME
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from ffn_lab import api
from ffn_lab.cli import flags
from ffn_lab.records.base import Json

ARGUMENT = "[STUDY]"
SHARED = ("workdir", "resume", *flags.DATA, *flags.RECIPE, "device", "replicas")
FLAGS = (*flags.STUDY, *SHARED)


def run(options: SimpleNamespace) -> Json:
    return api.ablate(options.argument, options.settings, **study_options(options))


def study_options(options: SimpleNamespace, own: Sequence[str] = flags.STUDY) -> dict[str, Any]:
    names = (*own, "config", "workdir", "resume", "offline")
    return {name: getattr(options, name) for name in names} | {"plugins": options.plugin}
