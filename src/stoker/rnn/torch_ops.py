"""Calls torch's own recurrent operators, with one form of state and weights for all of them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

State = tuple[Tensor, ...]
"""`(h, c)` of an LSTM, and `(h,)` of the others. Each is (layers, batch, features)."""
Result = tuple[Tensor, State]
"""A layer's output and final state."""
Layer = Callable[..., Result]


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

    def to(self, dtype: torch.dtype) -> "Weights":
        return self.from_flat([w if w.dtype == dtype else w.to(dtype) for w in self.flat()])


def run_operator(
    mode: str, input: Tensor, state: State, batch_sizes: Tensor | None, *arguments: Any
) -> Result:
    """Calls `torch.lstm` or its like on time-major input, or on packed data with `batch_sizes`."""
    operator, hx = getattr(torch, mode.lower()), state if mode == "LSTM" else state[0]
    if batch_sizes is None:
        output, *final = operator(input, hx, *arguments, False)
    else:
        output, *final = operator(input, batch_sizes, hx, *arguments)
    return output, tuple(final)


def run_layer(
    mode: str, input: Tensor, state: State, weights: Weights, batch_sizes: Tensor | None = None
) -> Result:
    # One layer, no dropout, training (or cuDNN has no backward pass), one direction.
    settings = (weights.input_bias is not None, 1, 0.0, True, False)
    return run_operator(mode, input, state, batch_sizes, weights.flat(), *settings)


def run_directions(
    run: Layer, reverse: Callable[[Tensor], Tensor], input: Tensor, state: State, own: list[Weights]
) -> Result:
    """One layer. `run` goes forward in time, and `reverse` turns each sequence round."""
    if len(own) == 1:
        return run(input, state, own[0])
    output, final = run(input, tuple(part[:1] for part in state), own[0])
    backward, first = run(reverse(input), tuple(part[1:] for part in state), own[1])
    output = torch.cat([output, reverse(backward)], -1)
    return output, tuple(map(torch.cat, zip(final, first, strict=True)))


def run_layers(module: nn.RNNBase, input: Tensor, state: State, layer: Layer) -> Result:
    """Calls `layer(input, state, weights)` for each layer, with the weights of its directions."""
    weights, directions = list(map(Weights.from_flat, module.all_weights)), 1 + module.bidirectional
    if module.num_layers == 1:
        return layer(input, state, weights)
    finals = []
    for first in range(0, len(weights), directions):
        if first and module.training:
            input = nn.functional.dropout(input, module.dropout)
        own = slice(first, first + directions)
        input, final = layer(input, tuple(part[own] for part in state), weights[own])
        finals.append(final)
    return input, tuple(map(torch.cat, zip(*finals, strict=True)))


def with_padding_feature(mode: str, weights: Weights) -> Weights:
    """The weights for one more input feature, which is 0 on real steps and 1 on padding.

    On padding it shuts an LSTM's input gate and opens its forget gate, so that `c` stays exactly
    as it is. The other cells are sent to a bounded state. No input can outweigh it, provided that
    the other features of the padding are zero: only the bias and a bounded `h` are left.
    """
    weight = weights.input
    large = min(2.0**64, torch.finfo(weight.dtype).max / 2)
    values = (-large, large, 0, 0) if mode == "LSTM" else (-large,)
    shape = (weight.shape[0] // len(values), 1)
    column = torch.cat([weight.new_full(shape, each) for each in values])
    return weights._replace(input=torch.cat([weight, column], 1))
