"""The part of planning that needs the data and the models. It runs in a worker process."""

from typing import Any

import numpy as np
import psutil

from ffn_lab import settings, startup
from ffn_lab.config import Config, RuntimeConfig
from ffn_lab.data import overview
from ffn_lab.errors import InputError
from ffn_lab.records import Record
from ffn_lab.spec import DataSpec
from ffn_lab.studies import budget, estimate
from ffn_lab.studies.definition import Budget
from ffn_lab.training import cluster, devices
from ffn_lab.workflows import prepare
from ffn_lab.workflows.session import Session

MAX_DEFAULT_JOBS = 8
_BYTES_A_JOB = 3 * 2**30


def machine(runtime: RuntimeConfig, jobs: int | None) -> Record:
    """How many trials run side by side, with how many threads, on how many GPUs."""
    gpus = len(devices.usable_gpus(runtime))
    cores = startup.usable_cores()
    if gpus:
        default = gpus // (runtime.replicas or 1)
    else:
        by_memory = psutil.virtual_memory().total // _BYTES_A_JOB
        default = min(cores // (runtime.threads or 1), by_memory, MAX_DEFAULT_JOBS)
    jobs = jobs or max(1, default)
    return {"jobs": jobs, "gpus": gpus, "threads": runtime.threads or max(1, cores // jobs)}


def plan_arms(
    configs: dict[str, Config],
    wanted: Budget | None,
    repeats: int,
    jobs: int | None,
    offline: bool,
) -> Record:
    """Each arm's final settings, its size and the time that a trial should take."""
    runtime = next(iter(configs.values())).runtime
    resources = machine(runtime, jobs)
    shared = {"runtime.threads": resources["threads"], "runtime.replicas": runtime.replicas or 1}
    configs = {name: settings.replace(config, shared) for name, config in configs.items()}
    session = Session(cluster.start(next(iter(configs.values())).runtime), offline)
    amount = None
    if wanted:
        if any(config.model.init_from for config in configs.values()):
            raise InputError("A model from --init_from cannot be resized. Use --budget=none.")
        for names in np.split(np.array(list(configs), object), repeats):
            arms = {
                name: (configs[name].model, session.dataset(configs[name])[0].spec)
                for name in names
                if not (configs[name].model.is_linear or configs[name].model.is_trees)
            }
            models, amount = budget.match(arms, *wanted) if arms else ({}, None)
            configs |= {n: configs[n].model_copy(update={"model": models[n]}) for n in models}
    speed = estimate.Speed.measure()
    planned: list[dict[str, Any]] = []
    seen: dict[str, tuple[list[str], tuple[str, ...], DataSpec]] = {}
    for name, config in configs.items():
        try:
            run = session.prepare(config)
        except InputError as error:
            raise InputError(f"In the arm {name}: {error}") from None
        data = run.data
        seen.setdefault(data.origin, (overview.lines(data), data.cautions, data.spec))
        first = next(iter(seen.values()))[2]
        if data.spec.metric != first.metric:
            raise InputError(f"The arm {name} has no {first.metric}, so it cannot be compared.")
        planned.append(
            {
                "config": run.config.model_dump(mode="json"),
                "dataset": run.data.spec.name,
                **(prepare.NO_SIZE if config.model.is_trees else run.cost.totals()),
                **speed.of(run),
            }
        )
    return resources | {
        "arms": planned,
        "overview": [line for lines, _, _ in seen.values() for line in lines],
        "cautions": [caution for _, cautions, _ in seen.values() for caution in cautions],
        "metric": first.metric,
        "target_std": first.target_std,
        "amount": amount if repeats == 1 else None,
        "device": session.cluster.devices.name,
    }
