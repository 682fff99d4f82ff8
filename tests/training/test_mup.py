"""µP against Yang et al.'s table, and the coordinate check."""

import numpy as np
import pytest

from ffn_lab import api
from ffn_lab.config import RuntimeConfig, TrainConfig, precedence
from ffn_lab.data import sources
from ffn_lab.demos import coordinates
from ffn_lab.errors import InputError
from ffn_lab.models import builder, params
from ffn_lab.plugins import loading
from ffn_lab.runs.session import Session
from ffn_lab.store.spec import DataSpec
from ffn_lab.training import cluster, optimizers
from tests.support import ROOT, ready, take_steps

TEXT = DataSpec(name="text", input_shape=(8,), classes=tuple("abcdefg"), tokens="characters")
MUP = {"model.parametrization": "mup", "model.base_width": 32}


def built(width, **changes):
    chosen = {"model.name": "llama", "model.depth": 1, "model.width": width, "model.expansion": 3}
    model = precedence.resolve(chosen | {"model.zero_head": False} | changes).model
    core, base = builder.build(model, TEXT, seed=0)
    infos = params.of(core, base)
    return core, list(zip(infos, core.trainable_variables, strict=True))


@pytest.mark.parametrize("block", ["swiglu", "moe", "star"])
def test_first_sizes_and_rates_follow_the_published_table(block):
    loading.load([ROOT / "examples" / "star_block.py"])
    (_, narrow), (_, wide) = (built(w, **MUP, **{"model.block": block}) for w in (32, 128))
    expected = {"HIDDEN": (1 / 2, 1 / 4), "ROUTER": (1 / 4, 1 / 4)}  # For m = 4.
    for (_, base), (info, weight) in zip(narrow, wide, strict=True):
        size, rate = expected.get(info.role.name, (1, 1))
        rms = [np.sqrt(np.mean(np.square(own.numpy()))) for own in (base, weight)]
        assert rms[1] == pytest.approx(size * rms[0], rel=0.15), info.path
        assert info.rate_multiplier("adamw") == rate
        assert info.role.name != "HIDDEN" or info.rate_multiplier("muon") == pytest.approx(1 / 2)


def test_at_the_base_width_it_is_the_standard_model():
    ids = np.arange(8)[None] % 7
    np.testing.assert_array_equal(built(32, **MUP)[0](ids), built(32)[0](ids))


def test_weight_decay_does_not_shrink_with_the_rate():
    """With an epsilon this large Adam takes no step, which leaves the decay alone."""
    recipe = {"optimizer": "adamw", "adam_epsilon": 1e20, "learning_rate": 0.1, "weight_decay": 1}
    changes = {f"train.{k}": v for k, v in (recipe | {"warmup": 0}).items()}
    trainer, run, core = ready(changes | MUP | {"model.base_width": 4})
    take_steps(trainer, run, 1)
    for before, after in zip(core.trainable_variables, trainer.state.weights(), strict=True):
        factor = 0.9 if before.name == "kernel" else 1
        np.testing.assert_allclose(after, factor * before.numpy(), atol=1e-6)


def test_sgd_is_refused():
    with pytest.raises(InputError, match="adamw or muon"):
        precedence.resolve(MUP | {"train.optimizer": "sgd"})


def test_the_wsd_schedule_warms_up_holds_and_decays():
    config = TrainConfig(schedule="wsd", learning_rate=1, warmup=0.2, cooldown=0.4)
    rates = [optimizers.learning_rate(config, step, 10) for step in range(10)]
    assert rates == pytest.approx([0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25])


@pytest.mark.slow
def test_the_coordinate_check_is_flat_only_under_mup(tmp_path):
    found = api.demo("coordinates", workdir=tmp_path, settings={"model.depth": 1})
    assert found["widths"] == [64, 128, 256, 512]
    assert found["is_flat"] == {
        f"{optimizer}, {kind}": kind == "µP"
        for optimizer in ("adamw", "muon")
        for kind in ("standard", "µP")
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"model.name": "mixer", "model.block": "star", "train.optimizer": "adamw"},
        {"model.name": "transformer", "model.block": "moe", "train.optimizer": "muon"},
        {"model.name": "modern", "model.depth": 2, "model.context": 16},
        {"model.name": "mlp", "train.optimizer": "adamw"},
    ],
)
def test_the_coordinate_check_is_flat_for_plugins_experts_and_other_stacks(changes):
    loading.load([ROOT / "examples" / "star_block.py"])
    small = {"data.dataset": "digits", "model.depth": 1, "train.batch_size": 16}
    if changes["model.name"] == "modern":
        small["data.dataset"] = str(sources.python_reference())
    config = precedence.resolve(
        coordinates.RECIPE | small | changes | {"model.parametrization": "mup"}
    )
    session, widths = Session(cluster.start(RuntimeConfig(replicas=1))), [64, 512]
    if config.model.block == "dense":  # Its last hidden layer is half as wide, and 32 is too few.
        widths = [512, 4096]
    exponents = coordinates.exponents(coordinates.changes(session, config, widths), widths)
    assert max(map(abs, exponents.values())) <= coordinates.FLAT, exponents
