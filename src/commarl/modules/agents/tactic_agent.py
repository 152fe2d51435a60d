"""TACTIC's online stage (section 4.2): QMIX's agent takes the frozen messenger's feature as its observation."""

from dataclasses import replace
from typing import Annotated

from torch import Tensor

from commarl.data.batch import FrozenStage, Noise, Steps
from commarl.envs.interface import TaskSpec
from commarl.modules.agents.base import Agent, Output
from commarl.modules.agents.rnn_agent import RnnAgent, RnnSettings
from commarl.modules.agents.talker import Talker, TalkerSettings
from commarl.modules.comm.channel import Channel
from commarl.modules.comm.tactic import Messenger, MessengerSettings
from commarl.modules.task import Task
from commarl.settings.roles import SettingRole


class TacticSettings(RnnSettings, TalkerSettings):
    obs_agent_id: bool = False
    messenger: Annotated[MessengerSettings, SettingRole.STAGE] = MessengerSettings()
    """Sizes of the pre-trained message generator and message-observation integrator."""


class TacticAgent(Talker):
    """TACTIC: QMIX on pre-trained, frozen communication."""

    SETTINGS = TacticSettings
    LEARNER = "q"
    PRETRAINED = True

    def __init__(self, settings: TacticSettings, specs: list[TaskSpec]) -> None:
        super().__init__(settings, specs)
        (spec,) = specs
        self.messenger = Messenger(spec, settings.messenger).requires_grad_(False)
        self.policy = RnnAgent(settings, [replace(spec, obs_size=settings.messenger.embedding_dim)])
        self.memory_size = self.policy.memory_size
        self.connect(specs, spec.n_agents * settings.messenger.message_dim)

    def talk(
        self, task: Task, steps: Steps, memory: Tensor, noise: Noise, channel: Channel, with_values: bool
    ) -> Output:
        features = self.messenger(steps.obs, steps.alive, channel).float()
        return self.policy(task, steps._replace(obs=features), memory, noise)

    def split_frozen(self) -> tuple[FrozenStage | None, Agent]:
        if not self.settings.channel.is_stateless:
            return None, self  # the features depend on more than one step's observations, so they cannot be cached

        def compute_features(obs: Tensor, alive: Tensor) -> Tensor:
            return self.messenger(obs, alive, Channel(self.settings.channel, alive))

        return compute_features, self.policy
