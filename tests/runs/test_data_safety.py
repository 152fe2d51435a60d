"""No command deletes what it cannot reproduce, or writes to where moved results used to be."""

import re
import shutil
import signal
from pathlib import Path

import pytest
import torch
from runs.interruptions import (  # noqa: F401
    FREQUENT_LOGGING,
    TINY_STAGES,
    Killed,
    TriggerCallback,
    assert_same_run,
    disable_clock_and_figures,
    kill,
    list_saved_steps,
    run_until_interrupted,
)
from support import get_only_run, load_small_config, read_json
from torch.testing import assert_close

from commarl.cli import main
from commarl.errors import UserError
from commarl.experiment.launch import finish_run, start_run
from commarl.runtime.signals import handle_stop_signals
from commarl.storage import replay_archive
from commarl.tracking.callback import Callback
from commarl.utils.files import write_json


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_resume_refuses_a_run_that_was_copied_without_its_models():
    run = run_until_interrupted(load_small_config("mappo", *FREQUENT_LOGGING), TriggerCallback(500))
    shutil.rmtree(run / "models")
    before = read_files(run)
    with pytest.raises(UserError, match="holds none"):
        finish_run(run, Callback())
    assert read_files(run) == before


def test_extending_a_run_without_its_last_state_is_refused():
    run = start_run(load_small_config("mappo", *FREQUENT_LOGGING), Callback()).path
    (run / "models/960/state.th").unlink()
    before = read_files(run)
    with pytest.raises(UserError, match=r"no intact recovery point.*checkpoint_path="):
        finish_run(run, Callback(), ["t_max=2000"])
    assert read_files(run) == before


def test_weights_and_curves_after_the_recovery_point_are_moved_aside():
    run = run_until_interrupted(load_small_config("mappo", *FREQUENT_LOGGING), TriggerCallback(500))
    model = (run / "models/640/agent.th").read_bytes()
    curve = (run / "metrics.jsonl").read_text()
    (run / "models/640/state.th").unlink()

    finish_run(run, Callback())

    assert [path.read_bytes() for path in run.glob("superseded/*-640/agent.th")] == [model]
    (tail,) = (path.read_text() for path in run.glob("superseded/*-metrics.jsonl.tail"))
    assert curve.endswith(tail) and (run / "metrics.jsonl").read_text().startswith(curve.removesuffix(tail))


@pytest.mark.parametrize(("action", "error"), [(None, KeyboardInterrupt), (kill, Killed)])
def test_replay_segments_resume_exactly_and_are_pruned(action, error, monkeypatch):
    config = load_small_config("qmix", *FREQUENT_LOGGING, "t_max=2000", "save_model_interval=500")
    reference = start_run(config, Callback()).path
    monkeypatch.setattr(replay_archive, "SEGMENT_BYTES", 15_000)
    run = run_until_interrupted(config, TriggerCallback(1400, action=action), error)
    recovery_point = run / "models" / str(list_saved_steps(run, "state.th")[-1])
    (replay,) = torch.load(recovery_point / "state.th")["runners"][0]["learner"]["replays"]
    assert read_json(recovery_point / "checkpoint.json")["segments"]
    assert len(replay["episodes"].get("length", ())) < config.learner.buffer_size

    assert_same_run(finish_run(run, Callback()).path, reference)

    manifests = [read_json(path.with_name("checkpoint.json")) for path in run.glob("models/*/state.th")]
    assert {path.name for path in run.glob("models/replay/*")} == {
        name for manifest in manifests for name in manifest["segments"]
    }


def test_damaged_replay_segment_is_named(monkeypatch):
    monkeypatch.setattr(replay_archive, "SEGMENT_BYTES", 15_000)
    run = run_until_interrupted(load_small_config("qmix", *FREQUENT_LOGGING), TriggerCallback(600))
    segment = max(run.glob("models/replay/*"))
    segment.write_bytes(segment.read_bytes()[:-1])
    finish_run(run, callback := TriggerCallback(1e9))
    assert any(f"{segment.name} is damaged" in message for message in callback.messages)


def test_stop_message_names_the_saved_step():
    run_until_interrupted(load_small_config("mappo", *FREQUENT_LOGGING), callback := TriggerCallback(300))
    assert "recovery point is at step 320" in callback.messages[-1]


def test_sighup_stays_ignored_under_nohup():
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with handle_stop_signals(print):
            assert (signal.getsignal(signal.SIGHUP), signal.getsignal(signal.SIGTERM)) == (signal.SIG_IGN, print)
    finally:
        signal.signal(signal.SIGHUP, previous)


def test_failed_write_names_its_file(monkeypatch):
    def fail_write(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_text", fail_write)
    with pytest.raises(OSError, match=re.escape("'summary.json'")):
        write_json(Path("summary.json"), {})


def test_moved_results_write_nothing_to_their_old_location(tmp_path):
    overrides = *TINY_STAGES, "t_max=300", f"local_results_path={tmp_path / 'old'}"
    run_until_interrupted(load_small_config("tactic", *overrides), TriggerCallback(1, "updates"))
    Path("old").rename("results")

    assert main(["resume", str(run := get_only_run("tactic"))]) == 0
    assert main(["evaluate", str(run), "with", "test_nepisode=1"]) == 0

    assert not Path("old").exists()
    assert read_json(get_only_run("tactic_pretrain") / "summary.json")["status"] == "COMPLETED"
    assert sorted(path.name for path in run.parent.iterdir()) == ["1", "2"]


@pytest.mark.parametrize("impairment", ["drop=0.2", "delay=1", "shuffle=True", "range=5"])
def test_tactic_target_network_holds_the_pretrained_modules(impairment):
    config = load_small_config("tactic", *TINY_STAGES, "t_max=300", "messenger.hidden_dim=8", f"channel.{impairment}")
    run = start_run(config, Callback()).path
    for step in (0, list_saved_steps(run)[-1]):
        checkpoint = run / "models" / str(step)
        target = torch.load(checkpoint / "state.th")["runners"][0]["learner"]["target"]
        modules = {key: value for key, value in torch.load(checkpoint / "agent.th").items() if "messenger" in key}
        assert modules["messenger.standardise.mean"].any()
        assert_close({key: target[f"agent.{key}"] for key in modules}, modules, rtol=0, atol=0)
