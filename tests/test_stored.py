"""What earlier releases stored still opens, with the same scores. Never regenerate tests/stored."""

import json
import shutil
from functools import partial

import keras
import numpy as np
import pytest
import yaml

from ffn_lab import api
from ffn_lab.data import sources
from ffn_lab.errors import InputError
from ffn_lab.report.document import Report
from ffn_lab.store.folders import RunFolder, StudyFolder
from ffn_lab.studies.request import Request
from ffn_lab.studies.run import commands
from ffn_lab.training import checkpoints
from tests.support import (
    STORED,
    assert_keeps_keys,
    european_rows,
    in_this_process,
    shops,
    stories,
    summary_of,
    verses,
    write_lines,
    write_table,
)


@pytest.fixture
def stored(tmp_path):
    return lambda name: shutil.copytree(STORED / name, tmp_path / name)


@pytest.fixture
def reopened(stored, monkeypatch):
    """A finished study's results, as stored and after resuming it, which must keep its values."""
    monkeypatch.setattr(commands.study_report, "of", lambda _: Report("", "", []))

    def resume(command, name):
        folder = stored(name)
        before = json.loads((folder / "results.json").read_text())
        again = command(workdir=folder, resume=True)
        assert [arm["values"] for arm in again["arms"]] == [arm["values"] for arm in before["arms"]]
        return folder, before, again

    return resume


@pytest.mark.parametrize("path", sorted(STORED.rglob("config.yaml")), ids=lambda p: p.parent.name)
def test_the_records_hold_all_that_the_files_do(path):
    folder = RunFolder(path.parent)
    assert folder.summary().as_json() == {"peak_share": None, "together": 1} | summary_of(
        folder.path
    )
    for name, lines in (("metrics", folder.metrics()), ("probes", folder.probes())):
        log = folder.path / f"{name}.jsonl"
        text = log.read_text() if log.exists() else ""
        assert [line.as_json() for line in lines] == list(map(json.loads, text.splitlines()))


def test_a_run_of_format_1_still_opens(stored, digits):
    folder = stored("run_format_1")
    test, scored = summary_of(folder)["test"], api.evaluate(folder)
    assert scored["test"] == pytest.approx(test, rel=1e-4)
    assert_keeps_keys("evaluate", scored)
    assert_keeps_keys("report", api.report(folder))
    logits = keras.saving.load_model(folder / "model.keras")(digits.test.take(np.arange(360)))
    assert (np.argmax(logits, 1) == digits.test.labels).mean() == pytest.approx(test["accuracy"])
    for path in (folder / "summary.json", checkpoints.paths(folder / "checkpoints")[-1]):
        path.unlink()
    assert api.train(workdir=folder, resume=True)["test"] == pytest.approx(test, rel=1e-3)


def test_a_table_of_format_1_still_opens(stored, tmp_path):
    folder, table = stored("table_format_1"), write_table(tmp_path / "shops.csv", shops())
    scored = api.evaluate(folder, {"data.dataset": table}, split="test")
    assert scored["test"] == pytest.approx(summary_of(folder)["test"], rel=1e-4)
    assert_keeps_keys("predict_reg", api.predict(folder, table))
    assert (
        keras.saving.load_model(folder / "model.keras").count_params()
        == summary_of(folder)["params"]
    )


def test_a_text_of_format_1_still_opens(stored, tmp_path):
    folder = stored("text_format_1")
    scored = api.evaluate(folder, {"data.dataset": verses(tmp_path)}, split="test")
    assert scored["test"].pop("bits_per_byte") > 0  # Format 1 did not store it.
    assert scored["test"] == pytest.approx(summary_of(folder)["test"], rel=1e-4)
    assert_keeps_keys("evaluate_text", scored)
    assert_keeps_keys("predict_text", api.predict(folder, "sun", length=3))
    assert (
        keras.saving.load_model(folder / "model.keras").count_params()
        == summary_of(folder)["params"]
    )


def test_an_interrupted_run_of_format_1_ends_where_its_own_release_would(stored):
    # What commit e014f93 gave when it resumed this folder.
    expected = {"loss": 1.88731037, "accuracy": 152 / 360, "examples": 360}
    summary = api.train(workdir=stored("interrupted_format_1"), resume=True)
    assert summary["test"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_a_study_of_format_1_still_opens_on_either_split_and_resumes(stored, monkeypatch):
    in_this_process(monkeypatch)
    folder = stored("study_format_1")
    before = json.loads((folder / "results.json").read_text())
    again = api.ablate(workdir=folder, resume=True)
    for arm, expected in zip(again["arms"], before["arms"], strict=True):
        assert (arm["values"], arm["learning_rate"]) == (
            expected["values"],
            expected["learning_rate"],
        )
    assert "do not allow for the choice of held-out" in (folder / "report.html").read_text()
    arm = api.report(folder, split="test")["arms"][0]
    assert arm["values"][0] == summary_of(folder / arm["trials"][0]["folder"])["test"]["accuracy"]
    assert again["differences"][0]["interval"] == pytest.approx(
        before["differences"][0]["interval"]
    )
    more = api.ablate(workdir=folder, resume=True, seeds=3)
    # Its stored verdicts are kept as they are, and a new one rests on today's code alone.
    assert json.loads((folder / "earlier_1" / "results.json").read_text())["arms"] == again["arms"]
    assert again["differences"][0]["verdict"] == before["differences"][0]["verdict"]
    assert not again["other_rates_tried"] and more["other_rates_tried"]
    assert more["status"] == "finished" and (more["builds"], more["covers_examples"]) == (1, True)


@pytest.mark.parametrize("name", ["study_format_1", "study_format_2"])
def test_an_arm_that_joins_a_stored_study_is_built_and_fed_as_the_others(stored, monkeypatch, name):
    in_this_process(monkeypatch)
    monkeypatch.setattr(commands._Study, "_complete", lambda study, plan, *_, **__: plan)
    folder = stored(name)
    tree = yaml.safe_load((folder / "study.yaml").read_text())
    tree["arms"]["new"] = {"model.activation": "relu"}
    (folder / "study.yaml").write_text(yaml.safe_dump(tree, sort_keys=False))
    first, *_, new = commands.run(Request(workdir=folder, resume=True)).model_dump()["arms"]
    assert new["name"] == "new" and new["config"]["data"] == first["config"]["data"]
    assert new["config"]["model"]["multiple_of"] == 1


def test_a_run_of_format_2_still_opens_and_resumes(stored):
    folder = stored("run_format_2")
    test = summary_of(folder)["test"]
    assert api.evaluate(folder)["test"] == pytest.approx(test, rel=1e-4)
    assert keras.saving.load_model(folder / "model.keras").count_params() == 3402
    for path in (folder / "summary.json", checkpoints.paths(folder / "checkpoints")[-1]):
        path.unlink()
    assert api.train(workdir=folder, resume=True)["test"] == pytest.approx(test, rel=1e-3)


def test_a_study_of_format_2_still_opens_with_the_same_verdict(reopened):
    _, before, again = reopened(api.ablate, "study_format_2")
    for key in ("interval", "level", "verdict"):
        assert again["differences"][0][key] == pytest.approx(before["differences"][0][key])


@pytest.mark.slow
def test_experts_on_subwords_of_format_3_still_open_and_resume(stored, tmp_path):
    folder, corpus = stored("experts_format_3"), tmp_path / "stories.jsonl"
    test, config = summary_of(folder)["test"], folder / "config.yaml"
    write_lines(corpus, stories(300))
    config.write_text(config.read_text().replace("/data/stories.jsonl", str(corpus)))
    assert api.evaluate(folder)["test"] == pytest.approx(test, rel=1e-4)
    assert keras.saving.load_model(folder / "model.keras").count_params() == 11_604
    for path in (folder / "summary.json", checkpoints.paths(folder / "checkpoints")[-1]):
        path.unlink()
    resumed = api.train(workdir=folder, resume=True)["test"]
    assert resumed["loss"] == pytest.approx(test["loss"], rel=1e-3)


def test_a_ladder_of_format_3_still_opens_with_the_same_multiplier(reopened):
    folder, before, again = reopened(api.scale, "ladder_format_3")
    for key, expected in before["rivals"][0]["compute_multiplier"].items():
        assert again["rivals"][0]["compute_multiplier"][key] == pytest.approx(expected)
    trial = folder / before["arms"][-1]["trials"][0]["folder"]  # Its width is not µP's base width.
    assert api.evaluate(trial)["test"] == pytest.approx(summary_of(trial)["test"], rel=1e-4)


def test_a_table_of_format_4_is_still_read_in_its_stored_notation(stored, tmp_path):
    folder, table = (
        stored("table_format_4"),
        write_table(tmp_path / "eu.tsv", european_rows(), "\t"),
    )
    scored = api.evaluate(folder, {"data.dataset": table}, split="test")
    assert scored["test"] == pytest.approx(summary_of(folder)["test"], rel=1e-4)
    assert keras.saving.load_model(folder / "model.keras").output.dtype == "float64"


def test_an_edited_checkpoint_of_format_4_still_opens(stored, tmp_path):
    folder = stored("edited_format_4")
    scored = api.evaluate(folder, {"data.dataset": verses(tmp_path)}, split="test")
    assert scored["test"] == pytest.approx(summary_of(folder)["test"], rel=1e-4)
    ids = np.arange(12, dtype="int32")[None]
    model = keras.saving.load_model(folder / "model.keras")
    np.testing.assert_allclose(model(ids), api.load_model(folder)(ids), atol=1e-6)


def test_a_study_of_format_5_and_its_trials_still_open(reopened):
    folder, before, again = reopened(api.ablate, "study_format_5")
    assert again["differences"][0]["interval"] == pytest.approx(
        before["differences"][0]["interval"]
    )
    trial = folder / before["arms"][1]["trials"][0]["folder"]
    assert api.evaluate(trial)["test"] == pytest.approx(summary_of(trial)["test"], rel=1e-4)
    model = keras.saving.load_model(trial / "model.keras")  # Its 42⅔ hidden units became 40.
    assert model.get_layer("core").get_layer("block_1").branch.up.units == 40


def test_a_study_of_format_6_keeps_its_verdict_and_knows_its_plugin(reopened, tmp_path):
    plugin = STORED / "plugin_format_6.py"
    folder, before, again = reopened(partial(api.ablate, plugins=[plugin]), "study_format_6")
    assert again["arms"][0]["fit"] == before["arms"][0]["fit"]
    assert again["differences"] == before["differences"]
    trial = folder / before["arms"][1]["trials"][0]["folder"]
    assert len(RunFolder(trial).trained_on()) == 1257  # The digits' training split.
    scored = api.evaluate(trial, plugins=[plugin])
    assert scored["test"] == pytest.approx(summary_of(trial)["test"], rel=1e-4)
    (edited := tmp_path / plugin.name).write_text(plugin.read_text().replace("silu", "relu"))
    with pytest.raises(InputError, match=r"plugin_format_6\.py has changed"):
        api.evaluate(trial, plugins=[edited])


def test_a_challenge_of_format_7_keeps_its_screening_and_its_times(reopened):
    folder, before, again = reopened(api.challenge, "challenge_format_7")
    assert [each["screening"] for each in again["challengers"]] == [
        each["screening"] for each in before["challengers"]
    ]
    (now,), (then,) = (found["rivals"][:1] for found in (again, before))
    assert (now["sizes"], now["time_multiplier"]) == (then["sizes"], then["time_multiplier"])
    (longer,) = now["conditions"]
    assert longer.pop("name") == "longer" and longer.items() <= then["longer"].items()
    assert again["arms"][0]["step_seconds"] == before["arms"][0]["step_seconds"]
    trial = folder / before["arms"][1]["trials"][0]["folder"]  # Its block is from the catalogue.
    assert api.evaluate(trial)["test"] == pytest.approx(summary_of(trial)["test"], rel=1e-4)
    assert keras.saving.load_model(trial / "model.keras").count_params() >= 1416


def test_a_challenge_of_format_8_shows_its_verdicts_and_pools_its_shared_seeds_anew(stored):
    folder = stored("challenge_format_8")
    before = json.loads((folder / "results.json").read_text())
    again = api.challenge(workdir=folder, resume=True)
    assert again["differences"] == before["differences"] and again["decided"] == "as stored"
    for key in ("sizes", "compute_multiplier", "time_multiplier", "gap_change"):
        assert [r[key] for r in again["rivals"]] == [r[key] for r in before["rivals"]]
    assert api.report(folder)["rivals"] == again["rivals"] and again["command"] == before["command"]
    assert "The verdict at each size" in (folder / "results.md").read_text()
    anew = api.report(folder, split="test")
    assert (anew["status"], anew["decided"]) == ("finished", "anew")
    assert "were decided anew" in (folder / "test" / "results.md").read_text()
    seeds = anew["rivals"][0]["seeds"]
    values = {arm["name"]: np.array(arm["values"][:seeds]) for arm in anew["arms"]}
    gaps = sum(values[f"geglu, {size}"] - values[f"gelu, {size}"] for size in ("1.5k", "3.4k")) / 2
    assert anew["rivals"][0]["gap"]["value"] == pytest.approx(gaps.mean())


def test_a_challenge_of_format_9_keeps_its_conditions_and_its_kinds_of_token(stored, monkeypatch):
    monkeypatch.setattr(commands.study_report, "of", lambda _: Report("", "", []))
    folder = stored("challenge_format_9")
    (folder / "plugins" / "star_block.py").write_text("raise SystemExit('It was run.')")
    before, tables = json.loads((folder / "results.json").read_text()), folder / "trials.csv"
    rows = tables.read_text()
    (then,), (now,) = before["rivals"], api.report(folder)["rivals"]
    assert (len(now["conditions"]), len(now["by_token"])) == (4, 6) and tables.read_text() == rows
    for key in ("conditions", "by_token"):
        assert [e["mean"] for e in now[key]] == pytest.approx([e["mean"] for e in then[key]])
    assert now["gap"]["interval"] == pytest.approx(then["gap"]["interval"])


def test_a_modern_run_of_format_8_still_opens_and_resumes(stored, tmp_path):
    folder, text = stored("modern_format_8"), verses(tmp_path)
    test, config = summary_of(folder)["test"], folder / "config.yaml"
    config.write_text(config.read_text().replace("/data/verses.txt", str(text)))
    assert api.evaluate(folder)["test"] == pytest.approx(test, rel=1e-4)
    ids = np.arange(8, dtype="int32")[None]
    model = keras.saving.load_model(folder / "model.keras")
    np.testing.assert_allclose(model(ids), api.load_model(folder)(ids), atol=1e-5)
    for path in (folder / "summary.json", checkpoints.paths(folder / "checkpoints")[-1]):
        path.unlink()
    resumed = api.train(workdir=folder, resume=True)["test"]
    assert resumed["loss"] == pytest.approx(test["loss"], rel=1e-3)


@pytest.mark.parametrize("name", ["moe", "deep"])
def test_a_run_of_format_7_keeps_a_plugin_named_moe_and_an_argument_depth(stored, name):
    folder, files = stored(f"{name}_format_7"), [STORED / f"{name}_format_7.py"]
    test = summary_of(folder)["test"]
    assert api.evaluate(folder, plugins=files)["test"] == pytest.approx(test, rel=1e-4)
    saved = keras.saving.load_model(folder / "model.keras")
    x = np.arange(128, dtype="uint8").reshape(2, 8, 8, 1)
    np.testing.assert_allclose(saved(x), api.load_model(folder, plugins=files)(x), atol=1e-5)
    for path in (folder / "summary.json", checkpoints.paths(folder / "checkpoints")[-1]):
        path.unlink()
    resumed = api.train(workdir=folder, resume=True, plugins=files)
    assert resumed["test"] == pytest.approx(test, rel=1e-3)
    assert api.evaluate(folder, plugins=files)["test"] == pytest.approx(test, rel=1e-3)
    assert (
        api.describe("residual", {"model.block": "moe"})["layers"][2]["kind"] == "MixtureOfExperts"
    )


def test_the_switches_of_a_migration_are_no_settings():
    for key in ("guess_roles", "keep_plugin_biases", "earlier_rules"):
        with pytest.raises(InputError, match=f"There is no setting model.{key}"):
            api.describe("residual", {f"model.{key}": True})


def test_a_challenge_of_format_6_still_names_its_challenger(stored):
    folder = stored("study_format_6")
    plan = json.loads((folder / "study.json").read_text()) | {"challenger": "fused"}
    (folder / "study.json").write_text(json.dumps(plan))
    assert StudyFolder(folder).plan().challengers == ["fused"]


@pytest.mark.parametrize("kind", ["table", "text"])
def test_a_run_of_format_6_still_knows_what_it_trained_on(stored, tmp_path, kind):
    folder, path = RunFolder(stored(f"{kind}_format_6")), tmp_path / "data.jsonl"
    if kind == "table":
        path = write_table(tmp_path / "shops.csv", shops() + shops()[1:41])
    else:
        write_lines(path, stories(300))
    config = folder.config()
    moved = config.data.model_copy(update={"dataset": str(path)})
    data, _ = sources.load(moved, context=config.model.window)
    assert data.trained_on().tolist() == folder.trained_on().tolist() != []
    scored = api.evaluate(folder.path, {"data.dataset": path}, split="test")
    assert scored["test"] == pytest.approx(summary_of(folder.path)["test"], rel=1e-4)


def test_settings_of_a_later_format_are_refused(tmp_path):
    (tmp_path / "config.yaml").write_text("format: 99\nmodel: {new_thing: 1}")
    with pytest.raises(InputError, match="format 99, from a later FFN Lab"):
        api.train(config=tmp_path / "config.yaml")


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"format": 99}, "from a later FFN Lab"), ({"steps": "x"}, r"damaged \(steps")],
)
def test_a_later_or_damaged_record_is_refused_by_name(stored, change, cause):
    folder = stored("run_format_1")
    (folder / "summary.json").write_text(json.dumps(summary_of(folder) | change))
    with pytest.raises(InputError, match=cause):
        api.report(folder)


def test_a_stored_token_mixer_keeps_its_own_scale(stored):
    folder, plugins = stored("scaled_format_9"), [STORED / "scaled_format_9.py"]
    found = api.evaluate(folder, plugins=plugins)
    assert found["loss"] == pytest.approx(summary_of(folder)["test"]["loss"], abs=1e-5)
