"""Calls torch's own recurrent operators, with one form of state and weights for all of them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

State = tuple[Tensor, ...]
"""`(h, c)` of an LSTM, and `(h,)` of the others. Each is (layers, batch, features)."""


class Weights(NamedTuple):
    """The weights of one layer in one direction."""

    input: Tensor
    hidden: Tensor
    input_bias: Tensor | None
    hidden_bias: Tensor | None
    projection: Tensor | None

    @classmethod
    def from_flat(cls, flat: Sequence[Tensor]) -> "Weights":
        """From torch's list, which leaves out what the layer does not have."""
        input_bias, hidden_bias = (flat[2], flat[3]) if len(flat) > 3 else (None, None)
        return cls(flat[0], flat[1], input_bias, hidden_bias, flat[-1] if len(flat) % 2 else None)

    def flat(self) -> list[Tensor]:
        return [weight for weight in self if weight is not None]


def run_layer(
    mode: str, input: Tensor, state: State, weights: Weights, batch_sizes: Tensor | None = None
) -> tuple[Tensor, State]:
    """Runs forward in time over time-major input or packed data."""
    operator = getattr(torch, mode.lower())
    hx = state if mode == "LSTM" else state[0]
    # One layer, no dropout, training (or cuDNN has no backward pass), one direction.
    settings = (weights.input_bias is not None, 1, 0.0, True, False)
    if batch_sizes is None:
        output, *final = operator(input, hx, weights.flat(), *settings, False)
    else:
        output, *final = operator(input, batch_sizes, hx, weights.flat(), *settings)
    return output, tuple(final)


def with_padding_feature(mode: str, weight: Tensor) -> Tensor:
    """The input weights for one more feature, which is 0 on real steps and 1 on padding.

    On padding it shuts an LSTM's input gate and opens its forget gate, so that `c` stays exactly
    as it is. The other cells are sent to a bounded state. No input can outweigh it, provided that
    the other features of the padding are zero: only the bias and a bounded `h` are left.
    """
    large = min(2.0**64, torch.finfo(weight.dtype).max / 2)
    values = (-large, large, 0, 0) if mode == "LSTM" else (-large,)
    shape = (weight.shape[0] // len(values), 1)
    return torch.cat([weight, torch.cat([weight.new_full(shape, each) for each in values])], 1)
