"""Files as the first release wrote them, which every later one must open. For a new format, add a directory."""

import json
import shutil
from pathlib import Path

import pytest
from runs.interruptions import disable_clock_and_figures  # noqa: F401
from support import read_json, read_logged_metrics

from commarl.cli import main
from commarl.configuration.config import load_config

FIXTURE_DIRECTORY = Path(__file__).with_name("format-1")
# The last losses that the first release logged when it resumed each run.
RESUMED_LOSSES = read_json(FIXTURE_DIRECTORY / "resumed_losses.json")
RUNS = ["mcs", "qmix", *(f"methods/{name}" for name in RESUMED_LOSSES if name != "pretraining")]


def assert_last_losses_equal(run, expected):
    metrics = [metrics for _, metrics in read_logged_metrics(run) if "loss" in metrics][-1]
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("name", RUNS)
def test_stored_run_evaluates_and_resumes(name):
    run = Path(shutil.copytree(FIXTURE_DIRECTORY / name, "run"))
    stored_metrics = read_logged_metrics(run)
    stored_summary = read_json(run / "summary.json")

    assert main(["evaluate", "run", "with", "test_nepisode=5"]) == 0
    (evaluation,) = Path("results").glob("**/summary.json")
    assert read_json(evaluation)["t_env"] == stored_summary["t_env"] > 0

    assert main(["resume", "run"]) == 0
    summary = read_json(run / "summary.json")
    assert (summary["status"], summary["resumes"][0]["t_env"]) == ("COMPLETED", stored_summary["t_env"])
    assert (
        read_logged_metrics(run)[: len(stored_metrics)] == stored_metrics and "loss" in read_logged_metrics(run)[-2][1]
    )
    if name.startswith("methods/"):
        assert_last_losses_equal(run, RESUMED_LOSSES[name.removeprefix("methods/")])


def test_stored_pretraining_resumes_with_its_moved_dataset():
    run = Path(shutil.copytree(FIXTURE_DIRECTORY / "pretraining", "run"))
    assert main(["resume", "run", "with", f"dataset_path={FIXTURE_DIRECTORY / 'dataset'}"]) == 0
    assert read_json(run / "summary.json")["resumes"][0]["t_env"] == 2
    assert_last_losses_equal(run, RESUMED_LOSSES["pretraining"])


def test_stored_shared_stages_are_reused():
    results = Path(shutil.copytree(FIXTURE_DIRECTORY / "stages", "results"))
    overrides = (results / "overrides.txt").read_text().split()
    assert main(["--config=tactic", "--env-config=sc2", "with", *overrides]) == 0
    assert len(list(results.glob("datasets/*/dataset.json"))) == 1
    assert len(list(results.glob("sacred/tactic_pretrain/*/*/summary.json"))) == 1


def test_stored_sweep_keeps_its_finished_jobs_and_resumes_the_stopped_one():
    shutil.copytree(FIXTURE_DIRECTORY / "sweep", ".", dirs_exist_ok=True)
    runs = Path("results/study/sacred/mappo/duel-sim-v1")
    finished = {number: (runs / number / "summary.json").read_bytes() for number in "12"}

    assert main(["sweep", "study.yaml", "--jobs", "1"]) == 0

    assert sorted(path.name for path in runs.iterdir()) == ["1", "2", "3", "4"]
    assert all((runs / number / "summary.json").read_bytes() == content for number, content in finished.items())
    assert read_json(runs / "3" / "summary.json")["resumes"][0]["t_env"] == 20
    assert main(["report", "results"]) == 0


def test_a_stored_dataset_can_be_pretrained_on():
    overrides = (
        f"dataset_path={FIXTURE_DIRECTORY / 'dataset'}",
        "pretrain.steps=1",
        "pretrain.episodes=2",
        "messenger.hidden_dim=8",
    )
    assert main(["pretrain", "--env-config=sc2", "with", "env_args.backend=sim", "threads=1", *overrides]) == 0


@pytest.mark.parametrize("file", ["summary.json", "models/*/checkpoint.json"])
def test_later_format_is_refused_and_not_reported_as_corrupt(file, capsys):
    (path,) = Path(shutil.copytree(FIXTURE_DIRECTORY / "qmix", "run")).glob(file)
    path.write_text(json.dumps(read_json(path) | {"format": 99}))
    assert main(["resume", "run"]) == 1
    assert f"{path} has format 99, and this release reads" in capsys.readouterr().err


def test_stored_mcs_checkpoint_keeps_its_networks_under_a_config_that_grounds_messages():
    shutil.copytree(FIXTURE_DIRECTORY / "methods/mcs", "run")
    assert load_config("mcs", "sc2v2", []).agent.grounding_weight
    assert load_config("mcs", "sc2v2", ["checkpoint_path=run"]).agent.grounding_weight is None
