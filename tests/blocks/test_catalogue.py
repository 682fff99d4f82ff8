"""The catalogue's names work as any block's, and its files work as a user's plug-ins."""

import ast
import json
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

from ffn_lab import api, cli, layers
from ffn_lab.backend.pfor_private import vectorized
from ffn_lab.errors import InputError
from ffn_lab.layers import registry
from ffn_lab.models import builder
from ffn_lab.plugins import checks, fingerprints, loading
from ffn_lab.system.names import CATALOGUE, PUBLISHED
from tests.blocks.built import TEXT, Sample, assert_agrees, config
from tests.support import ROOT, TINY

FOLDER = ROOT / "ffn_lab" / "blocks"


@pytest.fixture(autouse=True)
def without_other_plugins():
    yield
    loading.load([])


def copy_of(name, folder, old="", new=""):
    (folder / "copy.py").write_text((FOLDER / f"{name}.py").read_text().replace(old, new))
    return folder / "copy.py"


def test_blocks_lists_every_file_without_loading_keras():
    script = (
        "import sys; from ffn_lab import cli; cli.main(['blocks', '--json']); "
        "assert not {'keras', 'tensorflow'} & sys.modules.keys()"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, check=True)
    assert json.loads(done.stdout) == api.blocks()
    listed = api.blocks()["blocks"]
    assert {block["name"] for block in listed} == {path.stem for path in FOLDER.glob("[!_]*.py")}
    for block in listed:
        assert list(block) == ["name", "equation", "paper"]
        assert block["equation"].startswith("y = ") and "Paper" not in block["equation"]
        assert block["paper"].endswith(")")


def test_the_command_and_the_docs_show_every_block(capsys):
    assert cli.main(["blocks"]) == 0
    printed, page = capsys.readouterr().out, (ROOT / "docs" / "blocks.md").read_text()
    assert all(f"\n{name} " in f"\n{printed}" and f"| `{name}`" in page for name in CATALOGUE)


@pytest.mark.parametrize("name", CATALOGUE)
def test_a_file_is_short_and_its_copy_is_a_plugin_that_takes_its_place(name, tmp_path):
    text = (FOLDER / f"{name}.py").read_text()
    assert len(text.splitlines()) <= 80
    used = {ast.unparse(n) for n in ast.walk(ast.parse(text)) if isinstance(n, ast.Attribute)}
    public = {"ffn_lab.layers", *(f"ffn_lab.layers.{each}" for each in layers.__all__)}
    assert {each for each in used if each.startswith("ffn_lab")} <= public
    assert "from ffn_lab" not in text
    published = Sample(name)
    loading.load([file := copy_of(name, tmp_path)])
    assert [part.name for part in loading.registered([file])] == [name]
    copied = Sample(name)
    assert type(published.block) is PUBLISHED[name] is not type(copied.block)
    np.testing.assert_array_equal(copied(copied.x), published(published.x))
    loading.load([])
    assert type(Sample(name).block) is PUBLISHED[name]


def test_blocks_start_from_the_weights_of_their_rivals():
    def kernels(name):
        core = builder.build_core(config(name, hidden=40).model, TEXT, seed=3)
        block = builder.feedforwards(core)[1].branch
        return [getattr(block, each).kernel.numpy() for each in ("up", "down")]

    for name in ("xielu", "canon"):
        np.testing.assert_equal(kernels(name), kernels("swiglu"))


def test_a_list_of_blocks_takes_the_names_and_a_misspelt_one_is_suggested():
    core = builder.build_core(config("swiglu,XIELU").model, TEXT, seed=0)
    assert type(builder.feedforwards(core)[1].branch) is PUBLISHED["xielu"]
    with pytest.raises(InputError, match="monarch"):
        api.describe("llama", {"model.block": "monark"})


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("monarch", {"blocks": 5}, "must divide the width"),
        ("sparse_geglu", {"sparsity": 1}, "between 0 and 1"),
        ("product_keys", {"keys": 2, "top_k": 5}, "have 4 pairs"),
        ("peer", {"heads": 0}, "at least 1"),
    ],
)
def test_a_bad_argument_is_refused_with_its_cause(name, arguments, cause):
    with pytest.raises(InputError, match=cause):
        builder.build_core(config(name, **arguments).model, TEXT)


@pytest.mark.slow
def test_a_trial_with_a_namesake_has_another_identity(tmp_path):
    chosen = config("leaky_relu2")
    published = fingerprints.computation(chosen, TEXT, [])
    loading.load(files := [copy_of("leaky_relu2", tmp_path, "= 0.5", "= 0.4")])
    assert fingerprints.computation(chosen, TEXT, files).graph != published.graph
    assert list(fingerprints.files_used(chosen.model, files)) == ["copy.py"]
    assert fingerprints.files_used(config("xielu").model, files) == {}


@pytest.mark.slow
def test_a_run_never_opens_as_its_namesake(tmp_path):
    mine = [copy_of("leaky_relu2", tmp_path, "= 0.5", "= 0.4")]
    given = TINY | {"model.block": "leaky_relu2"}
    api.train(settings=given, workdir=tmp_path / "mine", plugins=mine)
    summary = api.train(settings=given, workdir=tmp_path / "published")
    with pytest.raises(InputError, match="leave out the plug-in of that name"):
        api.evaluate(tmp_path / "published", plugins=mine)
    for run, is_published in (("published", True), ("mine", False)):
        model = keras.saving.load_model(tmp_path / run / "model.keras")
        block = builder.feedforwards(model.get_layer("core"))[0].branch
        assert (type(block) is PUBLISHED["leaky_relu2"]) == is_published
    with pytest.raises(InputError, match=r"needs the plug-in copy\.py"):
        api.evaluate(tmp_path / "mine")
    assert api.evaluate(tmp_path / "published")["loss"] == pytest.approx(summary["test"]["loss"])

    swap = {"swap": "0:kan", "workdir": tmp_path / "edited"}
    edited = api.edit(tmp_path / "published", {"train.steps": 20}, **swap)
    assert api.evaluate(tmp_path / "edited")["loss"] == pytest.approx(edited["test"]["loss"])


@pytest.mark.slow
@pytest.mark.parametrize("name", CATALOGUE)
def test_a_block_passes_the_checks_of_a_challenge(name):
    chosen = config(name)
    assert "µP" in checks.run(chosen, TEXT, in_a_challenge=True).checks


@pytest.mark.slow
@pytest.mark.parametrize("name", CATALOGUE)
def test_a_trial_has_the_same_gradients_in_a_group_as_alone(name):
    sample = Sample(name)

    def gradients(weights, x, ids):
        with tf.GradientTape() as tape:
            tape.watch(weights)
            tokens = registry.tokens_for(sample.block, ids)
            loss = tf.reduce_sum(sample.block.stateless_call(weights, [], x, **tokens)[0] ** 2)
        return [tf.convert_to_tensor(each) for each in tape.gradient(loss, weights)]

    second = [*sample.weights.values()], sample.x, sample.tokens
    second = tf.nest.map_structure(tf.constant, second)
    group = tf.nest.map_structure(lambda each: tf.stack([each // 2, each]), second)
    together = tf.function(lambda: vectorized(gradients, *group), autograph=False)()
    for found, alone in zip(together, gradients(*second), strict=True):
        assert_agrees(found[1], alone.numpy())
