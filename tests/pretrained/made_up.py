"""Tiny checkpoints in Hugging Face's layout, and runs of tiny language models."""

import json

import numpy as np
import tokenizers as hub_tokenizers
from safetensors.numpy import load_file, save_file

from ffn_lab.config import precedence, settings
from ffn_lab.data import sources
from ffn_lab.data.text import tokenizers
from ffn_lab.models import builder, whole
from ffn_lab.store.folders import RunFolder

VOCABULARY, WIDTH, UNITS = 280, 8, 12  # The tokenizer has fewer tokens, as Qwen's has.


def llama(folder, extra=None, **keys):
    """Its tokenizer starts a prompt with the separator."""
    config = {"model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": WIDTH}
    config |= {"intermediate_size": UNITS, "num_hidden_layers": 2, "num_attention_heads": 2}
    config |= {"tie_word_embeddings": True, "max_position_embeddings": 100}
    shapes = {"embed_tokens": (VOCABULARY, WIDTH), "norm": (WIDTH,)}
    for at in range(2):
        own = {f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"}
        own |= {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
        own |= {"mlp.gate_proj": (UNITS, WIDTH), "mlp.up_proj": (UNITS, WIDTH)}
        own |= {"mlp.down_proj": (WIDTH, UNITS)}
        shapes |= {f"layers.{at}.{name}": shape for name, shape in own.items()}
    random = np.random.default_rng(0)
    tensors = {
        f"model.{name}.weight": random.normal(len(shape) == 1, 0.4, shape).astype("float32")
        for name, shape in shapes.items()
    }
    folder.mkdir(exist_ok=True)
    tensors = {k: v for k, v in (tensors | (extra or {})).items() if v is not None}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | keys))
    tokenizer = hub_tokenizers.Tokenizer.from_str(tokenizers.trained_bpe(["sun moon " * 9], 262))
    tokenizer.post_processor = hub_tokenizers.processors.TemplateProcessing(
        f"{tokenizers.SEPARATOR} $A", special_tokens=[(tokenizers.SEPARATOR, 0)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def sharded(folder, places=None):
    """Divide a checkpoint between two files. `places` overrides the index."""
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    index = {key: f"model-0000{1 + n % 2}.safetensors" for n, key in enumerate(tensors)}
    for shard in set(index.values()):
        save_file({k: v for k, v in tensors.items() if index[k] == shard}, folder / shard)
    index = {key: shard for key, shard in (index | (places or {})).items() if shard}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    return folder


def language_config(dataset, changes):
    """The keys of `changes` that name no section are the model's."""
    sizes = {"name": "llama", "width": 16, "depth": 2, "context": 24}
    given = {k if "." in k else f"model.{k}": v for k, v in (sizes | changes).items()}
    return precedence.resolve(settings.flatten(given) | {"data.dataset": str(dataset)})


def language_run(folder, dataset, changes):
    """Writes a run whose weights are all random, so that none can be mixed up. Returns its core."""
    config = language_config(dataset, changes)
    data = sources.load(config.data, context=config.model.context)[0]
    folder.mkdir()
    RunFolder(folder).begin(config, data.spec, data.tokenizer.definition)
    core, random = builder.build_core(config.model, data.spec), np.random.default_rng(0)
    core.set_weights([random.normal(w.ndim == 1, 0.3, w.shape) for w in core.get_weights()])
    whole.model(core, config, data.spec).save(RunFolder(folder).model)
    return core
