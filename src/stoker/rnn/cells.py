"""The forward and backward passes of each kind of cell over packed data, written out.

Only what depends on the step before is done step by step, in place, on views of whole buffers.
The rest, the weights' gradients above all, is one operation on all rows. Nothing is padded.

A forward pass returns each part of the state for every row, and what its backward pass needs. A
backward pass gets those parts' gradients, which it may overwrite, and the states one step earlier.
Its `d_gates` begin as the gates' derivatives, and become their gradients step by step.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from stoker.rnn import internals
from stoker.rnn.internals import sigmoid_backward, tanh_backward
from stoker.rnn.torch_ops import State, Weights

Saved = tuple[Tensor, ...]


class Gradients(NamedTuple):
    """With respect to the products with the input and hidden weights, and the rest."""

    input_gates: Tensor
    hidden_gates: Tensor
    initial: State
    projection: Tensor | None = None


def _steps(sizes: list[int], *buffers: Tensor) -> list[Sequence[Tensor]]:
    return [buffer.split_with_sizes(sizes) for buffer in buffers]


def _now_and_before(sizes: list[int], buffer: Tensor, initial: Tensor) -> list[Sequence[Tensor]]:
    """Each step's rows, and the same sequences' rows of the step before."""
    now = buffer.split_with_sizes(sizes)
    later = zip(now, sizes, sizes[1:], strict=False)
    return [now, [initial, *(rows if size == left else rows[:left] for rows, size, left in later)]]


def _forwards(*columns: Sequence[Tensor]) -> Iterator[tuple[Tensor, ...]]:
    return zip(*columns, strict=True)


def _backwards(*columns: Sequence[Tensor]) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(column[::-1] for column in columns), strict=True)


def _addmm_(total: Tensor, rows: Tensor, weight: Tensor) -> Tensor:
    """`total.addmm_(rows, weight)`, where the weight may be in bfloat16 and the rest in float32."""
    if weight.dtype is torch.bfloat16:
        return total.add_(rows.bfloat16().mm(weight))
    return total.addmm_(rows, weight)


def _tanh(x: Tensor, out: Tensor) -> Tensor:
    """NumPy's is up to six times as fast as torch's, which is MKL's generic code on AMD's CPUs."""
    if type(x) is not Tensor or internals.count_dispatch_modes():  # These must see every operation.
        return torch.tanh(x, out=out)
    np.tanh(x.numpy(), out.numpy())
    return out


def _with_both_biases(data: Tensor, weights: Weights) -> Tensor:
    if weights.input_bias is None or weights.hidden_bias is None:
        return linear(data, weights.input)
    return linear(data, weights.input, weights.input_bias + weights.hidden_bias)


def lstm_forward(
    data: Tensor, sizes: list[int], initial: State, weights: Weights
) -> tuple[State, Saved]:
    gates = _with_both_biases(data, weights).to(initial[0].dtype)
    ins, forgets, candidates, outs = gates.chunk(4, 1)
    news, cs, squashed, unprojected = (ins.new_empty(ins.shape) for _ in range(4))
    hidden = weights.hidden.t()
    projection = None if weights.projection is None else weights.projection.t()
    hs = unprojected if projection is None else ins.new_empty(len(ins), len(hidden))
    for all_four, i, f, candidate, o, new, tanh_c, m, h, h_before, c, c_before in _forwards(
        *_steps(sizes, gates, ins, forgets, candidates, outs, news, squashed, unprojected),
        *_now_and_before(sizes, hs, initial[0]),
        *_now_and_before(sizes, cs, initial[1]),
    ):
        _addmm_(all_four, h_before, hidden)
        _tanh(candidate, new)
        all_four.sigmoid_()  # A quarter is wasted, which costs less than a second call.
        torch.mul(f, c_before, out=c).addcmul_(i, new)
        torch.mul(o, _tanh(c, tanh_c), out=m)
        if projection is not None:
            torch.mm(m, projection, out=h)
    return (hs, cs), (gates, news, squashed)


def lstm_backward(
    grads: State, sizes: list[int], before: State, weights: Weights, saved: Saved
) -> Gradients:
    # Each buffer is overwritten once it has been read, unless a second backward pass may need it.
    d_gates, news, squashed = map(Tensor.clone, saved) if internals.is_graph_retained() else saved
    ins, forgets, candidates, outs = d_gates.chunk(4, 1)
    unprojected = None if weights.projection is None else outs * squashed
    tanh_backward(ins, news, grad_input=candidates)
    sigmoid_backward(news, ins, grad_input=ins)
    slopes = tanh_backward(outs, squashed, grad_input=news)
    sigmoid_backward(squashed, outs, grad_input=outs)
    kept = squashed.copy_(forgets)
    sigmoid_backward(before[1], forgets, grad_input=forgets)
    d_initial = tuple(grad.new_zeros(sizes[0], grad.shape[1]) for grad in grads)
    hidden, projection = weights.hidden, weights.projection
    d_threes = d_gates.view(len(d_gates), 4, -1)[:, :3]
    for d_all, d_three, d_o, f, slope, dc_wide, dh, dh_before, dc, dc_before in _backwards(
        *_steps(sizes, d_gates, d_threes, outs, kept, slopes, grads[1].unsqueeze(1)),
        *_now_and_before(sizes, grads[0], d_initial[0]),
        *_now_and_before(sizes, grads[1], d_initial[1]),
    ):
        dm = dh if projection is None else dh.mm(projection)
        dc.addcmul_(dm, slope)
        d_three.mul_(dc_wide)
        d_o.mul_(dm)
        dc_before.addcmul_(dc, f)
        _addmm_(dh_before, d_all, hidden)
    d_projection = None if unprojected is None else grads[0].t().mm(unprojected)
    return Gradients(d_gates, d_gates, d_initial, d_projection)


def gru_forward(
    data: Tensor, sizes: list[int], initial: State, weights: Weights
) -> tuple[State, Saved]:
    # The reset gate scales the hidden product alone, so the candidate's two terms stay apart.
    gates = linear(data, weights.input, weights.input_bias).to(initial[0].dtype)
    resets, updates, recalls = gates.chunk(3, 1)
    news = recalls.clone(memory_format=torch.contiguous_format)
    recalls.zero_()
    if weights.hidden_bias is not None:
        gates += weights.hidden_bias
    hs = torch.empty_like(news)
    hidden = weights.hidden.t()
    for all_three, both, r, z, recall, new, h, h_before in _forwards(
        *_steps(sizes, gates, gates[:, : 2 * len(hidden)], resets, updates, recalls, news),
        *_now_and_before(sizes, hs, initial[0]),
    ):
        _addmm_(all_three, h_before, hidden)
        both.sigmoid_()
        torch.lerp(_tanh(new.addcmul_(r, recall), new), h_before, z, out=h)
    return (hs,), (gates, news)


def gru_backward(
    grads: State, sizes: list[int], before: State, weights: Weights, saved: Saved
) -> Gradients:
    gates, news = saved
    resets, updates, recalls = gates.chunk(3, 1)
    d_gates = torch.empty_like(gates)
    d_resets, d_updates, d_recalls = d_gates.chunk(3, 1)
    d_news = 1 - updates
    tanh_backward(d_news, news, grad_input=d_news)
    sigmoid_backward(torch.mul(d_news, recalls, out=d_resets), resets, grad_input=d_resets)
    sigmoid_backward(torch.sub(before[0], news, out=d_updates), updates, grad_input=d_updates)
    torch.mul(d_news, resets, out=d_recalls)
    d_initial = news.new_zeros(sizes[0], news.shape[1])
    hidden = weights.hidden
    for d_all, d_three, z, dh_wide, dh, dh_before in _backwards(
        *_steps(sizes, d_gates, d_gates.view(len(gates), 3, -1), updates, grads[0].unsqueeze(1)),
        *_now_and_before(sizes, grads[0], d_initial),
    ):
        d_three.mul_(dh_wide)
        _addmm_(dh_before.addcmul_(dh, z), d_all, hidden)
    d_inputs = torch.cat([d_resets, d_updates, d_news.mul_(grads[0])], 1)
    return Gradients(d_inputs, d_gates, (d_initial,))


def plain_forward(
    activate: Callable[[Tensor], Tensor],
    data: Tensor,
    sizes: list[int],
    initial: State,
    weights: Weights,
) -> tuple[State, Saved]:
    hs = _with_both_biases(data, weights).to(initial[0].dtype)
    hidden = weights.hidden.t()
    for h, h_before in _forwards(*_now_and_before(sizes, hs, initial[0])):
        activate(_addmm_(h, h_before, hidden))
    return (hs.clone(),), (hs,)  # The caller may change its output in place.


def plain_backward(
    derivative: Callable[[Tensor], Tensor],
    grads: State,
    sizes: list[int],
    before: State,
    weights: Weights,
    saved: Saved,
) -> Gradients:
    d_initial = grads[0].new_zeros(sizes[0], grads[0].shape[1])
    hidden = weights.hidden
    for slope, dh, dh_before in _backwards(
        *_steps(sizes, derivative(saved[0])), *_now_and_before(sizes, grads[0], d_initial)
    ):
        _addmm_(dh_before, dh.mul_(slope), hidden)
    return Gradients(grads[0], grads[0], (d_initial,))


FORWARD: dict[str, Callable[[Tensor, list[int], State, Weights], tuple[State, Saved]]] = {
    "LSTM": lstm_forward,
    "GRU": gru_forward,
    "RNN_TANH": partial(plain_forward, lambda h: _tanh(h, h)),
    "RNN_RELU": partial(plain_forward, Tensor.relu_),
}
BACKWARD: dict[str, Callable[[State, list[int], State, Weights, Saved], Gradients]] = {
    "LSTM": lstm_backward,
    "GRU": gru_backward,
    "RNN_TANH": partial(plain_backward, lambda h: 1 - h * h),
    "RNN_RELU": partial(plain_backward, torch.sign),
}
