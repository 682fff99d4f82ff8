import re

import pytest

from ffn_lab import api
from ffn_lab.config import precedence, settings, yaml_text
from ffn_lab.errors import InputError
from ffn_lab.studies import sizes as sizing
from ffn_lab.studies import study_file
from ffn_lab.studies.challenge import Challenge
from ffn_lab.studies.request import Request

TWO = "arms:\n  a: {}\n  b: {model.depth: 3}\n"


def read(tmp_path, text, given=None):
    (tmp_path / "study.yaml").write_text(text)
    return study_file.read(tmp_path / "study.yaml", {"base": given or {}})


def shipped(name):
    return study_file.read(study_file.locate(name), {})


def test_a_spec_comes_back_from_the_file_that_a_study_stores(tmp_path):
    for path in study_file.SHIPPED.glob("*.yaml"):
        spec = study_file.read(path, {"seeds": 3})
        stored = spec.model_dump(mode="json", exclude_defaults=True)
        (tmp_path / path.name).write_text(yaml_text.dump(stored))
        assert study_file.read(tmp_path / path.name, {}) == spec


def test_a_file_that_names_a_fixed_ladder_gets_its_backbone(tmp_path):
    blocks = "grid: {model.block: [ffn, geglu]}\nladder: small\nsizes: 23k"
    (tmp_path / "study.yaml").write_text(blocks)
    own, challenge = Request(study=tmp_path / "study.yaml").spec(), Challenge(block="geglu").spec()
    assert (own.base, own.data_per_param) == (challenge.base, challenge.data_per_param)


def differing(a, b):
    a, b = settings.as_settings(a.config), settings.as_settings(b.config)
    return {key for key in a if a[key] != b[key]}


def test_presets_give_arms_their_architecture_and_nothing_else():
    plain, _, mixer = shipped("compare").models()
    assert all(key.startswith("model.") for key in differing(plain, mixer))
    assert mixer.config.train.weight_decay != precedence.resolve({}).train.weight_decay
    assert "model.zero_head" not in differing(plain, mixer)
    assert shipped("compare").pairs([plain, _, mixer]) == [(1, 0), (2, 0), (2, 1)]


def test_the_ladder_makes_one_change_a_rung():
    study = shipped("ladder")
    changes = [
        differing(study.models()[i], study.models()[j]) for i, j in study.pairs(study.models())
    ]
    assert [{key.removeprefix("model.") for key in keys} for keys in changes] == [
        {"activation"},
        {"norm"},
        {"skip"},
        {"expansion"},
        {"stem", "positions"},
        {"token_mixing"},
    ]


def test_depth_contrasts_the_skip_within_each_depth():
    study = shipped("depth")
    assert len(study.pairs(study.models())) == 6
    for i, j in study.pairs(study.models()):
        assert differing(study.models()[i], study.models()[j]) == {"model.name", "model.skip"}
        assert study.models()[i].config.model.skip


def test_arms_and_a_grid_multiply_and_names_stay_text(tmp_path):
    study = read(tmp_path, "Arms: {off: {}, 010: {model.skip: no}}\nGRID: {Model.Width: [8, 16]}")
    assert [arm.name for arm in study.models()] == [
        "off, width=8",
        "off, width=16",
        "010, width=8",
        "010, width=16",
    ]
    assert (study.models()[3].config.model.width, study.models()[3].config.model.skip) == (
        16,
        False,
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TWO + "sedes: 3", "line 4: a study has no key sedes. Did you mean seeds?"),
        (TWO + "seeds: 0", "line 4: seeds=0"),
        (TWO + "  c:\n    model.widht: 3", "line 5: There is no setting model.widht"),
        (TWO + "  c: {model.dropout: 2}", "line 4: in the arm c: model.dropout=2"),
        (TWO + "  c: {model: mixr}", "Did you mean mixer?"),
        (TWO + "  c: {model.earlier_rules: [own_moe]}", "no setting model.earlier_rules"),
        (TWO + "  c: {seed: 3}", "all arms share seed"),
        (TWO + "  a: {}", "line 4: a is given twice"),
        (TWO + "  c: 3", "line 4: expected settings"),
        (TWO + "grid: {model.depth: [1, 2]}", "both this arm and the grid"),
        (TWO + "budget: big", "line 4: The budget big"),
        (TWO + "contrasts: {within: model.width}", "not a factor"),
        (TWO + "contrasts: some", "line 4: contrasts is"),
        (TWO + "tune: {learning_rates: [-1]}", "line 4: tune is"),
        (TWO + "seeds: many", "line 4: seeds=many is refused: it should be auto"),
        (TWO + "seeds: AUTO\nfolds: 3", "does not apply to --folds"),
        (TWO + "seeds: 1000", "the limit is 10,000"),
        ("grid:\n  model.depth: 3", "line 1: grid takes"),
        ("grid:\n  model.depth: [3, 3]", "two arms are named"),
        ("arms: {a: {}}", "This one has 1"),
        ("grid: {" + ", ".join(f"k{i}: [1, 2, 3]" for i in range(30)) + "}", "2 to 100 arms"),
    ],
    ids=lambda value: value[-25:],
)
def test_a_bad_study_is_refused_before_anything_is_written(tmp_path, text, cause):
    (tmp_path / "study.yaml").write_text(text)
    with pytest.raises(InputError, match=re.escape(cause)):
        api.ablate(tmp_path / "study.yaml", workdir=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_what_the_study_varies_cannot_be_set_for_all(tmp_path):
    with pytest.raises(InputError, match=r"varies model\.depth"):
        read(tmp_path, TWO, {"model.depth": 5})


def test_a_repeated_study_compares_within_each_repeat():
    path = study_file.locate("ffn_in_transformer")
    study = study_file.read(path, {"repeat": {"model.width": [16, 32]}})
    assert [arm.place for arm in study.models()] == [0] * 6 + [1] * 6
    assert study.pairs(study.models()) == [(i + at, at) for at in (0, 6) for i in range(1, 6)]
    assert [arm.config.model.width for arm in study.models()] == [16] * 6 + [32] * 6
    assert study.models()[7].name == "GELU, width=32"


def test_budgets_are_read_with_their_suffixes():
    texts = ("params:150k", "flops:5m", "params:1.5e5", "flops")
    expected = [("params", 150_000), ("flops", 5_000_000), ("params", 150_000), ("flops", None)]
    assert [sizing.parse_budget(text) for text in texts] == expected
