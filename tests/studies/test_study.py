"""Studies that really run, in worker processes."""

import csv
import html.parser
import json
import shlex
import shutil
import signal

import pytest
import scipy.stats
import yaml
from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins import base_plugin
from tensorboard.plugins.hparams import backend_context

from ffn_lab import api, settings
from ffn_lab.errors import InputError
from ffn_lab.records import RunFolder
from tests.support import (
    ROOT,
    events,
    finish,
    idx_folder,
    last_weights,
    launch,
    snapshot,
    verses,
    wait_for,
)

NAME = "<b>=1+1"
STUDY = f"""
model: residual
seeds: 2
base:
  data.dataset: digits
  model: {{width: 16, depth: 1}}
  train: {{steps: 40, optimizer: adamw}}
arms:
  "{NAME}": {{}}
  "=star_$x$": {{model.block: star, train.learning_rate: 0.01}}
  wild: {{train.learning_rate: 1e20}}
"""
PLUGINS = [ROOT / "examples" / "star_block.py"]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    root = tmp_path_factory.mktemp("study")
    (root / "study.yaml").write_text(STUDY)
    results = api.ablate(root / "study.yaml", workdir=root / "out", plugins=PLUGINS, jobs=2)
    return root / "out", results


def test_results_follow_from_the_trials(study):
    folder, results = study
    assert json.loads((folder / "results.json").read_text()) == json.loads(json.dumps(results))
    base, star, _ = results["arms"]
    assert base["values"] == [
        RunFolder(folder / trial["folder"]).summary()["validation"]["accuracy"]
        for trial in base["trials"]
    ]
    best = max(trial["value"] for trial in base["search"])
    assert base["learning_rate"] in [
        t["learning_rate"] for t in base["search"] if t["value"] == best
    ]
    assert [t["seed"] for t in base["trials"]] == [t["seed"] for t in star["trials"]] == [0, 1]
    assert {trial["seed"] for trial in base["search"]} == {1000}
    expected = scipy.stats.ttest_rel(star["values"], base["values"]).confidence_interval(0.975)
    assert results["differences"][0]["interval"] == pytest.approx(expected)
    assert set(results["differing_settings"]) == {"model.block", "train.learning_rate"}
    assert (
        star["flops_per_example"] == base["flops_per_example"]
        and star["params"] == base["params"] + 2
    )
    assert star["profile"][0]["dead_share"] is not None


def test_a_diverged_seed_is_shown_and_withholds_the_verdict(study):
    folder, results = study
    assert results["arms"][2]["values"] == [None, None] and results["arms"][2]["mean"] is None
    assert results["differences"][1]["verdict"] == "none"
    assert "seed 0 (diverged)" in (folder / "report.html").read_text()


def test_a_trials_config_run_alone_gives_its_result(study, tmp_path):
    folder, results = study
    trial = folder / results["arms"][0]["trials"][1]["folder"]
    finish(
        launch(
            f"--config={trial / 'config.yaml'}", f"--plugin={PLUGINS[0]}", f"--workdir={tmp_path}"
        )
    )
    assert last_weights(tmp_path) == last_weights(trial)
    assert RunFolder(tmp_path).summary()["test"] == RunFolder(trial).summary()["test"]


def test_a_users_names_stay_text(study):
    folder, _ = study
    tags, text = set(), []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.update(
        [tag, dict(attributes).get("src", "")[:5]]
    )
    parser.handle_data = text.append
    parser.feed((folder / "report.html").read_text())
    assert NAME in text and "data:" in tags and not tags & {"b", "script", "link", "http:", "https"}
    with (folder / "results.csv").open() as file:
        assert [row["arm"] for row in csv.DictReader(file)] == [NAME, "'=star_$x$", "wild"]
    assert "&lt;b&gt;=1+1" in (folder / "results.md").read_text()
    assert r"=star\_\$x\$" in (folder / "results.tex").read_text()


def test_tensorboard_finds_the_hparams_and_the_spread(study):
    folder, results = study
    runs = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory(
        str(folder / "tensorboard")
    )
    provider = data_provider.MultiplexerDataProvider(runs.Reload(), str(folder))
    backend, request = (
        backend_context.Context(base_plugin.TBContext(data_provider=provider)),
        RequestContext(),
    )
    hparams = backend.hparams_metadata(request, "")
    experiment = backend.experiment_from_metadata(request, "", True, hparams, None)
    assert len(hparams) == 1 + 6
    assert {"arm", "model.block", "learning_rate"} <= {
        info.name for info in experiment.hparam_infos
    }
    assert ("", "validation_accuracy") in {
        (m.name.group, m.name.tag) for m in experiment.metric_infos
    }
    log = events(min((folder / "tensorboard" / "arms").glob("01_*")))
    last = [values[-1] for values in results["arms"][0]["curves"]["validation"]["values"]]
    band = [
        log.Scalars(f"validation_accuracy_over_seeds/{k}")[-1].value
        for k in ("lowest", "mean", "highest")
    ]
    assert band == pytest.approx([min(last), sum(last) / 2, max(last)])


@pytest.mark.slow
def test_more_seeds_add_only_the_new_trials(study, tmp_path):
    folder = shutil.copytree(study[0], tmp_path / "copy")
    before = snapshot(folder / "trials")
    with pytest.raises(InputError, match="needs the plug-in"):
        api.ablate(workdir=folder, resume=True)
    with pytest.raises(InputError, match=r"differs in train\.steps"):
        api.ablate(None, {"train.steps": 9}, workdir=folder, resume=True, plugins=PLUGINS)
    results = api.ablate(workdir=folder, resume=True, seeds=3, plugins=PLUGINS, jobs=1)
    assert before.items() < snapshot(folder / "trials").items()
    assert results["arms"][0]["values"][:2] == study[1]["arms"][0]["values"]
    assert "1 of the 3 seeds were added later" in (folder / "report.html").read_text()


def test_a_study_of_format_1_still_opens_on_either_split(tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "stored" / "study_format_1", tmp_path / "study")
    stored = json.loads((folder / "results.json").read_text())
    again = json.loads(json.dumps(api.ablate(workdir=folder, resume=True)))
    for arm, expected in zip(again["arms"], stored["arms"], strict=True):
        assert (arm["values"], arm["learning_rate"]) == (
            expected["values"],
            expected["learning_rate"],
        )
    arm = api.report(folder, split="test")["arms"][0]
    assert (
        arm["values"][0]
        == RunFolder(folder / arm["trials"][0]["folder"]).summary()["test"]["accuracy"]
    )


FRAGILE = """
import os, keras, ffn_lab.layers

@ffn_lab.layers.register_block("fragile")
class Fragile(keras.layers.Layer):
    def __init__(self, hidden, **kwargs):
        super().__init__(**kwargs)

    def call(self, x, training=False):
        print("noise on standard output")
        if training and os.environ.get("CRASH"):
            os._exit(9)
        return x
"""


@pytest.mark.slow
def test_a_study_survives_a_crash_and_an_interruption_and_its_memory_stays_flat(tmp_path):
    (tmp_path / "fragile.py").write_text(FRAGILE)
    (tmp_path / "study.yaml").write_text(
        "tune: false\narms: {sound: {}, fragile: {model.block: fragile}}"
    )
    folder = tmp_path / "out"
    flags = [f"--workdir={folder}", f"--plugin={tmp_path / 'fragile.py'}", "--json"]
    sizes = [
        "--dataset=digits",
        "--steps=100",
        "--set=model=residual",
        "--set=model.width=16",
        "--seeds=1",
    ]
    out, err = finish(launch("ablate", tmp_path / "study.yaml", *flags, *sizes, env={"CRASH": "1"}))
    results = json.loads(out)
    assert [arm["trials"][0]["status"] for arm in results["arms"]] == ["finished", "failed"]
    assert "status 9" in err and results["status"] == "incomplete"
    assert shlex.split(results["command"])[:4] == [
        "python",
        "run.py",
        "ablate",
        str(folder / "study.yaml"),
    ]

    process = launch("ablate", "--resume", "--seeds=25", *flags)
    wait_for((folder / "trials" / "01_sound" / "seed_2").exists, process)
    process.send_signal(signal.SIGINT)
    assert "--resume" in finish(process, status=130)[1]
    results = json.loads(finish(launch("ablate", "--resume", "--jobs=1", *flags))[0])
    assert results["status"] == "finished"
    memory = [
        RunFolder(folder / t["folder"]).summary()["memory_mb"] for t in results["arms"][0]["trials"]
    ]
    print(memory)
    assert memory[-1] < 1.03 * memory[6]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", sorted(path.stem for path in (settings.CONFIGS / "studies").glob("*.yaml"))
)
def test_each_shipped_study_runs_at_a_tiny_size(name, tmp_path):
    tiny = {
        "train.steps": 2,
        "train.batch_size": 64,
        "train.learning_rate": 1e-3,
        "probes.enabled": False,
    }
    tiny |= {
        "data.dataset": idx_folder(tmp_path / "data", count=18_000, shape=(4, 4)),
        "train.optimizer": "sgd",
    }
    if name == "ffn_in_transformer":
        tiny |= {"data.dataset": verses(tmp_path), "model.context": 8}
    study = yaml.safe_load((settings.CONFIGS / "studies" / f"{name}.yaml").read_text())
    if "model.depth" in study.get("grid", {}):
        del study["grid"]["model.depth"][2:]  # Deep stacks take minutes to compile.
        name = tmp_path / "shallow.yaml"
        name.write_text(yaml.safe_dump(study, sort_keys=False))
    else:
        tiny["model.depth"] = 1
    results = api.ablate(name, tiny, seeds=1, jobs=1, workdir=tmp_path / "out")
    assert all(
        0 <= arm["mean"] <= (1 if results["metric"] == "accuracy" else 5) for arm in results["arms"]
    )
    assert {difference["verdict"] for difference in results["differences"]} == {"none"}
    assert "One seed gives no verdict" in (tmp_path / "out" / "report.html").read_text()
