"""`commarl messages`, on a policy that depends on its messages and on one trained on two maps."""

import csv
import sys
from importlib.machinery import ModuleSpec
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import get_only_run, get_small_overrides

from commarl.cli import main
from commarl.studies.messages import figures, impairments, traces

SINGLE_LEVEL_FLAGS = ["--drop=0.5", "--delay=1", "--quantise=8", "--range=0"]


def train_run(algorithm, env, *overrides):
    config_flags = [f"--config={algorithm}", f"--env-config={env}"]
    assert main([*config_flags, "with", *get_small_overrides(algorithm, env), *overrides]) == 0


def read_csv(name):
    with Path("out", name).open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def umap_inputs(monkeypatch):
    """The inputs of a fake UMAP that returns the first two coordinates. The real one takes ten seconds to compile."""
    inputs = []

    def fit_transform(vectors):
        inputs.append(vectors)
        return vectors[:, :2]

    umap = SimpleNamespace(fit_transform=fit_transform)
    monkeypatch.setitem(sys.modules, "umap", SimpleNamespace(UMAP=lambda **_: umap, __spec__=ModuleSpec("umap", None)))
    return inputs


def test_each_impairment_has_the_expected_effect_on_a_signaling_policy(capsys):
    training_overrides = [
        "t_max=4000",
        "epsilon_anneal_time=4000",
        "batch_size_run=32",
        "batch_size=64",
        "buffer_size=5000",
    ]
    train_run(
        "maic",
        "signal",
        *training_overrides,
        "updates_per_episode=0.03",
        "lr=3e-3",
        "target_update_interval=200",
        "name==1+1",
    )

    assert (
        main(["messages", str(get_only_run()), "--out", "out", *SINGLE_LEVEL_FLAGS, "with", "test_nepisode=250"]) == 0
    )

    output = capsys.readouterr().out
    assert "skipped: range" in output
    rows = {row["fault"]: row for row in read_csv("faults.csv")}
    win_rates = {name: float(row["win_rate"]) for name, row in rows.items()}
    bits = {name: float(row["bits_per_step"]) for name, row in rows.items()}
    assert win_rates["unchanged"] == win_rates["quantise"] == 1
    assert win_rates["mute"] == win_rates["delay"] == pytest.approx(0.25, abs=0.08)
    assert win_rates["shuffle"] < 0.5 < win_rates["drop"] < 0.75
    assert bits == pytest.approx(
        {"unchanged": 256, "shuffle": 256, "mute": 0, "drop": 128, "delay": 0, "quantise": 80}, rel=0.15
    )
    assert float(rows["drop"]["win_rate_high"]) - float(rows["drop"]["win_rate_low"]) == pytest.approx(0.12, abs=0.01)
    assert rows["mute"]["team"] == "'=1+1"
    assert [(row["sender"], row["receiver"]) for row in read_csv("links.csv")] == [("1", "0"), ("0", "1")]
    figure_names = {path.name for path in Path("out").iterdir() if path.suffix not in (".csv", ".npz")}
    assert figure_names == {
        f"{stem}.{extension}" for stem in ("faults", "bits", "graph-1-_1_1-pair") for extension in ("png", "pdf")
    }

    # Each agent sends 4 values to its one teammate.
    assert "help =1+1 on pair (signal-v1)? With controls at evaluation only, yes: win rate 1.00 against" in output
    assert "this environment has no shared view; 128 bits per sender and step, 256 bits per step" in output
    (comparison,) = read_csv("communication.csv")
    assert float(comparison["gain"]) == pytest.approx(1 - win_rates["mute"])
    # Another episode has a different symbol 3 times in 4. Agent 1 observes nothing, so its message is constant.
    change_rates = {row["sender"]: float(row["action_change_rate"]) for row in read_csv("listening.csv")}
    assert change_rates["0"] == pytest.approx(0.75, abs=0.1)
    assert change_rates["1"] == 0
    with np.load("out/messages-1-_1_1-pair.npz") as arrays:
        from_observer = arrays["sender"] == 0
        assert arrays["episode"][from_observer].tolist() == list(range(250))
        symbols = arrays["entities"][from_observer, 0, arrays["feature_names"].tolist().index("symbol_2")]
        assert symbols.tolist() == (arrays["action"][from_observer] == 2).tolist()
        assert len(np.unique(arrays["message"][from_observer].round(3), axis=0)) == 4
    probe_scores = {row["target"]: float(row["score"]) for row in read_csv("probes.csv")}
    assert probe_scores["self.symbol_2"] > 0.9


def test_embeddings_are_projected_by_task_and_only_communicating_policies_are_impaired(umap_inputs, monkeypatch):
    for name in ("draw_impairment_scores", "draw_bandwidth_scores"):  # covered by the previous test
        monkeypatch.setattr(figures, name, lambda *_: None)
    for algorithm in ("mcs", "dt2gs"):
        train_run(algorithm, "sc2_multitask", "env_args.tasks=[3m,5m]", "t_max=100", "test_nepisode=1")
    options = ["--drop=", "--delay=", "--quantise=", "--range=0", "with", "test_nepisode=2"]

    assert main(["messages", str(get_only_run("mcs")), str(get_only_run("dt2gs")), "--out", "out", *options]) == 0

    points = read_csv("umap.csv")
    assert {(row["team"], row["task"]) for row in points} == set(product(("mcs", "dt2gs"), ("3m", "5m")))
    assert umap_inputs[0].shape[1] == 10
    assert {np.float32(row["x"]) for row in points} == {x for vectors in umap_inputs for x in vectors[:, 0]}
    assert all(vectors.any(1).all() for vectors in umap_inputs), "dead agents, whose embeddings are zero, are excluded"
    range_rows = [
        (row["team"], row["task"], row["bits_per_step"]) for row in read_csv("faults.csv") if row["fault"] == "range"
    ]
    assert range_rows == [("mcs", "3m", "0"), ("mcs", "5m", "0")]
    assert Path("out/umap.pdf").exists()


def test_duplicate_embeddings_are_projected_once_and_keep_their_order(umap_inputs):
    vectors = np.array([[3, 0], [1, 0], [3, 0], [2, 0]], np.float32)
    assert traces.project_embeddings(vectors).tolist() == vectors.tolist()
    assert len(umap_inputs[0]) == 3


def test_missing_umap_error_names_the_install_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "umap", None)
    train_run("dt2gs", "signal", "t_max=100")
    assert main(["messages", str(get_only_run())]) == 1
    assert 'pip install -e ".[umap]"' in capsys.readouterr().err


def test_task_without_a_win_rate_is_scored_by_its_return():
    row = impairments._summarize_episodes({"return": np.array([1.0, 3.0, 1.0, 3.0]), "ep_length": np.ones(4)})
    assert impairments.get_score_interval(row) == pytest.approx((2, 2 - 1.96 * 3**-0.5, 2 + 1.96 * 3**-0.5), abs=1e-3)


def test_invalid_arguments_are_reported_and_write_nothing(capsys):
    train_run("qmix", "signal", "t_max=100")
    run = str(get_only_run())
    for arguments, expected_message in [
        ([run], "neither messages nor latents"),
        ([run, "--drop=2"], "--drop"),
        ([run, "--delay=1.5"], "--delay"),
        ([run, "test_nepisode=5"], "after the word 'with'"),
        ([run, "--out", "results"], "not an empty directory"),
        (["nowhere"], "nowhere"),
    ]:
        assert main(["messages", *arguments]) == 1
        assert expected_message in capsys.readouterr().err
    assert not Path("messages").exists()
