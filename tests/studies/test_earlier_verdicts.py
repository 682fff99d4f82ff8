"""A study from before format 6, whose verdicts came from other trials than today's."""

import json
import shutil

import pytest
import scipy.stats

from ffn_lab.report import study_notes
from ffn_lab.store.folders import StudyFolder
from ffn_lab.studies.decide import results
from ffn_lab.studies.run import commands
from tests.processes import ROOT

EARLIER = ("study_format_1", "study_format_2", "ladder_format_3", "study_format_5")


def copy_of(name, folder):
    path = shutil.copytree(ROOT / "tests" / "stored" / name, folder / "study")
    return path, json.loads((path / "results.json").read_text())


@pytest.fixture(autouse=True)
def without_figures(monkeypatch):
    monkeypatch.setattr(commands.study_report.render, "save", lambda *_: None)


@pytest.mark.parametrize("name", EARLIER)
def test_its_scores_and_verdicts_stand_however_often_it_is_reported(tmp_path, name):
    path, stored = copy_of(name, tmp_path)
    for _ in range(2):
        found = commands.report(path, None)
        StudyFolder(path).write_plan(StudyFolder(path).plan())
        assert "stand as they were stored" in " ".join(study_notes.cautions(found))
        for key, kept in (
            ("arms", ("values", "interval")),
            ("differences", ("interval", "verdict")),
        ):
            for now, before in zip(found.as_json()[key], stored[key], strict=True):
                assert [now[field] for field in kept] == [before[field] for field in kept]


def test_a_verdict_stands_that_todays_method_would_not_reach(tmp_path):
    path, stored = copy_of("ladder_format_3", tmp_path)
    # As if the loser's other learning rates had put the winner in doubt.
    doubt = {"verdict": "no detectable difference", "interval": [-9.0, 9.0]}
    stored["differences"][0] |= doubt | {"limit": "rate", "rival_rate": 0.03}
    stored["rivals"][0]["compute_multiplier"]["interval"] = [0.1, 10.0]
    (path / "results.json").write_text(json.dumps(stored))
    found = results.gather(StudyFolder(path)).as_json()
    assert found["status"] == "finished" and doubt.items() <= found["differences"][0].items()
    assert found["rivals"][0]["compute_multiplier"]["interval"] == [0.1, 10.0]


@pytest.mark.parametrize("name", EARLIER)
def test_without_stored_results_it_is_decided_anew_and_says_so(tmp_path, name):
    path, stored = copy_of(name, tmp_path)
    on_test = [commands.report(path, "test") for _ in range(2)]
    (path / "results.json").unlink()
    anew = commands.report(path, None)
    assert [arm.values for arm in anew.arms] == [arm["values"] for arm in stored["arms"]]
    for found in (anew, *on_test):
        assert found.status == "finished"
        assert "were decided anew" in " ".join(study_notes.cautions(found))
    paired = scipy.stats.ttest_rel(anew.arms[1].values, anew.arms[0].values)
    low, high = paired.confidence_interval(anew.differences[0].level)
    assert sum(anew.differences[0].interval) == pytest.approx(low + high)


def test_its_verdicts_on_the_test_split_outlast_a_report_on_its_own(tmp_path):
    path, stored = copy_of("study_format_5", tmp_path)
    stored["differences"][0]["interval"] = [-9.0, 9.0]
    (path / "results.json").write_text(json.dumps(stored | {"split": "test"}))
    assert commands.report(path, None).differences[0].interval != (-9.0, 9.0)
    assert commands.report(path, "test").differences[0].interval == (-9.0, 9.0)
