"""Classify or score new inputs, in their order, as CSV. A model of text continues prompts.

python run.py predict runs/NAME photo.jpg more_photos/
python run.py predict runs/NAME new.csv --output=predictions.csv
python run.py predict runs/NAME "ROMEO:" --length=100
"""

from types import SimpleNamespace

from ffn_lab import api
from ffn_lab.records.answers import Predictions
from ffn_lab.records.base import Json
from ffn_lab.report import tables

ARGUMENT = "RUN INPUT..."
FLAGS = (
    "output",
    "set",
    "batch_size",
    "length",
    "temperature",
    "seed",
    "plugin",
    "device",
    "offline",
)


def run(options: SimpleNamespace) -> Json:
    names = ("length", "temperature")
    result = api.predict(
        options.argument,
        options.others,
        options.settings,
        output=options.output,
        plugins=options.plugin,
        offline=options.offline,
        **{name: getattr(options, name) for name in names if getattr(options, name) is not None},
    )
    predictions = result["predictions"]
    if options.output:
        print(f"{len(predictions):,} prediction(s): {options.output}")
    elif "prompt" in predictions[0]:
        print("\n\n".join(item["prompt"] + item["continuation"] for item in predictions))
    elif not options.json:
        print(tables.predictions(Predictions(**result)).replace("\r\n", "\n"), end="")
    return result
