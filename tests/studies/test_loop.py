"""The study's loop and its choice of trials, on made-up scores."""

import contextlib
import os
import signal
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ffn_lab.errors import InputError, InterruptError, RunError
from ffn_lab.records.study import Machine
from ffn_lab.studies import commands, loop, results
from ffn_lab.studies.executors import local, worker
from ffn_lab.studies.trials import next_trials
from tests import made_up
from tests.made_up import FakeExecutor

ARMS, BEST = {"a": {}, "b": {"model.depth": 3}}, {"a": 0.8, "b": 0.9}


def test_a_study_goes_through_a_failed_trial_a_dead_worker_and_an_interrupt(tmp_path, capsys):
    folder = made_up.study(tmp_path / "my study", ARMS)
    mishaps = {
        "01/seed_0": InputError("The block fails."),
        "02/seed_0": RunError("The worker process ended."),
        "02/seed_2": KeyboardInterrupt(),
    }
    first = FakeExecutor(BEST, mishaps)
    with pytest.raises(InterruptError, match=r"--resume --workdir='.*my study'") as stop:
        loop.run(folder.plan(), folder, first)
    assert stop.value.exit_status == 130 and first.is_closed
    assert "a, seed_0 failed: The block fails." in capsys.readouterr().err

    second = FakeExecutor(BEST)
    loop.run(folder.plan(), folder, second)
    gathered = results.gather(folder)
    assert gathered.status == "incomplete" and gathered.differences[0].verdict == "none"
    assert [arm.trials[0].message for arm in gathered.arms] == [str(e) for e in mishaps.values()][
        :2
    ]

    third = FakeExecutor(BEST)
    commands.reopen_failures(folder.plan(), folder)
    loop.run(folder.plan(), folder, third)
    runs = Counter(first.started + second.started + third.started)
    assert {name for name, count in runs.items() if count > 1} == set(mishaps)
    calm = made_up.study(tmp_path / "calm", ARMS)
    loop.run(calm.plan(), calm, FakeExecutor(BEST))
    assert results.gather(folder).arms == results.gather(calm).arms
    assert results.gather(folder).differences[0].verdict == "better"


@given(st.randoms(use_true_random=False), st.sampled_from([None, 2]))
def test_the_trials_do_not_depend_on_the_order_in_which_they_end(random, folds):
    plan, outcomes = made_up.plan(ARMS, seeds=2, folds=folds), {}
    while waiting := next_trials(plan, outcomes):
        trial = random.choice(waiting)
        assert trial.is_search or trial.learning_rate == 0.01
        outcomes[trial.name] = made_up.summary(made_up.accuracy_of(trial, BEST[trial.arm.name]))
    searched = [f"tune_lr{rate}" for rate in (0.001, 0.003, 0.01, 0.03)]
    seeds = [f"fold_{n % 2}_seed_{n}" for n in range(4)] if folds else ["seed_0", "seed_1"]
    assert set(outcomes) == {f"{arm}/{name}" for arm in ("01", "02") for name in searched + seeds}


def test_each_job_gets_its_own_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert [local.gpus_for(job, 4, 2) for job in range(3)] == ["4,5", "6,7", "4,5"]
    assert local.gpus_for(0, 0, 1) is None


def test_an_arm_stays_with_its_process_and_a_dead_one_is_replaced(tmp_path, monkeypatch):
    """Real processes on two GPUs. Their trials only say where they ran."""

    def where(launch, config, folder):
        if config.train.learning_rate == 0.003:
            os.kill(os.getpid(), signal.SIGKILL)
        return os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"]

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(worker, "run_trial", where)
    monkeypatch.setattr(worker, "survey", lambda *_: Machine(jobs=2, threads=1, gpus=2))
    plan = made_up.plan(ARMS)
    a1, dying, a2, b1, _, b2 = ((trial, tmp_path) for trial in next_trials(plan, {}))
    with contextlib.closing(local.LocalExecutor(worker.Launch((), True))) as executor:
        executor.survey(plan.arms[0].config.runtime, None)
        futures = [executor.start([job])[1] for job in (a1, b1)]
        of_a, of_b = (future.result() for future in futures)
        assert (of_a[1], of_b[1]) == ("0", "1")
        assert [executor.start([job])[1].result() for job in (b2, a2)] == [of_b, of_a]
        with pytest.raises(RunError, match="ended with status -9"):
            executor.start([dying])[1].result()
        pid, gpus = executor.start([a2])[1].result()
        assert pid != of_a[0] and gpus == "0"
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)
