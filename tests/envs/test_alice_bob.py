import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from commarl.envs.alice_bob.env import AliceBobSettings
from commarl.envs.alice_bob.layout import TASKS
from commarl.modules.task import Task
from commarl.runtime.seeding import derive_seeds

UP, DOWN, LEFT, RIGHT, STAY = range(5)


def create_env(task="233-0", n_envs=1, seed=0, **settings):
    env = AliceBobSettings(map_name=task, **settings).make(task, derive_seeds(n_envs, seed))
    env.reset(np.ones(n_envs, bool))
    return env


def create_env_with_positions(alice, bob, task="233-0", **settings):
    """Keys in the bottom row and goals in the top row, both in columns 2, 4 and 6."""
    env = create_env(task, **settings)
    positions = [alice, bob, *((x, y) for y in (8, 1) for x in (2, 4, 6))]
    env.frame[0, :-1] = np.ravel([(*position, 1) for position in positions])
    for destination, source_array in zip(env.view, env.expand(env.frame), strict=True):
        destination[...] = source_array
    return env


def run_steps(env, *steps):
    rewards = []
    for actions in steps:
        env.step(np.array([actions]))
        rewards.append(float(env.reward[0]))
    return rewards


def sample_actions(env, rng):
    return (rng.random(env.view.avail.shape) * env.view.avail).argmax(-1)


@pytest.mark.parametrize(("reward", "expected"), [("win_only", [-0.1] * 5 + [5]), ("per_pair", [-0.1, 1, 0, 1, 0, 5])])
def test_pair_opens_with_agents_next_to_key_and_goal_and_last_pair_wins(reward, expected):
    env = create_env_with_positions((1, 2), (1, 7), reward=reward)
    assert run_steps(env, (STAY, STAY), *[(RIGHT, RIGHT)] * 5) == pytest.approx(expected)
    assert (env.terminated[0], env.truncated[0], env.info["battle_won"][0]) == (True, False, 1)
    assert run_steps(env, (STAY, STAY)) == [0]


def test_key_does_not_open_the_goal_of_another_pair():
    env = create_env_with_positions((2, 2), (4, 7))
    run_steps(env, (STAY, STAY))
    assert env.view.state[0, 2::3].all()


def test_sharing_a_cell_costs_half_a_point():
    assert run_steps(
        create_env_with_positions((3, 4), (5, 4)), (RIGHT, LEFT), (STAY, STAY), (UP, STAY)
    ) == pytest.approx([-0.6, -0.6, -0.1])


def test_walls_keys_and_goals_block_and_teammates_do_not():
    env = create_env_with_positions((1, 1), (1, 2))
    assert env.view.avail[0].tolist() == [[False, True, False, False, True], [True, True, False, True, True]]
    with pytest.raises(ValueError, match="action 3 is not available to agent 0"):
        run_steps(env, (RIGHT, STAY))


def test_the_fiftieth_step_is_a_truncation():
    env = create_env_with_positions((3, 4), (5, 4))
    run_steps(env, *[(STAY, STAY)] * 49)
    assert not env.truncated[0]
    run_steps(env, (STAY, STAY))
    assert (env.terminated[0], env.truncated[0]) == (False, True)


def test_entity_rows_hold_offsets_and_identities_and_are_zero_out_of_view():
    def get_alice_rows(**settings):
        env = create_env_with_positions((2, 2), (5, 4), "233-1", **settings)
        return Task(env.spec, torch.device("cpu")).observed_rows(torch.from_numpy(env.view.obs[0]))[0]

    alice = get_alice_rows()
    assert alice.shape == (16, 17)
    assert alice[:8, :2].tolist() == [[0, 0], [-3, -2], [0, -6], [-2, -6], [-4, -6], [0, 1], [-2, 1], [-4, 1]]
    # Agents 0 and 1, keys 0, 1 and 3, goals 0, 1 and 4; then goal 0 again, in the cell above.
    assert alice[:, 2:].nonzero().tolist() == [
        [0, 0],
        [1, 1],
        [2, 10],
        [3, 11],
        [4, 13],
        [5, 5],
        [6, 6],
        [7, 9],
        [9, 5],
    ]
    assert alice[9, :2].tolist() == [0, -1]
    assert get_alice_rows(view_radius=2)[:8].any(1).tolist() == [True, False, False, False, False, True, True, False]


def test_paper_name_of_the_fourth_task_is_accepted():
    assert create_env("344-4").spec.name == "344-3"


@given(task=st.sampled_from(list(TASKS)), seed=st.integers(0, 1000))
def test_episodes_start_valid_stay_on_the_grid_and_are_independent_of_the_batch(task, seed):
    batched_env = create_env(task, 5, seed)
    single_env = create_env(task, 1, seed)
    rng = np.random.default_rng(seed)
    n_agents = batched_env.spec.n_agents
    for positions in batched_env.view.state.reshape(5, -1, 3):
        assert len({(x, y) for x, y, _ in positions}) == len(positions)
        assert positions[n_agents:, 1].tolist() == [8] * batched_env.n_pairs + [1] * batched_env.n_pairs
    for _ in range(55):
        actions = sample_actions(batched_env, rng)
        for env in (batched_env, single_env):
            env.step(actions[: env.n_envs])
            env.reset(env.terminated | env.truncated)
        assert np.array_equal(batched_env.view.obs[0], single_env.view.obs[0])
        assert np.array_equal(batched_env.expand(batched_env.frame).obs, batched_env.view.obs)
        assert 1 <= batched_env.view.obs[..., 9:11].min() <= batched_env.view.obs[..., 9:11].max() <= 8


@pytest.mark.parametrize(("task", "rate"), [("233-0", 0.0009), ("344-0", 0.0017)])
def test_random_policy_win_rate_matches_the_reference_implementation(task, rate):
    env = create_env(task, 40_000)
    rng = np.random.default_rng(0)
    for _ in range(50):
        env.step(sample_actions(env, rng))
    assert env.terminated.mean() == pytest.approx(rate, rel=0.5)
