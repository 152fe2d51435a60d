"""The numbers in a report. test_report_page.py covers the page and the figures."""

import json
import shutil
from pathlib import Path

import pytest
from report_runs import read_report_rows, write_evaluation, write_fork_run, write_run
from support import get_small_overrides

from commarl.cli import main
from commarl.studies.report import building

FINAL_TABLE = "tables/*-final.csv"


@pytest.fixture(autouse=True)
def disable_drawing(monkeypatch):
    """Drawing takes a hundred times as long as the rest."""
    monkeypatch.setattr(building, "draw_chart", lambda *_: None)
    monkeypatch.setattr(building, "write_page", lambda *_: None)


def run_report(*arguments):
    assert main(["report", *map(str, arguments or ["results"]), "--out", "out"]) == 0


def test_settings_split_groups_only_if_they_can_change_results():
    write_run("qmix", 1, [0, 0, 0.2], threads=1, log_interval=5, local_results_path="a", label="x", use_cuda=True)
    device = {"use_cuda": False, "cuda_graphs": False}
    write_run("qmix", 2, [0, 0, 0.4], threads=8, log_interval=9, local_results_path="b", test_nepisode=8, **device)
    write_run("qmix", 1, [0, 0, 0.9], lr=0.01, batch_size=64)
    run_report()
    assert read_report_rows(FINAL_TABLE, "method", "win_rate", "low", "high", "seeds") == [
        ("qmix (lr=0.001)", 0.3, 0, 1, 2),
        ("qmix (lr=0.01)", 0.9, None, None, 1),
    ]
    assert read_report_rows("runs.csv", "settings")[2] == ("lr=0.01, batch_size=64",)

    write_run("qmix", 3, [0, 0, 0.6], lr=0.1)
    run_report("results", "--ignore", "lr")
    assert read_report_rows(FINAL_TABLE, "win_rate", "seeds") == [(0.4, 3), (0.9, 1)]


def test_unusual_env_args_are_labeled_even_if_only_one_method_used_them():
    for name, step_mul in [("iql", 8), ("qmix", 4), ("vdn", 8)]:
        write_run(name, 1, [0, 0, 1], env_args={"step_mul": step_mul})
    run_report()
    assert read_report_rows(FINAL_TABLE, "method") == [("iql",), ("qmix (step_mul=4)",), ("vdn",)]


def test_fine_tuning_and_different_pretraining_are_not_pooled_as_seeds():
    source = write_run("tactic", 1, [0, 0, 0.1], pretrained_path="")
    write_run("tactic", 2, [0, 0, 0.2], pretrained_path="", checkpoint_path=str(source / "models" / "200"))
    for seed, weight in [(3, 0), (4, 1), (5, 1)]:
        pretraining_run = write_run("tactic_pretrain", seed, [0], kind="pretraining", pretrain={"dynamics": weight})
        write_run("tactic", seed, [0, 0, seed / 10], pretrained_path=str(pretraining_run))
    run_report()
    assert sorted(read_report_rows(FINAL_TABLE, "win_rate", "seeds")) == [(0.1, 1), (0.2, 1), (0.3, 1), (0.45, 2)]


def test_backends_share_a_plot_but_are_neither_pooled_nor_compared():
    write_run("qmix", 1, [0, 0, 0.2])
    write_run("qmix", 2, [0, 0, 0.2])
    for seed in (1, 2):
        write_run("qmix", seed, [0, 0, 0.4], backend="sim-v2")
        write_run("vdn", seed, [0, 0, 0.3], backend="sim-v2")
    write_fork_run("results/old/1", [0, 150], [0, 0.8])
    run_report()
    labels = {("qmix (sim-v1)",), ("qmix (sim-v2)",), ("vdn (sim-v2)",), ("qmix (sc2, PyMARL)",)}
    assert set(read_report_rows("tables/3m-tasks_by_steps.csv", "method")) == labels
    assert read_report_rows("tables/3m-improvement.csv", "method", "over", "probability") == [
        ("qmix (sim-v2)", "vdn (sim-v2)", 1),
        ("vdn (sim-v2)", "qmix (sim-v2)", 0),
    ]


def test_seeds_are_aligned_by_step_and_only_finished_ones_give_final_scores():
    write_run("mcs", 1, [0, 0.5, 1.0], [0, 100, 210])
    write_run("mcs", 2, [0, 0.25, 0.5, 0.8], [0, 50, 150, 200])
    write_run("mcs", 3, [0, 0.05], [0, 200], status="FAILED")
    run_report()
    curve = read_report_rows("tables/3m-tasks_by_steps.csv", "steps", "win_rate", "seeds")
    assert curve == [(0, 0, 3), (100, 0.3, 3), (210, 0.9, 2)]  # at 100: 0.5, 0.375 and 0.025
    assert read_report_rows("tables/3m-tasks_by_time.csv", "seconds", "win_rate") == [(0, 0), (1, 0.3), (2.1, 0.9)]
    assert read_report_rows(FINAL_TABLE, "win_rate", "seeds") == [(0.9, 2)]
    assert "Excluded: mcs, 1 failed" in Path("out/tables/3m-final.tex").read_text()
    assert read_report_rows("runs.csv", "status", "final_win_rate") == [
        ("finished", 1),
        ("finished", 0.8),
        ("failed", 0.05),
    ]


def test_smoothing_is_centered_and_preserves_the_last_evaluation():
    write_run("mcs", 1, [0, 0.9, 0, 0.3, 0.6])
    run_report("results", "--smooth", "3")
    assert read_report_rows("tables/3m-tasks_by_steps.csv", "win_rate") == [(0,), (0.3,), (0.4,), (0.3,), (0.6,)]


def test_run_counts_once_when_resumed_copied_retried_or_listed_twice():
    run = write_run("mcs", 1, [0, 0.9, 0.5, 0.6], [0, 100, 100, 200])
    write_run("mcs", 1, [0, 0.1], status="RUNNING")
    shutil.copytree(run, "copy/1")
    Path("results/loop").symlink_to(Path("results").resolve())
    run_report("results", run, "copy", Path("results").resolve())
    assert read_report_rows("tables/3m-tasks_by_steps.csv", "win_rate", "seeds") == [(0, 1), (0.5, 1), (0.6, 1)]
    assert read_report_rows("runs.csv", "status") == [("finished",), ("duplicate",), ("duplicate",)]


def test_single_task_baselines_are_averaged_over_the_series_with_their_budget():
    series = {"series": "marine"}
    for seed, (easy, hard) in enumerate([(1.0, 0.2), (0.6, 0.6)]):
        write_run(
            "mcs", seed, {"3m": [0, 0, easy], "8m": [0, 0, hard], "4m": [0, 0, 0]}, unseen=["4m"], env_args=series
        )
        write_run("mat", seed, {"3m": [0, 0.2, easy]})
        write_run("mat", seed, {"8m": [0, 0.4, hard / 2]}, lr=0.5)  # tuned for its task
    write_run("vdn", 0, {"3m": [0, 0, 1]})
    run_report()
    final_rows = read_report_rows(FINAL_TABLE, "task", "budget", "win_rate", "low", "high")
    means = [tuple(values) for task, *values in final_rows if task == "mean"]
    assert means == [("200 per task, 400 in all", 0.5, 0, 1), ("200 in all", 0.6, 0.6, 0.6)]  # vdn has none
    assert read_report_rows("tables/*-mean_by_steps.csv", "steps", "win_rate")[:3] == [(0, 0), (200, 0.3), (400, 0.5)]
    assert ("mcs", "3m", 100, 0.8) in read_report_rows(
        "tables/*-tasks_by_steps.csv", "method", "task", "steps", "win_rate"
    )
    assert read_report_rows("tables/*-transfer.csv", "method", "task", "win_rate", "seeds") == [("mcs", "4m", 0, 2)]
    assert ("mcs", "interquartile mean", 0.6) in read_report_rows(
        "tables/*-aggregate.csv", "method", "statistic", "win_rate"
    )
    assert "differ by task: mat (single-task, 200 each): lr" in next(Path("out/tables").glob("*-final.tex")).read_text()


def test_run_with_one_policy_per_task_is_a_single_task_baseline():
    win_rates = {"3m": [0, 0, 1], "8m": [0, 0, 0.5]}
    write_run("mcs", 1, win_rates, env_args={"task_shares": [3, 1]})
    write_run("qmix", 1, win_rates, teams=2)
    run_report()
    assert read_report_rows(FINAL_TABLE, "method", "budget", "win_rate")[-1] == (
        "qmix (single-task, 100 each)",
        "100 per task, 200 in all",
        0.75,
    )
    assert [steps for (steps,) in read_report_rows("tables/*-tasks_by_steps.csv", "steps")][2::3] == [150, 100, 50, 100]
    assert read_report_rows("runs.csv", "final_win_rate", "8m/final_win_rate") == [(0.75, 0.5)] * 2


@pytest.mark.parametrize("relocate", [shutil.move, shutil.copytree])
def test_evaluations_belong_to_their_runs_and_are_never_seeds(relocate):
    for seed, ratio in [(1, 0.2), (2, 0.2), (1, 1.0)]:
        run = write_run("tactic", seed, [0, 0, 0.5], env_args={"sight_ratio": ratio})
        write_evaluation(run, {"3m": 0.1 * seed}, env_args={"sight_ratio": 5.0})
    write_evaluation(run, {"3m": 0.5}, env_args={"sight_ratio": 5.0}, seed=9, test_nepisode=96)  # the same policy again
    write_evaluation(run, {"3m": 0.3}, channel={"drop": 0.5})
    write_evaluation(run, {"3m": 0.2}, step=100)
    write_evaluation(run, {"3m": 0.6}, t_max=5)
    write_evaluation(run, {"12m": 0.7})
    write_run("tactic", 3, [0, 0, 0.5], root="elsewhere")  # its directory has the same number as the first
    relocate("results", "moved")
    run_report("moved", "elsewhere")
    assert read_report_rows("tables/sight-3m.csv", "train_ratio", "test_ratio", "win_rate", "seeds") == [
        (0.2, 5, 0.15, 2),
        (1, 1, 0.6, 1),
        (1, 5, 0.4, 1),
    ]
    assert read_report_rows("tables/*-conditions.csv", "condition", "win_rate") == [
        ("as trained", 0.6),
        ("channel.drop=0.5", 0.3),
        ("checkpoint=100", 0.2),
    ]
    assert read_report_rows("tables/*-transfer.csv", "task", "win_rate") == [("12m", 0.7)]
    assert read_report_rows("tables/*ratio_1-final.csv", "win_rate", "seeds") == [(0.5, 2)]


def test_last_training_evaluation_is_the_baseline_without_an_as_trained_evaluation():
    write_evaluation(write_run("mcs", 1, [0, 0, 0.5]), {"3m": 0.25}, channel={"drop": 1})
    run_report()
    conditions = read_report_rows("tables/3m-conditions.csv", "condition", "win_rate")
    assert conditions == [("last test in training", 0.5), ("channel.drop=1", 0.25)]


def test_evaluation_without_its_training_run_is_listed_separately():
    evaluation_directory = write_evaluation(write_run("qmix", 1, [0, 0, 0.5]), {"3m": 0.25})
    write_run("qmix", 1, [0, 0, 0.5], root="elsewhere", lr=0.5)
    run_report(evaluation_directory, "elsewhere")
    assert read_report_rows("tables/other-evaluations.csv", "name", "win_rate") == [("qmix", 0.25)]
    assert not list(Path("out/tables").glob("*-conditions.csv"))


def test_two_numeric_settings_make_a_grid():
    cells = [(threshold, beta, threshold * beta) for threshold in (0.1, 0.5) for beta in (0.1, 1)]
    for threshold, beta, rate in cells:
        write_run("mcs", 1, [0, 0, rate], gate={"threshold": threshold}, beta=beta)
    run_report()
    assert read_report_rows("tables/3m-grid_mcs.csv", "gate.threshold", "beta", "win_rate") == [
        pytest.approx(cell) for cell in cells
    ]


def test_return_is_used_for_tasks_without_a_win_rate():
    write_run("mappo", 1, {"spread": [0, 0, -0.5]}, env="gymma", has_wins=False)
    write_run("mappo", 1, [0, 0, 0.5])
    run_report()
    assert read_report_rows("tables/spread-final.csv", "return") == [(-10,)]
    assert read_report_rows("runs.csv", "final_win_rate", "final_return") == [(0.5, 10), (None, -10)]
    run_report("results", "--metric", "return")
    assert read_report_rows("tables/3m-final.csv", "return") == [(10,)]


def test_fork_run_directories_are_read():
    write_fork_run("results/sacred/1", [48, 150], [0, 0.5], seed=1)  # finished, though PyMARL says RUNNING
    write_fork_run("results/sacred/3m/qmix/1", [23, 140], [0, 0.7], "COMPLETED", times=[2, 30], seed=2)
    write_fork_run("results/sacred/2", [31], [0.3], seed=3)
    Path("results/sacred/_sources").mkdir()
    run_report()
    assert read_report_rows("runs.csv", "status", "backend", "final_win_rate", "final_return") == [
        ("finished", "sc2", 0.5, 10),
        ("unfinished", "sc2", 0.3, 6),
        ("finished", "sc2", 0.7, None),
    ]
    assert read_report_rows(FINAL_TABLE, "win_rate", "seeds") == [(0.6, 2)]
    assert read_report_rows("tables/3m-tasks_by_time.csv", "seconds", "seeds") == [
        (2, 1),
        (30, 1),
    ]  # info.json has no times


@pytest.mark.parametrize("name", ["config.json", "summary.json", "metrics.jsonl"])
@pytest.mark.parametrize("corrupt_content", [None, b'{"3m/test_\xff\n', b'["3m/test_"]\n'])
def test_unreadable_run_is_listed_and_does_not_abort_the_report(name, corrupt_content, capsys):
    write_run("mcs", 1, [0, 0, 0.5])
    file = write_run("mcs", 2, [0, 0, 0.9]) / name
    if corrupt_content:
        file.write_bytes(corrupt_content)
    else:
        file.unlink()
    run_report()
    assert read_report_rows("runs.csv", "status") == [("finished",), ("unreadable",)]
    assert read_report_rows(FINAL_TABLE, "win_rate", "seeds") == [(0.5, 1)]
    assert f"unreadable: {file.parent}: " in capsys.readouterr().err


def test_live_run_is_read_up_to_its_last_complete_line():
    run = write_run("mcs", 1, [0, 0.5], status="RUNNING")
    with (run / "metrics.jsonl").open("a") as log:
        log.write('{"t_env": 200, "seconds": 2, "metrics": {"3m/test_bat')
    run_report()
    assert read_report_rows("runs.csv", "status", "final_win_rate") == [("unfinished", 0.5)]


def test_new_report_removes_its_stale_files_and_preserves_user_files(capsys):
    first = write_run("mcs", 1, [0, 0, 0.5])
    second = write_run("mcs", 1, {"8m": [0, 0, 0.5]})
    run_report(first)
    Path("out/tables/user.csv").write_text("user content")
    run_report(second)
    assert not list(Path("out/tables").glob("3m*"))
    Path("out/tables/3m-final.tex").write_text("user content")

    assert main(["report", str(first), "--out", "out"]) == 1
    assert "3m-final.tex is not from an earlier report" in capsys.readouterr().err
    assert [Path("out/tables", name).read_text() for name in ("user.csv", "3m-final.tex")] == ["user content"] * 2
    assert read_report_rows("runs.csv", "tasks") == [("8m",)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "'nowhere' is not a directory"),
        (["empty"], "found no run below empty"),
        (["results", "--ignore", "lrr"], "Did you mean 'lr'?"),
        (["results", "--smooth", "0"], "odd number"),
    ],
)
def test_invalid_arguments_are_reported(arguments, message, capsys):
    write_run("mcs", 1, [0, 0, 0.5])
    Path("empty").mkdir()
    assert main(["report", *arguments]) == 1
    assert message in capsys.readouterr().err
    assert not Path("report").exists()


def test_report_reads_the_output_of_real_training_and_evaluation():
    assert main(["--config=qmix", "--env-config=sc2", "with", *get_small_overrides("qmix"), "t_max=400"]) == 0
    (run,) = Path("results/sacred/qmix").glob("*/1")
    assert main(["evaluate", str(run), "--sight-ratios", "0.5,1", "with", "test_nepisode=2"]) == 0
    assert main(["evaluate", str(run), "with", "test_nepisode=2", "env_args.step_mul=4"]) == 0
    summary = json.loads((run / "summary.json").read_text())
    run_report("results", "--metric", "return")
    assert read_report_rows(FINAL_TABLE, "return", "seeds") == [(round(summary["tasks"]["3m"]["return_mean"], 6), 1)]
    assert read_report_rows("tables/sight-3m.csv", "condition", "test_ratio") == [
        ("as trained", 0.5),
        ("as trained", 1),
    ]
    assert read_report_rows("tables/3m-conditions.csv", "condition") == [("as trained",), ("step_mul=4",)]
