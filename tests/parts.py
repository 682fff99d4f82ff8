"""What the tests of parts in Keras and in PyTorch have in common."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from ffn_lab.errors import InputError
from ffn_lab.models import builder
from ffn_lab.plugins import checks
from ffn_lab.probes import analysis, units
from ffn_lab.probes.taps import Anatomy
from tests.models.plugged import TEXT, config
from tests.support import ready, take_steps, verses

PLAIN_ATTENTION = {"qk_norm": False, "value_residual": False}
MODERN = {"name": "modern", "depth": 2, "base_width": 16, **PLAIN_ATTENTION}
FAULTS = {"leak": "causality", "nan": "finite gradients", "unused": "every weight reached"}
IDS = np.random.default_rng(0).integers(len(TEXT.classes), size=(3, 8), dtype=np.int32)


def modern(**changes):
    return config(changes.pop("block", "swiglu"), **MODERN | changes)


def challenged(**changes):
    return checks.run(modern(**changes), TEXT, in_a_challenge=True)


def refused(check, **changes):
    with pytest.raises(InputError, match=f"fails the check of {check}") as refusal:
        challenged(**changes)
    return str(refusal.value)


def losses(folder, steps=50, **changes):
    """Of each step, under µP at another width than its base."""
    model = MODERN | {"context": 8, "width": 24, "heads": 2} | changes
    chosen = {f"model.{key}": value for key, value in model.items()}
    chosen |= {"data.dataset": verses(folder), "train.steps": steps, "train.log_every": steps}
    trainer, run, _ = ready(chosen | {"train.evaluate_every": steps})
    return np.ravel(take_steps(trainer, run, steps).loss)


def moved(spec=TEXT, **changes):
    """A model in which no weight is zero. Each gets the same noise in any model of its shape."""
    core = builder.build_core(
        modern(zero_branch=False, zero_head=False, **changes).model, spec, seed=0
    )
    for weight in core.trainable_variables:
        weight.assign(weight + np.random.default_rng(0).normal(0, 0.1, weight.shape))
    return core


def check_every_use(core, folder):
    """Saving, a graph for all sizes and the probes each compute what a plain call does."""
    expected = core(IDS).numpy()
    core.save(folder / "core.keras")
    loaded = keras.saving.load_model(folder / "core.keras")
    for_any_size = tf.function(loaded, input_signature=[tf.TensorSpec((None, None), tf.int32)])
    assert np.allclose(for_any_size(IDS), expected, atol=1e-5)
    assert np.allclose(for_any_size(IDS[:1, :5]), expected[:1, :5], atol=1e-5)
    anatomy, sample = Anatomy(core), analysis.Sample(IDS, IDS, 3)
    assert np.allclose(anatomy.rest(anatomy.stem(IDS), 0), expected, atol=1e-5)
    *_, entering, _ = anatomy.every_stream(IDS)
    assert np.allclose(anatomy.rest(entering, len(anatomy.blocks) - 1), expected, atol=1e-5)
    loss = float(np.mean(analysis.losses(tf.constant(expected), IDS)))
    assert units.measure(anatomy, sample).loss == pytest.approx(loss, abs=1e-5)
    without = analysis.loss_without_each(anatomy, sample)
    assert len(set(without) - {None, loss}) == len(anatomy.blocks)
