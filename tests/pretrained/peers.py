"""Run in the peers' environment: writes checkpoints, and what their own libraries compute."""

import functools
import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from safetensors.torch import save_file

PROMPT = "ROMEO:\nBut, soft! what light through yonder window breaks?"


def shaken(model):
    """Norms start at one, and biases and heads at zero, which would hide a mix-up."""
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    return model.eval()


def feedforward(model):
    x = torch.randn(2, 3, model.config.hidden_size)
    return {"x": x, "y": torch.stack([layer.mlp(x) for layer in model.model.layers])}


def llama(folder):
    sizes = {"hidden_size": 16, "intermediate_size": 40, "num_hidden_layers": 2, "vocab_size": 50}
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=4, num_key_value_heads=2, mlp_bias=True
    )
    model = shaken(transformers.LlamaForCausalLM(config))
    model.save_pretrained(folder, max_shard_size="8KB")
    return feedforward(model)


def whole(folder, family="Llama", **keys):
    """A tiny random model, as transformers opens it from a config.json that has only these keys."""
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 3, "vocab_size": 50}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    if family == "GPT2":
        sizes = {"n_embd": 32, "n_head": 4, "n_layer": 2, "n_positions": 300, "vocab_size": 50}
    written = json.dumps({"model_type": family.lower()} | sizes | keys)
    (folder / "config.json").write_text(written)
    config = transformers.AutoConfig.from_pretrained(folder)
    model = shaken(transformers.AutoModelForCausalLM.from_config(config))
    model.save_pretrained(folder)
    # Beside it is the same model with the config.json that transformers writes today.
    shutil.copytree(folder, folder.with_name(f"{folder.name}_resaved"))
    (folder / "config.json").write_text(written)
    ids = torch.randint(50, (2, 300))
    return {"x": ids, "y": model(ids).logits}


def experts(name, block, **options):
    """A block of six experts with its weights, and its output."""
    sizes = {"hidden_size": 16, "intermediate_size": 12, "num_experts_per_tok": 2}
    config = getattr(transformers, f"{name}Config")(**sizes, **options)
    module = sys.modules[getattr(transformers, f"{name}Model").__module__]
    layer = getattr(module, block)(config).eval()
    for tensor in layer.state_dict().values():
        tensor.normal_(std=0.3)
    x = torch.randn(3, 50, 16)
    return {"x": x, "y": layer(x), **layer.state_dict()}


def mixtral(_):
    return experts("Mixtral", "MixtralSparseMoeBlock", num_local_experts=6)


def olmoe(_):
    return experts("Olmoe", "OlmoeSparseMoeBlock", num_experts=6)


def deepseek(_):
    sizes = {"n_routed_experts": 6, "n_shared_experts": 2, "moe_intermediate_size": 12}
    return experts("DeepseekV3", "DeepseekV3MoE", **sizes, n_group=1, topk_group=1)


def smollm(_):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids, units = tokenizer(PROMPT * 6, return_tensors="pt").input_ids, []
    down = model.model.layers[7].mlp.down_proj
    hook = down.register_forward_pre_hook(lambda _, inputs: units.append(inputs[0][0]))
    found = {"prompt": PROMPT * 6, "ids": ids, "logits": model(ids).logits, "units": units[0]}
    hook.remove()
    return feedforward(model) | found


def distilgpt2(_):
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    ids = tokenizer(PROMPT, return_tensors="pt").input_ids
    greedy = model.generate(ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :]
    return {"x": ids, "y": model(ids).logits, "prompt": PROMPT, "greedy": tokenizer.decode(greedy)}


def mixer(folder):
    # timm imports torchvision for its data pipeline and for other models.
    for name in (
        "",
        ".transforms",
        ".transforms.functional",
        ".ops",
        ".ops.misc",
        ".datasets",
        ".models",
        ".models.feature_extraction",
    ):
        sys.modules[f"torchvision{name}"] = mock.MagicMock()
    from timm.models import mlp_mixer

    model = shaken(
        mlp_mixer.MlpMixer(num_classes=3, img_size=12, patch_size=4, num_blocks=2, embed_dim=16)
    )
    save_file(model.state_dict(), folder / "model.safetensors")
    mean, std = [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]
    config = {"architecture": "mixer_s16_224", "pretrained_cfg": {"mean": mean, "std": std}}
    (folder / "config.json").write_text(json.dumps(config))
    x = torch.randint(256, (5, 12, 12, 3), dtype=torch.uint8)
    standardised = (x / 255 - torch.tensor(mean)) / torch.tensor(std)
    return {"x": x, "y": model(standardised.permute(0, 3, 1, 2))}


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    writers = {
        own.__name__: own for own in (llama, smollm, distilgpt2, mixer, mixtral, olmoe, deepseek)
    }
    families = json.loads(Path(__file__).with_name("families.json").read_text())
    writers |= {name: functools.partial(whole, **keys) for name, keys in families.items()}
    for name, write in writers.items():
        folder = Path(sys.argv[1], name)
        folder.mkdir()
        np.savez(folder / "expected.npz", **write(folder))
