"""Layers, packing and padding in tensor operations alone, so that a graph fits any lengths.

A model may compute on `.data`, which holds the real values. Padded batches are time-major.
"""

from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import RNNBase
from torch.nn.utils.rnn import PackedSequence

from stoker.rnn import internals, onnx_nodes, torch_ops
from stoker.rnn.torch_ops import Result, State, Weights, run_layers, with_padding_feature
from stoker.rnn.tracing import is_jit_tracing


def run(module: RNNBase, input: Tensor, lengths: Tensor | None, state: State) -> Result:
    """Runs all the module's layers over a padded batch. Only ONNX can do without lengths."""
    if lengths is None:
        return run_layers(module, input, state, partial(onnx_nodes.run_layer, module, None))
    lengths = checked_lengths(lengths, input.shape[0])
    padding = ~step_mask(lengths, input.shape[0]).unsqueeze(2)
    # ONNX does not say what becomes of an empty sequence, so it takes a step that is then dropped.
    run_layer = onnx_nodes.run_layer if torch.onnx.is_in_onnx_export() else _run_dense_layer
    layer = partial(run_layer, module, lengths.clamp(min=1))
    output, final = run_layers(module, input.masked_fill(padding, 0), state, layer)
    empty = (lengths == 0).unsqueeze(1)
    final = tuple(torch.where(empty, *pair) for pair in zip(state, final, strict=True))
    return output.masked_fill(padding, 0), final


def _run_dense_layer(
    module: RNNBase, lengths: Tensor, input: Tensor, state: State, weights: list[Weights]
) -> Result:
    time = torch.arange(input.shape[0], device=input.device).unsqueeze(1)
    columns = torch.arange(input.shape[1], device=input.device)
    reverse = torch.where(time < lengths, lengths - 1 - time, time), columns
    padding, mode = (time >= lengths).unsqueeze(2), module.mode

    def run_direction(input: Tensor, state: State, own: Weights) -> Result:
        marked = torch.cat([input.masked_fill(padding, 0), padding.to(input.dtype)], 2)
        output, final = torch_ops.run_layer(mode, marked, state, with_padding_feature(mode, own))
        return output, (output[lengths - 1, columns].unsqueeze(0), *final[1:])

    return torch_ops.run_directions(run_direction, lambda x: x[reverse], input, state, weights)


def step_mask(lengths: Tensor, steps: int) -> Tensor:
    """A (time, batch) mask that is false on padding."""
    return torch.arange(steps, device=lengths.device).unsqueeze(1) < lengths


def checked_lengths(lengths: Tensor, steps: int) -> Tensor:
    """The same lengths, by a look-up that fails at run time if one is above `steps`."""
    return torch.arange(steps + 1, device=lengths.device).index_select(0, lengths)


def pack(padded: Tensor, lengths: Tensor, enforce_sorted: bool | None) -> PackedSequence:
    steps = padded.shape[0]
    lengths = checked_lengths(lengths, steps)
    descending, order = lengths.sort(descending=True)
    if enforce_sorted in (None, True):  # The sort would move equal lengths in a sorted batch.
        as_given = torch.arange(lengths.shape[0], device=lengths.device)
        order = torch.where((descending != lengths).sum() > 0, order, as_given)
    sizes = step_mask(lengths, steps).sum(1)
    batch_sizes = sizes.index_select(0, _nonzero(sizes > 0)).cpu()
    # Its size is unknown until the graph runs, but under torch.export a layer needs its steps.
    batch_sizes.padded_steps = steps  # type: ignore[attr-defined]
    data = packed_data(padded, lengths, order)
    return PackedSequence(data, batch_sizes, order, order.sort().indices)


def pack_list(sequences: list[Tensor], enforce_sorted: bool | None) -> PackedSequence:
    joined = torch.cat(sequences)
    lengths = torch.stack(
        [each.new_ones(each.shape[0], dtype=torch.int64).sum() for each in sequences]
    )
    sizes = (each.shape[0] for each in sequences)
    longest: Any = lengths.max() if is_jit_tracing() else reduce(torch.sym_max, sizes)
    time = torch.arange(longest, device=joined.device).unsqueeze(1)
    rows = (lengths.cumsum(0) - lengths + time) * (time < lengths)
    return pack(joined[rows], lengths, enforce_sorted)


def packed_data(padded: Tensor, lengths: Tensor, order: Tensor | None) -> Tensor:
    """The packed data, where `order` lists the sequences from the longest."""
    if order is not None:
        padded, lengths = padded.index_select(1, order), lengths.index_select(0, order)
    rows = _nonzero(step_mask(lengths, padded.shape[0]).flatten())
    return padded.flatten(0, 1).index_select(0, rows)


def pad(sequence: PackedSequence, steps: int | None, padding: float) -> tuple[Tensor, Tensor]:
    data, batch_sizes, _, ranks = sequence
    steps = batch_sizes.shape[0] if steps is None else steps
    batch_sizes = batch_sizes.to(data.device)
    if ranks is None:
        batch: Any = batch_sizes[0]
        ranks = torch.arange(batch, device=data.device)
    lengths = checked_lengths((ranks < batch_sizes.unsqueeze(1)).sum(0), steps)
    real = step_mask(lengths, steps)
    sizes = real.sum(1, keepdim=True)
    rows = (sizes.cumsum(0) - sizes + ranks + 1) * real
    return torch.cat([data.new_full((1, *data.shape[1:]), padding), data])[rows], lengths


def _nonzero(mask: Tensor) -> Tensor:
    """The indices at which the mask is true. A packed batch always has a first step."""
    indices = mask.nonzero()[:, 0]
    if not is_jit_tracing():  # Layers such as BatchNorm ask whether their input is empty.
        internals.assume(indices.shape[0] > 0)
    return indices
