"""From the words after `challenge` to a spec, for each kind of part."""

import pytest

from ffn_lab.errors import InputError
from ffn_lab.studies.challenge import Challenge, Ranking
from ffn_lab.system.plugins import Part


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").touch()
    return tmp_path


def asked(*parts, block="mine.py", **options):
    """With a file that registers these parts, each as `kind:name`."""
    registered = [Part(*part.split(":"), "mine.py") for part in parts]
    return Challenge(block=block, quick=True, **options).knowing(registered).spec()


def changing(folder, text, **options):
    (folder / "change.yaml").write_text(text)
    return asked(block="change.yaml", **options)


@pytest.mark.parametrize(
    ("kind", "settings", "rivals"),
    [
        ("norm", {}, ["rms", "layer"]),
        ("token_mixing", {}, ["attention"]),
        ("token_mixing", {"data.dataset": "digits"}, ["attention", "mlp"]),
        ("residual", {"data.dataset": "digits"}, ["sum"]),
    ],
)
def test_each_kind_meets_its_natural_rivals(kind, settings, rivals):
    spec = asked(f"{kind}:new", settings=settings)
    assert spec.arms == {name: {f"model.{kind}": name} for name in (*rivals, "new")}
    assert spec.challengers == ["new"]


def test_attention_goes_without_what_another_mixer_would_lack():
    def inside(spec):
        return {(a.config.model.qk_norm, a.config.model.value_residual) for a in spec.models()}

    assert inside(asked("token_mixing:new")) == {(False, False)}
    assert inside(asked("token_mixing:new", settings={"model.qk_norm": True})) == {(True, False)}
    assert inside(asked("norm:new")) == {(True, True)}


def test_a_setting_reaches_the_rivals_unless_it_chooses_the_challenger():
    spec = asked("norm:a", "norm:b", settings={"model.norm": "b", "model.block": "geglu"})
    found = [(arm.config.model.norm, arm.config.model.block) for arm in spec.models()]
    assert found == [("rms", "geglu"), ("layer", "geglu"), ("b", "geglu")]
    spec = asked("block:new", "norm:helper", settings={"model.norm": "helper"})
    assert spec.challengers == ["new"] and spec.base["model.norm"] == "helper"


def test_parts_go_by_name_too():
    assert [*asked(block="LayerNorm", rivals="rms,none").arms] == ["rms", "none", "layer"]
    assert asked(block="pool", model="mixer").challengers == ["pool"]


@pytest.mark.parametrize("text", ["model.qk_norm: false", "Model:\n  QK-norm: no\n\n"])
def test_a_file_of_settings_meets_the_unchanged_model(in_an_empty_folder, text):
    spec = changing(in_an_empty_folder, text)
    assert spec.arms == {
        "unchanged": {},
        "change": {"model.qk_norm": spec.arms["change"]["model.qk_norm"]},
    }
    assert [arm.config.model.qk_norm for arm in spec.models()] == [True, False]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("# nothing", "must hold `key: value` lines"),
        ("model.qk_norm: true", "change nothing"),
        ("model.patch: 4", "change nothing"),
        ("model.qknorm: true", "Did you mean model.qk_norm"),
        ("model.width: 99", "one size and one length"),
        ("train.steps: 99", "one size and one length"),
        ("data.dataset: digits", "all models of a challenge share"),
        ("seed: 3", "all models of a challenge share"),
        ("arms: {a: {}, b: {}}", "a whole study"),
    ],
)
def test_a_file_of_settings_that_cannot_challenge_is_refused(in_an_empty_folder, text, cause):
    with pytest.raises(InputError, match=cause):
        changing(in_an_empty_folder, text)


@pytest.mark.parametrize(
    ("parts", "options", "cause"),
    [
        (["norm:new"], {"rivals": "gelu"}, "for a norm, and gelu is a block"),
        (["norm:new"], {"block": ["mine.py", "geglu"]}, "for a norm, and geglu is a block"),
        (["norm:new"], {"why": True}, "--why measures feedforward blocks"),
        (["norm:a", "residual:b"], {}, "--set model.norm=a or --set model.residual=b"),
    ],
)
def test_kinds_are_not_mixed(parts, options, cause):
    with pytest.raises(InputError, match=cause):
        asked(*parts, **options)


def test_a_leaderboard_ranks_only_blocks():
    with pytest.raises(InputError, match="rms is a norm"):
        Ranking(block="rms").spec()
