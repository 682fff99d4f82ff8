"""A trial's identity changes exactly when its result can.

What a change does is found by loading the data, building the model and training it.
"""

import contextlib
import functools
import json
import shutil
import uuid
from dataclasses import replace

import keras
import numpy as np
import openpyxl
import pytest
import tensorflow as tf

from ffn_lab import layers
from ffn_lab.config import Config, RuntimeConfig, precedence, settings
from ffn_lab.data import repeats
from ffn_lab.data.rows import InMemory
from ffn_lab.errors import InputError
from ffn_lab.models import builder, params
from ffn_lab.plugins import traced_graph
from ffn_lab.runs import resolve, session, train
from ffn_lab.store.folders import RunFolder
from ffn_lab.store.spec import DataSpec
from ffn_lab.store.study import Trial
from ffn_lab.studies.plan import unchanged
from ffn_lab.studies.run.reuse import identity
from ffn_lab.system import source
from ffn_lab.training import batches, cluster, trainer
from tests import made_up
from tests.support import (
    everything,
    idx_folder,
    image_folder,
    metrics,
    stories,
    write_lines,
    write_table,
)

LINEAR = {"model.name": "linear", "data.dataset": "idx", "probes.enabled": False}
LINEAR |= {"train.optimizer": "adamw", "train.steps": 4, "train.batch_size": 8}
LINEAR |= {"train.evaluation": "search", "train.log_every": 2, "train.evaluate_every": 2}
DIGITS = {"data.dataset": "digits", "train.learning_rate": 1, "train.evaluate_every": 1}
SMALL = {"model.width": 8, "model.depth": 1, "model.zero_head": False, "model.zero_branch": False}
TABLE = LINEAR | {"data.dataset": "table.csv", "data.target": "y"}
DATED = TABLE | {"data.dataset": "dated.csv", "data.day_first": True, "data.year_first": False}
RESIDUAL = LINEAR | SMALL | {"model.name": "residual"}
MIXER = RESIDUAL | {"model.name": "mixer", "model.token_hidden": 3}
LLAMA = RESIDUAL | {"model.name": "llama", "model.context": 6, "model.heads": 2}
LLAMA |= {"data.dataset": "stories.jsonl", "model.tie_head": False, "model.kv_heads": None}
PLUGGED = RESIDUAL | {"model.block": "into_heads"}
EXPERTS = [{"layer": 0, "block": "moe", "args": {"expert": "ffn", "experts": 2}}]

# For each setting, a run that it acts on, and another value.
ACTING = [
    (LINEAR, {"seed": 1}),
    (LINEAR, {"data.dataset": "images", "data.train_examples": 20, "data.label_noise": 0.5}),
    (LINEAR, {"data.folds": 3, "data.permute_pixels": True, "data.classes": "c,b,a"}),
    (LINEAR, {"data.shift": 1, "data.flip": True, "data.erase": 0.9, "data.mixup": 0.5}),
    (LINEAR | {"data.flip": True}, {"data.augment": False}),
    (LINEAR | {"data.folds": 3}, {"data.fold": 1}),
    (LINEAR | {"data.dataset": "images"}, {"data.image_size": 4}),
    (LINEAR | {"data.dataset": "nested"}, {"data.outer_classes": True}),
    (TABLE, {"data.target": "shop", "data.task": "regression", "data.ignore": "size"}),
    (TABLE, {"data.categorical": "floors", "data.numeric": "id", "data.missing": "Bonn"}),
    (TABLE, {"data.not_missing": "NA", "data.case_sensitive": True, "data.header": False}),
    (TABLE, {"data.decimal": "comma", "data.group": "shop", "data.time": "size"}),
    (TABLE | {"data.missing": "Århus"}, {"data.encoding": "cp1252"}),
    (TABLE | {"data.dataset": "twice.csv"}, {"data.keep_repeats": True}),
    (TABLE | {"data.dataset": "book.xlsx", "data.sheet": "a"}, {"data.sheet": "b"}),
    (DATED, {"data.day_first": False, "data.year_first": True, "data.last_year": 1950}),
    (LLAMA, {"data.tokens": "bytes", "data.text_field": "other", "data.evaluation_bytes": 1000}),
    (LINEAR, {"model.hidden": 5, "model.zero_head": False}),
    (TABLE, {"model.embedding": 2}),
    (RESIDUAL, {"model.stem": "patches", "model.width": 4, "model.depth": 2, "model.bias": False}),
    (RESIDUAL, {"model.block": "swiglu", "model.block_args": {"hidden": 3}, "model.skip": False}),
    (RESIDUAL, {"model.edits": EXPERTS, "model.expansion": 1, "model.multiple_of": 5}),
    (RESIDUAL, {"model.norm": "rms", "model.norm_position": "post", "model.norm_epsilon": 0.5}),
    (RESIDUAL, {"model.residual": "halved"}),
    (RESIDUAL, {"model.dropout": 0.5, "model.stochastic_depth": 0.5, "model.layer_scale": 0.1}),
    (RESIDUAL, {"model.init": "he", "model.zero_branch": True, "model.parametrization": "mup"}),
    (RESIDUAL | {"model.parametrization": "mup"}, {"model.base_width": 8}),
    (RESIDUAL | {"model.depth": 2}, {"model.share_blocks": True}),
    (RESIDUAL | {"model.block": "swiglu", "model.edits": EXPERTS}, {"model.activation": "relu"}),
    (MIXER, {"model.patch": 1, "model.patch_count": 2, "model.patch_overlap": 2}),
    (MIXER, {"model.token_mixing": "pool", "model.token_hidden": 2, "model.wiring": "parallel"}),
    (LLAMA, {"model.positions": True, "model.rotary_base": 3, "model.rotary_stretch": 2}),
    (LLAMA, {"model.heads": 1, "model.kv_heads": 1, "model.head_size": 2, "model.qk_norm": True}),
    (LLAMA, {"model.attention_bias": "qkv", "model.attention_scale": 2, "model.context": 4}),
    (LLAMA, {"model.sliding_window": 2, "model.tie_head": True}),
    (LLAMA, {"model.embedding_deviation": 1, "model.embedding_norm": True, "model.logit_cap": 1}),
    (LLAMA | {"model.depth": 2}, {"model.embedding_shortcut": True, "model.value_residual": True}),
    (LLAMA, {"train.embedding_rate": 5, "train.head_rate": 5}),
    (LINEAR, {"model.init_from": "run"}),
    (PLUGGED | {"model.bias": False}, {"model.earlier_rules": ["keep_plugin_biases"]}),
    (LINEAR, {"train.optimizer": "sgd", "train.learning_rate": 0.1, "train.weight_decay": 9}),
    (LINEAR, {"train.adam_beta1": 0.1, "train.adam_beta2": 0.1, "train.adam_epsilon": 0.1}),
    (LINEAR, {"train.clip_norm": 1e-7, "train.warmup": 1, "train.label_smoothing": 0.5}),
    (LINEAR, {"train.schedule": "constant", "train.batch_size": 4, "train.accumulate": 2}),
    (LINEAR, {"train.steps": 6, "train.precision": "float16", "train.evaluation": "sample"}),
    (LINEAR, {"train.log_every": 1, "train.evaluate_every": 1}),
    (LINEAR | {"train.schedule": "wsd"}, {"train.cooldown": 1}),
    (
        LINEAR | {"train.steps": None, "train.min_steps": 4, "train.epochs": 0.01},
        {"train.epochs": 1, "train.min_steps": 5},
    ),
    (
        LINEAR | DIGITS | {"train.evaluation": "full", "train.steps": 30},
        {"train.select_by": "loss"},
    ),
    (LINEAR | {"model.hidden": 4}, {"train.only": "head"}),
    (LINEAR | {"model.hidden": 4, "model.dropout": 0.5}, {"runtime.replicas": 2}),
]
# These act only on a GPU, or on the tokenizer of a pretrained model.
NOT_SHOWN_HERE = {"runtime.tf32": False, "runtime.fused_attention": False, "model.pretrained": "x"}
NEVER_ACTING = {"model.name": "mlp", "data.data_dir": "elsewhere", "data.stream": True}
NEVER_ACTING |= {"probes.enabled": True, "probes.count": 1, "probes.examples": 4}
NEVER_ACTING |= {"probes.images": False, "probes.memory": True, "train.keep_checkpoints": 1}
NEVER_ACTING |= {"train.checkpoint_every": 1, "train.checkpoint_seconds": 0.001}
NEVER_ACTING |= {"runtime.device": "cpu", "runtime.threads": 1, "runtime.worker_timeout": 9}
DECIDE_A_REFUSAL = {"data.outer_classes", "data.header", "data.text_field"}
OTHER = {key: value for _, changes in ACTING for key, value in changes.items()}


class Halved(keras.layers.Layer):
    def read(self, stream):
        return stream

    def write(self, stream, output):
        return (stream + output) / 2


class IntoHeads(keras.layers.Layer):
    """The shape of its kernel misleads about its fan-in."""

    def __init__(self, hidden, **kwargs):
        super().__init__(**kwargs)

    def build(self, shape):
        self.up = keras.layers.EinsumDense("bi,iho->bho", (shape[-1], 2))
        self.down = keras.layers.Dense(shape[-1])

    def call(self, x):
        return self.down(keras.ops.sum(self.up(x), -1))


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """The working folder, with the data. Steps are traced and not compiled, which is quicker."""
    folder, random = tmp_path_factory.mktemp("identity"), np.random.default_rng(0)
    layers.register_block("into_heads")(IntoHeads)
    layers.register_residual("halved")(Halved)
    shutil.copytree(idx_folder(folder / "idx", count=60), folder / "moved")
    image_folder(folder / "images")
    for seed, name in enumerate(("old", "new")):
        image_folder(folder / "nested" / name, count=30, seed=seed)
    rows = [["id", "size", "floors", "shop", "town", "y"]]
    for n in range(100):
        town = "BONN" if n == 7 else ["Bonn", "Århus", "NA"][n % 3]
        rows.append([n, f"{random.uniform(1, 9):.3f}", n % 4, f"shop {n % 20}", town, n % 5 // 3])
    write_table(folder / "table.csv", rows)
    write_table(folder / "twice.csv", [row[1:] for row in rows + rows[1:30]])
    dates = [["-".join(f"{k:02}" for k in random.integers(1, 13, 3)), n % 2] for n in range(60)]
    write_table(folder / "dated.csv", [["day", "y"], *dates])
    book = openpyxl.Workbook()
    for name, count in (("a", 60), ("b", 80)):
        sheet = book.create_sheet(name)
        for row in rows[:count]:
            sheet.append(row[1:])
    book.save(folder / "book.xlsx")
    write_lines(folder / "stories.jsonl", stories(600))
    with contextlib.chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer, "_compiled", functools.partial(tf.function, autograph=False))
        train.train(
            config_of(LINEAR | {"train.evaluation": "full"}),
            RunFolder(folder / "run"),
            resume=False,
            profile=False,
        )
        yield folder


def config_of(given):
    return precedence.resolve(settings.flatten(given))


@functools.cache
def session_on(replicas):
    return session.Session(cluster.start(RuntimeConfig(replicas=replicas)))


def identity_of(arm):
    config = arm.config
    rate, decay = config.train.learning_rate, config.train.weight_decay
    return identity(Trial("a", arm, config.seed, rate, decay, "seed", None))


class Seen:
    """What a run is fed, what its model computes and what it scores, each when it is asked for."""

    def __init__(self, given):
        config = config_of(given)
        self.session = session_on(config.runtime.replicas or 1)
        self.data, name = self.session.dataset(config)
        self.config = resolve.with_data(config, self.data, name, "float32")
        plan = made_up.plan({"a": {}})
        plan = plan.model_copy(
            update={"arms": [plan.arms[0].model_copy(update={"config": self.config})]}
        )
        self.identity = identity_of(unchanged.recorded(plan, self.session, ()).arms[0])

    @functools.cached_property
    def fed(self):
        data, steps = self.data, [range(self.config.train.steps)]
        batch, rates = next(
            batches.training_batches(data.train, self.config, self.session.cluster, steps)
        )
        arrays = batch.inputs, batch.labels, batch.draws, rates, everything(data.test)
        return data.spec.classes, [(array.shape, array.tobytes()) for array in arrays]

    @functools.cached_property
    def outputs(self):
        spec = self.data.spec
        core = builder.build(self.config.model, spec, 0).core
        x = np.random.default_rng(0).uniform(0, 3, (8, *spec.input_shape))
        y = core(x.astype(core.inputs[0].dtype), training=True)
        return np.asarray(y).tobytes(), core.count_params()

    @functools.cached_property
    def scores(self):
        folder = RunFolder.new(uuid.uuid4().hex, "")
        summary = train.prepare(self.session, self.config).execute(folder, resume=False)
        return summary.train, summary.validation, summary.test, metrics(folder.path)


def seen_of(given):
    """None if it is refused."""
    return _seen(json.dumps(given))


@functools.cache
def _seen(text):
    with contextlib.suppress(InputError):
        return Seen(json.loads(text))


def test_every_setting_is_tried():
    every = {*settings.as_settings(Config()), "model.block_args", settings.EARLIER_RULES}
    assert {*OTHER, *NOT_SHOWN_HERE, *NEVER_ACTING} == every


@pytest.mark.slow
@pytest.mark.parametrize(("given", "changes"), ACTING, ids=[next(iter(c)) for _, c in ACTING])
def test_a_setting_that_changes_the_result_changes_the_identity(place, given, changes):
    before = seen_of(given)
    for key, value in changes.items():
        after = seen_of(given | {key: value})
        if None in (before, after):  # Without it, or with it, the data is refused.
            assert before is not after and key in DECIDE_A_REFUSAL, key
            continue
        stages = ("outputs", "fed", "scores") if key.startswith("model.") else ("fed", "scores")
        assert any(getattr(before, stage) != getattr(after, stage) for stage in stages), key
        assert before.identity != after.identity, key


@pytest.mark.slow
def test_the_others_change_neither(place, monkeypatch):
    monkeypatch.setattr(trainer.Trainer, "step_memory_mb", lambda *_: 1.0)  # It needs XLA.
    same = NEVER_ACTING | {"model.hidden": [], "data.dataset": "moved", "train.epochs": 9}
    before, after = seen_of(LINEAR), Seen(settings.as_settings(config_of(LINEAR)) | same)
    assert (before.identity, before.scores) == (after.identity, after.scores)
    for key, value in NOT_SHOWN_HERE.items():
        assert Seen(LLAMA | {key: value}).identity != seen_of(LLAMA).identity


@pytest.mark.parametrize(
    "given",
    [
        LINEAR | {"model.hidden": 4, "model.parametrization": "mup"},
        RESIDUAL | {"model.block": "swiglu", "model.edits": EXPERTS},
        RESIDUAL | {"model.block": "moe", "model.edits": [{"layer": 0, "args": {"expert": "ffn"}}]},
        MIXER | {"model.block": "none", "model.token_mixing": "gating"},
        LLAMA | {"model.tie_head": True, "model.positions": True},
    ],
    ids=range(5),
)
def test_settings_that_leave_a_models_identity_alone_leave_its_graph_and_weights_alone(given):
    spec = DataSpec(name="toy", input_shape=(6, 8, 1), classes=("a", "b"))
    if given["model.name"] == "llama":
        spec = spec.model_copy(update={"input_shape": (6,), "tokens": "bytes"})
    arm = changed = made_up.plan({"a": {}}).arms[0].model_copy(update={"config": config_of(given)})
    for key in OTHER:
        with contextlib.suppress(InputError):  # It does not go with this model.
            other = changed.with_settings(settings.flatten({key: OTHER[key]}))
            if key.startswith("model.") and identity_of(other) == identity_of(arm):
                changed = other

    def computed(model):
        built = builder.build(model, spec, 0)
        roles = [(info.role, info.growth) for info in params.of(*built)]
        weights = [weight.tobytes() for weight in built.core.get_weights()]
        return traced_graph.digest(built.core, (2, *spec.input_shape)), roles, weights

    assert changed.config.model != arm.config.model
    assert computed(changed.config.model) == computed(arm.config.model)


@pytest.fixture
def edited(tmp_path, monkeypatch):
    """Whether a line at the end of one of the package's files changes every trial's identity."""
    before, skipped = source.of_training(), shutil.ignore_patterns("__pycache__")
    monkeypatch.setattr(
        source, "PACKAGE", shutil.copytree(source.PACKAGE, tmp_path / "lab", ignore=skipped)
    )

    def changes(name, line='HELP = "In other words."'):
        text = (source.PACKAGE / name).read_text() if (source.PACKAGE / name).exists() else ""
        (source.PACKAGE / name).write_text(f"{text}\n{line}\n")
        digest = source.of_training.__wrapped__()
        (source.PACKAGE / name).write_text(text)
        return digest != before

    return changes


def test_help_texts_reports_readers_and_comments_change_no_identity(edited):
    for name in ("api/options.py", "api/studies.py", "cli/flags.py", "report/study_text.py"):
        assert not edited(name)
    for name in ("tables/delimited.py", "text/readers.py", "images/idx.py", "arrays.py"):
        assert not edited(f"data/{name}")
    assert not edited("layers/residual.py", '# A comment.\n"""And a docstring."""')


def test_any_other_code_and_the_libraries_do(edited, monkeypatch):
    for name in (
        "layers/residual.py",
        "config/model.py",
        "data/images/augment.py",
        "data/text/windows.py",
    ):
        assert edited(name)
    versions = source.library_versions()
    with monkeypatch.context() as patch:
        patch.setattr(source, "library_versions", lambda: versions | {"keras": "9.0"})
        assert edited("api/options.py")
    assert edited("a_new_file.py")


@pytest.mark.parametrize("given", [LINEAR, TABLE, LLAMA], ids=["images", "table", "text"])
def test_a_reader_that_gives_anything_else_changes_the_datas_hash(place, given):
    data = seen_of(given).data
    inputs = everything(data.test).copy()
    inputs.flat[-1] += 1
    test = replace(data.test, rows=InMemory(inputs), index=np.arange(len(inputs)))
    test = replace(test, hashes=repeats.hashes(inputs)) if given is LINEAR else test
    changes = [{"test": test}, {"spec": data.spec.model_copy(update={"std": (9.0,)})}, {"epoch": 1}]
    digests = {replace(data, **change).digest for change in [{}, *changes]}
    assert data.digest in digests and len(digests) == 4
