"""Initial weights follow from the seed and the path."""

import keras
import numpy as np
import pytest

from ffn_lab import layers
from ffn_lab.config import precedence
from ffn_lab.models import builder, cost
from ffn_lab.store.spec import DataSpec

SPEC = DataSpec(name="toy", input_shape=(8, 12, 2), classes=("a", "b", "c"))


@layers.register_block("copy")
class Copy(keras.layers.Layer):
    """The built-in block again, with its layers made in another order."""

    def __init__(self, hidden):
        super().__init__()
        self.hidden = hidden

    def build(self, shape):
        self.second = keras.layers.Dense(shape[-1], name="down")
        self.up = keras.layers.Dense(self.hidden, "gelu")

    def call(self, x):
        return self.second(self.up(x))


@layers.register_block("raw")
class Raw(keras.layers.Layer):
    def __init__(self, hidden, **kwargs):
        super().__init__(**kwargs)

    def build(self, shape):
        self.mix = self.add_weight((shape[-1], shape[-1]))

    def call(self, x):
        return x @ self.mix


@layers.register_block("own")
class Own(Raw):
    def build(self, shape):
        self.mix = self.add_weight((shape[-1], shape[-1]), "orthogonal")


@layers.register_block("halved")
class Halved(Copy):
    def build(self, shape):
        super().build(shape)
        self.up.build(shape)
        self.up.kernel.assign(self.up.kernel / 2)


def model(**changes):
    small = {"name": "transformer", "width": 8, "depth": 2, "zero_head": False}
    return precedence.resolve({f"model.{k}": v for k, v in (small | changes).items()}).model


def weights(seed=0, **changes):
    return {
        v.path: v.numpy() for v in builder.build_core(model(**changes), SPEC, seed=seed).weights
    }


@pytest.mark.parametrize(
    "changes", [{"block": "swiglu"}, {"depth": 3}, {"expansion": 1}, {"block": "raw"}]
)
def test_two_arms_start_alike_wherever_they_have_the_same_weight(changes):
    a, b = weights(), weights(**changes)
    shared = [path for path in a if path in b and a[path].shape == b[path].shape]
    assert {"head/kernel", "stem/position_embeddings"} <= set(shared)
    assert "block_2/tokens/attention/attention/query/kernel" in shared
    assert all(np.array_equal(a[path], b[path]) for path in shared)


def test_another_seed_or_another_path_gives_other_weights():
    first, again, other = (weights(seed, block="raw") for seed in (1, 1, 2))
    drawn = [w.tobytes() for w in first.values() if w.std()]
    assert drawn == [w.tobytes() for w in again.values() if w.std()] and len(set(drawn)) == len(
        drawn
    )
    assert not set(drawn) & {w.tobytes() for w in other.values()}


@pytest.mark.parametrize(
    ("init", "variance"), [("glorot", 2 / 320), ("lecun", 1 / 64), ("he", 2 / 64), ("normal", 4e-4)]
)
def test_each_initializer_has_its_variance(init, variance):
    kernel = weights(name="residual", width=64, depth=1, init=init)["block_1/feedforward/up/kernel"]
    assert kernel.var() == pytest.approx(variance, rel=0.05)


@pytest.mark.parametrize(
    "changes",
    [{}, {"init": "he"}, {"init": "orthogonal"}, {"name": "mixer"}, {"block": "halved"}],
    ids=str,
)
def test_every_weight_has_the_scale_that_its_layer_gives_it(changes):
    """Without a seed, the layers' own draws are kept."""
    drawn, own = (weights(seed, width=64, depth=1, **changes).values() for seed in (0, None))
    assert [w.std() for w in drawn] == pytest.approx([w.std() for w in own], rel=0.2)


@pytest.mark.parametrize(
    "changes", [{}, {"init": "orthogonal"}, {"init": "he", "zero_branch": True}]
)
def test_a_plugin_with_the_same_names_starts_as_the_built_in_block(changes):
    x = np.random.default_rng(0).normal(size=(3, 8, 12, 2))
    ours, theirs = (
        builder.build_core(model(block=b, **changes), SPEC, seed=0) for b in ("ffn", "copy")
    )
    np.testing.assert_allclose(theirs(x), ours(x), atol=1e-5)


def test_the_settings_that_cannot_reach_a_plugin_are_known():
    found = [cost.measure(model(block=b), SPEC).unreached for b in ("ffn", "copy", "raw", "own")]
    assert found == [(), (), (), ("init",)]
