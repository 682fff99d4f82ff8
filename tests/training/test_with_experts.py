"""Mixtures of experts in the lab: their training, their counts and what is shown of them."""

import shutil

import keras
import numpy as np
import pytest

from ffn_lab import api, layers
from ffn_lab.config import precedence
from ffn_lab.errors import InputError
from ffn_lab.models import builder, cost, params
from ffn_lab.probes import diagnosis, health, routing
from ffn_lab.probes.analysis import Sample
from ffn_lab.probes.taps import Anatomy
from ffn_lab.store.spec import DataSpec
from ffn_lab.studies import matching
from ffn_lab.training import optimizers
from tests.support import TINY, events, last_weights, metrics, ready, summary_of, take_steps

MOE = {"model.block": "moe", "model.block_args.experts": 4}
TEXT = DataSpec(name="toy", input_shape=(8,), classes=tuple("abcd"), tokens="characters")


def llama(**changes):
    sizes = {"model.name": "llama", "model.width": 48, "model.depth": 2, "model.context": 8}
    return precedence.resolve(sizes | changes).model


@layers.register_block("both_balances")
class BothBalances(keras.layers.Layer):
    def __init__(self, hidden, **kwargs):
        super().__init__(**kwargs)
        self.by_loss = layers.MixtureOfExperts(4, experts=3, balance_weight=1)
        self.by_bias = layers.MixtureOfExperts(4, experts=4, balance="bias", bias_rate=0.05)

    def call(self, x):
        return self.by_loss(x) + self.by_bias(x)


@pytest.mark.slow
def test_one_two_and_three_replicas_and_accumulation_agree_although_they_pad():
    changes = {"model.block": "both_balances", "train.optimizer": "sgd", "train.learning_rate": 0.1}
    found = []
    for replicas, batch, accumulate in ((1, 14, 1), (2, 7, 2), (3, 14, 1)):
        spread = {"train.batch_size": batch, "train.accumulate": accumulate}
        trainer, run, _ = ready(changes | spread, replicas)
        log = take_steps(trainer, run, 12)
        found.append(
            ([log.loss, log.auxiliary_loss, log.gradient_norm], trainer.state.weights()[-1])
        )
    (expected, bias), *others = found
    assert np.abs(bias).max() > 0.04 and expected[1].min() > 0.9
    for log, own_bias in others:
        np.testing.assert_allclose(log, expected, rtol=1e-5)
        np.testing.assert_array_equal(own_bias, bias)


def test_muon_takes_each_expert_alone_and_leaves_the_router_to_adamw():
    config = precedence.resolve(TINY | MOE)
    core = builder.build_core(config.model, DataSpec(name="", input_shape=(5,), classes=("a", "b")))
    infos = {info.path.split("/")[-2]: info for info in params.of(core)}
    assert optimizers.rule("muon", infos["router"]) == "adamw"
    gradient = np.random.default_rng(0).normal(size=infos["up"].shape).astype("float32")
    gradient[1] *= 1000  # Taken as one matrix, this expert would drown the others.
    zeros = np.zeros_like(gradient[None])
    (ours,), _ = optimizers.update(
        config.train, infos["up"], zeros, gradient[None], [zeros], count=1.0, rate=0.1, decay=0.0
    )
    for own, expert in zip(ours, gradient, strict=True):
        theirs = keras.Variable(np.zeros_like(expert), name="kernel")
        keras.optimizers.Muon(0.1, weight_decay=0).apply([keras.ops.array(expert)], [theirs])
        np.testing.assert_allclose(own, theirs, atol=1e-5)


def test_mixtral_has_its_published_total_and_active_parameters():
    sizes = {"width": 4096, "depth": 32, "heads": 32, "kv_heads": 8, "block_args.hidden": 14336}
    changes = {f"model.{key}": value for key, value in sizes.items()} | {"model.block": "moe"}
    described = api.describe("llama", changes, classes=32_000)
    assert (described["params"], described["active_params"]) == (46_702_792_704, 12_879_925_248)


@pytest.mark.parametrize("arguments", [{}, {"experts": 16, "top_k": 3, "shared": 1}])
def test_by_default_a_token_costs_what_the_dense_block_does_and_the_router(arguments):
    dense = cost.measure(llama(), TEXT)
    given = {f"model.block_args.{key}": value for key, value in arguments.items()}
    mixed = cost.measure(llama(**given, **{"model.block": "moe"}), TEXT)
    routers = 2 * 48 * arguments.get("experts", 8)
    assert (mixed.active, mixed.flops) == (dense.params + routers, dense.flops + 2 * 8 * routers)


def test_a_budget_matches_total_or_active_parameters_by_the_experts_width():
    models = {"dense": llama(), "moe": llama(**MOE | {"model.block": "swiglu,moe"})}
    arms = {name: (model, lambda m: cost.measure(m, TEXT)) for name, model in models.items()}
    for kind in ("params", "active"):
        models, amount = matching.match(arms, kind, "first", {"moe": "dense"})
        size = cost.measure(models["moe"], TEXT)
        assert getattr(size, kind) == pytest.approx(amount, rel=0.02) and size.active < size.params
        assert models["moe"].width == 48


def test_a_router_that_sorts_tokens_is_seen_to_and_one_that_collapses_is_diagnosed():
    model = llama(
        **MOE, **{"model.block_args.top_k": 1, "model.token_mixing": "none", "model.depth": 1}
    )
    core = builder.build_core(model, TEXT, seed=0)
    net, ids = Anatomy(core), np.arange(16).reshape(2, 8) % 4
    core.get_layer("stem").table.assign(np.eye(4, 48))
    net.blocks[0].branch.router.kernel.assign(9 * np.eye(48, 4))
    (found,) = routing.experts(net, Sample(ids, ids, 1), TEXT)
    assert [expert.tokens for expert in found.experts] == [[(token, 1)] for token in "abcd"]
    (even,) = health.profile(net, ids, ids).blocks
    assert (even.loads, even.largest_violation, even.dead_experts) == ([0.25] * 4, 0, 0)
    assert even.router_entropy < 0.01 and diagnosis.collapse([even]) is None
    (lopsided,) = health.profile(net, ids // 3, ids).blocks
    assert (lopsided.largest_violation, lopsided.dead_experts) == (2, 0.5)
    assert "2 of 4 experts together get 0%" in diagnosis.collapse([lopsided])


@pytest.mark.slow
def test_a_mixers_experts_resume_exactly_with_their_bias_and_are_shown(tmp_path):
    changes = TINY | MOE | {"model.name": "mixer", "model.block_args.balance": "bias"}
    changes |= {"train.checkpoint_every": 10, "probes.images": True, "probes.count": 1}
    api.train(None, changes, workdir=tmp_path / "whole")
    run = shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    for name in ("summary.json", "model.keras", "checkpoints/step_000000020.npz"):
        (run / name).unlink()
    api.train(workdir=run, resume=True)
    assert last_weights(run) == last_weights(tmp_path / "whole")
    assert metrics(run) == metrics(tmp_path / "whole") and metrics(run)[0]["auxiliary_loss"] > 0
    model = keras.saving.load_model(run / "model.keras")
    assert 0 < np.abs(model.non_trainable_weights[0]).max() < 0.0201  # One move a step, at most.
    trained = sum(weight.numpy().size for weight in model.trainable_weights)
    assert summary_of(run)["active_params"] < summary_of(run)["params"] == trained
    tags = events(run / "tensorboard" / "weights").Tags()
    assert (
        "experts/largest_violation/block_1" in tags["scalars"] and "expert_loads" in tags["images"]
    )
    experts = api.inspect(run)["experts"][0]["experts"]
    assert sum(expert["load"] for expert in experts) == pytest.approx(1)
    np.testing.assert_allclose(np.sum([expert["places"] for expert in experts], 0), 2)
    assert "What each expert receives" in (run / "inspect.html").read_text()


def test_the_command_names_a_bad_argument():
    with pytest.raises(InputError, match="top_k=5 is more than experts=4"):
        api.describe("mixer", MOE | {"model.block_args.top_k": 5})
