import numpy as np
import pytest
import tensorflow as tf

from ffn_lab.config import DataConfig
from ffn_lab.data.images.augment import Augmentation

COUNT = 400


def augmented(shape, **settings):
    random = np.random.default_rng(0)
    x = random.uniform(1, 2, (COUNT, *shape)).astype("float32")
    augmentation = Augmentation.of(DataConfig(**settings))
    apply = tf.function(augmentation.apply, jit_compile=True)
    y, targets = apply(x, tf.eye(COUNT), augmentation.draw(random, COUNT))
    return x, y.numpy(), targets.numpy()


@pytest.mark.parametrize("shape", [(5, 7, 2), (9, 1)])
def test_shift_gives_every_offset_and_nothing_else(shape):
    x, y, _ = augmented(shape, shift=1)
    axes = len(shape) - 1
    padded = np.pad(x, [(0, 0), *[(1, 1)] * axes, (0, 0)], mode="edge")
    crops = [
        padded[:, *(slice(o, o + n) for o, n in zip(offset, shape, strict=False))]
        for offset in np.ndindex((3,) * axes)
    ]
    matches = np.array([(crop == y).reshape(COUNT, -1).all(1) for crop in crops])
    assert (matches.sum(0) == 1).all() and matches.any(1).all()


def test_flip_mirrors_about_half():
    x, y, _ = augmented((5, 7, 2), flip=True)
    mirrored = (y == x[:, :, ::-1]).all((1, 2, 3))
    assert 0.4 < mirrored.mean() < 0.6 and (y[~mirrored] == x[~mirrored]).all()


def test_erasing_blanks_one_box():
    x, y, _ = augmented((10, 10, 1), erase=0.25)
    blank = y[..., 0] == 0
    assert blank.any((1, 2)).mean() == pytest.approx(0.25, abs=0.07)
    np.testing.assert_array_equal(blank, blank.any(2)[:, :, None] & blank.any(1)[:, None, :])
    np.testing.assert_array_equal(y[~blank], x[~blank])


def test_mixup_mixes_inputs_and_targets_alike():
    x, y, targets = augmented((5, 7, 2), mixup=0.5)
    np.testing.assert_allclose(y, np.tensordot(targets, x, 1), atol=1e-5)
    assert np.diag(targets).var() == pytest.approx(1 / 8, abs=0.02)  # Of Beta(½, ½).


def test_one_switch_turns_it_all_off():
    x, y, _ = augmented((5, 7, 2), augment=False, shift=2, flip=True, erase=1, mixup=1)
    np.testing.assert_array_equal(x, y)
