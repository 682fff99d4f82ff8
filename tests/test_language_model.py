"""The language models: the transformer on characters, and the Llama on subwords."""

import json
import math
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy.special import log_softmax, softmax

from ffn_lab import api, cli, layers
from ffn_lab.config import precedence
from ffn_lab.data import sources
from ffn_lab.data.text import tokenizers
from ffn_lab.errors import InputError
from ffn_lab.layers.attention import GroupedAttention, SelfAttention
from ffn_lab.models import builder
from ffn_lab.models.decoding import Decoder
from ffn_lab.probes import analysis, weights
from ffn_lab.probes.taps import Anatomy
from ffn_lab.store.folders import RunFolder
from ffn_lab.store.spec import DataSpec
from tests.support import (
    assert_keeps_keys,
    everything,
    feed,
    in_this_process,
    last_weights,
    metrics,
    ready,
    stories,
    summary_of,
    take_steps,
    verses,
    write_lines,
)

SMALL = {"model.width": 16, "model.depth": 1, "model.heads": 2, "model.context": 12}
SPEC = DataSpec(name="toy", input_shape=(12,), classes=tuple("abcdefg"), tokens="characters")


LLAMA = {"model.name": "llama", "model.kv_heads": 1, "model.qk_norm": True, "model.tie_head": True}
VARIANTS = [
    {},
    {"model.block": "swiglu", "model.norm_position": "post"},
    LLAMA,
    LLAMA | {"model.name": "modern"},
    LLAMA | {"model.sliding_window": 3, "model.head_size": 6, "model.attention_bias": "qkv"},
    {
        "model.name": "llama",
        "model.width": 14,
        "model.wiring": "parallel",
        "model.share_blocks": True,
    },
]


def small_model(**changes):
    return precedence.resolve(SMALL | {"data.dataset": "any.txt"} | changes).model


def small_core(**changes):
    core = builder.build_core(small_model(**changes), SPEC, seed=0)
    random = np.random.default_rng(0)
    core.set_weights([random.normal(0, 0.5, w.shape) for w in core.get_weights()])
    return core


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    api.train(
        None,
        SMALL | {"data.dataset": verses(folder), "train.steps": 300, "train.learning_rate": 0.02},
        workdir=folder / "run",
    )
    return folder / "run"


def test_causal_attention_equals_its_formula():
    x = np.random.default_rng(0).normal(size=(2, 5, 8)).astype("float32")
    layer = SelfAttention(2, causal=True)
    y = layer(x)
    wq, _, wk, _, wv, _, wo, _ = layer.get_weights()
    assert not np.array_equal(wq, wk)
    q, k, v = (np.einsum("btd,dhs->bhts", x, w) for w in (wq, wk, wv))
    scores = np.where(np.tri(5, dtype=bool), q @ k.swapaxes(2, 3) / 2, -np.inf)
    np.testing.assert_allclose(
        y, np.einsum("bhts,hsd->btd", softmax(scores, -1) @ v, wo), atol=1e-5
    )


@pytest.mark.parametrize("changes", VARIANTS)
def test_no_output_depends_on_a_later_token(changes):
    core = small_core(**changes, **{"model.depth": 2})
    ids = np.random.default_rng(0).integers(7, size=(1, 12))
    changed = np.where(np.eye(12, dtype=bool), (ids + 1) % 7, ids)  # Row i differs in token i.
    logits = np.concatenate([core(row[None]) for row in (*ids, *changed)])
    moved = (logits[1:] != logits[:1]).any(-1)
    reach = 2 * (changes.get("model.sliding_window", 12) - 1)  # Each block looks so far back.
    np.testing.assert_array_equal(moved, np.tril(np.triu(np.ones((12, 12), bool)), reach))
    np.testing.assert_allclose(core(ids[:, :5]), logits[:1, :5], atol=1e-5)


@layers.register_block("peeking")
@layers.register_norm("peeking")
@layers.register_token_mixer("peeking")
class Peeking(keras.layers.Layer):
    """It leaks only once training has moved its scale from zero."""

    def __init__(self, hidden=None, **kwargs):
        super().__init__(**kwargs)
        self.scale = self.add_weight((), "zeros")

    def call(self, x):
        return self.scale * (x - keras.ops.mean(x, 1, keepdims=True))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model.name": "mixer"}, "see the ones after it"),
        ({"model.name": "residual"}, "see the ones after it"),
        ({"model.token_mixing": "pool"}, "see the ones after it"),
        ({"model.block": "peeking"}, "block peeking fails the check of causality"),
        ({"model.norm": "peeking"}, "norm peeking fails the check of causality"),
        ({"model.token_mixing": "peeking"}, "token mixer peeking fails the check"),
        ({"model.block": "ffn,peeking", "model.depth": 2}, "depends on later tokens"),
        ({"model.kv_heads": 3}, "must divide"),
        ({"data.tokens": "bpe:100"}, "from 257"),
        ({"data.encoding": "klingon"}, "text encoding"),
        ({"data.mixup": 0.2}, "does not apply to a text"),
        ({"model.context": 9000}, "too few"),
        ({"data.dataset": "absent.txt"}, "no folder or file"),
    ],
)
def test_what_cannot_work_on_text_is_refused(tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        api.train(
            None, SMALL | {"data.dataset": verses(tmp_path)} | changes, workdir=tmp_path / "run"
        )
    assert not (tmp_path / "run").exists()


def test_the_loss_is_that_of_the_saved_model_and_nears_the_texts_entropy(run):
    test = summary_of(run)["test"]
    data, _ = sources.load(RunFolder(run).config().data, context=12)
    logits = keras.saving.load_model(run / "model.keras")(data.test.take(np.arange(len(data.test))))
    labels = data.test.labels
    losses = -np.take_along_axis(log_softmax(logits, -1), labels[..., None], -1)[labels >= 0]
    assert (test["loss"], test["examples"]) == pytest.approx((losses.mean(), len(losses)), rel=1e-4)
    assert test["perplexity"] == pytest.approx(math.exp(test["loss"]))
    entropy = math.log(4) / 4.5  # One choice among four words, every 4.5 characters.
    assert 0.9 * entropy < test["loss"] < 1.3 * entropy
    assert api.evaluate(run, {"train.batch_size": 5})["test"] == pytest.approx(test, rel=1e-4)


def test_evaluate_scores_all_of_a_new_text_and_none_that_was_trained_on(run, tmp_path):
    words = np.random.default_rng(1).choice(["sun ", "moon ", "café\n", "<b> "], 60_000)
    new, old = "".join(words), (run.parent / "verses.txt").read_text("utf-8")
    (tmp_path / "ptb.valid.txt").write_text(new, "utf-8")
    scored = api.evaluate(run, {"data.dataset": tmp_path / "ptb.valid.txt"})["all"]
    assert scored["examples"] == len(new) - 1 > 250_000
    (tmp_path / "renamed.txt").write_text(old, "utf-8")
    scored = api.evaluate(run, {"data.dataset": tmp_path / "renamed.txt"})["all"]
    assert 0.08 * len(old) < scored["examples"] <= 0.1 * len(old)


@pytest.mark.slow
def test_text_on_replicas_matches_one_device(tmp_path):
    changes = SMALL | {
        "model.name": "transformer",
        "data.dataset": str(verses(tmp_path)),
        "train.batch_size": 7,
    }
    one, two = (take_steps(*ready(changes, replicas)[:2], 10).loss for replicas in (1, 2))
    np.testing.assert_allclose(two, one, rtol=1e-5)


def test_predict_continues_a_prompt(run, capsys):
    assert (
        cli.main(
            ["predict", str(run), "sun mo", "<b> ca", "--length=3", "--temperature=0", "--json"]
        )
        == 0
    )
    predictions = json.loads(capsys.readouterr().out)["predictions"]
    assert [item["continuation"] for item in predictions] == ["on ", "fé\n"]
    a, b, c = (api.predict(run, "sun ", {"seed": seed}, length=60) for seed in (1, 1, 2))
    assert a == b != c
    with pytest.raises(InputError, match="never seen the character 'Z'"):
        api.predict(run, "Z")


def test_inspect_shows_passages_as_text(run):
    result = api.inspect(run)
    assert_keeps_keys("inspect_text", result)
    before, token = result["units"][0]["units"][0]["passages"][0]
    assert before + token in (run.parent / "verses.txt").read_text(encoding="utf-8")
    page = (run / "inspect.html").read_text()
    assert "&lt;b&gt;" in page and "<b>" not in page


def test_a_unit_that_writes_a_tokens_direction_promotes_it():
    core = small_core(**{"model.norm": "rms"})
    core.get_layer("head").kernel.assign(np.eye(16, 7))
    core.get_layer("head_norm").set_weights([np.ones(16)])
    net = Anatomy(core)
    net.blocks[1].branch.down.kernel.assign(np.outer(np.arange(64) == 9, np.arange(16) == 4))
    assert weights.promoted_tokens(net, net.blocks[1], unit=9, count=1) == [4]


def test_rotary_scores_depend_on_distance_alone_even_far_out_in_bfloat16():
    x = np.random.default_rng(0).normal(size=(1, 5, 8)).astype("float32")
    layer = GroupedAttention(2, rotary_base=100, causal=True, dtype="mixed_bfloat16")
    layer.build(x.shape)
    near, far = (layer._heads(tf.cast(x, tf.bfloat16), start) for start in (0, 3001))
    scores = [np.float32(q) @ np.float32(k).swapaxes(2, 3) for q, k, _ in (near, far)]
    np.testing.assert_allclose(*scores, atol=0.1)
    assert np.abs(np.float32(near[0]) - np.float32(far[0])).max() > 1


@pytest.mark.parametrize("changes", VARIANTS)
def test_cached_logits_equal_uncached_ones_also_once_the_window_slides(changes):
    core = small_core(**changes, **{"model.depth": 2})
    decoder, fed = Decoder(core, small_model(**changes)), []
    step, decoder._step = decoder._step, lambda new, *rest: fed.append(new.size) or step(new, *rest)
    ids = np.random.default_rng(0).integers(7, size=14).tolist()
    for end in (3, 4, 11, 12, 13, 14, 2):
        expected = core(np.array([ids[:end][-12:]]))[0, -1]
        np.testing.assert_allclose(decoder.logits(ids[:end]), expected, atol=1e-4)
    assert fed == [3, 1, 7, 1, 12, 12, 2]


def test_more_tokens_than_the_context_are_refused_also_in_a_graph():
    core, ids = small_core(**LLAMA), np.zeros((1, 13), np.int32)
    with pytest.raises(ValueError, match="context of 12 tokens, and got 13"):
        core(ids)
    traced = tf.function(core, input_signature=[tf.TensorSpec((1, None), tf.int32)])
    assert traced(ids[:, :12]).shape == (1, 12, 7)
    with pytest.raises(tf.errors.InvalidArgumentError):
        traced(ids)


def test_parallel_wiring_follows_its_formula_in_the_model_and_in_the_probes():
    core = small_core(**{"model.wiring": "parallel"})
    net, ids = Anatomy(core), np.arange(12)[None] % 7
    x, block = net.stem(ids), core.get_layer("block_1")
    a, f = (half.branch(half.norms[0](x)) for half in (block.tokens, block.channels))
    for logits in (core(ids), net.rest(x, 0), net.head(list(net.taps(x))[-1].output)):
        np.testing.assert_allclose(logits, net.head(x + a + f), atol=1e-5)
    expected = [analysis.Outcomes.of(net.head(x + own), ids[0]).losses.mean() for own in (f, a)]
    assert analysis.loss_without_each(net, analysis.Sample(ids, ids, 1)) == pytest.approx(expected)


def test_lists_repeat_over_the_depth_and_shared_weights_count_once():
    shape = SMALL | {"model.depth": 4, "model.tie_head": True}
    attention, norms, table = 4 * 16 * 16, 2 * 16, 50 * 16
    rest = 4 * (attention + norms) + 16 + table
    for changes, feedforward in (
        ({"model.block": ["ffn", "none"], "model.expansion": 2}, 2 * 2 * 16 * 32 - 2 * 16),
        ({"model.block": "FFN, swiglu", "model.expansion": "1,3"}, 2 * 16 * (2 * 16 + 3 * 32)),
        ({"model.block": "ffn", "model.share_blocks": True}, 2 * 16 * 64),
    ):
        assert api.describe("llama", shape | changes, classes=50)["params"] == rest + feedforward


def test_smoothed_ids_give_the_loss_of_smoothed_one_hot_targets(tmp_path):
    changes = SMALL | LLAMA | {"data.dataset": str(verses(tmp_path)), "train.label_smoothing": 0.2}
    trainer, run, core = ready(changes | {"model.init": "he"})
    batch, rates = feed(trainer, run, range(1))
    ids, labels = batch.inputs[0, 0, 0], batch.labels[0, 0, 0]
    loss = keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.2)
    expected = loss(np.eye(len(run.data.spec.classes))[labels], core(ids))
    assert trainer.train(batch, rates, 0).loss[0] == pytest.approx(float(expected), rel=1e-6)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    changes = SMALL | LLAMA | {"model.depth": 2, "model.share_blocks": True, "train.steps": 40}
    changes |= {"data.tokens": "bpe:290", "train.checkpoint_every": 20, "probes.count": 1}
    corpus = write_lines(folder / "tales.jsonl", stories(200))
    api.train(None, changes | {"data.dataset": corpus}, workdir=folder / "run")
    return folder / "run"


def test_bits_per_byte_are_those_of_the_saved_model_without_the_separators(llama):
    data, _ = sources.load(RunFolder(llama).config().data, context=12)
    model, summary = keras.saving.load_model(llama / "model.keras"), summary_of(llama)
    assert model.count_params() == summary["params"]  # Still tied, and still shared.
    labels, logits = data.test.labels, model(everything(data.test))
    is_text = (labels >= 0) & (labels != data.spec.separator)
    nats = -np.take_along_axis(log_softmax(logits, -1), labels[..., None], -1)[is_text].sum()
    size = len(data.tokenizer.decode(labels[is_text]).encode())
    assert (labels == data.spec.separator).any()
    assert summary["test"]["bits_per_byte"] == pytest.approx(nats / math.log(2) / size, rel=1e-4)


@pytest.mark.slow
def test_a_run_keeps_its_tokenizer_for_resuming_predicting_and_fine_tuning(llama, tmp_path):
    run = shutil.copytree(llama, tmp_path / "run")
    for name in ("summary.json", "model.keras", "checkpoints/step_000000040.npz"):
        (run / name).unlink()
    api.train(workdir=run, resume=True)
    assert (last_weights(run), metrics(run)) == (last_weights(llama), metrics(llama))
    assert api.predict(run, "雪 " * 40, length=3)["predictions"][0]["continuation"]
    assert [block["dead_share"] for block in api.inspect(run)["blocks"]] == [None, 0] * 2
    tuning = {"model.init_from": run, "train.steps": 1, "probes.enabled": False}
    api.train(None, tuning | {"data.dataset": verses(tmp_path)}, workdir=tmp_path / "tuned")
    assert RunFolder(tmp_path / "tuned").spec().classes == RunFolder(run).spec().classes
    (run / "tokenizer.json").write_text(tokenizers.trained_bpe(["another text"], 290))
    with pytest.raises(InputError, match="does not fit the run"):
        api.predict(run, "sun")


@pytest.mark.slow
def test_arms_with_different_tokens_are_compared_in_bits_per_byte(tmp_path, monkeypatch):
    """No model can beat 3 bits a byte on 8 symbols at random, and a trained one comes close."""
    in_this_process(monkeypatch)
    text = "".join(np.random.default_rng(0).choice(list("abcdefgh"), 200_000))
    (tmp_path / "noise.txt").write_text(text)
    (tmp_path / "tokens.yaml").write_text("grid: {data.tokens: [characters, 'bpe:300']}")
    changes = SMALL | {"model.name": "llama", "data.dataset": tmp_path / "noise.txt"}
    changes |= {"train.steps": 200, "train.learning_rate": 0.02, "probes.enabled": False}
    results = api.ablate(tmp_path / "tokens.yaml", changes, seeds=2, workdir=tmp_path / "out")
    characters, subwords = (arm["mean"] for arm in results["arms"])
    assert results["metric"] == "bits_per_byte"
    assert 2.99 < characters < 3.1 and 2.99 < subwords < 3.4
    assert "bits per byte" in (tmp_path / "out" / "results.md").read_text()
