"""Run in the peers' environment: writes checkpoints, and what their own libraries compute."""

import json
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


def whole(folder, name="Llama", **options):
    """Its weights as arrays, and its logits."""
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "vocab_size": 50}
    config = getattr(transformers, f"{name}Config")(**sizes, num_attention_heads=4, **options)
    model = shaken(getattr(transformers, f"{name}ForCausalLM")(config))
    ids = torch.randint(50, (2, 300))
    return {"x": ids, "y": model(ids).logits, **model.state_dict()}


def plain_llama(folder):
    return whole(folder)


def grouped_tied_llama(folder):
    return whole(folder, num_key_value_heads=2, tie_word_embeddings=True)


def qwen3(folder):
    """A Llama with QK norm."""
    return whole(folder, "Qwen3", num_key_value_heads=1, head_dim=8)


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
    return feedforward(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))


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
    writers = (llama, smollm, distilgpt2, mixer, plain_llama, grouped_tied_llama, qwen3)
    for write in (*writers, mixtral, olmoe, deepseek):
        folder = Path(sys.argv[1], write.__name__)
        folder.mkdir()
        np.savez(folder / "expected.npz", **write(folder))
