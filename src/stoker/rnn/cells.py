"""The hand-written forward and backward passes of each kind of cell, over packed data.

Only work that depends on the previous step is done step by step, in place, on views of whole
buffers. The rest, such as the weights' gradients, is one operation on all rows. The gates have the
letters of torch's documentation. `i` holds all rows, and `i_t` those of one step.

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
Forward = tuple[State, Saved]


class Gradients(NamedTuple):
    """The gradients of `W_ih x`, of `W_hh h`, of the initial state and of the projection."""

    input_gates: Tensor
    hidden_gates: Tensor
    initial: State
    projection: Tensor | None = None


def _split(sizes: list[int], *buffers: Tensor) -> list[Sequence[Tensor]]:
    return [buffer.split_with_sizes(sizes) for buffer in buffers]


def _with_previous(sizes: list[int], buffer: Tensor, initial: Tensor) -> list[Sequence[Tensor]]:
    """Each step's rows, and the same sequences' rows of the previous step."""
    now = buffer.split_with_sizes(sizes)
    later = zip(now, sizes, sizes[1:], strict=False)
    return [now, [initial, *(rows if size == left else rows[:left] for rows, size, left in later)]]


def _steps(*columns: Sequence[Tensor], reverse: bool = False) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(column[::-1] if reverse else column for column in columns), strict=True)


def _addmm_(total: Tensor, rows: Tensor, weight: Tensor) -> Tensor:
    """`total.addmm_(rows, weight)`, where the weight may be in bfloat16 and the rest in float32."""
    if weight.dtype is torch.bfloat16:
        return total.add_(rows.bfloat16().mm(weight))
    return total.addmm_(rows, weight)


def _tanh(x: Tensor, out: Tensor) -> Tensor:
    """Uses NumPy's, because torch's comes from MKL, and takes six times as long on AMD's CPUs."""
    # A tensor subclass or a dispatch mode must see each operation.
    if x.numel() < 1024 or type(x) is not Tensor or internals.count_dispatch_modes():
        return torch.tanh(x, out=out)
    np.tanh(x.numpy(), out.numpy())
    return out


def _input_gates(data: Tensor, weights: Weights) -> Tensor:
    """The input's share of the gates, with both biases."""
    first, second = weights.input_bias, weights.hidden_bias
    return linear(data, weights.input, None if first is None or second is None else first + second)


def lstm_forward(data: Tensor, sizes: list[int], initial: State, weights: Weights) -> Forward:
    gates = _input_gates(data, weights).to(initial[0].dtype)
    i, f, raw_g, o = gates.chunk(4, 1)
    g, c, tanh_c, m = (i.new_empty(i.shape) for _ in range(4))  # `m` is `h` before its projection.
    hidden = weights.hidden.t()
    projection = None if weights.projection is None else weights.projection.t()
    h = m if projection is None else i.new_empty(len(i), len(hidden))
    for gates_t, i_t, f_t, raw_g_t, o_t, g_t, tanh_c_t, m_t, h_t, h_prev, c_t, c_prev in _steps(
        *_split(sizes, gates, i, f, raw_g, o, g, tanh_c, m),
        *_with_previous(sizes, h, initial[0]),
        *_with_previous(sizes, c, initial[1]),
    ):
        _addmm_(gates_t, h_prev, hidden)
        _tanh(raw_g_t, g_t)
        gates_t.sigmoid_()  # A quarter is wasted, which costs less than a second call.
        torch.mul(f_t, c_prev, out=c_t).addcmul_(i_t, g_t)
        torch.mul(o_t, _tanh(c_t, tanh_c_t), out=m_t)
        if projection is not None:
            torch.mm(m_t, projection, out=h_t)
    return (h, c), (gates, g, tanh_c)


def lstm_backward(
    grads: State, sizes: list[int], previous: State, weights: Weights, saved: Saved
) -> Gradients:
    # Each buffer is overwritten once it has been read, unless a second backward pass may need it.
    d_gates, g, tanh_c = map(Tensor.clone, saved) if internals.is_graph_retained() else saved
    i, f, raw_g, o = d_gates.chunk(4, 1)
    m = None if weights.projection is None else o * tanh_c
    tanh_backward(i, g, grad_input=raw_g)
    sigmoid_backward(g, i, grad_input=i)
    dm_dc = tanh_backward(o, tanh_c, grad_input=g)
    sigmoid_backward(tanh_c, o, grad_input=o)
    forget = tanh_c.copy_(f)
    sigmoid_backward(previous[1], f, grad_input=f)
    d_initial = tuple(grad.new_zeros(sizes[0], grad.shape[1]) for grad in grads)
    hidden, projection = weights.hidden, weights.projection
    d_ifg = d_gates.view(len(d_gates), 4, -1)[:, :3]
    for d_gates_t, d_ifg_t, do_t, f_t, dm_dc_t, dc_3d, dh_t, dh_prev, dc_t, dc_prev in _steps(
        *_split(sizes, d_gates, d_ifg, o, forget, dm_dc, grads[1].unsqueeze(1)),
        *_with_previous(sizes, grads[0], d_initial[0]),
        *_with_previous(sizes, grads[1], d_initial[1]),
        reverse=True,
    ):
        dm_t = dh_t if projection is None else dh_t.mm(projection)
        dc_t.addcmul_(dm_t, dm_dc_t)
        d_ifg_t.mul_(dc_3d)
        do_t.mul_(dm_t)
        dc_prev.addcmul_(dc_t, f_t)
        _addmm_(dh_prev, d_gates_t, hidden)
    return Gradients(d_gates, d_gates, d_initial, None if m is None else grads[0].t().mm(m))


def gru_forward(data: Tensor, sizes: list[int], initial: State, weights: Weights) -> Forward:
    # The reset gate scales only `hn`, the hidden state's share of `n`, so the shares stay apart.
    gates = linear(data, weights.input, weights.input_bias).to(initial[0].dtype)
    r, z, hn = gates.chunk(3, 1)
    n = hn.clone(memory_format=torch.contiguous_format)
    hn.zero_()
    if weights.hidden_bias is not None:
        gates += weights.hidden_bias
    h, hidden = torch.empty_like(n), weights.hidden.t()
    for gates_t, rz_t, r_t, z_t, hn_t, n_t, h_t, h_prev in _steps(
        *_split(sizes, gates, gates[:, : 2 * len(hidden)], r, z, hn, n),
        *_with_previous(sizes, h, initial[0]),
    ):
        _addmm_(gates_t, h_prev, hidden)
        rz_t.sigmoid_()
        torch.lerp(_tanh(n_t.addcmul_(r_t, hn_t), n_t), h_prev, z_t, out=h_t)
    return (h,), (gates, n)


def gru_backward(
    grads: State, sizes: list[int], previous: State, weights: Weights, saved: Saved
) -> Gradients:
    gates, n = saved
    d_gates = torch.empty_like(gates)
    (r, z, hn), (dr, dz, dhn) = gates.chunk(3, 1), d_gates.chunk(3, 1)
    dn = 1 - z
    tanh_backward(dn, n, grad_input=dn)
    sigmoid_backward(torch.mul(dn, hn, out=dr), r, grad_input=dr)
    sigmoid_backward(torch.sub(previous[0], n, out=dz), z, grad_input=dz)
    torch.mul(dn, r, out=dhn)
    d_initial = n.new_zeros(sizes[0], n.shape[1])
    for d_gates_t, d_gates_3d, z_t, dh_3d, dh_t, dh_prev in _steps(
        *_split(sizes, d_gates, d_gates.view(len(gates), 3, -1), z, grads[0].unsqueeze(1)),
        *_with_previous(sizes, grads[0], d_initial),
        reverse=True,
    ):
        d_gates_3d.mul_(dh_3d)
        _addmm_(dh_prev.addcmul_(dh_t, z_t), d_gates_t, weights.hidden)
    return Gradients(torch.cat([dr, dz, dn.mul_(grads[0])], 1), d_gates, (d_initial,))


def rnn_forward(
    is_relu: bool, data: Tensor, sizes: list[int], initial: State, weights: Weights
) -> Forward:
    h = _input_gates(data, weights).to(initial[0].dtype)
    hidden, activate = weights.hidden.t(), Tensor.relu_ if is_relu else lambda x: _tanh(x, x)
    for h_t, h_prev in _steps(*_with_previous(sizes, h, initial[0])):
        activate(_addmm_(h_t, h_prev, hidden))
    return (h.clone(),), (h,)  # The caller may change its output in place.


def rnn_backward(
    is_relu: bool, grads: State, sizes: list[int], previous: State, weights: Weights, saved: Saved
) -> Gradients:
    (h,), (dh,) = saved, grads
    slopes = h.sign() if is_relu else 1 - h * h
    d_initial = dh.new_zeros(sizes[0], dh.shape[1])
    columns = *_split(sizes, slopes), *_with_previous(sizes, dh, d_initial)
    for slope, dh_t, dh_prev in _steps(*columns, reverse=True):
        _addmm_(dh_prev, dh_t.mul_(slope), weights.hidden)
    return Gradients(dh, dh, (d_initial,))


FORWARD: dict[str, Callable[..., Forward]] = {"LSTM": lstm_forward, "GRU": gru_forward}
BACKWARD: dict[str, Callable[..., Gradients]] = {"LSTM": lstm_backward, "GRU": gru_backward}
FORWARD |= {"RNN_TANH": partial(rnn_forward, False), "RNN_RELU": partial(rnn_forward, True)}
BACKWARD |= {"RNN_TANH": partial(rnn_backward, False), "RNN_RELU": partial(rnn_backward, True)}
