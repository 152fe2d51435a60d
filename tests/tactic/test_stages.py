"""Collecting, pre-training, training and the sight sweep, through the command line."""

import csv
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from runs.interruptions import disable_clock_and_figures  # noqa: F401
from support import ROOT, get_only_run, get_small_overrides, load_small_config, read_json

from commarl.cli import main
from commarl.envs.simulator.env import BattleEnv
from commarl.experiment.tactic.pipeline import collect_dataset
from commarl.runtime.seeding import derive_seeds
from commarl.tracking.callback import Callback
from commarl.utils.intervals import compute_wilson_interval

SMALL_STAGE_OVERRIDES = ["collect.episodes=20", "pretrain.steps=2", "pretrain.episodes=4"]
TACTIC_COMMAND = [
    "--config=tactic",
    "--env-config=sc2v2",
    "with",
    *get_small_overrides("tactic", "sc2v2"),
    *SMALL_STAGE_OVERRIDES,
    "t_max=1200",
]
COLLECT_COMMAND = [
    "collect",
    "--config=random",
    "--env-config=sc2v2",
    "with",
    "collect.episodes=260",
    "dataset_path=data",
]


def count_results(pattern):
    return len(list(Path("results").glob(pattern)))


def test_dataset_is_plain_numpy_and_records_its_source():
    assert main([*COLLECT_COMMAND, "seed=4"]) == 0
    manifest = read_json("data/dataset.json")
    assert [manifest[key] for key in ("format", "task", "backend", "source", "episodes")] == [
        1,
        "protoss_5_vs_5",
        "sim-v1",
        "random",
        260,
    ]
    assert (manifest["config"]["seed"], [shard["episodes"] for shard in manifest["shards"]]) == (4, [250, 10])

    shard = np.load("data/shard-00001.npz")
    env = load_small_config("random", env="sc2v2").env.make("protoss_5_vs_5", derive_seeds(1, 0))
    assert shard["frames"][:, -1].tolist() == [step for length in shard["length"] for step in range(length + 1)]
    action_was_available = np.take_along_axis(env.expand(shard["frames"]).avail, shard["actions"][..., None], -1)
    assert np.delete(action_was_available, np.cumsum(shard["length"] + 1) - 1, axis=0).all()


def test_episodes_can_come_from_the_start_of_training_or_from_a_checkpoint_with_epsilon():
    assert main(["collect", "--env-config=sc2", "with", "collect.episodes=20", "threads=1"]) == 0
    (dataset_directory,) = Path("results/datasets").glob("3m-sim-v1-*")
    manifest = read_json(dataset_directory / "dataset.json")
    assert (manifest["source"], manifest["config"]["name"]) == ("training", "qmix")

    assert main(["--config=qmix", "--env-config=sc2", "with", *get_small_overrides("qmix"), "t_max=400"]) == 0
    distinct_action_counts = []
    for epsilon in (0, 1):
        overrides = "collect.episodes=40", f"collect.epsilon={epsilon}", f"dataset_path=e{epsilon}"
        assert main(["collect", str(get_only_run()), "with", *overrides]) == 0
        shard = np.load(f"e{epsilon}/shard-00000.npz")
        distinct_action_counts.append(len(np.unique(shard["actions"][shard["frames"][:, -1] == 0], axis=0)))
    assert distinct_action_counts[0] == 1 < 20 < distinct_action_counts[1]
    assert read_json("e0/dataset.json")["source"] == "checkpoint"


def test_invalid_dataset_is_reported_with_its_path_and_cause(capsys):
    def get_pretrain_error(*overrides):
        assert main(["pretrain", "--env-config=sc2v2", "with", "dataset_path=data", *overrides]) == 1
        assert not Path("results").exists()
        return capsys.readouterr().err

    assert main(COLLECT_COMMAND) == 0
    assert main(COLLECT_COMMAND) == 1
    assert "data already exists" in capsys.readouterr().err
    message = get_pretrain_error("env_args.map_name=protoss_10_vs_10")
    assert all(
        part in message for part in ("data/dataset.json holds episodes for protoss_5_vs_5", "is on protoss_10_vs_10")
    )
    shard = Path("data/shard-00001.npz")
    content = shard.read_bytes()
    shard.write_bytes(content[:-1] + b"x")
    assert "data/shard-00001.npz is damaged" in get_pretrain_error()
    shard.write_bytes(content[:100])
    assert "data/shard-00001.npz is truncated" in get_pretrain_error()
    Path("data/dataset.json").write_text('{"format": 2}')
    assert "data/dataset.json has format 2" in get_pretrain_error()
    Path("data/dataset.json").unlink()
    assert "data is not a complete dataset" in get_pretrain_error()


def test_dataset_is_refused_for_an_edited_scenario_of_the_same_name(capsys):
    arguments = ["--env-config=sc2", "with", "env_args.map_name=duel.yaml", "dataset_path=data", "collect.episodes=20"]
    scenario = "allies: [{{unit: marine, count: 2}}]\nenemies: [{{unit: {}, count: 2}}]"
    Path("duel.yaml").write_text(scenario.format("marine"))
    assert main(["collect", "--config=random", *arguments]) == 0
    Path("duel.yaml").write_text(scenario.format("zealot"))
    assert main(["pretrain", *arguments, "pretrain.steps=2", "pretrain.episodes=4"]) == 1
    assert "for duel (2 marine v 2 marine), but this run is on duel (2 marine v 2 zealot)" in capsys.readouterr().err


def test_an_interrupted_collection_leaves_no_dataset():
    class StoppingCallback(Callback):
        def on_progress(self, done, *_):
            self.stop_requested = done > 255
            assert not Path("data").exists()
            assert not list(Path().glob("*/dataset.json"))  # so a kill at this moment is safe too

    with pytest.raises(KeyboardInterrupt):
        collect_dataset(
            load_small_config("tactic", "collect.config=random", *COLLECT_COMMAND[-2:], env="sc2v2"), StoppingCallback()
        )
    assert not list(Path().iterdir())


def test_one_command_runs_every_stage_and_later_runs_reuse_matching_ones():
    assert main(TACTIC_COMMAND) == 0
    frozen = torch.load(get_only_run("tactic_pretrain") / "models/2/messenger.th")
    trained = torch.load(get_only_run("tactic") / "models/1280/agent.th")
    assert all(torch.equal(trained[f"messenger.{name}"], weights) for name, weights in frozen.items())
    assert read_json(get_only_run("tactic_pretrain") / "run.json")["status"] == "COMPLETED"

    for overrides, dataset_count, pretraining_count in [
        (["seed=9", "env_args.sight_ratio=0.2", "channel.mute=True", "lr=0.1"], 1, 1),
        (["pretrain.gia_weight=0"], 1, 2),
        (["env_args.sight_scaling=base"], 1, 3),
        (["collect.config=random"], 2, 4),
        (["env_args.tasks=protoss_5_vs_5,zerg_5_vs_5"], 3, 5),
    ]:
        assert main([*TACTIC_COMMAND, *overrides]) == 0
        assert (count_results("datasets/*/dataset.json"), count_results("sacred/tactic_pretrain/*/*")) == (
            dataset_count,
            pretraining_count,
        )

    shutil.move("results/sacred/tactic/protoss_5_vs_5-sim-v1/1", "kept")
    shutil.rmtree("results")
    assert main(["evaluate", "kept", "with", "test_nepisode=2"]) == 0  # a checkpoint is self-contained


def test_manually_run_stages_are_reused_by_key_and_not_by_run_number():
    for command in ("collect", "pretrain"):
        assert main([command, "--env-config=sc2v2", "with", *SMALL_STAGE_OVERRIDES, "threads=1"]) == 0
    assert main(TACTIC_COMMAND) == 0
    assert (count_results("datasets/*/dataset.json"), count_results("sacred/tactic_pretrain/*/*")) == (1, 1)

    shutil.rmtree("results/sacred")
    assert main([*TACTIC_COMMAND, "pretrain.fia_weight=0"]) == main(TACTIC_COMMAND) == 0
    assert count_results("sacred/tactic_pretrain/*/*") == 2


def test_concurrent_runs_share_one_dataset_and_one_pretraining():
    command = [sys.executable, ROOT / "src/main.py", *TACTIC_COMMAND, "env_args.map_name=3m", "t_max=600"]
    runs = [subprocess.Popen([*command, f"seed={seed}"]) for seed in range(3)]
    assert [run.wait(timeout=300) for run in runs] == [0, 0, 0]
    assert [
        count_results(pattern)
        for pattern in ("datasets/*/dataset.json", "sacred/tactic_pretrain/*/*", "sacred/tactic/*/*")
    ] == [1, 1, 3]


def test_mismatched_modules_are_reported_with_the_differing_setting(capsys):
    assert main(["pretrain", "--env-config=sc2v2", "with", *SMALL_STAGE_OVERRIDES, "collect.config=random"]) == 0
    path_override = f"pretrained_path={get_only_run()}"
    for override, message in [
        ("env_args.map_name=terran_5_vs_5", "checkpoint.json holds modules for protoss_5_vs_5"),
        ("env_args.sight_scaling=base", "holds modules for env_args.sight_scaling=scaled, but this run has base"),
        ("messenger.message_dim=3", "messenger.message_dim=32, but this run has 3"),
    ]:
        assert main([*TACTIC_COMMAND, path_override, override]) == 1
        assert message in capsys.readouterr().err
    assert main([*TACTIC_COMMAND, path_override]) == 0
    assert main([*TACTIC_COMMAND, f"pretrained_path={get_only_run('tactic')}"]) == 1
    assert "has no messenger.th" in capsys.readouterr().err


def test_the_sight_sweep_gives_a_table_a_csv_and_a_heat_map(capsys):
    for algorithm, overrides in [("qmix", ["env_args.sight_ratio=0.2", "name==1+$a_$"]), ("mcs", [])]:
        arguments = [f"--config={algorithm}", "--env-config=sc2", "with", *get_small_overrides(algorithm)]
        assert main([*arguments, "t_max=400", *overrides]) == 0
    runs = sorted(map(str, Path("results/sacred").glob("*/*/*")))
    assert (
        main(["evaluate", *runs, "--sight-ratios", "0.2,5", "with", "test_nepisode=20", "local_results_path=out"]) == 0
    )

    (run_directory,) = Path("out/sacred").glob("*/*/*")
    rows = list(csv.DictReader((run_directory / "sight_ratios.csv").read_text().splitlines()))
    assert [(row["name"], row["train_ratio"], row["test_ratio"]) for row in rows] == [
        *(("'=1+$a_$", "0.2", ratio) for ratio in ("0.2", "5")),
        *(("mcs", "1", ratio) for ratio in ("0.2", "5")),
    ]
    assert {(row["backend"], row["episodes"]) for row in rows} == {("sim-v1", "20")}
    assert all(float(row["low"]) <= float(row["win_rate"]) <= float(row["high"]) for row in rows)
    assert "mcs, 3m, trained at 1" in capsys.readouterr().out
    assert Image.open(run_directory / "sight_ratios.png").width > 500


def test_sight_sweep_sets_the_sight_ratio_of_the_environments(monkeypatch):
    sight_ratios = set()
    step = BattleEnv.step
    monkeypatch.setattr(BattleEnv, "step", lambda env, actions: sight_ratios.add(env.sight_ratio) or step(env, actions))
    assert (
        main(["evaluate", "--config=random", "--env-config=sc2", "--sight-ratios=0.5,2", "with", "test_nepisode=2"])
        == 0
    )
    assert sight_ratios == {0.5, 2}


def test_wilson_interval_matches_reference_values():
    # The roots of (p - wins/n)^2 = 1.96^2 p (1 - p) / n.
    assert compute_wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert compute_wilson_interval(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)
