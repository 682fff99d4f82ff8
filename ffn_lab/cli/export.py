"""Write a run as a TensorFlow SavedModel, which takes raw inputs and needs no FFN Lab.

python run.py export runs/NAME
python run.py export runs/NAME --output=served/1
"""

from types import SimpleNamespace

from ffn_lab import api
from ffn_lab.records.base import Json

ARGUMENT = "RUN"
FLAGS = ("output", "plugin", "offline")


def run(options: SimpleNamespace) -> Json:
    result = api.export(
        options.argument, output=options.output, plugins=options.plugin, offline=options.offline
    )
    print(f"SavedModel: {result['output']}; its inputs and classes are in interface.json there.")
    print(f"In Python: model = tf.saved_model.load({result['output']!r}); model.predict(inputs)")
    if wide := [own["name"] for own in result["inputs"] if own["dtype"] == "float64"]:
        print(f"Give {', '.join(wide)} as float64, since float32 would round the values together.")
    return result
