"""Channel impairments. Shapes: T steps, B environments, N agents (R receivers, S senders), M message dimensions."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from commarl.data.batch import Steps
from commarl.modules.task import Task
from commarl.settings.model import Fraction, NonNegative, Settings

EXPONENT_BITS = 8


class ChannelSettings(Settings):
    """Impairments can be combined. They apply to handshakes and payloads, in training and in evaluation."""

    mute: bool = False
    """Block all messages."""
    shuffle: bool = False
    """Randomly permute the dimensions of each message."""
    drop: Fraction = 0
    """Probability that all messages from one sender to one receiver in a step are lost."""
    delay: Annotated[int, Field(ge=0, le=100)] = 0
    """Number of steps between sending and receiving a message."""
    quantise: Annotated[int, Field(ge=1, le=16)] | None = None
    """Quantize each message dimension to this many bits. A message also carries one shared 8-bit exponent."""
    range: NonNegative | None = None
    """Maximum distance between sender and receiver, in map units."""

    @property
    def is_stateless(self) -> bool:
        """Whether the received messages depend only on the messages sent in the same step."""
        return not (self.shuffle or self.drop or self.delay) and self.range is None


def quantize_messages(messages: Tensor, bits: int) -> Tensor:
    """Quantize `messages` [...,M] to 2^bits uniform levels within the power of two that bounds each message.

    This is block floating point, so no range needs tuning per policy. An all-zero message stays zero, and the
    gradient is straight-through.
    """
    values = messages.detach().float()
    bound = values.abs().amax(-1, keepdim=True).log2().ceil().exp2()
    step_size = bound / 2 ** (bits - 1)
    level = (values / step_size.clamp(min=1e-37)).floor().clamp(max=2 ** (bits - 1) - 1)
    return (level + 0.5) * step_size + (messages - messages.detach())


def count_quantized_bits(message_dim: int, bits: int) -> int:
    """Return the size of one message from `quantize_messages`, including its exponent."""
    return bits * message_dim + EXPONENT_BITS


def compute_range_mask(task: Task, steps: Steps, max_distance: float) -> Tensor:
    """Return [T,B,R,S], true for pairs of alive agents that are at most `max_distance` map units apart."""
    position_scale = task.spec.entities.position_scale
    assert position_scale is not None  # checked by `Talker.connect`
    rows = task.extract_team_rows(steps.state)
    dx, dy = (rows[..., :, None, column] - rows[..., None, :, column] for column in task.position_columns)
    in_range = dx.hypot(dy) * position_scale <= max_distance
    return in_range & steps.alive[..., :, None] & steps.alive[..., None, :]


def compute_episode_steps(first: Tensor, initial_steps: Tensor) -> Tensor:
    """Return each step's index [T,B] within its episode. `initial_steps` [B] of the episode precede step 0."""
    time = torch.arange(len(first), device=first.device)[:, None]
    episode_start = torch.where(first, time, -initial_steps.clamp(min=0)).cummax(0).values
    return time - episode_start
