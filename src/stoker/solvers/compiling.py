"""Puts a solver into a graph of torch.compile, as an operator that the compiler does not look into.

An operator takes only tensors and plain values. So the solver and the other arguments wait in a
table, under a key that is fixed while the graph is traced.
"""

import operator
import weakref
from collections.abc import Sequence
from enum import Enum
from itertools import compress, count, zip_longest
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoker.solvers.call import Arguments, Call, Slot, at_least_single, pull_back, result_type
from stoker.solvers.internals import run_while_tracing, tree_flatten
from stoker.solvers.nodes import last_derivative
from stoker.solvers.solver import Solver

TRACES_OBJECTS = not torch.__version__.startswith("2.11.")
_PLAIN = (str, int, float, type(None), np.ndarray, Tensor, type, Enum, FunctionType)

_keys = (f"solver {number}" for number in count())
_solvers: weakref.WeakValueDictionary[str, Solver] = weakref.WeakValueDictionary()
_sites: weakref.WeakKeyDictionary[Solver, list[tuple[Any, ...]]] = weakref.WeakKeyDictionary()


def register(solver: Solver) -> str:
    key = next(_keys)
    _solvers[key], _sites[solver] = solver, []
    return key


def can_trace(value: object) -> bool:
    """Whether the compiler can hand these arguments to `_new_site`."""
    return TRACES_OBJECTS or all(isinstance(each, _PLAIN) for each in tree_flatten(value)[0])


def traced(key: str, arguments: Arguments, slots: list[Slot], tensors: list[Tensor]) -> Tensor:
    """What the compiler sees of a call."""
    # Numbers and arrays travel as tensors, so that a new value needs no new graph.
    carried, data, objects = [], [], []
    for slot, each in arguments.items():
        if isinstance(each, np.ndarray):
            carried.append((slot, False))
            data.append(torch.as_tensor(each))
        elif isinstance(each, int | float) and not isinstance(each, bool):
            dtype = torch.float64 if isinstance(each, float) else torch.int64
            carried.append((slot, True))
            data.append(torch.ones((), dtype=dtype) * each)
        else:
            objects.append(each)
            if not isinstance(each, str | bool | tuple | list | dict | None):
                id(each)  # Makes the compiler trace again for another object.
    layout = tuple(arguments), tuple(slots), tuple(carried)
    site, is_scalar, has_vjp = _new_site(key, *layout, *objects)
    inputs, shape = [*tensors, *data], []
    if not is_scalar:
        for each in inputs:
            for length in each.shape:
                operator.index(length)  # Likewise for another shape, on which the value's depends.
        shape = list(_shape_of_value(key, site, *inputs))
    wanted = [torch.is_grad_enabled() and tensor.requires_grad for tensor in tensors]
    value: Tensor = _solve(inputs, key, site, shape, wanted, has_vjp)[0]
    return value


@run_while_tracing
def _new_site(key: str, *site: Any) -> tuple[int, bool, bool]:
    solver = _solvers[key]
    _sites[solver].append(site)
    return len(_sites[solver]) - 1, solver.is_scalar, solver.vjp is not None


@run_while_tracing
def _shape_of_value(key: str, site: int, *inputs: Tensor) -> tuple[int, ...]:
    return tuple(Call.value(*_call(key, site, inputs)).shape)


def _call(key: str, site: int, inputs: Sequence[Tensor]) -> tuple[Call, Sequence[Tensor]]:
    """An operator's `inputs` are the call's tensors, and then its numbers and arrays."""
    solver = _solvers[key]
    order, slots, carried, *objects = _sites[solver][site]
    values = {}
    for (slot, is_number), tensor in zip(carried, inputs[len(slots) :], strict=True):
        values[slot] = tensor.item() if is_number else tensor.numpy(force=True).copy()
    arguments = {slot: values[slot] if slot in values else objects.pop(0) for slot in order}
    return Call(solver, arguments, slots), inputs[: len(slots)]


def _picked(call: Call, parts: tuple[Tensor | None, ...], wanted: list[bool]) -> list[Tensor]:
    return [each for each in call.pick(parts, wanted, None) if each is not None]


def _empty_derivatives(inputs: list[Tensor], rows: list[int], wanted: list[bool]) -> list[Tensor]:
    chosen = compress(inputs, wanted)
    return [t.new_empty([*rows, *t.shape], dtype=at_least_single(t.dtype)) for t in chosen]


@torch.library.custom_op("stoker::solve", mutates_args=())
def _solve(
    inputs: list[Tensor], key: str, site: int, shape: list[int], wanted: list[bool], has_vjp: bool
) -> list[Tensor]:
    """The value, and then the Jacobians that are wanted."""
    call, tensors = _call(key, site, inputs)
    call.wanted = any(wanted) and not has_vjp
    value = call.value(tensors)
    if list(value.shape) != shape:
        raise ValueError(
            f"{call.solver.objective} returned shape {tuple(value.shape)}, but {tuple(shape)} when "
            "it was compiled. Under torch.compile the shape cannot depend on the values: "
            "call it uncompiled."
        )
    return [value, *_picked(call, call.jacobians(tensors), wanted)] if call.wanted else [value]


@_solve.register_fake
def _(inputs: Any, key: Any, site: Any, shape: Any, wanted: Any, has_vjp: Any) -> Any:
    dtype, device = result_type(inputs[: len(wanted)])
    value = torch.empty(shape, dtype=dtype, device=device)
    return [value] if has_vjp else [value, *_empty_derivatives(inputs, shape, wanted)]


@torch.library.custom_op("stoker::solver_vjp", mutates_args=())
def _vjp(
    grad: Tensor, inputs: list[Tensor], key: str, site: int, wanted: list[bool]
) -> list[Tensor]:
    call, tensors = _call(key, site, inputs)
    return _picked(call, call.vjp(tensors, grad), wanted)


@_vjp.register_fake
def _(grad: Any, inputs: Any, key: Any, site: Any, wanted: Any) -> Any:
    return _empty_derivatives(inputs, [], wanted)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    tensors, ctx.key, ctx.site, ctx.shape, ctx.wanted, ctx.has_vjp = inputs
    ctx.count = len(tensors)
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*tensors, *output[1:])


def _backward(ctx: Any, upstream: list[Tensor]) -> tuple[Any, ...]:
    saved = list(ctx.saved_tensors)
    inputs, jacobians = saved[: ctx.count], saved[ctx.count :]
    if ctx.has_vjp:
        parts = _vjp(upstream[0], inputs, ctx.key, ctx.site, ctx.wanted)
    else:
        parts = [pull_back(upstream[0], jacobian) for jacobian in jacobians]
    error = NotImplementedError("a compiled solver has no second derivative. Call it uncompiled.")
    remaining = (last_derivative(part, error, *inputs) for part in parts)
    gradients = [next(remaining) if need else None for need, _ in zip_longest(ctx.wanted, inputs)]
    # Torch takes an empty list for a list of tensors, and wants it back.
    return gradients, None, None, None if ctx.shape else [], None, None


_solve.register_autograd(_backward, setup_context=_setup)
