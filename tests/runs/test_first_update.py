"""Rejecting runs that would end before their first update."""

import re
from pathlib import Path

import pytest
from support import get_small_overrides, load_small_config

from commarl.cli import main
from commarl.envs.simulator.env import BattleEnv
from commarl.errors import UserError
from commarl.experiment.first_update import validate_first_update
from commarl.experiment.trainer import Trainer
from commarl.tracking.callback import Callback


def validate_run(algorithm, t_max, *overrides):
    validate_first_update(Trainer(load_small_config(algorithm, f"t_max={t_max}", *overrides), Callback()))


@pytest.mark.parametrize(
    ("algorithm", "overrides"),
    [
        ("vdn", "batch_size=12 rollout_length=4"),
        ("vdn", "batch_size_run=2 updates_per_episode=0.2"),
        ("vdn", "updates_per_step=0.002"),
        ("vdn", "env_args.tasks=3m,2s3z"),
        ("updet", "env_args.tasks=2s3z,3m env_args.task_shares=3,1 batch_size=6"),
    ],
)
def test_run_is_refused_exactly_when_an_agent_group_would_never_be_updated(algorithm, overrides):
    trainer = Trainer(load_small_config(algorithm, *overrides.split()), Callback())
    step_before_update = 0
    while not all("loss" in stats for stats in trainer.stats):
        step_before_update = trainer.t_env
        trainer.train_iteration()

    validate_run(algorithm, step_before_update + 1, *overrides.split())
    with pytest.raises(UserError, match="nothing would be learned") as error_info:
        validate_run(algorithm, step_before_update, *overrides.split())
    assert int(re.search(r"(\d+) is always sufficient", str(error_info.value))[1]) >= trainer.t_env


def test_refusal_precedes_the_run_directory_and_the_stages(capsys):
    overrides = *get_small_overrides("tactic"), "collect.episodes=4", "pretrain.steps=1", "t_max=10"
    assert main(["--config=tactic", "--env-config=sc2v2", "with", *overrides]) == 1
    assert "t_max=10 ends the run before the first update" in capsys.readouterr().err
    assert not list(Path().iterdir())


def test_ppo_updates_after_any_rollout():
    validate_run("mappo", 1)
    trainer = Trainer(load_small_config("mappo", "t_max=1"), Callback())
    trainer.train_iteration()
    assert "loss" in trainer.stats[0]


def test_external_environment_gets_a_warning_instead_of_a_dry_run(monkeypatch, caplog):
    monkeypatch.setattr(BattleEnv, "RESTORABLE", False)
    monkeypatch.setattr(BattleEnv, "step", None)
    validate_run("vdn", 10)
    assert "t_max=10 may end the run before the first update" in caplog.text
    with pytest.raises(UserError, match="nothing would be learned"):
        validate_run("vdn", 10_000, "updates_per_episode=1e-6")
