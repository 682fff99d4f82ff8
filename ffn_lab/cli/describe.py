"""Print a model's shapes, parameters and FLOPs, layer by layer. It needs no data set.

The input is 28×28×1 with 10 classes, or 224×224×3 with 1,000 for a published Mixer, unless
--dataset, --input_shape or --classes says otherwise.

    python run.py describe --model=mixer_b16
"""

import re
from types import SimpleNamespace

from ffn_lab import api
from ffn_lab.cli import flags
from ffn_lab.errors import InputError
from ffn_lab.records.base import Json

ARGUMENT = ""
FLAGS = ("model", "input_shape", "classes", "config", "set", "plugin", *flags.DATA)


def run(options: SimpleNamespace) -> Json:
    text = options.input_shape
    try:
        shape = (
            [int(size) for size in re.split("[,x×]", text.lower().strip("()[], "))]
            if text
            else None
        )
    except ValueError:
        raise InputError(
            f"--input_shape={text} is not a list of sizes, such as 224,224,3."
        ) from None
    return api.describe(
        options.model,
        options.settings,
        config=options.config,
        input_shape=shape,
        classes=options.classes,
        plugins=options.plugin,
        offline=options.offline,
    )
