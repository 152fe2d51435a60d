"""Learning on a task of many steps, and the shipped policies' win rates."""

import pytest
from support import get_only_run, read_json

import commarl
from commarl.cli import main

COMMON_SETTINGS = {"quiet": True, "seed": 0, "threads": 1, "use_cuda": False, "env_args.backend": "sim"}


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("mcs", {"t_max": 40_000}),
        ("qmix", {"t_max": 12_000, "batch_size": 16, "epsilon_anneal_time": 10_000, "updates_per_episode": 0.5}),
    ],
)
def test_four_marines_learn_to_beat_three(method, settings):
    settings = settings | {"env_args.map_name": "4m_vs_3m", "test_nepisode": 50, "test_interval": 4000}
    win_rates = commarl.metrics(commarl.train(method, "sc2", **COMMON_SETTINGS, **settings))[
        "test_battle_won_mean"
    ].dropna()
    assert win_rates.iloc[0] < 0.3 and win_rates.max() > 0.9


@pytest.mark.parametrize(("name", "min_win_rate"), [("mcs_marine", 0.8), ("tactic_terran", 0.35), ("mcs_tactic", 0.35)])
def test_shipped_policy_reaches_its_win_rate(name, min_win_rate):
    assert main(["evaluate", f"pretrained:{name}", "with", "test_nepisode=100", "threads=1"]) == 0
    assert read_json(get_only_run() / "summary.json")["mean_win_rate"] > min_win_rate
