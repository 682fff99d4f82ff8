"""The transformer on text."""

import json
import math

import keras
import numpy as np
import pytest
import tensorflow_datasets as tfds
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax, softmax

from ffn_lab import api, cli, layers
from ffn_lab.config import DataConfig, precedence
from ffn_lab.data import sources
from ffn_lab.data.text import tokenizers, windows
from ffn_lab.errors import InputError
from ffn_lab.layers.attention import SelfAttention
from ffn_lab.models import builder
from ffn_lab.probes import weights
from ffn_lab.probes.taps import Anatomy
from ffn_lab.records.folders import RunFolder
from ffn_lab.records.spec import DataSpec
from tests.support import assert_keeps_keys, ready, serving, summary_of, take_steps, verses

SMALL = {"model.width": 16, "model.depth": 1, "model.heads": 2, "model.context": 12}
SPEC = DataSpec(name="toy", input_shape=(12,), classes=tuple("abcdefg"), tokens="characters")


def small_core(**changes):
    config = precedence.resolve(SMALL | {"data.dataset": "any.txt"} | changes)
    core = builder.build_core(config.model, SPEC, seed=0)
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


@pytest.mark.parametrize("changes", [{}, {"model.block": "swiglu", "model.norm_position": "post"}])
def test_no_output_depends_on_a_later_token(changes):
    core = small_core(**changes, **{"model.depth": 2})
    ids = np.random.default_rng(0).integers(7, size=(1, 12))
    changed = np.where(np.eye(12, dtype=bool), (ids + 1) % 7, ids)  # Row i differs in token i.
    logits = np.concatenate([core(row[None]) for row in (*ids, *changed)])
    moved = (logits[1:] != logits[:1]).any(-1)
    np.testing.assert_array_equal(moved, np.triu(np.ones((12, 12), bool)))
    np.testing.assert_allclose(core(ids[:, :5]), logits[:1, :5], atol=1e-5)


@layers.register_block("peeking")
class Peeking(keras.layers.Layer):
    """It leaks only once training has moved its scale from zero."""

    def __init__(self, hidden, **kwargs):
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
        ({"model.block": "peeking"}, "see the ones after it"),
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


@given(
    st.text("abé\n", min_size=60, max_size=300),
    st.integers(1, 20),
    st.sampled_from(["characters", "bytes"]),
)
def test_the_last_tenth_is_held_out_and_each_of_its_tokens_is_predicted_once(
    content, context, kind
):
    content = f"ab{content}".encode()
    data = windows.dataset("toy", "", content, kind, context)
    ids = tokenizers.tokenizer_of(data.spec).encode(content)
    cut = int(0.9 * len(ids))
    validation, test = (split.labels[split.labels >= 0] for split in (data.validation, data.test))
    assert [*validation, *test] == list(ids[cut:]) and abs(len(validation) - len(test)) <= 1
    last = np.array([len(data.train) - 1])
    assert [*data.train.take(last)[0], data.train.labels[-1, -1]] == list(
        ids[cut - context - 1 : cut]
    )
    assert tokenizers.tokenizer_of(data.spec).decode(ids).encode() == content


def test_a_mark_and_line_ends_make_no_difference_and_another_encoding_is_named():
    clean = "café au lait\n" * 20
    specs = [
        windows.dataset("toy", "", content, "characters", 4).spec
        for content in (
            clean.encode(),
            clean.encode("utf-8-sig"),
            clean.replace("\n", "\r\n").encode(),
        )
    ]
    assert specs[0] == specs[1] == specs[2]
    with pytest.raises(InputError, match="not UTF-8"):
        windows.dataset("toy", "", clean.encode("cp1252"), "characters", 4)


def test_tfds_gives_the_same_data_as_the_file(tmp_path, monkeypatch):
    content = "".join(np.random.default_rng(0).choice(list("abc \n"), 2000)).encode()
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "input.txt").write_bytes(content)
    with serving(tmp_path / "site") as port:
        original = tfds.download.DownloadManager.download
        url = f"http://127.0.0.1:{port}/input.txt"
        monkeypatch.setattr(
            tfds.download.DownloadManager, "download", lambda self, _: original(self, url)
        )
        data, _ = sources.load(DataConfig(dataset="tiny_shakespeare", data_dir=str(tmp_path)))
    assert (
        data.spec.fingerprint == windows.dataset("", "", content, "characters", 64).spec.fingerprint
    )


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
