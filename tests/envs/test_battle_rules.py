"""A small battle for each rule of the game. Times are in game loops, 16 per second."""

import numpy as np
import pytest
from envs.battle_helpers import EAST, NORTH, STOP, WEST, BattleHarness, compute_damage_taken

DISTANT_MARINE = ("marine", 30, 30)  # keeps a battle from ending


@pytest.mark.parametrize(
    ("attacker", "victim", "damage"),
    [
        ("marine", "marine", 6),
        ("marine", "marauder", 6 - 1),
        ("marine", "stalker", 6),  # armor does not protect shields
        ("marauder", "marine", 10),
        ("marauder", "marauder", 10 + 10 - 1),
        ("stalker", "stalker", 10 + 4),
        ("stalker", "spine_crawler", 10 + 4 - 2),
        ("zealot", "marauder", 2 * (8 - 1)),
        ("colossus", "marauder", 2 * (15 - 1)),
        ("zergling", "marine", 5),
        ("hydralisk", "marine", 12),
        ("spine_crawler", "marauder", 25 + 5 - 1),
        ("baneling", "marine", 20 + 15),
        ("baneling", "marauder", 20 - 1),
        ("baneling", "spine_crawler", 80),
    ],
)
def test_damage_of_one_attack(attacker, victim, damage):
    battle = BattleHarness(
        [(attacker, 16, 18), ("marine", 2, 2)], [(victim, 16, 16), DISTANT_MARINE], passive_enemies=True
    )
    battle.allies[0]["y"] = 16 + battle.allies[0]["radius"] + battle.enemies[0]["radius"]

    battle.run_steps(10, battle.get_attack_action(0))

    assert compute_damage_taken(battle.enemies[0]) == pytest.approx(damage, abs=0.2)  # Zerg units regenerate slightly


def test_armor_reduces_the_damage_that_exceeds_the_shield():
    battle = BattleHarness([("marine", 16, 20)], [("stalker", 16, 16)], passive_enemies=True)
    battle.enemies[0]["shield"] = 2

    battle.run_steps(2, battle.get_attack_action(0))

    assert (battle.enemies[0]["shield"], battle.enemies[0]["health"]) == (0, 80 - (6 - 2 - 1))


def test_marine_fires_once_per_period_with_jitter():
    battle = BattleHarness([("marine", 16, 20)], [("spine_crawler", 16, 16)], passive_enemies=True)
    shots = [loop for loop in range(800) if battle.run_steps(1, battle.get_attack_action(0)) > 1]

    assert shots[0] == 1  # after a loop of wind-up
    assert set(np.diff(shots)) <= {12, 13, 14, 15, 16}
    assert np.diff(shots).mean() == pytest.approx(0.8608 * 16 + 0.5, abs=0.35)


def test_turning_to_a_target_behind_takes_two_loops():
    battle = BattleHarness([("marine", 16, 12)], [("marine", 16, 16)], passive_enemies=True)

    assert [battle.run_steps(1, battle.get_attack_action(0)) for _ in range(4)] == [0, 0, 0, 6]


def test_a_new_order_cancels_a_wind_up_without_a_cooldown():
    battle = BattleHarness([("stalker", 16, 20)], [("marine", 16, 16)], passive_enemies=True)

    battle.run_steps(2, battle.get_attack_action(0))
    battle.run_steps(10, STOP)

    assert compute_damage_taken(battle.enemies[0]) == 0
    assert battle.allies[0]["cooldown"] == 0


def test_missile_has_a_travel_time_and_hits_after_its_attacker_dies():
    battle = BattleHarness([("marauder", 16, 21.9), ("marine", 2, 2)], [("marine", 16, 16)], passive_enemies=True)

    battle.run_steps(1, battle.get_attack_action(0))
    battle.allies[0]["health"] = 0

    assert [battle.run_steps(1) for _ in range(5)] == [0, 0, 0, 0, 10]  # 5.5 at 1.25 a loop


def test_move_order_cancels_a_zealots_second_hit():
    battle = BattleHarness([("zealot", 16, 16.9)], [("marine", 16, 16)], passive_enemies=True)

    battle.run_steps(1, battle.get_attack_action(0))
    battle.run_steps(8, NORTH)

    assert compute_damage_taken(battle.enemies[0]) == 8


def test_attack_order_approaches_until_the_edge_distance_is_in_range():
    battle = BattleHarness([("marine", 16, 21.9)], [("marine", 16, 16)], passive_enemies=True)

    battle.run_steps(8, battle.get_attack_action(0))

    assert battle.allies[0]["y"] == pytest.approx(21.9 - 2 * 2.25 / 16)  # the first point within 5.75
    assert compute_damage_taken(battle.enemies[0]) == 6


def test_beams_hit_across_the_line_of_fire_without_friendly_fire():
    enemies = [("marine", 16, 16), ("marine", 17.5, 16), ("marine", 18.3, 16), ("marine", 16, 15)]
    battle = BattleHarness([("colossus", 16, 21), ("marine", 15, 16)], enemies, passive_enemies=True)

    battle.run_steps(8, battle.get_attack_action(0))

    assert [compute_damage_taken(unit) for unit in battle.enemies] == [30, 30, 0, 0]
    assert compute_damage_taken(battle.allies[1]) == 0


def test_killed_baneling_damages_only_opposing_ground_units():
    allies = [("marine", 16, 18), ("marine", 16, 13), ("medivac", 15, 16)]
    battle = BattleHarness(allies, [("baneling", 16, 16), ("zergling", 17, 16)], passive_enemies=True)
    battle.enemies[0]["health"] = 1

    battle.run_steps(2, battle.get_attack_action(0))

    assert [compute_damage_taken(unit) for unit in battle.allies] == [35, 0, 0]
    assert compute_damage_taken(battle.enemies[1]) == 0


def test_baneling_explosions_chain_within_one_loop():
    allies = [("baneling", 16, 16.8), ("marine", 16, 14.2), ("marine", 2, 2)]
    battle = BattleHarness(allies, [("baneling", 16, 16), DISTANT_MARINE], passive_enemies=True)
    battle.enemies[0]["health"] = 10

    battle.run_steps(1, battle.get_attack_action(0))

    assert compute_damage_taken(battle.allies[1]) == 35


@pytest.mark.parametrize(
    ("attacker", "victim", "hits"),
    [("marine", "medivac", True), ("marauder", "medivac", False), ("marauder", "colossus", True)],
)
def test_air_units_are_hit_only_by_anti_air_weapons(attacker, victim, hits):
    battle = BattleHarness([(attacker, 16, 20)], [(victim, 16, 16), DISTANT_MARINE], passive_enemies=True)

    battle.run_steps(10, battle.get_attack_action(0))

    assert (compute_damage_taken(battle.enemies[0]) > 0) == hits


def test_shields_regenerate_after_ten_seconds_without_damage():
    battle = BattleHarness([("marine", 16, 20)], [("zealot", 16, 16)], passive_enemies=True)
    battle.run_steps(2, battle.get_attack_action(0))

    battle.run_steps(159)
    assert compute_damage_taken(battle.enemies[0]) == 6
    battle.run_steps(17)
    assert compute_damage_taken(battle.enemies[0]) == pytest.approx(4, abs=0.13)


def test_zerg_units_regenerate_health_and_terran_units_do_not():
    battle = BattleHarness([("zergling", 4, 4), ("marine", 6, 4)], [DISTANT_MARINE])
    battle.allies[0]["health"] = battle.allies[1]["health"] = 10

    battle.run_steps(160)

    assert [unit["health"] for unit in battle.allies] == pytest.approx([12.734, 10])


def test_healing_consumes_energy_and_is_limited_by_it():
    battle = BattleHarness([("medivac", 4, 7), ("marauder", 4, 4)], [DISTANT_MARINE])
    medivac, marauder = battle.allies
    marauder["health"] = 10

    battle.run_steps(16, battle.get_heal_action(1))
    assert marauder["health"] == pytest.approx(19)
    assert medivac["energy"] == pytest.approx(50 + 0.5625 - 9 * 0.33)

    medivac["energy"] = 0
    battle.run_steps(16, battle.get_heal_action(1))
    assert marauder["health"] == pytest.approx(19 + 0.5625 / 0.33)


def test_order_to_heal_an_undamaged_unit_keeps_the_previous_move_order():
    battle = BattleHarness([("medivac", 4, 4), ("marine", 5, 5)], [DISTANT_MARINE])

    battle.run_steps(1, EAST)
    battle.run_steps(40, battle.get_heal_action(1))

    assert battle.allies[0]["x"] == pytest.approx(6)


@pytest.mark.parametrize(
    ("unit", "distance"), [("marine", 1.125), ("stalker", 1.4766), ("medivac", 0.325), ("spine_crawler", 0)]
)
def test_distance_of_one_step_from_rest(unit, distance):
    battle = BattleHarness([(unit, 4, 4), ("marine", 4, 12)], [DISTANT_MARINE], step_mul=8)

    battle.run_steps(1, EAST)

    assert battle.allies[0]["x"] - 4 == pytest.approx(distance, abs=0.02)


def test_idle_ally_is_pushed_and_enemy_is_avoided():
    battle = BattleHarness(
        [("marine", 4, 4), ("marine", 4.8, 4.05), ("marine", 4, 20)], [("marine", 4.8, 20.05)], passive_enemies=True
    )

    battle.run_steps(16, EAST, STOP, EAST)

    assert np.hypot(battle.allies[1]["x"] - 4.8, battle.allies[1]["y"] - 4.05) > 0.3
    assert (battle.enemies[0]["x"], battle.enemies[0]["y"]) == (4.8, 20.05)
    assert battle.allies[2]["x"] > 5.5
    assert battle.allies[2]["y"] < 19.5


def test_attacking_ally_is_not_pushed():
    battle = BattleHarness([("marine", 16, 20), ("marine", 15, 20)], [("spine_crawler", 16, 16)], passive_enemies=True)

    battle.run_steps(20, battle.get_attack_action(0), EAST)

    assert (battle.allies[0]["x"], battle.allies[0]["y"]) == (16, 20)
    assert battle.allies[1]["x"] > 16.5


def test_oncoming_units_keep_right():
    battle = BattleHarness([("marine", 4, 4), ("marine", 6, 4)], [DISTANT_MARINE])

    battle.run_steps(16, EAST, WEST)

    eastbound, westbound = battle.allies
    assert eastbound["x"] > westbound["x"]
    assert eastbound["y"] < 4 < westbound["y"]


def test_a_colossus_steps_over_other_units():
    battle = BattleHarness([("colossus", 4, 4), ("marine", 5.5, 4)], [DISTANT_MARINE])

    battle.run_steps(16, EAST)

    assert [(unit["x"], unit["y"]) for unit in battle.allies] == [(6.25, 4), (5.5, 4)]


def test_agents_do_not_attack_without_an_order():
    battle = BattleHarness([("marine", 16, 20)], [("marine", 16, 16)])

    battle.run_steps(60)

    assert compute_damage_taken(battle.allies[0]) > 0
    assert compute_damage_taken(battle.enemies[0]) == 0


def test_enemy_targets_the_nearest_unit_in_scan_range():
    near = BattleHarness([("marine", 16, 21), ("marine", 20, 16)], [("marine", 16, 16)])
    far = BattleHarness([("marine", 16, 22.4)], [("marine", 16, 16)])

    near.run_steps(8)
    far.run_steps(8)

    assert (near.get_enemy_target(0), far.get_enemy_target(0)) == (1, None)


def test_enemy_targets_its_attacker_while_the_attack_continues():
    battle = BattleHarness([("marauder", 16, 21), ("marauder", 20, 16)], [("spine_crawler", 16, 16)])
    battle.run_steps(16)
    assert battle.get_enemy_target(0) == 1

    battle.run_steps(40, battle.get_attack_action(0))
    assert battle.get_enemy_target(0) == 0
    battle.run_steps(40, battle.get_attack_action(0), battle.get_attack_action(0))
    assert battle.get_enemy_target(0) == 0
    battle.run_steps(16, STOP, battle.get_attack_action(0))
    assert battle.get_enemy_target(0) == 1


def test_enemy_prefers_a_medivac_to_a_nearer_idle_unit():
    battle = BattleHarness([("marine", 18, 16), ("medivac", 16, 21)], [("marine", 16, 16)])

    battle.run_steps(8)

    assert battle.get_enemy_target(0) == 1


def test_hit_alerts_only_nearby_enemies():
    battle = BattleHarness([("marine", 16, 21.5)], [("marine", 16, 16), ("marine", 16, 13), ("marine", 16, 11)])

    battle.run_steps(2, battle.get_attack_action(0))

    assert [battle.get_enemy_target(enemy) for enemy in range(3)] == [0, 0, None]


def test_enemy_medivac_heals_the_lowest_health_fraction_first():
    battle = BattleHarness([("marine", 2, 2)], [("medivac", 16, 16), ("marine", 18, 16), ("marauder", 14, 16)])
    battle.enemies[1]["health"], battle.enemies[2]["health"] = 20, 30

    battle.run_steps(32)

    assert battle.enemies[1]["health"] == 20
    assert battle.enemies[2]["health"] > 40


def test_team_with_only_a_medivac_left_loses():
    battle = BattleHarness([("marine", 16, 20)], [("marine", 16, 16), ("medivac", 28, 28)], passive_enemies=True)
    battle.enemies[0]["health"] = 6

    battle.run_steps(2, battle.get_attack_action(0))

    assert battle.env.terminated[0]
    assert [battle.env.info[name][0] for name in ("battle_won", "dead_enemies", "dead_allies")] == [1, 1, 0]
