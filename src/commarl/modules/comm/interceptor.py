"""Recording and replacing the messages that cross a channel, for analysis.

Shapes: [...] any batch axes, R receivers, S senders, M message dimensions, W all of one sender's dimensions in a step.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor


class Transmission(NamedTuple):
    """One message per sender, or per sender and receiver. Both tensors are [...,R or 1,S,M]."""

    sent: Tensor  # after quantization
    arriving: Tensor  # after shuffling, delay and replacement, and before links are closed
    bits: int  # per message

    @property
    def is_broadcast(self) -> bool:
        return self.sent.shape[-3] == 1


@dataclass
class Interceptor:
    """Records the transmissions of one forward pass. If `replacement` [...,S,W] is set, it arrives in their place."""

    replacement: Tensor | None = None
    transmissions: list[Transmission] = field(default_factory=list)

    def concatenate_sent(self) -> Tensor:
        """Return the sent messages [...,S,W]. An agent's message to itself is not transmitted, so it is zero here."""
        messages = []
        for transmission in self.transmissions:
            sent = transmission.sent
            if not transmission.is_broadcast:
                self_mask = torch.eye(sent.shape[-2], dtype=torch.bool, device=sent.device)
                sent = sent.masked_fill(self_mask[..., None], 0)
            messages.append(sent)
        return _concatenate_by_sender(messages)

    def concatenate_arriving(self) -> Tensor:
        """Return the arriving messages [...,S,W], in the layout of `replacement`."""
        return _concatenate_by_sender(transmission.arriving for transmission in self.transmissions)

    def count_bits_per_sender(self) -> int:
        """Return the size of one agent's messages in a step: a broadcast once, other messages once per teammate."""
        total_bits = 0
        for transmission in self.transmissions:
            teammate_count = transmission.sent.shape[-2] - 1
            total_bits += transmission.bits * (1 if transmission.is_broadcast else teammate_count)
        return total_bits


def _concatenate_by_sender(messages: Iterable[Tensor]) -> Tensor:
    """Return [...,S,W] from tensors [...,R or 1,S,M]."""
    return torch.cat([tensor.transpose(-3, -2).flatten(-2).float() for tensor in messages], dim=-1)
