"""Runs layers over a padded batch in tensor operations alone, for the exporters and the tracer."""

import torch
from torch import Tensor
from torch.nn import RNNBase
from torch.nn.functional import dropout

from stoker.rnn import onnx_nodes
from stoker.rnn.graph_packing import real_steps, within
from stoker.rnn.torch_ops import State, Weights, run_layer, with_padding_feature


def run(
    module: RNNBase, input: Tensor, lengths: Tensor | None, state: State
) -> tuple[Tensor, State]:
    """All the module's layers, over a time-major batch. Only ONNX can do without lengths."""
    if lengths is None:
        return _stack(module, input, None, state)
    lengths = within(lengths, input.shape[0])
    padding = ~real_steps(lengths, input.shape[0]).unsqueeze(2)
    # ONNX does not say what becomes of an empty sequence, so it takes a step that is then dropped.
    output, final = _stack(module, input.masked_fill(padding, 0), lengths.clamp(min=1), state)
    empty = (lengths == 0).unsqueeze(1)
    final = tuple(torch.where(empty, *pair) for pair in zip(state, final, strict=True))
    return output.masked_fill(padding, 0), final


def _stack(
    module: RNNBase, input: Tensor, lengths: Tensor | None, state: State
) -> tuple[Tensor, State]:
    layer = onnx_nodes.layer if torch.onnx.is_in_onnx_export() else _dense_layer
    weights = [Weights.from_flat(flat) for flat in module.all_weights]
    directions = 1 + module.bidirectional
    finals = []
    for first in range(0, len(weights), directions):
        if first and module.training:
            input = dropout(input, module.dropout)
        own = slice(first, first + directions)
        input, final = layer(module, input, lengths, tuple(s[own] for s in state), weights[own])
        finals.append(final)
    return input, tuple(torch.cat(parts) for parts in zip(*finals, strict=True))


def _dense_layer(
    module: RNNBase, input: Tensor, lengths: Tensor | None, state: State, weights: list[Weights]
) -> tuple[Tensor, State]:
    assert lengths is not None
    time = torch.arange(input.shape[0], device=input.device).unsqueeze(1)
    columns = torch.arange(input.shape[1], device=input.device)
    mirrored = torch.where(time < lengths, lengths - 1 - time, time)
    padding = (time >= lengths).unsqueeze(2)
    input = torch.cat([input.masked_fill(padding, 0), padding.to(input.dtype)], 2)
    outputs, finals = [], []
    for backward, own in enumerate(weights):
        output, final = run_layer(
            module.mode,
            input[mirrored, columns] if backward else input,
            tuple(part[backward : backward + 1] for part in state),
            own._replace(input=with_padding_feature(module.mode, own.input)),
        )
        finals.append((output[lengths - 1, columns].unsqueeze(0), *final[1:]))
        outputs.append(output[mirrored, columns] if backward else output)
    return torch.cat(outputs, 2), tuple(torch.cat(parts) for parts in zip(*finals, strict=True))
