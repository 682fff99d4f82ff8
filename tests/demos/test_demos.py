from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.path import Path as Outline

from ffn_lab import api, cli
from ffn_lab.demos import networks, polygons
from tests.support import assert_keeps_keys


@pytest.fixture
def demo(tmp_path):
    def run(name, **options):
        result = api.demo(name, workdir=tmp_path / str(len(list(tmp_path.iterdir()))), **options)
        assert all(Path(path).read_bytes().startswith(b"\x89PNG") for path in result["figures"])
        assert_keeps_keys(f"demo_{name}", result)
        return result

    return run


@pytest.mark.parametrize("seed", range(3))
def test_xor(demo, seed):
    result = demo("xor", seed=seed)
    assert result["perceptron_most_right"] == 3
    assert result["cancellation"] == [0, 1, 1, 0] and result["positive_between"] == [0, 2]
    assert result["hidden_points"] == [[0, 2], [0, 1], [0, 1], [1, 0]]
    assert [value >= 0 for value in result["folding"]] == [False, True, True, False]
    assert result["misprinted"][3] == 0.5
    assert result["learned"] == pytest.approx([0, 1, 1, 0], abs=0.01)


def test_collapse(demo):
    result = demo("collapse")
    assert (result["matrix"], result["bias"]) == ([[1, -3]], [6])
    assert result["values"] == [[2, 1], [5, 4], [5]]
    assert demo("collapse", widths="3,7,2,9,4")["largest_difference"] < 1e-12


def test_forward_with_the_users_weights(demo, tmp_path, capsys):
    assert [len(layer["pre"]) for layer in demo("forward")["layers"]] == [3, 1]
    (tmp_path / "net.yaml").write_text("- {W: [[1, 0], [4, -1e0]], B: [0, 1]}\n- w: [[1, -2]]")
    hidden, output = demo("forward", weights=tmp_path / "net.yaml", input="0.5,-1")["layers"]
    assert hidden["pre"] == [0.5, 4] and hidden["saturated"] == [False, True]
    assert output["post"] == pytest.approx([np.tanh(0.5) - 2 * np.tanh(4)])
    assert "0.9993 [saturated]" in capsys.readouterr().out


def test_regions(demo):
    result = demo("regions")
    assert result["regions_by_layer"][0] == 1 + 6 + 15
    wide, random, folded = result["budget"].values()
    assert wide["params"] == random["params"] == folded["params"]
    assert (
        random["regions"]
        < wide["regions"]
        == 1 + 14 + 91
        < result["montufar_bound"]
        == 2**4 * 11
        <= folded["regions"]
    )
    assert result["tent_pieces"] == [2, 4, 8, 16, 32, 64]


@given(st.integers(0, 999), st.integers(1, 9))
def test_lines_in_general_position_give_the_formula(seed, k):
    lines = np.random.default_rng(seed).normal(size=(k, 3))
    assert len(polygons.regions([(lines[:, :2], lines[:, 2])])[0]) == 1 + k + k * (k - 1) // 2


def test_parallel_equal_and_concurrent_lines_give_fewer():
    counts = [
        len(polygons.regions([layer])[0])
        for layer in (
            ([[1, 0]] * 3, [0, 1, 2]),
            ([[1, 1]] * 3, [1] * 3),
            ([[1, 0], [0, 1], [1, 1]], [0] * 3),
        )
    ]
    assert counts == [4, 2, 6]


@settings(max_examples=5)
@given(st.integers(0, 999))
def test_regions_tile_the_square_and_the_network_is_their_affine_map(seed):
    random = np.random.default_rng(seed)
    layers = [(random.normal(size=(m, n)), random.normal(size=m)) for n, m in ((2, 4), (4, 3))]
    network = networks.build([*layers, (np.eye(3), np.zeros(3))], "relu")
    points = random.uniform(-2, 2, (500, 2))
    values, covered = networks.outputs(network, points), np.zeros(500)
    for region in polygons.regions(layers, -2, 2)[-1]:
        inside = Outline(np.array(region.corners, float)).contains_points(points)
        affine = np.array(region.units, float)
        np.testing.assert_allclose(
            points[inside] @ affine[:, :2].T + affine[:, 2], values[inside], atol=1e-9
        )
        covered += inside
    assert (covered == 1).all()


def test_approximation(demo):
    result = demo("approximation")
    errors = result["constructed_error"]
    # A piecewise-linear fit has an error of h²·|f''| / √720, for pieces of length h.
    assert errors[4] == pytest.approx((2 / 32) ** 2 * (2 * np.pi) ** 2 / 2**0.5 / 720**0.5, rel=0.1)
    assert errors[3] / errors[4] == pytest.approx(4, rel=0.1)
    assert result["trained_error"][4] < 0.1 and result["badly_initialised_error"] > 0.5


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["xorr"], "Did you mean xor?"),
        (["xor", "--widths=2,2,1"], "no use for --widths"),
        (["forward", "--widths=2,999,1"], "32"),
        (["forward", "--input=1,2,3"], "takes 2"),
        (["forward", "--input=1,nan"], "input"),
        (["forward", "--weights=[{w: [[1, 2]]}, {w: [[1, 2]]}]"], "Layer 2 takes 1 inputs"),
        (["forward", "--weights=[{w: []}]"], "Layer 1"),
        (["forward", "--weights=[1, 2]"], "list of layers"),
        (["regions", "--widths=3,4,1"], "takes 2 inputs"),
    ],
)
def test_bad_options_are_refused(arguments, cause, tmp_path, capsys):
    assert cli.main(["demo", *arguments, f"--workdir={tmp_path}"]) == 2
    assert cause in capsys.readouterr().err and list(tmp_path.iterdir()) == []
