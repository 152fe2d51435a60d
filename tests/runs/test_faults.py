"""Signals, kills, full disks, damaged files, non-finite values, and insufficient memory."""

import json
import os
import random
import resource
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from threading import Barrier
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from runs.interruptions import (  # noqa: F401
    FREQUENT_LOGGING,
    Killed,
    TriggerCallback,
    assert_same_run,
    disable_clock_and_figures,
    kill,
    list_saved_steps,
    load_weights,
)
from support import ROOT, get_only_run, get_small_overrides, load_small_config, read_json

from commarl.cli import main
from commarl.envs.signal import Signal
from commarl.errors import UserError
from commarl.experiment import base_trainer, checkpoint_manager, construction, trainer
from commarl.experiment.launch import finish_run, start_run
from commarl.experiment.trainer import Trainer
from commarl.learners.ppo_learner import PpoLearner
from commarl.runtime import memory
from commarl.runtime.seeding import derive_seeds
from commarl.runtime.signals import STOP_SIGNALS
from commarl.storage import checkpoint_writer
from commarl.storage.checkpoint_writer import save_checkpoint
from commarl.storage.checkpoints import Checkpoint, find_checkpoint
from commarl.storage.run_directory import RunDirectory
from commarl.tracking.callback import Callback
from commarl.utils.files import CorruptFileError, append_text

IS_RECOVERY_POINT_DUE = checkpoint_manager.CheckpointManager.is_recovery_point_due  # before the fixture patches it


def get_fast_overrides(algorithm):
    """Iterations of 160 steps, with few network calls."""
    learner_overrides = ["updates_per_episode=0.02"] if algorithm == "qmix" else ["chunk_length=2", "minibatches=1"]
    return [*FREQUENT_LOGGING, "batch_size_run=80", "rollout_length=2", *learner_overrides]


def run_training(*overrides):
    return main(
        [
            "--config=mappo",
            "--env-config=signal",
            "with",
            *get_small_overrides("mappo", ""),
            *get_fast_overrides("mappo"),
            *overrides,
        ]
    )


def make_config(*overrides, algorithm="mappo"):
    return load_small_config(algorithm, *get_fast_overrides(algorithm), *overrides, env="signal")


@pytest.fixture(scope="module")
def get_reference_run(tmp_path_factory):
    @cache
    def run(*overrides, algorithm="mappo"):
        results = f"local_results_path={tmp_path_factory.mktemp('reference')}"
        return start_run(make_config(*overrides, results, algorithm=algorithm), Callback()).path

    return run


def patch_before_call(monkeypatch, owner, name, call_number, action):
    """Patch `owner.name` to run `action` just before its call number `call_number`, counted from 1."""
    function = getattr(owner, name)
    calls = []

    def wrapper(*arguments):
        calls.append(None)
        if len(calls) == call_number:
            action(*arguments)
        return function(*arguments)

    monkeypatch.setattr(owner, name, wrapper)


def raise_signal_and_block(*_):
    signal.raise_signal(signal.SIGTERM)
    time.sleep(120)
    pytest.fail("the signal did not interrupt the work")


def flip_bit(path, relative_position=0.5):
    content = bytearray(path.read_bytes())
    content[int(relative_position * len(content))] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("number", STOP_SIGNALS)
def test_pitfall_20_signal_completes_the_iteration_then_saves_flushes_and_marks_the_run(number, monkeypatch, capsys):
    patch_before_call(monkeypatch, PpoLearner, "update", 2, lambda *_: [signal.raise_signal(number) for _ in range(2)])
    handler = signal.getsignal(number)

    assert run_training() == 130

    assert f"resume {get_only_run()}" in capsys.readouterr().out
    assert {read_json(get_only_run() / name)["status"] for name in ("summary.json", "run.json")} == {"INTERRUPTED"}
    assert (
        read_json(get_only_run() / "info.json")["episode_T"] == list_saved_steps(get_only_run(), "state.th") == [0, 320]
    )
    assert (signal.getsignal(number), signal.getitimer(signal.ITIMER_REAL)) == (handler, (0, 0))


@pytest.mark.parametrize(("call_number", "step"), [(1, 0), (2, 640), (3, 960)])
def test_signal_aborts_an_evaluation_and_the_resume_repeats_it(call_number, step, get_reference_run, monkeypatch):
    patch_before_call(monkeypatch, trainer, "evaluate_agents", call_number, raise_signal_and_block)
    assert run_training() == 130
    assert list_saved_steps(get_only_run(), "state.th")[-1] == step
    assert_same_run(finish_run(get_only_run(), Callback()).path, get_reference_run())


def test_signal_aborts_a_slow_iteration_and_keeps_earlier_progress(get_reference_run, monkeypatch):
    monkeypatch.setattr(base_trainer, "ITERATION_TIMEOUT_SECONDS", 1e-9)
    monkeypatch.setattr(trainer, "ITERATION_TIMEOUT_SECONDS", 1e-9)
    patch_before_call(monkeypatch, PpoLearner, "update", 4, raise_signal_and_block)
    assert run_training() == 130
    assert list_saved_steps(get_only_run(), "state.th") == [320, 480]
    assert_same_run(finish_run(get_only_run(), Callback()).path, get_reference_run())


def test_signal_aborts_a_save_after_its_timeout(get_reference_run, monkeypatch):
    monkeypatch.setattr(checkpoint_manager, "SAVE_TIMEOUT_SECONDS", 0)
    patch_before_call(monkeypatch, checkpoint_writer._HashingWriter, "write", 5, raise_signal_and_block)
    assert run_training() == 130
    assert not list((get_only_run() / "models").iterdir())
    assert_same_run(finish_run(get_only_run(), Callback()).path, get_reference_run())


def test_interrupt_wrapped_by_compiled_code_stops_the_run(monkeypatch):
    def raise_wrapped_interrupt(*_):
        try:
            raise_signal_and_block()
        except KeyboardInterrupt as error:
            raise SystemError("returned a result with an exception set") from error

    patch_before_call(monkeypatch, trainer, "evaluate_agents", 2, raise_wrapped_interrupt)
    assert run_training() == 130
    assert list_saved_steps(get_only_run(), "state.th")[-1] == 640


def test_recovery_points_follow_the_interval_within_the_time_budget(monkeypatch):
    now = [0.0]
    saves = []
    monkeypatch.setattr(checkpoint_manager, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(checkpoint_manager.CheckpointManager, "is_recovery_point_due", IS_RECOVERY_POINT_DUE)

    def save_and_advance_clock(directory, contents, manifest):
        if "state.th" in contents:
            saves.append(int(directory.name) // 160)
            now[0] += 0.1 if len(saves) < 3 else 2.0
        save_checkpoint(directory, contents, manifest)

    def advance_clock():
        now[0] += 25

    monkeypatch.setattr(checkpoint_manager, "save_checkpoint", save_and_advance_clock)
    run_directory = start_run(
        make_config("t_max=4000", "test_interval=1e6"), TriggerCallback(0, action=advance_clock)
    ).path

    # A minute is three iterations. A save of 2 s must be followed by 200 s of work.
    assert saves == [0, 3, 6, 14, 22, 25]
    assert list_saved_steps(run_directory, "state.th") == [22 * 160, 25 * 160]
    assert list_saved_steps(run_directory) == [0, 22 * 160, 25 * 160]


def test_best_last_and_scheduled_checkpoints_are_kept(monkeypatch, capsys):
    scores = iter([0, 3, 1, 5, 2, 1, 1, 1, 1])
    monkeypatch.setattr(trainer, "compute_ranking_score", lambda _: [next(scores)])
    assert run_training("t_max=1280", "test_interval=1", "save_model_interval=600") == 0
    assert list_saved_steps(get_only_run()) == [0, 480, 640, 1280]
    assert read_json(get_only_run() / "summary.json")["best"]["t_env"] == 480
    assert make_config(f"checkpoint_path={get_only_run()}", "load_step=best").checkpoint.step == 480
    assert "best evaluation was at step 480" in capsys.readouterr().out


def test_resume_restores_the_best_checkpoint_as_of_its_recovery_point(monkeypatch):
    scores = iter([0, 3, 1, 5, 1, 1, 1, 1, 1, 1])  # the repeated evaluation at step 480 scores lower
    monkeypatch.setattr(trainer, "compute_ranking_score", lambda _: [next(scores)])
    with pytest.raises(Killed):
        start_run(make_config("test_interval=1", "save_model_interval=320"), TriggerCallback(640, action=kill))
    assert find_checkpoint(get_only_run(), "best").step == 480
    assert find_checkpoint(finish_run(get_only_run(), Callback()).path, "best").step == 160


def test_without_save_model_a_run_can_be_resumed_and_leaves_no_model(capsys):
    with pytest.raises(KeyboardInterrupt):
        start_run(make_config("save_model=False"), TriggerCallback(300))
    assert main(["resume", str(get_only_run())]) == 0
    assert "resuming from step 320" in capsys.readouterr().out
    assert not (get_only_run() / "models").exists()
    assert main(["resume", str(get_only_run()), "with", "t_max=2000"]) == 1
    assert "no checkpoint to resume from" in capsys.readouterr().err


@pytest.mark.parametrize("file", ["agent.th", "state.th", "checkpoint.json"])
@pytest.mark.parametrize("damage", [flip_bit, lambda path: os.truncate(path, 100), Path.unlink])
def test_pitfall_22_corrupt_checkpoint_is_reported_and_the_previous_one_used(file, damage, get_reference_run):
    with pytest.raises(KeyboardInterrupt):
        start_run(make_config("save_model_interval=300", "t_max=640"), TriggerCallback(480))
    damage(get_only_run() / "models/480" / file)

    finish_run(get_only_run(), callback := TriggerCallback(1e9))

    assert any(f"models/480/{file}" in text and "back to step 320" in text for text in callback.messages)
    assert_same_run(get_only_run(), get_reference_run("t_max=640"))


def test_flipped_bit_in_a_checkpoint_is_detected_or_has_no_effect():
    contents = {"agent.th": {"w": torch.arange(50.0)}}
    rng = random.Random(0)
    for trial in range(60):
        directory = Path(str(trial))
        save_checkpoint(directory, contents, {"config": {"hidden_dim": 64}})
        checkpoint = Checkpoint(directory)
        manifest = checkpoint.read_manifest()
        flip_bit(directory / rng.choice(["agent.th", "checkpoint.json"]), rng.random())
        try:
            checkpoint.verify(with_state=True)
        except UserError:
            continue
        assert checkpoint.read_manifest()["config"] == manifest["config"]
        assert torch.equal(checkpoint.read("agent.th")["w"], contents["agent.th"]["w"])


def test_loading_skips_corrupt_weights_and_resume_never_deletes_checkpoints(caplog):
    run_directory = start_run(make_config("save_model_interval=300"), Callback()).path
    flip_bit(run_directory / "models/960/agent.th")
    assert find_checkpoint(run_directory, 0).step == 640
    assert "models/960/agent.th is damaged" in caplog.text
    with pytest.raises(CorruptFileError):
        find_checkpoint(run_directory / "models/960", 0)

    flip_bit(run_directory / "models/640/state.th")
    with pytest.raises(UserError, match=r"no intact recovery point.*640/state\.th is damaged"):
        finish_run(run_directory, Callback(), ["t_max=2000"])
    assert {0, 320, 640, 960} <= set(list_saved_steps(run_directory))


def test_corrupt_metrics_line_is_reported_and_skipped(caplog):
    run_directory = start_run(make_config(), Callback())
    flip_bit(run_directory.path / "metrics.jsonl", 0)
    assert run_directory.read_curves()["episode"]["steps"] == [320, 640, 960]
    assert "metrics.jsonl, line 1, is damaged" in caplog.text


def test_corruption_in_a_pymarl_checkpoint_is_detected():
    Path("5").mkdir()
    torch.save({"w": torch.ones(5000)}, "5/agent.th")
    flip_bit(Path("5/agent.th"))
    with pytest.raises(UserError, match="is damaged"):
        Checkpoint(Path("5")).read("agent.th")


@pytest.fixture
def fill_disk():
    """Simulate a full disk by limiting the size of the files that this process writes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    yield lambda free_bytes=limits[0]: resource.setrlimit(resource.RLIMIT_FSIZE, (free_bytes, limits[1]))
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("free_bytes", [0, 1500, 30_000])
def test_pitfall_22_on_a_full_disk_every_file_still_parses_and_the_run_resumes(
    free_bytes, fill_disk, get_reference_run
):
    with pytest.raises(UserError, match="Free disk space, then resume with: commarl resume results"):
        try:
            start_run(
                make_config("save_model_interval=300", algorithm="qmix"),
                TriggerCallback(400, action=lambda: fill_disk(free_bytes)),
            )
        finally:
            fill_disk()

    for path in get_only_run().glob("**/*.json*"):
        list(map(json.loads, path.read_text().splitlines() if path.suffix == ".jsonl" else [path.read_text()]))
    assert not list(get_only_run().glob("**/.draft*"))
    assert_same_run(finish_run(get_only_run(), Callback()).path, get_reference_run(algorithm="qmix"))


def test_partially_written_line_is_rolled_back(fill_disk):
    append_text(Path("log"), "whole\n")
    with pytest.raises(OSError):
        fill_disk(10)
        try:
            append_text(Path("log"), "far too long\n")
        finally:
            fill_disk()
    assert Path("log").read_text() == "whole\n"


def test_pitfall_22_runs_killed_at_random_times_match_the_reference_run():
    command = [sys.executable, ROOT / "benchmarks/faults.py", "kills", "--count=4", "--length=0.2", "--seed=1"]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT / "src")}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert all(row in result.stdout for row in ("| mcs | 2 |", "| qmix | 1 |", "| tactic | 1 |"))


def test_pitfall_23_32_concurrent_runs_get_32_directories_under_the_results_path():
    barrier = Barrier(32)

    def create(seed):
        barrier.wait()
        return RunDirectory.create("out", "a b", {"seed": seed}, {"name": "../../x: y", "backend": "sim"}, {}).path

    with ThreadPoolExecutor(32) as pool:
        run_directories = list(pool.map(create, range(32)))
    assert set(run_directories) == {Path(f"out/sacred/_._.._x__y/a_b-sim/{number + 1}") for number in range(32)}
    assert [read_json(run_directory / "config.json")["seed"] for run_directory in run_directories] == list(range(32))


@pytest.mark.parametrize("quantity", ["reward", "observation", "loss", "weight"])
def test_pitfall_8_non_finite_value_fails_the_run_and_is_reported_with_its_step(quantity, monkeypatch, capsys):
    step = Signal.step
    update = PpoLearner.update
    learners = []

    def faulty_step(env, actions):
        step(env, actions)
        if len(learners) == 2 and env.n_envs > 1:
            if quantity == "reward":
                env.reward[3] = np.inf
            elif quantity == "observation":
                env.frame[3] = env.view.obs[3] = np.nan

    def faulty_update(learner, *arguments):
        learners.append(learner)
        stats = update(learner, *arguments)
        if len(learners) == 2 and quantity == "weight":
            next(learner.agent.parameters()).data.fill_(np.nan)
        if len(learners) == 2 and quantity == "loss":
            return stats | {"loss": torch.tensor(np.nan)}
        return stats

    monkeypatch.setattr(Signal, "step", faulty_step)
    monkeypatch.setattr(PpoLearner, "update", faulty_update)

    assert run_training("save_model_interval=1") == 1

    message = capsys.readouterr().err
    summary = read_json(get_only_run() / "summary.json")
    assert f" {quantity} " in message and "at step 320." in message and summary["error"] in message
    assert summary["status"] == read_json(get_only_run() / "run.json")["status"] == "FAILED"
    assert list_saved_steps(get_only_run())[-1] == (320 if quantity in ("reward", "observation") else 160)
    assert all(values.isfinite().all() for values in load_weights(get_only_run())["agent.th"].values())


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/", {"memory.max": 2000}),  # Docker
        ("0::/slurm/job/step", {"slurm/job/step/memory.max": "max", "slurm/job/memory.max": 2000}),
        ("3:cpu:/\n2:memory:/docker/abc", {"memory/memory.limit_in_bytes": 2000, "cpu/memory.limit_in_bytes": 1}),
        ("2:memory:/job", {"memory/job/memory.limit_in_bytes": 2000, "memory/memory.limit_in_bytes": 2**63}),
    ],
)
def test_cgroup_memory_limit_is_detected(membership, limits, monkeypatch):
    for name, content in (limits | {"own": membership}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{content}\n")
    monkeypatch.setattr(memory, "CGROUP_ROOT", Path())
    monkeypatch.setattr(memory, "CGROUP_MEMBERSHIP_FILE", Path("own"))
    assert memory.get_host_limit() == (2000, "its container or job allows")


def test_pitfall_25_agent_groups_that_exceed_memory_together_are_refused_before_any_write(monkeypatch):
    monkeypatch.setattr(construction, "get_resident_bytes", lambda: 0)
    single_task_trainer = Trainer(load_small_config("qmix", "env_args.map_name=8m", "buffer_size=5000"), Callback())
    limit = 1.2 * single_task_trainer.estimated_bytes
    monkeypatch.setattr(memory, "get_host_limit", lambda: (limit, "its container or job allows"))
    Trainer(single_task_trainer.config, Callback())
    with pytest.raises(UserError, match=r"needs up to .* GB of memory, and its container or job allows .*buffer_size"):
        start_run(load_small_config("qmix", "env_args.tasks=8m,8m_vs_9m", "buffer_size=5000"), Callback())

    monkeypatch.setattr(trainer.AgentGroups, "create_training_runners", kill)
    with pytest.raises(UserError, match="batch_size_run"):
        start_run(load_small_config("mappo", "env_args.map_name=27m_vs_30m", "batch_size_run=65536"), Callback())
    assert not Path("results").exists()


def test_pitfall_13_streams_differ_by_seed_purpose_task_and_environment():
    purposes = [("env", purpose, task) for purpose in ("train", "test 0", "test 1") for task in ("3m", "8m")]
    seeds = np.array([derive_seeds(64, seed, *purpose) for seed in range(20) for purpose in purposes])
    assert len(np.unique(seeds)) == seeds.size  # so no run's second environment is the next seed's first
    assert np.array_equal(derive_seeds(8, 0, *purposes[0]), seeds[0, :8])


@pytest.mark.parametrize("algorithm", ["mcs", "qmix"])
def test_evaluation_logging_and_saving_do_not_change_the_weights(algorithm, get_reference_run):
    frequent_overrides = (
        "test_interval=1",
        "test_nepisode=9",
        "log_interval=1",
        "save_model_interval=1",
        "test_greedy=False",
    )
    default_weights, frequent_weights = (
        load_weights(get_reference_run("t_max=480", *overrides, algorithm=algorithm))
        for overrides in ((), frequent_overrides)
    )
    torch.testing.assert_close(default_weights, frequent_weights, rtol=0, atol=0)
