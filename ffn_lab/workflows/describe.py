"""A model's shapes, parameters and FLOPs."""

from ffn_lab.config import Config
from ffn_lab.console import show_table
from ffn_lab.data import sources
from ffn_lab.models import cost
from ffn_lab.records import Record
from ffn_lab.spec import DataSpec


def describe(
    config: Config, shape: tuple[int, ...] | None, classes: int | None, offline: bool
) -> Record:
    size = config.data.image_size
    if config.data.dataset and not (shape and classes):
        known = sources.load(config.data, offline=offline)[0].spec
        name, default_shape, default_classes = known.name, known.input_shape, len(known.classes)
    elif size:  # The published Mixers, as their paper counts them.
        name, default_shape, default_classes = "the input", (size[0], size[-1], 3), 1000
    else:
        name, default_shape, default_classes = "the input", (28, 28, 1), 10
    labels = tuple(map(str, range(classes or default_classes)))
    spec = DataSpec(name=name, input_shape=shape or default_shape, classes=labels)
    measured = cost.measure(config.model, spec)
    show_table(*measured.table(), left=2)
    keys = ("name", "part", "kind", "output_shape", "params", "flops")
    return {
        "model": config.model.name,
        "input_shape": list(spec.input_shape),
        "classes": len(labels),
        **measured.totals(),
        "layers": [{key: getattr(layer, key) for key in keys} for layer in measured.layers],
    }
