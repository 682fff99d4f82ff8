"""The trained weights of a run's PyTorch parts, as a `state_dict` for each."""

import io
from collections.abc import Iterator
from pathlib import Path

import keras

from ffn_lab.config import Config
from ffn_lab.errors import InputError
from ffn_lab.layers import parts, registry
from ffn_lab.models import builder, params
from ffn_lab.runs.trained import Origin, load
from ffn_lab.store import files
from ffn_lab.store.answers import TorchExport, TorchLayer
from ffn_lab.system.names import plugged_in
from ffn_lab.training import cluster


def export_torch(origin: Origin, config: Config, output: Path) -> TorchExport:
    classes = (plugged_in(kind).get(name) for kind, name in config.model.plugin_parts)
    if not any(map(registry.is_from_pytorch, classes)):
        raise InputError(
            "--format=torch gives back the weights of parts that were written in PyTorch, and "
            "this model has none. Use --format=hf for a whole language model."
        )
    import torch  # The plug-in has loaded it.

    cluster.start(config.runtime)
    layers = []
    with files.new_folder(output) as folder:

        def save(tensors: object, name: str) -> str:
            torch.save(tensors, content := io.BytesIO())  # A full disk is then an OSError.
            (folder / name).write_bytes(content.getbuffer())
            return name

        for index, name, part in _modules(load(origin, config).core, config.model.depth):
            state, others = part.state_dict()
            layers.append(
                TorchLayer(
                    layer=index,
                    part=part.kind,
                    module=part.module_class.__name__,
                    width=config.model.width,
                    hidden=part.hidden,
                    arguments=part.arguments(),
                    state_dict=save(state, f"{name}.pt"),
                    other_tensors=save(others, f"{name}_others.pt") if others else None,
                )
            )
        listed = {"layers": [layer.as_json() for layer in layers]}
        (folder / "layers.json").write_text(files.to_json(listed) + "\n")
    return TorchExport(output=str(output), layers=layers)


def _modules(core: keras.Model, depth: int) -> Iterator[tuple[int, str, keras.Layer]]:
    """Each with its layer and its file's name, such as layer_0 or layer_0_mixer_norm_0."""
    for layer in core.layers[1:]:
        if registry.is_from_pytorch(layer):
            yield depth, layer.name, layer
        for piece in builder.pieces(layer) if params.part_of(layer) == "blocks" else ():
            for part in filter(registry.is_from_pytorch, parts.descendants(piece)):
                index = builder.layer_index(layer.name)
                half = "" if builder.is_feedforward(piece) else "_mixer"
                own = "" if part.name in ("feedforward", "mixing") else f"_{part.name}"
                yield index, f"layer_{index}{half}{own}", part
