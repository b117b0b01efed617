"""Runs an LSTM layer on sequences of different lengths as dense calls, which oneDNN fuses.

One more input feature marks the padding, and freezes the cell state there. The hidden state goes
on changing, so the final one is read from the output. The cell state and results are in float32.
"""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from stoker.rnn.layout import Indices, Layout, gather
from stoker.rnn.torch_ops import State, Weights, run_layer, with_padding_feature


def run_padded(
    input: Tensor, lengths: Indices, state: State, weights: Weights, dtype: torch.dtype
) -> tuple[Tensor, State]:
    """One call on a time-major batch, which is neither sorted nor packed. No length is zero."""
    steps, batch, _ = input.shape
    padding = torch.from_numpy((np.arange(steps)[:, None] >= lengths).ravel().nonzero()[0])
    marked = pad(input.to(dtype), (0, 1)).contiguous()
    # Autograd need not know: the gradient of a frozen step's input is zero in any case.
    rows = marked.detach().view(steps * batch, -1)
    rows.index_fill_(0, padding, 0).select(1, -1).index_fill_(0, padding, 1)
    output, (_, c) = run_layer(
        "LSTM", marked, (state[0].to(dtype), state[1]), _cast(weights, dtype)
    )
    output = output.view(steps * batch, -1).float()
    h = gather(output, (lengths - 1) * batch + np.arange(batch))
    return output.index_fill(0, padding, 0).view(steps, batch, -1), (h[None], c)


def run_packed(
    data: Tensor,
    layout: Layout,
    state: State,
    weights: Weights,
    dtype: torch.dtype,
    ends: list[int],
) -> tuple[Tensor, State]:
    """One call for each segment of time, on the sequences that are alive at its start."""
    shapes = [(end - start, layout.sizes[start]) for start, end in pairwise([0, *ends])]
    sizes = [steps * batch for steps, batch in shapes]
    widths = np.array([batch for steps, batch in shapes for _ in range(steps)])
    # Each packed row's index in the flattened segments, and the inverse of that.
    dense_rows = layout.per_row(widths.cumsum() - widths) + layout.sequence
    packed_rows = np.full(sum(sizes), layout.rows)
    packed_rows[dense_rows] = np.arange(layout.rows)
    marked = pad(data.to(dtype), (0, 1, 0, 1))  # The new row stands for all the padding.
    marked.detach()[-1, -1] = 1
    dense, weights = gather(marked, packed_rows), _cast(weights, dtype)

    h, c = state[0].to(dtype), state[1]
    outputs, ended = [], []
    for piece, (steps, batch) in zip(
        dense.split(sizes) if ends[1:] else [dense], shapes, strict=True
    ):
        if outputs:
            ended.append(c[:, batch:])
            h, c = h[:, :batch], c[:, :batch]
        output, (h, c) = run_layer("LSTM", piece.view(steps, batch, -1), (h, c), weights)
        outputs.append(output.view(steps * batch, -1))
    if ended:
        outputs, c = [torch.cat(outputs)], torch.cat([c, *ended[::-1]], 1)
    output = gather(outputs[0].float(), dense_rows)
    return output, (gather(output, layout.last)[None], c)


def _cast(weights: Weights, dtype: torch.dtype) -> Weights:
    """With the padding's feature. oneDNN takes biases in float32 whatever the other dtypes."""
    input = with_padding_feature("LSTM", weights.input.to(dtype))
    biases = [bias.float() for bias in weights.flat()[2:]]
    return Weights.from_flat([input, weights.hidden.to(dtype), *biases])
