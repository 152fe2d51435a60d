"""Weights & Biases, offline."""

import importlib.util
import json
import struct
from pathlib import Path

import pytest
from runs.interruptions import FREQUENT_LOGGING, TriggerCallback, disable_clock_and_figures  # noqa: F401
from support import get_only_run, load_small_config, read_logged_metrics

from commarl.errors import UserError
from commarl.experiment.launch import finish_run, start_run
from commarl.tracking.callback import Callback

WANDB_OVERRIDES = (
    "use_wandb=True",
    "wandb_team=lab",
    "wandb_project=talk",
    "wandb_mode=offline",
    "wandb_save_model=True",
)


def read_records(file):
    """After 7 bytes, the file is a LevelDB log: fragments with 7-byte headers, in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data = file.read_bytes()
    offset = 7
    payload = b""
    while offset < len(data):
        _, size, fragment_type = struct.unpack_from("<IHB", data, offset)
        payload += data[offset + 7 : offset + 7 + size]
        offset += 7 + size
        if fragment_type in (1, 4):  # a whole record, or the last fragment of one
            yield Record.FromString(payload)
            payload = b""
        if (padding := -offset % 2**15) < 7:
            offset += padding


def test_resumed_run_sends_every_metric_and_its_checkpoints_under_one_id(monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(Path.cwd()))
    wandb = pytest.importorskip("wandb")
    with pytest.raises(KeyboardInterrupt):
        start_run(load_small_config("mappo", *FREQUENT_LOGGING, *WANDB_OVERRIDES, env="signal"), TriggerCallback(500))
    (first_directory,) = Path("results/wandb").glob("offline-run-*")
    first_directory.rename("stopped")  # the name has a resolution of one second, so the resume could reuse it
    finish_run(get_only_run(), Callback())
    wandb.teardown()

    records = [
        record
        for file in [*Path().glob("stopped/*.wandb"), *Path().glob("results/wandb/off*/*.wandb")]
        for record in read_records(file)
    ]
    (run,) = {
        (record.run.run_id, record.run.entity, record.run.project, record.run.run_group)
        for record in records
        if record.HasField("run")
    }
    assert run[1:] == ("lab", "talk", "mappo_pair-signal-v1")
    rows = [
        {"/".join(item.nested_key) or item.key: json.loads(item.value_json) for item in record.history.item}
        for record in records
    ]
    wandb_metrics = {(row["_step"], name, value) for row in rows for name, value in row.items() if name[0] != "_"}
    assert wandb_metrics == {
        (step, name, value) for step, metrics in read_logged_metrics(get_only_run()) for name, value in metrics.items()
    }
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [1, 0]
    models = {path.name for path in Path("results/wandb").glob("offline-run-*/files/models/960/*")}
    assert "agent.th" in models and "state.th" not in models


def test_missing_package_is_refused_with_the_install_command(monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name == "wandb" else find_spec(name, *rest)
    )
    with pytest.raises(UserError, match=r"pip install.*wandb"):
        start_run(load_small_config("mappo", *FREQUENT_LOGGING, *WANDB_OVERRIDES, env="signal"), Callback())
    assert not Path("results").exists()
