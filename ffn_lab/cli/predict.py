"""Continue prompts with a run that was trained on text, or with a GPT-2.

python run.py predict runs/NAME "ROMEO:"
python run.py predict hf:distilbert/distilgpt2 "The feedforward layer" --length=30
"""

from types import SimpleNamespace

from ffn_lab import api
from ffn_lab.records import Record

ARGUMENT = "RUN PROMPT..."
FLAGS = ("length", "temperature", "seed", "plugin", "device", "offline")


def run(options: SimpleNamespace) -> Record:
    names = ("length", "temperature")
    result = api.predict(
        options.argument,
        options.others,
        options.settings,
        plugins=options.plugin,
        offline=options.offline,
        **{name: getattr(options, name) for name in names if getattr(options, name) is not None},
    )
    print("\n\n".join(item["prompt"] + item["continuation"] for item in result["predictions"]))
    return result
