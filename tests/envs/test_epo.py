"""SMACv2's extended partial observability in the simulator."""

from pathlib import Path

import numpy as np
import pytest
from envs.battle_helpers import EAST, STOP, TARGET, BattleHarness, create_battle_env, sample_actions
from support import get_only_run, read_json

from commarl.cli import main
from commarl.envs.battle.records import IDLE
from commarl.envs.battle.settings import BattleSettings

HIDDEN_POSITION = (30, 24)  # beyond the sight of every agent in these tests


def create_duel_env(n_envs=1, **env_args):
    """Return three marines against one. At the reset, they are 14 apart, and the sight range is 9."""
    env = create_battle_env("3m_vs_1m", n_envs, step_mul=1, **env_args)
    env.unit_records["order"] = IDLE
    env.unit_records["weapon_layers"] = 0
    return env


def step_with_positions(env, agent_xs, enemy_position=(20, 16), dead_agents=()):
    """Put the agents on the line y = 16, step, and return which agents observe the enemy [B,3]."""
    units = env.unit_records
    units["x"], units["y"] = [*agent_xs, enemy_position[0]], [16, 16, 16, enemy_position[1]]
    units["health"][:, list(dead_agents)] = 0
    env.step(np.where(env.view.alive, STOP, 0))
    return env.view.obs[..., 4:9].any(-1)


def test_only_the_first_agent_to_sight_an_enemy_observes_it():
    env = create_duel_env(prob_obs_enemy=0)
    assert step_with_positions(env, [4, 6, 12]).tolist() == [[False, False, True]]
    assert step_with_positions(env, [16, 14, 12]).tolist() == [[False, False, True]]
    assert env.view.obs[0, 2, 4:9] == pytest.approx([0, 8 / 9, 8 / 9, 0, 1])


def test_spotter_of_a_simultaneous_sighting_is_uniformly_random():
    is_observed = step_with_positions(create_duel_env(3000, prob_obs_enemy=0), [12, 14, 16])
    assert (is_observed.sum(1) == 1).all()
    assert is_observed.mean(0) == pytest.approx([1 / 3] * 3, abs=0.03)


def test_spotter_keeps_its_right_while_the_enemy_is_out_of_sight():
    env = create_duel_env(prob_obs_enemy=0)
    step_with_positions(env, [4, 6, 12])
    assert not step_with_positions(env, [16, 14, 4]).any()
    assert step_with_positions(env, [16, 14, 12]).tolist() == [[False, False, True]]


def test_death_of_the_spotter_starts_a_new_sighting_in_the_same_step():
    env = create_duel_env(prob_obs_enemy=0)
    step_with_positions(env, [12, 4, 6])
    assert step_with_positions(env, [12, 14, 6], dead_agents=[0]).tolist() == [[False, True, False]]


def test_reset_clears_the_spotters_of_the_selected_environments_only():
    env = create_duel_env(2, prob_obs_enemy=0)
    step_with_positions(env, [4, 6, 12])
    env.reset(np.array([True, False]))
    assert step_with_positions(env, [16, 6, 4]).tolist() == [[True, False, False], [False, False, False]]


def test_rights_are_sampled_independently_and_once_per_spotter():
    env = create_duel_env(4000, prob_obs_enemy=0.3)
    assert not step_with_positions(env, [12, 4, 6])[:, 1:].any()
    is_observed = step_with_positions(env, [12, 14, 16])
    assert is_observed.mean(0) == pytest.approx([1, 0.3, 0.3], abs=0.03)
    assert is_observed.all(1).mean() == pytest.approx(0.09, abs=0.02)

    assert not step_with_positions(env, [12, 14, 16], HIDDEN_POSITION).any()
    assert np.array_equal(step_with_positions(env, [12, 14, 16]), is_observed)

    step_with_positions(env, [12, 14, 6], dead_agents=[0])
    is_observed_after_death = step_with_positions(env, [12, 14, 16])
    assert is_observed_after_death[is_observed[:, 2]].mean(0) == pytest.approx([0, 1, 0.3], abs=0.05)


def test_sight_ratio_determines_the_spotter():
    env = create_duel_env(prob_obs_enemy=0, sight_ratio=0.5)
    assert step_with_positions(env, [12, 14, 16]).tolist() == [[False, False, True]]


def test_shared_view_shares_an_enemy_only_while_an_agent_with_the_right_observes_it():
    env = create_duel_env(prob_obs_enemy=0, shared_view=True)
    assert step_with_positions(env, [4, 6, 12]).all()
    assert env.view.obs[0, 0, 4:9] == pytest.approx([0, 16 / 9, 16 / 9, 0, 1])
    assert not step_with_positions(env, [16, 14, 4]).any()


def test_without_action_mask_a_distant_enemy_is_selectable_and_its_flag_reports_the_range():
    env = create_duel_env(action_mask=False)
    step_with_positions(env, [4, 12, 16])
    assert env.view.avail[0, :, TARGET].tolist() == [True, True, True]
    assert env.view.obs[0, :, 4].tolist() == [0, 0, 1]


def test_without_action_mask_dead_units_and_healers_are_not_selectable():
    allies = [("medivac", 4, 4), ("medivac", 4, 8), ("marine", 28, 4), ("marine", 28, 8)]
    battle = BattleHarness(allies, [("marine", 4, 28), ("marine", 8, 28)], passive_enemies=True, action_mask=False)
    battle.allies[3]["health"] = battle.enemies[1]["health"] = 0
    battle.run_steps(1)

    healer_mask, _, marine_mask, _ = battle.env.view.avail[0, battle.unit_indices[:4], TARGET:]
    assert (TARGET + np.flatnonzero(healer_mask)).tolist() == [battle.get_heal_action(2)]
    assert (TARGET + np.flatnonzero(marine_mask)).tolist() == [battle.get_attack_action(0)]


def test_target_out_of_range_leaves_the_previous_order_active():
    battle = BattleHarness([("marine", 16, 8)], [("marine", 16, 20)], passive_enemies=True, action_mask=False)
    battle.run_steps(1, EAST)
    battle.run_steps(30, battle.get_attack_action(0))

    assert (battle.allies[0]["x"], battle.allies[0]["y"]) == pytest.approx((18, 8))
    assert battle.env.frame[0, -2] == TARGET  # the last action


def test_target_in_range_is_attacked_without_action_mask():
    battle = BattleHarness([("marine", 16, 16)], [("marine", 16, 20)], passive_enemies=True, action_mask=False)
    battle.run_steps(1)
    battle.run_steps(10, battle.get_attack_action(0))

    assert battle.enemies[0]["health"] == 45 - 6


def test_rights_do_not_change_the_battle():
    envs = [create_battle_env("zerg_5_vs_5", 8, prob_obs_enemy=probability) for probability in (1, 0.5)]
    rng = np.random.default_rng(0)
    for _ in range(60):
        actions = sample_actions(envs[0], rng)
        for env in envs:
            env.step(actions)
            env.reset(env.terminated.copy())
    default_env, epo_env = envs

    assert np.array_equal(epo_env.get_unit_tables(epo_env.frame), default_env.get_unit_tables(default_env.frame))
    assert not np.array_equal(epo_env.view.obs, default_env.view.obs)


@pytest.mark.parametrize("shared_view", [False, True])
@pytest.mark.parametrize("sight_args", [{"sight_ratio": 0.5}, {"train_sight_ratios": [0.2, 5]}])
def test_frames_reproduce_the_views_and_a_restored_state_continues_identically(sight_args, shared_view):
    env_args = {"prob_obs_enemy": 0.5, "action_mask": False, "shared_view": shared_view} | sight_args
    settings = BattleSettings(map_name="terran_6_vs_5", backend="sim", **env_args)
    env = settings.make_for_training("terran_6_vs_5", np.arange(8, dtype=np.uint64))
    restored_env = settings.make_for_training("terran_6_vs_5", np.zeros(8, np.uint64))
    env.reset(np.ones(8, bool))
    rng = np.random.default_rng(0)
    frames, views = [], []
    for step_index in range(120):
        frames.append(env.frame.copy())
        views.append([array.copy() for array in env.view])
        if step_index == 20:
            restored_env.load_state_dict(env.state_dict())
        actions = sample_actions(env, rng)
        for batch in [env, restored_env] if step_index >= 20 else [env]:
            batch.step(actions)
            if step_index % 5 == 0:  # so that ended episodes are also stepped
                batch.reset(batch.terminated.copy())

    for actual, expected in zip(env.expand(np.concatenate(frames)), zip(*views, strict=True), strict=True):
        assert np.array_equal(actual, np.concatenate(expected))
    assert np.array_equal(restored_env.frame, env.frame)
    assert np.array_equal(restored_env.view.obs, env.view.obs)


def test_frames_without_rights_are_rejected():
    with pytest.raises(ValueError, match=r"frames must have the shape \(1, 55\), not \(1, 46\)"):
        create_battle_env("3m", prob_obs_enemy=0).expand(create_battle_env("3m").frame)


def test_tactic_collects_frames_without_rights_then_pretrains_and_trains():
    env_args = ["map_name=terran_2_vs_2", "prob_obs_enemy=0", "action_mask=False", "train_sight_ratios=[0.5,2]"]
    overrides = [f"env_args.{env_arg}" for env_arg in env_args]
    overrides += ["collect.episodes=4", "pretrain.steps=2", "pretrain.episodes=2", "batch_size_run=2", "batch_size=2"]
    overrides += ["buffer_size=4", "t_max=450", "test_nepisode=1", "threads=1"]
    assert main(["--config=tactic", "--env-config=sc2v2", "with", *overrides]) == 0

    assert read_json(get_only_run("tactic") / "summary.json")["status"] == "COMPLETED"
    (shard_path,) = Path("results/datasets").glob("*/shard-00000.npz")
    assert np.load(shard_path)["frames"].shape[1] == 4 * 7 + 2 + 1
