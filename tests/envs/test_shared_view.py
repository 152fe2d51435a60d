import numpy as np
import pytest
from envs.battle_helpers import create_battle_env
from envs.test_alice_bob import create_env_with_positions

from commarl.envs.battle.frame import HEALTH, N_COLUMNS, X, Y

# The agents have a sight range of 9. Agent 0 sees no unit, agent 1 sees enemy 0, and agent 2 sees enemy 1.
MARINE_POSITIONS = [(3, 10), (15, 10), (28, 22), (18, 14), (28, 16), (3, 24)]


def expand_marines(dead_units=(), **env_args):
    """Return each agent's rows [3,5,5] (three enemies, then two teammates), and the action masks."""
    env = create_battle_env("3m", **env_args)
    units = env.frame[0, : 6 * N_COLUMNS].reshape(6, N_COLUMNS)
    units[:, [X, Y]] = MARINE_POSITIONS
    units[list(dead_units), HEALTH] = 0
    view = env.expand(env.frame)
    return view.obs[0, :, 4:29].reshape(3, 5, 5), view.avail


def test_agent_observes_units_of_teammates_relative_to_itself():
    own_rows, own_avail = expand_marines()
    rows, avail = expand_marines(shared_view=True)
    assert not own_rows[0].any()
    expected = [
        [0, 241**0.5 / 9, 15 / 9, 4 / 9, 1],
        [0, 661**0.5 / 9, 25 / 9, 6 / 9, 1],
        [0, 0, 0, 0, 0],
        [1, 12 / 9, 12 / 9, 0, 1],
        [1, 769**0.5 / 9, 25 / 9, 12 / 9, 1],
    ]
    assert rows[0] == pytest.approx(np.array(expected))
    assert rows[1, 0] == pytest.approx([1, 5 / 9, 3 / 9, 4 / 9, 1])
    assert np.array_equal(avail, own_avail)


def test_dead_agent_neither_shares_nor_receives():
    rows, _ = expand_marines(dead_units=[1], shared_view=True)
    assert rows[0].any(-1).tolist() == [False, True, False, False, True]
    assert not rows[1].any()


@pytest.mark.parametrize(("sight_scaling", "divisor"), [("scaled", 5.4), ("base", 9)])
def test_shared_rows_follow_sight_ratio_and_scaling(sight_scaling, divisor):
    # A range of 5.4 includes enemy 0, at 5 from agent 1, and excludes enemy 1, at 6 from agent 2.
    rows, _ = expand_marines(shared_view=True, sight_ratio=0.6, sight_scaling=sight_scaling)
    assert rows[0].any(-1).tolist() == [True, False, False, True, True]
    assert rows[0, 0, 2:4] == pytest.approx([15 / divisor, 4 / divisor])


def test_alice_bob_agent_observes_entities_of_teammate_relative_to_itself():
    own_view = create_env_with_positions((1, 2), (7, 7), view_radius=1).view
    view = create_env_with_positions((1, 2), (7, 7), view_radius=1, shared_view=True).view
    own_rows, rows = (obs[0, 0, 11:].reshape(7, 3) for obs in (own_view.obs, view.obs))
    assert np.flatnonzero(own_rows[:, 0]).tolist() == [4]  # the goal at (2, 1)
    assert np.flatnonzero(rows[:, 0]).tolist() == [0, 3, 4]  # also the teammate, and the key at (6, 8)
    assert rows[[0, 3, 4], 1:].tolist() == [[-6, -5], [-5, -6], [-1, 1]]
    assert np.array_equal(view.avail, own_view.avail)
