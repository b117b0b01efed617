"""Runs a layer on packed data one time step after another, as one node of the autograd graph."""

from typing import Any

import torch
from torch import Tensor

from stoker.rnn import cells, internals
from stoker.rnn.layout import Layout, gather
from stoker.rnn.torch_ops import Result, State, Weights, run_layer

Gradients = tuple[Tensor | None, ...]
_BLOCK_ELEMENTS = 2**22  # The most gate values that inference holds at once.


def run(mode: str, data: Tensor, layout: Layout, state: State, weights: Weights) -> Result:
    """Matrices are multiplied in the weights' dtype. All else is done in that of the state."""
    data = data.to(weights.input.dtype)
    if torch.is_grad_enabled() and any(t.requires_grad for t in (*weights.flat(), data, *state)):
        output, *final = _Layer.apply(mode, layout, data, *weights, *state)  # type: ignore[no-untyped-call]
        return output, tuple(final)
    # With nothing to keep for a backward pass, a block of steps at a time needs less memory.
    steps = max(8, _BLOCK_ELEMENTS // (layout.batch * weights.hidden.shape[0]))
    blocks, carried, row = [], [part[0] for part in state], 0
    with internals.untracked():
        for sizes in (layout.sizes[i : i + steps] for i in range(0, layout.steps, steps)):
            initial = tuple(part[: sizes[0]] for part in carried)
            block, _ = cells.FORWARD[mode](data[row : row + sum(sizes)], sizes, initial, weights)
            blocks.append(block)
            carried, row = [part[-sizes[-1] :] for part in block], row + sum(sizes)
        states = tuple(map(torch.cat, zip(*blocks, strict=True))) if blocks[1:] else blocks[0]
        return states[0], _final(states, layout)


def _final(states: State, layout: Layout) -> State:
    return tuple(gather(part, layout.last).unsqueeze(0) for part in states)


def _unpack(inputs: Any) -> tuple[Tensor, State, Weights]:
    return inputs[0], tuple(inputs[6:]), Weights(*inputs[1:6])


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mode: str, layout: Layout, *inputs: Tensor) -> tuple[Tensor, ...]:
        data, state, weights = _unpack(inputs)
        ctx.mode, ctx.layout, rows = mode, layout, torch.from_numpy(layout.previous)
        with internals.untracked():
            state = tuple(part[0] for part in state)
            states, saved = cells.FORWARD[mode](data, layout.sizes, state, weights)
            previous = [torch.empty_like(part) for part in states]
            for earlier, initial, part in zip(previous, state, states, strict=True):
                earlier[: layout.batch] = initial
                torch.index_select(part, 0, rows, out=earlier[layout.batch :])
            ctx.save_for_backward(*inputs, *previous, *saved)
            return states[0], *_final(states, layout)

    @staticmethod
    @torch.autocast("cpu", enabled=False)  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *grads: Tensor) -> Gradients:
        needed, tensors = ctx.needs_input_grad[2:], ctx.saved_tensors
        inputs, rest = tensors[: len(needed)], tensors[len(needed) :]
        if torch.is_grad_enabled() or any(map(internals.is_batched, grads)):
            return None, None, *_backward_by_torch(ctx.mode, ctx.layout, inputs, needed, grads)
        data, state, weights = _unpack(inputs)
        previous, saved = rest[: len(state)], rest[len(state) :]
        d_output = grads[0].clone(memory_format=torch.contiguous_format)
        d_states = d_output, *map(torch.zeros_like, previous[1:])
        with internals.untracked():
            for d_part, d_final in zip(d_states, grads[1:], strict=True):
                d_part.index_add_(0, torch.from_numpy(ctx.layout.last), d_final[0])
            d = cells.BACKWARD[ctx.mode](d_states, ctx.layout.sizes, previous, weights, saved)
        is_shared = d.hidden_gates is d.input_gates
        d_biases: Gradients = None, None
        if needed[3] or needed[4]:
            d_bias = d.input_gates.sum(0)
            d_biases = d_bias, d_bias.clone() if is_shared else d.hidden_gates.sum(0)
        d_input = d.input_gates.to(data.dtype)
        d_hidden = d_input if is_shared else d.hidden_gates.to(data.dtype)
        d_products = (
            d_input.mm(weights.input) if needed[0] else None,
            d_input.t().mm(data) if needed[1] else None,
            d_hidden.t().mm(previous[0].to(data.dtype)) if needed[2] else None,
        )
        return None, None, *d_products, *d_biases, d.projection, *(g[None] for g in d.initial)


def _backward_by_torch(
    mode: str, layout: Layout, inputs: Any, needed: tuple[bool, ...], grads: State
) -> Gradients:
    """The same gradients from torch's own layer, which can be differentiated and batched."""
    with torch.enable_grad():
        # Each gets a node of its own, or a weight that also made the input would count twice.
        inputs = [each if each is None else each.view_as(each) for each in inputs]
        arguments = _unpack([each if each is None else each.to(grads[0].dtype) for each in inputs])
        output, final = run_layer(mode, *arguments, torch.from_numpy(layout.batch_sizes))
    wanted = [each for each, need in zip(inputs, needed, strict=True) if need]
    found = iter(
        torch.autograd.grad((output, *final), wanted, grads, create_graph=torch.is_grad_enabled())
    )
    return tuple(next(found) if need else None for need in needed)
