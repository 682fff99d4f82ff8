"""A trial in a group is the trial that it would have been alone."""

import shutil
import signal
import time
from dataclasses import replace

import keras
import numpy as np
import pytest
import tensorflow as tf

from ffn_lab.backend import pfor_private
from ffn_lab.backend.attention import plain_attention
from ffn_lab.backend.pfor_private import NotVectorizableError
from ffn_lab.config import RuntimeConfig, precedence
from ffn_lab.errors import InterruptError
from ffn_lab.models import builder
from ffn_lab.plugins import loading
from ffn_lab.runs import finishing, groups, train
from ffn_lab.runs import session as sessions
from ffn_lab.store.folders import RunFolder
from ffn_lab.system.names import REGISTERED
from ffn_lab.training import batches, checkpoints, cluster, fused_attention
from ffn_lab.training.trainer import Trainer
from tests.support import ROOT, TINY, metrics, verses

# The clipping binds and Muon normalises, so a norm over the whole group would show.
RUN = TINY | {"train.optimizer": "muon", "train.clip_norm": 0.1, "train.evaluation": "sample"}
RUN |= {"train.steps": 30, "train.log_every": 7, "train.checkpoint_every": 10, "data.shift": 1}
RUN |= {"probes.enabled": False}
TRIALS = [
    {"seed": 0, "train.learning_rate": 0.01, "train.weight_decay": 0.0},
    {"seed": 0, "train.learning_rate": 0.003, "train.weight_decay": 1.0, "probes.enabled": True},
    {"seed": 1, "train.learning_rate": 0.02, "train.evaluation": "search"},
]


def prepared(shared, trials=({},)):
    session = sessions.Session(cluster.start(RuntimeConfig(device="cpu", replicas=1)))
    return [train.prepare(session, precedence.resolve(shared | trial)) for trial in trials]


def trained(root, trials=TRIALS, size=4):
    folders = [RunFolder(root / str(number)) for number in range(len(trials))]
    groups.execute(prepared(RUN, trials), folders, size)
    return folders


def assert_same(folder, other):
    found, expected = metrics(folder.path), metrics(other.path)
    assert len(found) == len(expected) > 0
    for line, same in zip(found, expected, strict=True):
        assert line == pytest.approx(same, abs=1e-4)
    for split, parts in other.parts().items():
        np.testing.assert_allclose(folder.parts()[split].loss, parts.loss, atol=1e-4)
    assert folder.summary().best_step == other.summary().best_step
    assert folder.config() == other.config() and folder.model.exists() == other.model.exists()
    if other.model.exists():
        models = (keras.saving.load_model(each.model).get_weights() for each in (folder, other))
        for weights, same in zip(*models, strict=True):
            np.testing.assert_allclose(weights, same, atol=1e-4)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("alone"), size=1)


def test_a_trial_in_a_group_equals_the_trial_alone_and_has_its_share_of_the_time(alone, tmp_path):
    trained(tmp_path / "compiling")
    started = time.monotonic()
    together = trained(tmp_path)
    seconds = time.monotonic() - started
    for folder, single in zip(together, alone, strict=True):
        assert_same(folder, single)
        assert (folder.summary().together, single.summary().together) == (4, 1)
        assert len(folder.probes()) == len(single.probes())
    assert len({folder.summary().validation.loss for folder in together}) == 3
    assert sum(folder.summary().seconds for folder in together) < seconds
    assert [bool(folder.summary().test) for folder in together] == [True, True, False]


def test_a_trial_that_diverges_disturbs_no_other(alone, tmp_path):
    *others, wild = trained(tmp_path, [*TRIALS, {"seed": 1, "train.learning_rate": 1e30}])
    assert wild.summary().status == "diverged" and "not finite" in wild.summary().message
    for folder, single in zip(others, alone, strict=True):
        assert_same(folder, single)


@pytest.mark.parametrize("death", [KeyboardInterrupt, InterruptError])
def test_a_group_that_is_killed_resumes_each_trial_from_its_own_checkpoint(alone, tmp_path, death):
    real, taken = Trainer.train, []

    def dying(self, batch, rates, *arguments):
        taken.extend(rates)
        if len(taken) > 24 and death is KeyboardInterrupt:
            raise KeyboardInterrupt  # Nothing is saved, as after a SIGKILL.
        if len(taken) > 24:
            signal.raise_signal(signal.SIGTERM)
        return real(self, batch, rates, *arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(death):
        patch.setattr(Trainer, "train", dying)
        trained(tmp_path)
    # It died between the checkpoints of two trials, and a new one has joined them.
    checkpoints.paths(tmp_path / "1" / "checkpoints")[-1].unlink()
    shutil.rmtree(tmp_path / "2")
    steps = [checkpoints.newest(tmp_path / n / "checkpoints").position.step for n in "01"]
    assert 30 > steps[0] > steps[1] > 0
    for folder, single in zip(trained(tmp_path), alone, strict=True):
        assert_same(folder, single)


def test_a_steps_memory_is_that_of_one_trial():
    (run,) = prepared(RUN | {"probes.enabled": True, "probes.memory": True})
    single, of_group = (finishing.step_memory(run.trainer(n), run.config, run.data) for n in (1, 4))
    assert of_group == pytest.approx(single, rel=0.3) and single > 0


def test_an_index_past_the_end_stays_out_of_the_next_trials_gradient():
    def counts(ids):
        return tf.math.unsorted_segment_sum(tf.ones(2), ids, 3)

    of_group = tf.function(lambda ids: pfor_private.vectorized(counts, ids), jit_compile=True)
    assert of_group(tf.constant([[0, 4], [2, 2]])).numpy().tolist() == [[1, 0, 0], [0, 0, 2]]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: tf.random.shuffle(x), "random numbers without a seed"),
        (
            lambda x: tf.nn.conv2d(x[None, None, :, None], x[:1, None, None, None], 1, "SAME"),
            "Conv",
        ),
        (lambda x: tf.unique(x).idx, "Unique"),
        (lambda x: tf.cond(x[0] > 0, lambda: x, lambda: -x), "If"),
    ],
)
def test_vectorising_loops_over_nothing_but_seeded_draws(function, cause):
    with pytest.raises(NotVectorizableError, match=cause):
        tf.function(lambda x: pfor_private.vectorized(function, x))(tf.ones((2, 3)))


def test_fused_attention_gets_all_trials_in_one_batch():
    def gradients(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = fused_attention.cudnn_attention(x, x, x, True)
        return tape.gradient(y, x)

    def program(function, *shape):
        compiled = tf.function(function, jit_compile=True, autograph=False)
        lines = compiled.experimental_get_compiler_ir(tf.ones(shape, tf.bfloat16))("hlo").split(
            "\n"
        )
        calls = [line for line in lines if "custom-call(" in line and "fmha" in line]
        return [
            (call.split(" = ")[1].split("custom-call(")[0], call.split("backend_config")[1:])
            for call in calls
        ]

    def of_group(x):
        return pfor_private.vectorized(gradients, x, fold=fused_attention.for_trials)

    expected = program(gradients, 15, 2, 16, 8)
    assert program(of_group, 5, 3, 2, 16, 8) == expected and len(expected) == 2


@pytest.mark.slow
def test_fused_attention_is_checked_at_the_groups_batch_and_then_used(tmp_path, monkeypatch):
    batches_seen = []

    def kernel(queries, *others):
        batches_seen.append(queries.shape[0])
        return plain_attention(queries, *others)

    monkeypatch.setattr(fused_attention, "cudnn_attention", kernel)
    text = {"model.name": "llama", "model.context": 8, "data.dataset": str(verses(tmp_path))}
    (run,) = prepared(TINY | text | {"train.precision": "bfloat16", "train.optimizer": "adamw"})
    machine = run.session.cluster
    card = replace(machine, devices=replace(machine.devices, has_bfloat16=True))
    built = builder.computing_in("bfloat16", run.model().built, run.config.model, run.data.spec, 0)
    trainer = Trainer(run.config, run.data.spec, card, built, trials=3)
    log = trainer.train(*sessions.first_batch(trainer, run.config, run.data))
    assert trainer.step.fused_attention.is_used and batches_seen == [3 * 32, 32]
    np.testing.assert_allclose(log.loss, np.log(len(run.data.spec.classes)), rtol=1e-4)


class Branching(keras.layers.Layer):
    def __init__(self, hidden):
        super().__init__()

    def build(self, shape):
        self.dense = keras.layers.Dense(shape[-1])
        self.dense.build(shape)

    def call(self, x, training=False):
        return self.dense(tf.cond(tf.reduce_sum(x) > 0, lambda: x, lambda: -x) if training else x)


@pytest.mark.parametrize("draw", [tf.random.stateless_uniform, tf.random.stateless_normal])
def test_each_trial_draws_the_numbers_that_it_would_alone(draw):
    alone = tf.function(lambda seed: draw([2, 3], seed), jit_compile=True)
    of_group = tf.function(
        lambda seeds: pfor_private.vectorized(lambda seed: draw([2, 3], seed), seeds),
        jit_compile=True,
    )
    seeds = tf.constant([[0, 1], [5, 1], [0, 2]])
    np.testing.assert_array_equal(of_group(seeds), [*map(alone, seeds)])


def test_a_plug_in_whose_first_group_cannot_be_compiled_trains_singly(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setitem(REGISTERED["block"], "branching", Branching)
    runs = prepared(
        TINY | {"model.block": "branching", "probes.enabled": False},
        [{"seed": seed} for seed in range(2)],
    )
    groups.execute(runs, folders := [RunFolder(tmp_path / name) for name in "ab"], 2)
    assert "branching train one at a time, because its operation" in capsys.readouterr().err
    assert [folder.summary().together for folder in folders] == [1, 1]


def test_a_group_that_does_not_fit_is_halved_and_says_so(alone, tmp_path, monkeypatch, capsys):
    real = sessions.compile_trainer

    def short_of_memory(*arguments):
        if arguments[-1] > 4:
            raise sessions.GroupError("8 do not fit in memory", is_too_large=True)
        return real(*arguments)

    monkeypatch.setattr(sessions, "compile_trainer", short_of_memory)
    folders = trained(tmp_path, TRIALS[2:] * 7, size=8)
    assert "in groups of 4, because 8 do not fit" in capsys.readouterr().err
    assert_same(folders[-1], alone[2])


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"model.name": "llama", "model.block": "star"},
        {"model.name": "llama", "train.precision": "float16", "train.accumulate": 2},
        {"model.name": "transformer"},
        {"model.name": "mixer", "train.batch_size": 128, "data.mixup": 0.2, "data.erase": 0.5},
        {"model.name": "plain"},
        {"model.name": "mlp"},
        {"model.name": "linear"},
        {"model.name": "mixer", "model.dropout": 0.3, "model.stochastic_depth": 0.5},
        {"model.name": "llama", "model.block": "moe", "train.accumulate": 2},
        {"model.name": "llama", "model.block": "moe", "model.block_args.balance": "bias"},
    ],
    ids=lambda changes: " ".join(map(str, changes.values())),
)
def test_the_presets_dropout_experts_and_a_plug_in_group(changes, tmp_path):
    loading.load([ROOT / "examples" / "star_block.py"])
    shared = TINY | changes
    if changes["model.name"] in ("llama", "transformer"):
        shared |= {"data.dataset": str(verses(tmp_path)), "model.context": 8, "model.heads": 2}
    runs = prepared(shared, [{"seed": 0}, {"seed": 1, "train.learning_rate": 0.001}])

    def losses(runs):
        first, configs = runs[0], [run.config for run in runs]
        trainer = first.trainer(len(runs))
        trainer.state.reset(*(first.model().first_weights(config.seed) for config in configs))
        feed = batches.group_batches(
            first.data.train, configs, len(runs), trainer.cluster, [range(10)]
        )
        log = trainer.train(*next(feed))
        rows = trainer.rows_by_trial(first.data.validation)
        return [*log.of(len(runs) - 1).loss, rows[-1, 0].sum() / rows[-1, 2].sum()]

    tolerance = 2e-3 if "train.precision" in changes else 1e-4
    np.testing.assert_allclose(losses(runs), losses(runs[1:]), atol=tolerance)
