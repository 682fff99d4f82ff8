"""Holds all trials of a study to the code, data, weights and plug-ins that its plan records."""

import hashlib
from pathlib import Path

import keras

from ffn_lab.config import Config, settings
from ffn_lab.config.given import ON_THE_HUB, Plugins
from ffn_lab.errors import InputError
from ffn_lab.models import builder
from ffn_lab.plugins import fingerprints
from ffn_lab.pretrained import architectures
from ffn_lab.runs import train
from ffn_lab.runs.session import Session
from ffn_lab.store.spec import CHANGED_DATA
from ffn_lab.store.study import ArmPlan, Computation, Plan
from ffn_lab.system import hub, source

_OF_A_RUN = ("model.keras", "checkpoints/*.npz", "data.json")
_OF_A_CHECKPOINT = ("**/*.safetensors", "*.json")


def recorded(plan: Plan, session: Session, files: Plugins, *, with_graphs: bool = True) -> Plan:
    """With all that decides each arm's results beside its settings."""
    arms, bases, graphs = [], dict[str, keras.Model](), dict[str, Computation | None]()
    for arm in plan.arms:
        config, data = arm.config, session.dataset(arm.config)[0]
        folds = range(1, config.data.folds or 1)
        later = (settings.replace(config, {"data.fold": fold}) for fold in folds)
        key = repr((config.model, config.train.precision, data.spec))
        if with_graphs and key not in graphs:
            graphs[key] = fingerprints.computation(config, data.spec, files, bases)
        used = fingerprints.files_used(config.model, files)
        facts = {
            "config": config.model_copy(update={"plugins": used}),
            "data_digest": data.digest,
            "data_fingerprint": data.spec.fingerprint,
            "later_folds": [session.dataset(of_fold)[0].digest for of_fold in later],
            "origin_digest": origin(config),
            "code_digest": source.of_training(),
            "computation": graphs.get(key),
        }
        arms.append(arm.model_copy(update=facts))
    return plan.model_copy(update={"arms": arms})


def renewed(plan: Plan, session: Session, files: Plugins) -> Plan:
    """A stored plan, for the code that runs now. A change to anything else is refused."""
    if all(arm.code_digest == source.of_training() for arm in plan.arms):
        for arm in plan.arms:
            check_inputs(arm, session)
            check_plugins(arm, session, files)
        return plan
    with hub.one_commit_each():
        arms = [_for_other_code(arm, session) for arm in plan.arms]
    new = recorded(plan.model_copy(update={"arms": arms}), session, files)
    for before, now in zip(plan.arms, new.arms, strict=True):
        if fingerprints.edited(before.config) and before.computation != now.computation:
            raise _other_plugin(before)
    return new


def check_inputs(arm: ArmPlan, session: Session, fold: int = 0) -> None:
    """Its data may have moved, and a worker that starts late reads the lab's code again."""
    if arm.code_digest != source.of_training():
        raise InputError(
            "The lab's code or a library has changed while the study was running. Undo that, or "
            "resume the study to train all of it with the new code."
        )
    if arm.origin_digest != origin(arm.config):
        raise InputError(
            f"The weights in {arm.config.model.init_from} are not those that the study began with. "
            "Restore them, or start a new study."
        )
    config = settings.replace(arm.config, {"data.fold": fold}) if fold else arm.config
    if session.dataset(config)[0].digest != [arm.data_digest, *arm.later_folds][fold]:
        raise _other_data(arm)


def check_plugins(arm: ArmPlan, session: Session, files: Plugins) -> None:
    spec = session.dataset(arm.config)[0].spec
    if not fingerprints.still_computes(arm.computation, arm.config, spec, files):
        raise _other_plugin(arm)


def origin(config: Config) -> str:
    """A hash of the weights that `model.init_from` names. A name on the Hub has its commit."""
    if not (name := config.model.init_from):
        return ""
    patterns = _OF_A_RUN if architectures.is_run(name) else _OF_A_CHECKPOINT
    paths = sorted(path for pattern in patterns for path in Path(name).glob(pattern))
    digest = hashlib.sha256(b"" if paths else name.encode())
    for path in paths:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:24]


def _for_other_code(arm: ArmPlan, session: Session) -> ArmPlan:
    """Other code makes other hashes. None of its trials will be kept, so a rough check will do."""
    named = settings.as_settings(arm.config)
    commits = {
        key: hub.pinned(name, "tokenizer.json" if key == "data.tokens" else "config.json")
        for key in ON_THE_HUB
        if isinstance(name := named[key], str)
    }
    run = train.prepare(session, settings.replace(arm.config, {**commits}))
    if arm.data_fingerprint not in ("", run.data.spec.fingerprint):
        raise _other_data(arm)
    return arm.model_copy(update={"config": run.config, **dict(run.size())})


def _other_data(arm: ArmPlan) -> InputError:
    return InputError(
        f"{arm.config.data.dataset} is not the data that the study began with: {CHANGED_DATA} "
        "Restore it, point --dataset at a copy of the original, or start a new study."
    )


def _other_plugin(arm: ArmPlan) -> InputError:
    return InputError(
        f"In the arm {arm.name}, the {builder.plugins_named(arm.config.model)} no longer computes "
        "what it did when the study began. Restore the plug-ins and any module, file or "
        "environment variable that they read, or start a new study, which will reuse the trials "
        "that still apply."
    )
