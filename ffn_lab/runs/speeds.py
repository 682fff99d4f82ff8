"""Times the training steps of several models under the same conditions."""

import math
import time
from collections.abc import Callable, Mapping

import numpy as np

from ffn_lab.runs.network import Network
from ffn_lab.store.study import Speeds
from ffn_lab.training import batches

_ROUNDS, _SECONDS_A_TURN = 15, 0.2


def of(runs: Mapping[str, Network]) -> Speeds:
    """Each is a run of one. They take turns, so that other load slows all of them alike."""
    return in_turns({name: _timed_call(run) for name, run in runs.items()})


def in_turns(calls: Mapping[str, Callable[[], float]]) -> Speeds:
    """Each call's median share of its round, at the pace of the median round."""
    seconds = np.array([[call() for call in calls.values()] for _ in range(1 + _ROUNDS)])[1:]
    totals = seconds.sum(1, keepdims=True)
    usual = np.median(seconds / totals, 0) * np.median(totals)
    return Speeds(
        step_seconds=dict(zip(calls, usual.tolist(), strict=True)),
        rounds=dict(zip(calls, seconds.T.tolist(), strict=True)),
    )


def _timed_call(run: Network) -> Callable[[], float]:
    """It gives the seconds of one step. Short steps are timed several at once, as they train."""
    _, trainer = run.at_first_weights()

    def timer(steps: int) -> Callable[[], float]:
        feed = batches.training_batches(run.data.train, run.config, trainer.cluster, [range(steps)])
        batch, rates = next(feed)

        def call() -> float:
            started = time.perf_counter()
            trainer.train(batch, rates, run.config.train.weight_decay)  # It waits for the device.
            return (time.perf_counter() - started) / steps

        return call

    most = min(trainer.steps_a_call, run.config.train.steps or 1)
    return timer(min(most, math.ceil(_SECONDS_A_TURN / timer(1)())))
