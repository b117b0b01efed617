"""Runs an LSTM layer on sequences of different lengths as dense calls, which oneDNN fuses.

One more input feature marks the padding, and freezes the cell state there. The hidden state goes
on changing, so the final one is read from the output. The work is done in the weights' dtype, and
the output is in float32.
"""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from stoker.rnn.layout import Indices, Layout, gather
from stoker.rnn.torch_ops import Result, State, Weights, run_layer, with_padding_feature


def run_padded(input: Tensor, lengths: Indices, state: State, weights: Weights) -> Result:
    """One call on a time-major batch, which is neither sorted nor packed. No length is zero."""
    (steps, batch, _), dtype = input.shape, weights.input.dtype
    padding = torch.from_numpy((np.arange(steps)[:, None] >= lengths).ravel().nonzero()[0])
    marked = pad(input.to(dtype), (0, 1)).contiguous()
    # Autograd need not see this, because the gradient of a frozen step's input is zero anyway.
    rows = marked.detach().view(steps * batch, -1)
    rows.index_fill_(0, padding, 0).select(1, -1).index_fill_(0, padding, 1)
    state, weights = tuple(part.to(dtype) for part in state), with_padding_feature("LSTM", weights)
    output, (_, c) = run_layer("LSTM", marked, state, weights)
    output = output.view(steps * batch, -1).float()
    h = gather(output, (lengths - 1) * batch + np.arange(batch))
    return output.index_fill(0, padding, 0).view(steps, batch, -1), (h[None], c)


def run_packed(
    data: Tensor, layout: Layout, state: State, weights: Weights, ends: list[int]
) -> Result:
    """One call for each segment of time, on the sequences that are alive at its start."""
    shapes = [(end - start, layout.sizes[start]) for start, end in pairwise([0, *ends])]
    sizes, dtype = [steps * batch for steps, batch in shapes], weights.input.dtype
    widths = np.array([batch for steps, batch in shapes for _ in range(steps)])
    # Each packed row's index in the flattened segments, and the inverse of that.
    dense_rows = layout.per_row(widths.cumsum() - widths) + layout.sequence
    packed_rows = np.full(sum(sizes), layout.rows)
    packed_rows[dense_rows] = np.arange(layout.rows)
    marked = pad(data.to(dtype), (0, 1, 0, 1))  # The new row stands for all the padding.
    marked.detach()[-1, -1] = 1
    dense, weights = gather(marked, packed_rows), with_padding_feature("LSTM", weights)
    segments = dense.split_with_sizes(sizes) if len(sizes) > 1 else [dense]
    h, c = (part.to(dtype) for part in state)
    outputs: list[Tensor] = []
    ended = []
    for segment, (steps, batch) in zip(segments, shapes, strict=True):
        if outputs:
            ended.append(c[:, batch:])
            h, c = h[:, :batch], c[:, :batch]
        output, (h, c) = run_layer("LSTM", segment.view(steps, batch, -1), (h, c), weights)
        outputs.append(output.view(steps * batch, -1))
    if ended:
        outputs, c = [torch.cat(outputs)], torch.cat([c, *ended[::-1]], 1)
    output = gather(outputs[0].float(), dense_rows)
    return output, (gather(output, layout.last)[None], c)
