"""The trained weights of a run's PyTorch blocks, as a `state_dict` for each layer."""

import io
from pathlib import Path

from ffn_lab.config import Config
from ffn_lab.errors import InputError
from ffn_lab.layers import registry
from ffn_lab.models import builder
from ffn_lab.runs.trained import Origin, load
from ffn_lab.store import files
from ffn_lab.store.answers import TorchExport, TorchLayer
from ffn_lab.system.names import plugged_in
from ffn_lab.training import cluster


def export_torch(origin: Origin, config: Config, output: Path) -> TorchExport:
    if not any(
        registry.is_from_pytorch(plugged_in("block").get(n)) for n in config.model.all_blocks
    ):
        raise InputError(
            "--format=torch gives back the weights of blocks that were written in PyTorch, and "
            "this model has none. Use --format=hf for a whole language model."
        )
    import torch  # The block's plug-in has loaded it.

    cluster.start(config.runtime)
    layers = []
    with files.new_folder(output) as folder:

        def save(tensors: object, name: str) -> str:
            torch.save(tensors, content := io.BytesIO())  # A full disk is then an OSError.
            (folder / name).write_bytes(content.getbuffer())
            return name

        for index, piece in builder.feedforwards(load(origin, config).core).items():
            if registry.is_from_pytorch(block := piece.branch):
                state, others = block.state_dict()
                layers.append(
                    TorchLayer(
                        layer=index,
                        module=block.module_class.__name__,
                        width=config.model.width,
                        hidden=block.hidden,
                        arguments=block.arguments(),
                        state_dict=save(state, f"layer_{index}.pt"),
                        other_tensors=save(others, f"layer_{index}_others.pt") if others else None,
                    )
                )
        listed = {"layers": [layer.as_json() for layer in layers]}
        (folder / "layers.json").write_text(files.to_json(listed) + "\n")
    return TorchExport(output=str(output), layers=layers)
