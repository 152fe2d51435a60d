"""One agent observes one of four symbols, and both must select it. Without messages, the win rate is 0.25."""

import pytest

from commarl.configuration.config import load_config
from commarl.experiment.evaluation import evaluate_agents
from commarl.experiment.trainer import Trainer
from commarl.tracking.callback import Callback

Q_OVERRIDES = [
    "t_max=12000",
    "epsilon_anneal_time=4000",
    "batch_size_run=32",
    "batch_size=64",
    "updates_per_episode=0.05",
    "lr=2e-3",
]
SHORT_Q_OVERRIDES = [*Q_OVERRIDES, "t_max=5000", "updates_per_episode=0.03", "lr=3e-3"]
OVERRIDES_BY_METHOD = {
    "mcs": ["t_max=40000"],
    "qmix_att": Q_OVERRIDES,
    "tarmac": Q_OVERRIDES,
    "ndq": Q_OVERRIDES,
    "maic": SHORT_Q_OVERRIDES,
    "tgcnet": SHORT_Q_OVERRIDES,
}


@pytest.mark.parametrize("muted", [False, True])
@pytest.mark.parametrize("method", OVERRIDES_BY_METHOD)
def test_policy_wins_with_messages_and_is_at_chance_when_muted(method, muted):
    overrides = [*OVERRIDES_BY_METHOD[method], f"channel.mute={muted}", "seed=0", "threads=1", "test_nepisode=1000"]
    trainer = Trainer(load_config(method, "signal", overrides), Callback())
    while trainer.t_env < trainer.config.run.t_max:
        trainer.train_iteration()
    win_rate = evaluate_agents(trainer.agent_groups)["pair"]["battle_won"].mean()
    if muted:
        assert win_rate == pytest.approx(0.25, abs=0.05)
    else:
        assert win_rate >= 0.9
