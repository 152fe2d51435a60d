"""The description of a battle that the simulator and StarCraft II share: scenarios, units, settings and layouts."""
