"""Autoregressive decoding, in which each choice (an action or a skill) is conditioned on the earlier ones.

Training scores all positions in one causally masked pass. Acting decodes one position at a time, with a key-value
cache. Shapes: P sequences, N positions, Q positions in one call, A possible choices, D token width.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from commarl.modules.layers.attention import Attention, PostNorm, TransformerSettings, attend
from commarl.modules.layers.basic import Gelu, LayerNorm, Linear
from commarl.modules.layers.mlp import build_normalized_head, one_hot

START_TOKEN = -1  # the "previous choice" of position 0
KeyValueCache = dict[nn.Module, tuple[Tensor, Tensor]]  # each attention layer's keys and values of earlier positions
# Maps a slice of positions, each position's previous choice [P,Q] and the cache to scores [P,Q,A].
DecodeFunction = Callable[[slice, Tensor, KeyValueCache], Tensor]


def decode_teacher_forced(decode: DecodeFunction, choices: Tensor) -> Tensor:
    """Return the scores [P,N,A] of all positions, each conditioned on the earlier `choices` [P,N]."""
    previous_choices = nn.functional.pad(choices[:, :-1], (1, 0), value=START_TOKEN)
    return decode(slice(None), previous_choices, {})


def decode_sequentially(
    decode: DecodeFunction, select_choice: Callable[[int, Tensor], Tensor], template: Tensor
) -> tuple[Tensor, Tensor]:
    """Return scores [P,N,A] and choices with the shape and device of `template` [P,N].

    `select_choice` maps a position and its scores [P,1,A] to its choice [P,1].
    """
    cache: KeyValueCache = {}
    scores = []
    choices = [torch.full_like(template[:, :1], START_TOKEN, dtype=torch.long)]
    for position in range(template.shape[1]):
        scores.append(decode(slice(position, position + 1), choices[-1], cache))
        choices.append(select_choice(position, scores[-1]))
    return torch.cat(scores, 1), torch.cat(choices[1:], 1)


class CausalAttention(Attention):
    def attend_causally(self, queries: Tensor, tokens: Tensor, cache: KeyValueCache) -> Tensor:
        """Let each of `queries` [P,Q,D] attend to the tokens up to its own position. Q is 1, or `cache` is empty."""
        keys = self.key(tokens)
        values = self.value(tokens)
        if self in cache:
            cached_keys, cached_values = cache[self]
            keys = torch.cat([cached_keys, keys], 1)
            values = torch.cat([cached_values, values], 1)
        cache[self] = keys, values
        query_count = tokens.shape[1]
        causal_mask = None
        if query_count != 1:
            causal_mask = tokens.new_ones(1, query_count, query_count, dtype=torch.bool).tril()
        return attend(self.query(queries), keys, values, self.heads, causal_mask)


class DecoderBlock(nn.Module):
    """Causal self-attention among the choice tokens, then causal attention from the encodings to those tokens."""

    def __init__(self, settings: TransformerSettings) -> None:
        super().__init__()
        self.among_choices = CausalAttention(settings.width, settings.heads)
        self.from_encoded = CausalAttention(settings.width, settings.heads)
        self.join = Linear(settings.width, settings.width)
        self.norm = LayerNorm(settings.width)
        self.finish = PostNorm(settings)

    def forward(self, encoded: Tensor, tokens: Tensor, cache: KeyValueCache) -> Tensor:
        tokens = self.norm(tokens, self.join(self.among_choices.attend_causally(tokens, tokens, cache)))
        return self.finish(encoded, self.from_encoded.attend_causally(encoded, tokens, cache))


class Decoder(nn.Module):
    """MAT's decoder: each agent's encoding attends to the tokens of the earlier choices."""

    def __init__(self, n_choices: int, settings: TransformerSettings) -> None:
        super().__init__()
        self.n_choices = n_choices
        self.embed = nn.Sequential(Linear(n_choices + 1, settings.width, bias=False), Gelu(), LayerNorm(settings.width))
        self.blocks = nn.ModuleList(DecoderBlock(settings) for _ in range(settings.blocks))
        self.head = build_normalized_head(settings.width, n_choices)

    def make_decode_function(self, encoded: Tensor) -> DecodeFunction:
        """Return the decoder conditioned on `encoded` [P,N,D], which is in decoding order."""

        def decode(positions: slice, previous_choices: Tensor, cache: KeyValueCache) -> Tensor:
            tokens = self.embed(one_hot(previous_choices - START_TOKEN, self.n_choices + 1))
            for block in self.blocks:
                tokens = block(encoded[:, positions], tokens, cache)
            return self.head(tokens)

        return decode
