"""`edit`, freezing, and what Python gets of a language model."""

import csv
import json
import shutil

import keras
import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy.special import expit

from ffn_lab import api, cli
from ffn_lab.errors import InputError
from ffn_lab.models import builder
from tests.pretrained.made_up import UNITS, WIDTH, llama
from tests.support import ROOT, in_this_process, snapshot, verses

IDS = np.arange(24, dtype="int32").reshape(2, 12)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A checkpoint, and the settings of a text for it."""
    folder = tmp_path_factory.mktemp("source")
    return llama(folder / "llama"), {"data.dataset": verses(folder), "model.context": 12}


def layers(model):
    return {at: own.branch for at, own in builder.feedforwards(model.get_layer("core")).items()}


def test_python_gets_the_tokenizer_and_the_activations(source):
    tokenizer, found = api.load_tokenizer(source[0]), api.activations(source[0], "sun moon", 1)
    assert tokenizer.decode(found["ids"]) == "".join(found["tokens"]) == "<|endoftext|>sun moon"
    np.testing.assert_array_equal(tokenizer.encode("sun moon"), found["ids"])
    assert list(found["feedforward"]) == list(found["token_mixing"]) == [1]
    own, tensors = found["feedforward"][1], load_file(source[0] / "model.safetensors")
    gate, up, down = (
        tensors[f"model.layers.1.mlp.{n}_proj.weight"].T for n in ("gate", "up", "down")
    )
    pre = own["input"] @ gate
    expected = {"pre_activation": pre, "hidden": pre * expit(pre) * (own["input"] @ up)}
    expected["output"] = expected["hidden"] @ down
    expected["stream"] = found["token_mixing"][1]["stream"] + expected["output"]
    for name, values in expected.items():
        np.testing.assert_allclose(own[name], values, atol=1e-5)
    with pytest.raises(InputError, match="no layer 2"):
        api.activations(source[0], "sun", 2)
    with pytest.raises(InputError, match="the model reads 1 to 100"):
        api.activations(source[0], "x" * 100)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "nothing to do"),
        ("--prune=1.5", "not a share from 0 to 1"),
        ("--prune=nan", "not a share"),
        ("--prune=-0.1", "not a share"),
        ("--drop=2", "layers go from 0 to 1"),
        ("--drop=-1", "layers go from 0 to 1"),
        ("--drop=one", "takes layers' numbers"),
        ("--swap=5:swiglu", "layers go from 0 to 1"),
        ("--swap=swiglu", "LAYER:BLOCK"),
        ("--swap=0:swigl", "Did you mean swiglu"),
        ("--swap=0:none", "Use --drop"),
        ("--swap=0:ffn --drop=0", "named twice"),
        ("--swap=0:ffn --steps=0", "train.steps=0"),
        ("--swap=0:ffn --set=model.block_args.experts=2", "cannot be built"),
        ("--drop=0 --steps=5", "is for the blocks of --swap"),
        ("--drop=0,1 --prune=0.5", "nothing to prune"),
    ],
)
def test_a_bad_edit_is_refused_and_writes_nothing(source, tmp_path, capsys, flags, cause):
    given = [f"--dataset={source[1]['data.dataset']}", f"--workdir={tmp_path / 'out'}"]
    assert cli.main(["edit", str(source[0]), *given, *flags.split()]) == 2
    assert cause in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_pruning_nothing_changes_nothing_and_the_source_stays(source, tmp_path):
    before = snapshot(source[0])
    summary = api.edit(*source, prune=0, workdir=tmp_path)
    assert summary["validation"] == summary["edit"]["validation_before"]
    np.testing.assert_array_equal(api.load_model(tmp_path)(IDS), api.load_model(source[0])(IDS))
    np.testing.assert_array_equal(
        *(api.load_tokenizer(m).encode("sun") for m in (tmp_path, source[0]))
    )
    assert snapshot(source[0]) == before


@pytest.mark.slow
def test_pruning_and_dropping_equal_zeroing_what_the_table_ranks_last(source, tmp_path):
    dropped = api.edit(*source, drop=0, workdir=tmp_path / "dropped")
    api.inspect(tmp_path / "dropped")
    with (tmp_path / "dropped" / "units.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["layer"] for row in rows] == ["1"] * UNITS
    assert rows == sorted(rows, key=lambda row: -float(row["loss_without"]))
    least = [int(r["unit"]) for r in sorted(rows, key=lambda r: abs(float(r["loss_change"])))[:3]]
    pruned = api.edit(tmp_path / "dropped", prune="25%", workdir=tmp_path / "pruned")
    assert pruned["edit"]["validation_before"] == dropped["validation"]
    assert pruned["params"] == dropped["params"] - 3 * 3 * WIDTH
    masked, model = (
        api.load_model(source[0]),
        keras.saving.load_model(tmp_path / "pruned/model.keras"),
    )
    for at, gone in ((0, range(UNITS)), (1, least)):
        kernel = layers(masked)[at].down.kernel
        kernel.assign(kernel * ~np.isin(range(UNITS), gone)[:, None])
    np.testing.assert_allclose(model(IDS), masked(IDS), atol=1e-5)
    assert api.evaluate(tmp_path / "pruned")["test"] == pytest.approx(pruned["test"])
    assert len(api.predict(tmp_path / "pruned", "sun", length=20)["predictions"]) == 1
    assert "Pruned 3 of 12" in (tmp_path / api.report(tmp_path / "pruned")["report"]).read_text()


@pytest.mark.slow
def test_ranking_and_fitting_never_see_the_held_out_text(source, tmp_path):
    text = source[1]["data.dataset"].read_text()
    cut = len(text) * 19 // 20
    models = []
    for name, own in (("a", text), ("b", text[:cut] + text[cut:][::-1])):
        (tmp_path / f"{name}.txt").write_text(own)
        changes = source[1] | {"data.dataset": tmp_path / f"{name}.txt", "train.steps": 5}
        summary = api.edit(source[0], changes, swap={0: "relu"}, prune=0.3, workdir=tmp_path / name)
        models.append((summary["test"]["loss"], api.load_model(tmp_path / name)(IDS)))
    assert models[0][0] != models[1][0]
    np.testing.assert_array_equal(models[0][1], models[1][1])


@pytest.mark.slow
def test_a_swapped_in_plugin_imitates_the_layer_and_alone_is_fine_tuned(finished_run, tmp_path):
    plugins, run = [ROOT / "examples" / "star_block.py"], tmp_path / "swapped"
    swapped = api.edit(finished_run, swap="0:star", plugins=plugins, workdir=run)
    dropped = api.edit(finished_run, drop=[0], workdir=tmp_path / "dropped")
    whole = swapped["edit"]["validation_before"]["loss"]
    assert swapped["validation"]["loss"] - whole < (dropped["validation"]["loss"] - whole) / 4
    changes = {"model.init_from": run, "data.dataset": "digits", "train.steps": 5, "train.only": 0}
    api.train(None, changes | {"runtime.replicas": 3}, plugins=plugins, workdir=tmp_path / "tuned")
    before, after = (api.load_model(own, plugins=plugins) for own in (run, tmp_path / "tuned"))
    own = set(map(id, builder.feedforwards(after.get_layer("core"))[0].weights))
    for old, new in zip(before.weights, after.weights, strict=True):
        assert np.array_equal(old, new) == (id(new) not in own), new.path


@pytest.mark.slow
def test_a_checkpoint_and_its_edit_are_arms_of_a_study(source, tmp_path, monkeypatch):
    in_this_process(monkeypatch)
    api.edit(*source, drop=1, workdir=tmp_path / "dropped")
    arms = {"whole": source[0], "dropped": tmp_path / "dropped"}
    study = {"arms": {name: {"model.init_from": str(own)} for name, own in arms.items()}}
    (tmp_path / "study.yaml").write_text(json.dumps(study))
    changes = source[1] | {"train.steps": 4, "train.learning_rate": 0.01, "probes.enabled": False}
    result = api.ablate(tmp_path / "study.yaml", changes, seeds=2, workdir=tmp_path / "study")
    whole, dropped = result["arms"]
    assert whole["params"] - dropped["params"] == 3 * UNITS * WIDTH + WIDTH
    assert result["status"] == "finished"


@pytest.mark.slow
def test_a_frozen_fine_tuning_keeps_the_head_tied_and_resumes_exactly(source, tmp_path):
    changes = source[1] | {"model.init_from": source[0], "train.only": "1,head", "train.steps": 4}
    changes |= {"train.checkpoint_every": 2, "probes.enabled": False}
    summary = api.train(None, changes, workdir=(run := tmp_path / "run"))
    before, after = api.load_model(source[0]), api.load_model(run)
    assert summary["params"] == before.count_params() == after.count_params()
    moved = [not np.array_equal(*pair) for pair in zip(before.weights, after.weights, strict=True)]
    assert moved == [True, *[False] * (9 + 5), *[True] * 5]
    again = shutil.copytree(run, tmp_path / "again")
    for name in ("summary.json", "model.keras", "checkpoints/step_000000004.npz"):
        (again / name).unlink()
    api.train(workdir=again, resume=True)
    np.testing.assert_array_equal(api.load_model(again)(IDS), after(IDS))
    with pytest.raises(InputError, match="cannot train layer 2"):
        api.train(None, changes | {"train.only": 2})
