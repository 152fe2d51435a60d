"""Entity rows, visibility, TACTIC's egocentric state and rendering, each checked against the unit table."""

import numpy as np
import pytest
from envs.battle_helpers import BattleHarness, create_battle_env, sample_actions

from commarl.envs.battle.frame import COOLDOWN, ENERGY, HEALTH, SHIELD, TYPE, X, Y
from commarl.envs.battle.units import UNIT_NAMES, UNIT_TYPES
from commarl.envs.interface import NO_INDEX
from commarl.envs.simulator.drawing import SHOT_COLORS, TEAM_COLORS

TASKS = ["3m", "2s3z", "3s_vs_4z", "6h_vs_8z", "MMM2", "1c3s5z", "bane_vs_bane", "terran_7_vs_3", "protoss_5_vs_5"]
OPTIONAL_FEATURES = {
    "obs_last_action": True,
    "obs_timestep_number": True,
    "obs_own_pos": True,
    "state_timestep_number": True,
}
UNIT_TYPE_LIST = list(UNIT_TYPES.values())


def run_random_battle(task, steps=14, **env_args):
    env = create_battle_env(task, 8, **env_args)
    rng = np.random.default_rng(0)
    for _ in range(steps):
        env.step(sample_actions(env, rng))
    return env


def extract_rows(rows, flat):
    values = np.where(rows.source == NO_INDEX, rows.constant, flat[rows.source])
    return values * (flat[rows.present] > 0)[:, None]


def get_normalized_vitals(unit):
    unit_type = UNIT_TYPE_LIST[int(unit[TYPE])]
    return (
        unit[HEALTH] / unit_type.health,
        unit[SHIELD] / (unit_type.shield or 1),
        (unit[COOLDOWN] + unit[ENERGY]) / unit_type.cooldown_divisor,
    )


def get_row_order(agent, n_units):
    return [agent, *(other for other in range(n_units) if other != agent)]


@pytest.mark.parametrize("env_args", [{}, OPTIONAL_FEATURES], ids=["plain", "extras"])
@pytest.mark.parametrize("task", TASKS)
def test_observed_rows_describe_the_units_in_sight(task, env_args):
    env = run_random_battle(task, **env_args)
    n_agents = env.spec.n_agents
    for index, agent in np.ndindex(env.view.alive.shape):
        table = env.get_unit_tables(env.frame)[index]
        sight = UNIT_TYPE_LIST[int(table[agent, TYPE])].sight if env.scenario.random_teams else 9
        expected = np.zeros((len(table), 19))
        for row, other in enumerate(get_row_order(agent, len(table))):
            x, y = table[other, [X, Y]] - table[agent, [X, Y]]
            if table[agent, HEALTH] > 0 and table[other, HEALTH] > 0 and np.hypot(x, y) < sight:
                flag = other < n_agents or env.view.avail[index, agent, 6 + other - n_agents]
                expected[row, :6] = (
                    flag,
                    np.hypot(x, y) / sight,
                    x / sight,
                    y / sight,
                    *get_normalized_vitals(table[other])[:2],
                )
                expected[row, [6 + int(table[other, TYPE]), 16 + (row > 0) + (other >= n_agents)]] = 1

        np.testing.assert_allclose(
            extract_rows(env.spec.entities.observed, env.view.obs[index, agent]), expected, atol=1e-5
        )


@pytest.mark.parametrize("task", TASKS)
def test_state_rows_describe_every_living_unit(task):
    env = run_random_battle(task, **OPTIONAL_FEATURES)
    for table, state in zip(env.get_unit_tables(env.frame), env.view.state, strict=True):
        expected = np.zeros((len(table), 17))
        for row in np.flatnonzero(table[:, HEALTH]):
            ally = row < env.spec.n_agents
            health, shield, cooldown = get_normalized_vitals(table[row])
            x, y = (table[row, [X, Y]] - 16) / env.scenario.walkable_area.extent
            expected[row, :7] = ally, not ally, x, y, health, shield, cooldown if ally else 0
            expected[row, 7 + int(table[row, TYPE])] = 1

        np.testing.assert_allclose(extract_rows(env.spec.entities.state, state), expected, atol=1e-5)


def test_without_team_flags_rows_have_the_sixteen_published_features():
    assert create_battle_env("MMM2", team_flags=False).spec.entities.observed.source.shape == (22, 16)


@pytest.mark.parametrize("task", ["MMM2", "terran_7_vs_3"])
def test_each_target_action_points_at_the_row_of_its_unit(task):
    env = run_random_battle(task, steps=8)
    layout = env.spec.entities
    n_agents = env.spec.n_agents
    roles = set()
    for index, agent, target_index in np.argwhere(env.view.avail[..., layout.n_untargeted_actions :]):
        is_healer = extract_rows(layout.observed, env.view.obs[index, agent])[0, layout.healer_column] == 1
        row = layout.heal_targets[agent, target_index] if is_healer else layout.targets[target_index]

        assert is_healer == (UNIT_NAMES[int(env.get_unit_tables(env.frame)[index, agent, TYPE])] == "medivac")
        assert get_row_order(agent, env.n_units)[row] == (target_index if is_healer else n_agents + target_index)
        roles.add(is_healer)
    assert roles == {False, True}


@pytest.mark.parametrize(
    ("env_args", "expected_distance"),
    [
        ({}, 4 / 9),
        ({"sight_ratio": 0.5}, 4 / 4.5),
        ({"sight_ratio": 0.5, "sight_scaling": "base"}, 4 / 9),
        ({"sight_ratio": 5, "sight_scaling": "base"}, 4 / 9),
        ({"sight_ratio": 0.4}, 0),
        ({"sight_ratio": 0.4, "fully_observable": True}, 4 / 3.6),
        ({"use_unit_ranges": True}, 4 / 10),
    ],
)
def test_sight_range_affects_visibility_and_scale_but_not_the_action_mask(env_args, expected_distance):
    battle = BattleHarness([("stalker", 16, 20)], [("marine", 16, 16)], passive_enemies=True, **env_args)

    battle.run_steps(1)

    assert battle.env.view.obs[0, 0, 5] == pytest.approx(expected_distance)
    assert battle.env.view.avail[0, 0, 6]


def test_each_frame_can_be_expanded_with_its_own_sight_ratio():
    env = run_random_battle("zerg_5_vs_5", steps=5)
    ratios = np.array([0.2, 5] * 4, np.float32)

    mixed = env.expand(env.frame, ratios).obs

    for first, ratio in enumerate((0.2, 5)):
        assert (
            mixed[first::2] == run_random_battle("zerg_5_vs_5", steps=5, sight_ratio=ratio).view.obs[first::2]
        ).all()


def test_egocentric_state_includes_every_living_unit_at_any_sight_ratio():
    env = run_random_battle("terran_5_vs_5", steps=25, sight_ratio=0.2)
    rows = env.compute_egocentric_states(env.frame)
    assert not env.view.alive.all()
    for index, agent in np.ndindex(env.view.alive.shape):
        table = env.get_unit_tables(env.frame)[index]
        expected = np.zeros((10, 12))
        for row, other in enumerate(get_row_order(agent, 10)):
            if table[agent, HEALTH] > 0 and table[other, HEALTH] > 0:
                x, y = table[other, [X, Y]] - table[agent, [X, Y]]
                health, shield, cooldown = get_normalized_vitals(table[other])
                expected[row, :7] = 1, x / 32, y / 32, np.hypot(x, y) / 32, health, shield, cooldown if other < 5 else 0
                expected[row, 7:9] = table[agent, [X, Y]] / 32 if row == 0 else 0
                expected[row, 9 + ["marine", "marauder", "medivac"].index(UNIT_NAMES[int(table[other, TYPE])])] = 1

        np.testing.assert_allclose(rows[index, agent], expected, atol=1e-6)


def test_rendered_image_shows_the_teams_and_the_last_attack():
    battle = BattleHarness([("stalker", 16, 21)], [("stalker", 16, 16)], passive_enemies=True, step_mul=8)
    before = battle.env.draw(0)
    x, y = before.agents[0].astype(float)
    scale = 640 / 34

    battle.run_steps(1, battle.get_attack_action(0))

    after = battle.env.draw(0).image
    assert (x, y) == pytest.approx((17 * scale, 12 * scale))
    assert after.getpixel((round(x) - 8, round(y))) == TEAM_COLORS[0]
    assert after.getpixel((round(x) - 8, round(y + 5 * scale))) == TEAM_COLORS[1]
    midway = (round(x), round(y + 2.5 * scale))
    assert before.image.getpixel(midway)[0] < 60 < after.getpixel(midway)[0] <= SHOT_COLORS[0][0]


@pytest.mark.parametrize("task", ["MMM2", "2s_vs_1sc", "bane_vs_bane", "protoss_20_vs_23"])
def test_rendered_images_have_a_constant_even_size_for_video_encoding(task):
    (size,) = {run_random_battle(task, steps).draw(3).image.size for steps in (0, 12)}

    assert max(size) == 640
    assert size[0] % 2 == size[1] % 2 == 0


@pytest.mark.parametrize(("task", "observed"), [("terran_5_vs_5", True), ("3m", False)])
def test_own_entity_row_ends_with_the_position_that_the_observation_holds(task, observed):
    env = create_battle_env(task, 1, entity_own_pos=True)
    without_position = create_battle_env(task, 1).spec.entities.observed
    for agent, obs in enumerate(env.view.obs[0]):
        rows = extract_rows(env.spec.entities.observed, obs)
        expected = env.get_unit_tables(env.frame)[0, agent, [X, Y]] / 32 if observed else [0, 0]
        np.testing.assert_allclose(rows[0, -2:], expected)
        assert not rows[1:, -2:].any()
        np.testing.assert_array_equal(rows[:, :-2], extract_rows(without_position, obs))
