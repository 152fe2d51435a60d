"""TarMAC on QMIX (Das et al., 2019), in the one-round, same-step form that NDQ and TACTIC compare with."""

import torch
from torch import Tensor

from commarl.data.batch import Noise, Steps
from commarl.envs.interface import TaskSpec
from commarl.modules.agents.base import Output
from commarl.modules.agents.rnn_agent import RnnAgent, RnnSettings
from commarl.modules.agents.talker import Talker, TalkerSettings
from commarl.modules.comm.channel import Channel
from commarl.modules.layers.basic import Linear
from commarl.modules.task import Task
from commarl.settings.model import Count


class TarmacSettings(RnnSettings, TalkerSettings):
    signature_dim: Count = 32
    """Size of the attention's queries and signatures (keys)."""
    message_dim: Count = 10
    """Number of dimensions of a message."""


class TarmacAgent(Talker, RnnAgent):
    """TarMAC: receivers weight messages by their senders' signatures."""

    SETTINGS = TarmacSettings
    DEAD_TALK = True

    def __init__(self, settings: TarmacSettings, specs: list[TaskSpec]) -> None:
        super().__init__(settings, specs, message_size=settings.message_dim)
        input_size = self.flat_inputs.size + settings.hidden_dim
        self.query = Linear(input_size, settings.signature_dim)
        self.signature = Linear(input_size, settings.signature_dim)
        self.value = Linear(input_size, settings.message_dim)
        self.connect(specs, settings.signature_dim + settings.message_dim)

    def talk(
        self, task: Task, steps: Steps, memory: Tensor, noise: Noise, channel: Channel, with_values: bool
    ) -> Output:
        inputs = self.inputs(steps)
        # Messages depend on the previous hidden state through a stop-gradient. A sequential pass without gradients
        # computes those states, so that the differentiated pass can be batched over time.
        with torch.no_grad():
            previous_states = [memory]
            sequence = zip(inputs[:-1, None], steps.first[:-1, None], channel.each_step(), strict=False)
            for step_inputs, first, step_channel in sequence:
                hidden_state = previous_states[-1]
                rnn_inputs = self._append_messages(step_inputs, hidden_state[None], first, step_channel)
                _, hidden_state = self.remember(rnn_inputs, first, hidden_state)
                previous_states.append(hidden_state)
        rnn_inputs = self._append_messages(inputs, torch.stack(previous_states), steps.first, channel)
        hidden_states, memory = self.remember(rnn_inputs, steps.first, memory)
        return Output(self.fc2(hidden_states), memory)

    def _append_messages(self, inputs: Tensor, previous_states: Tensor, first: Tensor, channel: Channel) -> Tensor:
        """Return [x; c] from `inputs` x [T,B,N,·] and the hidden states before each step [T,B,N,H]."""
        previous_states = previous_states.masked_fill(first[..., None, None], 0)
        message_inputs = torch.cat([inputs, previous_states], dim=-1).detach()  # u
        queries, signatures, values = (
            layer(message_inputs)[..., None, :] for layer in (self.query, self.signature, self.value)
        )
        received_messages = channel.attend(queries, signatures, values)[..., 0, :]  # c, from a single head
        return torch.cat([inputs, received_messages], dim=-1)
