"""A study's report, from made-up scores."""

import csv
import html.parser

import pytest
from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.context import RequestContext
from tensorboard.plugins import base_plugin
from tensorboard.plugins.hparams import backend_context

from ffn_lab import api
from ffn_lab.studies import loop
from tests import made_up

NAME = "<b>=1+1"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    arms = {NAME: {}, "=star_$x$": {"model.block": "star"}, "wild": {"model.depth": 3}}
    folder = made_up.study(tmp_path_factory.mktemp("study"), arms, seeds=2)
    accuracies = {NAME: 0.8, "=star_$x$": 0.81, "wild": None}
    loop.run(folder.plan(), folder, made_up.FakeExecutor(accuracies))
    return folder.path, api.report(folder.path)


def test_an_undecided_difference_says_how_many_seeds_would_settle_it(study):
    folder, results = study
    seeds = results["differences"][0]["seeds_needed"]
    assert f"Undecided after 2 seeds. About {seeds} would" in (folder / "results.md").read_text()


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
    log = EventAccumulator(str(min((folder / "tensorboard" / "arms").glob("01*")))).Reload()
    last = [values[-1] for values in results["arms"][0]["curves"]["validation"]["values"]]
    band = [
        log.Scalars(f"validation_accuracy_over_seeds/{k}")[-1].value
        for k in ("lowest", "mean", "highest")
    ]
    assert band == pytest.approx([min(last), sum(last) / 2, max(last)])
