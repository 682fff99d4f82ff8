"""Every kind of part can be written in PyTorch."""

import runpy
import textwrap

import numpy as np
import pytest
import tensorflow as tf
import torch
from torch import nn

from ffn_lab import api, layers
from ffn_lab.backend import attention, notes
from ffn_lab.errors import InputError
from ffn_lab.models import cost
from ffn_lab.models.decoding import Decoder
from ffn_lab.plugins import checks
from ffn_lab.probes.taps import Anatomy
from ffn_lab.training.state import load_weights
from tests.models.plugged import TEXT
from tests.parts import FAULTS, IDS, challenged, check_every_use, losses, modern, moved, refused
from tests.support import ROOT, ready, take_steps, verses
from tests.torch_blocks.translated import built, largest_gap

pytestmark = pytest.mark.slow
EXAMPLES = {
    "torch_norm": {"norm": "tanh_norm"},
    "torch_attention": {"token_mixing": "gated_attention"},
    "torch_residual": {"residual": "hyper_connections"},
    "torch_mixture": {"block": "top2"},
}
attend = nn.functional.scaled_dot_product_attention


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


@layers.register_norm("torch_rms")
class Norm(nn.RMSNorm):
    def __init__(self, width, epsilon):
        super().__init__(width, epsilon)


@layers.register_token_mixer("torch_attention")
class Attention(nn.Module):
    def __init__(self, width, heads, causal, scale):
        super().__init__()
        self.heads, self.options = heads, {"is_causal": causal, "scale": scale}
        self.c_attn = nn.Linear(width, 3 * width, bias=False)
        self.c_proj = nn.Linear(width, width, bias=False)

    def split(self, x):
        return self.c_attn(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)

    def attend(self, q, k, v):
        y = attend(layers.rotate(q), layers.rotate(k), v, **self.options)
        return self.c_proj(y.transpose(1, 2).flatten(2))

    def forward(self, x):
        return self.attend(*self.split(x))


@layers.register_token_mixer("torch_value_residual")
class ValueResidual(Attention):
    def __init__(self, width, heads, causal, scale, index):
        super().__init__(width, heads, causal, scale)
        self.share = nn.Parameter(torch.tensor(0.5)) if index else 0

    def forward(self, x, shared):
        q, k, v = self.split(x)
        return self.attend(q, k, (1 - self.share) * v + self.share * shared.setdefault("v", v))


@layers.register_residual("torch_sum")
class Sum(nn.Module):
    def read(self, stream):
        return stream

    def write(self, stream, output):
        stream += output
        return stream


@layers.register_residual("torch_dynamic")
class Dynamic(nn.Module):
    """`read` leaves a gate for `write`, and the list of all streams so far for later layers."""

    def __init__(self, width):
        super().__init__()
        self.streams, self.gate = 3, nn.Linear(width, 1)

    def read(self, stream, shared):
        shared["gate"] = self.gate(stream).sigmoid()
        shared["all"] = [*shared.get("all", []), stream.mean(2)]
        return torch.stack(shared["all"]).mean(0)

    def write(self, stream, output, shared):
        return stream + shared.pop("gate") * output[:, :, None]


@layers.register_activation("torch_slope")
class Slope(nn.PReLU):
    pass


def with_fault(fault, kind):
    spoil = {"leak": lambda y: y + y.roll(-1, 1), "nan": lambda y: y + (-y.abs() - 1).log()}
    spoil = spoil.get(fault, lambda y: y)
    name = {"token_mixing": "token_mixer"}.get(kind, kind)

    @getattr(layers, f"register_{name}")("faulty")
    class Faulty(Sum):
        def __init__(self, *width):
            super().__init__()
            self.spare = nn.Parameter(torch.ones(3), requires_grad=fault == "unused")

        def forward(self, x):  # An activation's rows are the tokens of all examples.
            return spoil(x[None])[0] if kind == "activation" else spoil(x)

        def write(self, stream, output):
            return stream + spoil(output)

    return {kind: "faulty", "block": "ffn"}


def test_the_labs_own_parts_written_again_give_its_losses(tmp_path):
    parts = {"norm": "torch_rms", "token_mixing": "torch_value_residual", "residual": "torch_sum"}
    found, expected = losses(tmp_path, **parts), losses(tmp_path, value_residual=True)
    assert len(found) == 50 and np.abs(found - expected).max() < 1e-3


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("kind", ["activation", "norm", "token_mixing", "residual"])
def test_a_faulty_part_of_any_kind_is_refused(kind, fault):
    refused(FAULTS[fault], depth=1, **with_fault(fault, kind))


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_is_short_and_passes_the_checks(name):
    assert len((ROOT / "examples" / f"{name}.py").read_text().splitlines()) <= 40
    example(name)
    passed = challenged(depth=1, **EXAMPLES[name])
    assert {"agreement with PyTorch", "µP"} <= {*passed.checks} and not passed.unreached


def test_a_rule_that_shares_tensors_works_everywhere(tmp_path):
    assert "every weight reached" in challenged(residual="torch_dynamic", depth=1).checks
    check_every_use(moved(residual="torch_dynamic", depth=1), tmp_path)


def test_a_rule_that_keeps_a_tensor_from_read_to_write_is_refused():
    @layers.register_residual("keeping")
    class Keeping(Sum):
        def __init__(self, width):
            super().__init__()
            self.gate = torch.ones(())

        def read(self, stream):
            self.gate = stream.sigmoid()
            return stream

        def write(self, stream, output):
            return stream + self.gate * output

    with pytest.raises(InputError, match="cannot translate Keeping"):
        checks.run(modern(residual="keeping", depth=1), TEXT)


@pytest.mark.parametrize("head_size", [8, 7])
def test_rotate_gives_the_same_in_both_libraries(head_size):
    class Rotating(nn.Module):
        def __init__(self, width, hidden):
            super().__init__()

        def forward(self, x):
            return layers.rotate(x[:, None])[:, 0]

    rotary, block = attention.Rotary(100, [2]), built(Rotating, (3, 6, head_size))
    x = np.random.default_rng(0).normal(size=(3, 6, head_size)).astype(np.float32)
    assert np.array_equal(block(x), x)
    block.models_rotary = rotary
    expected = attention.rotated(x[:, None], 0, rotary.speeds(head_size))[:, 0]
    assert np.allclose(block(x), expected, atol=1e-5) and not np.allclose(expected, x)


@pytest.mark.parametrize(
    ("options", "is_fused"),
    [
        ({"is_causal": True, "scale": 0.1, "enable_gqa": True}, True),
        ({"enable_gqa": True}, True),
        ({"attn_mask": torch.ones(6, 6).tril().bool(), "enable_gqa": True}, False),
        ({"attn_mask": torch.linspace(0, 1, 6)[None], "enable_gqa": True}, False),
        ({"dropout_p": 0.3, "is_causal": True, "enable_gqa": True}, False),
    ],
)
def test_pytorchs_attention_is_translated_and_takes_the_fused_kernel(options, is_fused):
    class Attending(nn.Module):
        def __init__(self, width, hidden):
            super().__init__()

        def forward(self, x):
            q = x.unflatten(-1, (4, -1)).transpose(1, 2)
            return attend(q, q[:, :2].sin(), q[:, 2:], **options).transpose(1, 2).flatten(2)

    block, calls = built(Attending), []
    assert largest_gap(block)[0] < 1e-5
    with notes.taking(notes.Notes(fused_attention=lambda *arguments: calls.append(arguments))):
        block(np.ones((3, 6, 8), np.float32))
    assert bool(calls) == is_fused


def test_the_examples_mixture_has_the_sizes_of_the_built_in_one():
    example("torch_mixture")
    theirs, ours = (cost.measure(modern(block=b, width=48).model, TEXT) for b in ("top2", "moe"))
    assert theirs.size() == ours.size() and ours.active < ours.params / 2


def test_the_balance_loss_evens_the_loads(tmp_path):
    example("torch_mixture")
    letters = np.random.default_rng(0).integers(40, 120, size=(40, 4))
    words = ["".join(map(chr, word)) for word in letters]
    (text := tmp_path / "words.txt").write_text(
        " ".join(np.random.default_rng(0).choice(words, 4000))
    )
    small = {"model.name": "llama", "model.context": 8, "model.block": "top2", "train.steps": 200}
    small |= {"data.dataset": text, "train.log_every": 200, "train.evaluate_every": 200}
    loads = []
    for weight in (0, 0.1):
        trainer, run, core = ready(small | {"model.block_args.balance": weight})
        take_steps(trainer, run, 200)
        load_weights(core, trainer.state.weights())
        anatomy = Anatomy(core)
        *_, tap = anatomy.taps(anatomy.stem(run.data.test.take(np.arange(32))))
        loads.append(float(dict(tap.notes.values)["largest load"]))
    assert loads[1] - 1 / 8 < (loads[0] - 1 / 8) / 2


def test_the_weights_of_every_part_come_back(tmp_path):
    files = [ROOT / "examples" / f"torch_{name}.py" for name in ("norm", "attention", "residual")]
    small = {"model.depth": 1, "model.width": 16, "model.context": 8, "probes.enabled": False}
    small |= {f"model.{k}": name for file in files for k, name in EXAMPLES[file.stem].items()}
    small |= {"data.dataset": verses(tmp_path), "train.steps": 5}
    api.train("llama", small, plugins=files, workdir=(run := tmp_path / "run"))
    exported = api.export(run, format="torch", plugins=files)
    names = {layer["state_dict"]: layer["part"] for layer in exported["layers"]}
    assert len(names) == 6 and names["layer_0_mixer_residual.pt"] == "residual"
    rule = example("torch_residual")["HyperConnections"](16, 0)
    rule.load_state_dict(torch.load(run / "export_torch" / "layer_0_mixer_residual.pt"))
    assert not torch.equal(rule.mixing, torch.eye(2))


class Looping(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.router = nn.Linear(width, 4, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))
            for _ in range(4)
        )

    def forward(self, x):
        top, chosen = self.router(x).softmax(-1).topk(2)
        y = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            example, token, rank = torch.where(chosen == number)
            y[example, token] += top[example, token, rank, None] * expert(x[example, token])
        return y


def test_the_refusal_of_a_loop_over_experts_shows_a_rewrite_that_computes_the_same():
    with pytest.raises(InputError, match="Give each expert all tokens") as refusal:
        built(Looping)
    rewrite = textwrap.dedent("\n".join(str(refusal.value).splitlines()[-4:-1]))

    class Rewritten(Looping):
        def forward(self, x):
            names = {"self": self, "x": x, "k": 2, "scores": self.router(x).softmax(-1)}
            exec(rewrite, names := names | {"torch": torch})
            return names["y"]

    block, x = built(Rewritten), torch.randn(3, 6, 8)
    expected = Looping.forward(block.as_module(), x).detach()
    assert np.allclose(block(x.numpy()), expected, atol=1e-5)


def test_a_module_with_weights_is_an_activation():
    assert "agreement with PyTorch" in challenged(block="ffn", activation="torch_slope").checks


def test_a_mask_of_the_contexts_size_serves_any_shorter_text():
    @layers.register_token_mixer("masked_mean")
    class MaskedMean(nn.Module):
        def __init__(self, width, context):
            super().__init__()
            self.register_buffer("mask", torch.ones(context, context).tril())

        def forward(self, x):
            is_later = self.mask[: x.shape[1], : x.shape[1]] == 0
            return (x @ x.mT).masked_fill(is_later, -torch.inf).softmax(-1) @ x

    core = moved(token_mixing="masked_mean", depth=1)
    for_any_size = tf.function(core, input_signature=[tf.TensorSpec((None, None), tf.int32)])
    expected = core(IDS).numpy()
    assert np.allclose(for_any_size(IDS[:, :5]), expected[:, :5], atol=1e-5)
    decoder = Decoder(core, modern(token_mixing="masked_mean", depth=1).model)
    assert np.allclose(decoder.logits([*IDS[0, :3]]), expected[0, 2], atol=1e-5)
