import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from envs import pool_helpers
from envs.pool_helpers import (
    DIE,
    FORBIDDEN,
    HANG,
    NAN_OBS,
    NAN_REWARD,
    RAISE,
    SPEC,
    USER_ERROR,
    WAIT,
    WIN,
    create_pooled_env,
    step_with_actions,
)

from commarl.envs.pool import env as pool_env
from commarl.envs.pool import worker
from commarl.envs.pool.serial import EnvFactory
from commarl.errors import UserError
from commarl.runners.finite import check_environment


@pytest.fixture(autouse=True, scope="module")
def shutdown_workers_after_module():
    yield
    worker.shutdown_workers()


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(pool_env, "count_usable_cores", lambda: 2)


def get_worker_pids(env):
    return [process_info["pid"] for _, process_info in sorted(env.call("get_process_info").items())]


def test_episodes_depend_on_their_seed_alone():
    env = create_pooled_env([1, 2, 3])
    first = env.view.obs.copy()
    env.reset(np.array([False, False, True]))

    assert len({row.tobytes() for row in [*first, env.view.obs[2]]}) == 4
    assert np.array_equal(env.view.obs[:2], first[:2])
    env.close()
    assert np.array_equal(create_pooled_env([3]).view.obs[0], first[2])


def test_finished_episode_is_frozen_and_episode_limit_truncates():
    env = create_pooled_env([1, 2])
    step_with_actions(env, WIN, WAIT)
    final = env.view.obs[0].copy()
    for _ in range(SPEC.episode_limit - 1):
        step_with_actions(env, FORBIDDEN, WAIT)

    assert np.array_equal(env.view.obs[0], final)
    assert env.view.state.tolist() == [[1], [4]]
    assert (env.terminated.tolist(), env.truncated.tolist()) == ([True, False], [False, True])
    assert (env.reward.tolist(), env.info["battle_won"].tolist()) == ([0, 1], [1, 0])
    assert all(map(np.array_equal, env.expand(env.frame), env.view))
    env.reset(np.array([True, True]))
    with pytest.raises(ValueError, match="not available"):
        step_with_actions(env, FORBIDDEN, WAIT)


def test_workers_start_lazily_are_shared_and_reused_and_do_not_import_torch():
    worker.shutdown_workers()
    pool_env.PooledEnv(SPEC, EnvFactory(pool_helpers.FaultyEnv), np.arange(4, dtype=np.uint64))
    assert not worker._running_workers

    env = create_pooled_env([1, 2, 3, 4])
    before = get_worker_pids(env)
    assert len(set(before)) == 2
    assert not env.call("get_process_info")[0]["torch"]
    env.close()
    assert set(get_worker_pids(create_pooled_env([5, 6]))) == set(before)


def test_workers_ignore_signals_sent_to_the_whole_job():
    env = create_pooled_env([1])
    (pid,) = get_worker_pids(env)
    assert os.getpgid(pid) != os.getpgrp()
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        os.kill(pid, signal_number)
    step_with_actions(env, WIN)
    assert env.terminated[0]


@pytest.mark.parametrize("fault", [RAISE, DIE, HANG])
def test_pitfall_21_worker_failure_discards_only_its_own_episodes(fault, monkeypatch, caplog):
    env = create_pooled_env([1, 2, 3])
    before, initial_obs = get_worker_pids(env), env.view.obs.copy()
    if fault == HANG:
        monkeypatch.setattr(env._workers[0], "factory", EnvFactory(pool_helpers.FaultyEnv, timeout=0.01))
    step_with_actions(env, fault, WAIT, WAIT)

    assert env.discarded.tolist() == env.truncated.tolist() == [True, False, True]
    assert env.reward.tolist() == [0, 1, 0]
    assert not env.terminated.any()
    assert np.array_equal(env.view.obs[::2], initial_obs[::2])
    assert {RAISE: "error from the environment", DIE: "Killed", HANG: "timed out"}[fault] in caplog.text
    with pytest.raises(ProcessLookupError):
        os.kill(before[0], 0)

    env.reset(env.discarded.copy())
    step_with_actions(env, WIN, WIN, WIN)
    assert env.terminated.all() and not env.discarded.any()
    assert get_worker_pids(env)[1] == before[1]


def test_failure_during_reset_discards_the_workers_other_episodes():
    env = create_pooled_env([1, 2, 3])
    os.kill(get_worker_pids(env)[0], signal.SIGKILL)
    env.reset(np.array([True, False, False]))
    step_with_actions(env, WIN, WIN, WIN)
    assert (env.terminated.tolist(), env.discarded.tolist()) == ([True, True, False], [False, False, True])


def test_pitfall_21_repeated_failure_raises_the_workers_error():
    with pytest.raises(UserError, match=r"(?s)3 times in a row.*license file.*pool_helpers.*RuntimeError: no license"):
        create_pooled_env([1], arguments=(True,), capture_output=True)


@pytest.mark.parametrize(("action", "quantity"), [(NAN_OBS, "observation"), (NAN_REWARD, "reward")])
def test_non_finite_value_from_a_worker_is_reported_by_name(action, quantity):
    env = create_pooled_env([1, 2])
    step_with_actions(env, WAIT, action)
    with pytest.raises(UserError, match=f"the {quantity} of drift, environment 1, is (nan|inf)"):
        check_environment(env)


def test_user_error_in_a_worker_aborts_the_run():
    with pytest.raises(UserError, match=r"^fix the configuration$"):
        step_with_actions(create_pooled_env([1, 2]), WAIT, USER_ERROR)


def test_resumed_batch_continues_the_seed_sequence():
    env, resumed = create_pooled_env([1]), create_pooled_env([1])
    env.reset(np.ones(1, bool))
    resumed.load_state_dict(env.state_dict())
    env.reset(np.ones(1, bool))
    assert np.array_equal(resumed.view.obs, env.view.obs)


def test_hung_worker_and_its_subprocess_exit_when_the_main_process_is_killed(tmp_path):
    command = [sys.executable, "-c", "from envs.pool_helpers import run_until_hung; run_until_hung()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        assert process.stdout.readline() == b"game started\n"
        process.kill()
        process.communicate(timeout=60)  # The worker and its subprocess keep this pipe open until they exit.
    assert not any(tmp_path.iterdir())
