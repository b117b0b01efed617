"""Puts a solver into a graph of torch.compile, as an operator that the compiler does not look into.

An operator takes only tensors and plain values. So the solver and the other arguments wait in a
table, under a key that is fixed while the graph is traced.
"""

import itertools
import operator
import weakref
from collections.abc import Sequence
from enum import Enum
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoker.solvers.call import Call, Place, result_type
from stoker.solvers.internals import run_while_tracing
from stoker.solvers.nodes import final, pull_back
from stoker.solvers.solver import Solver

TRACES_OBJECTS = not torch.__version__.startswith("2.11.")
_PLAIN = (str, int, float, type(None), np.ndarray, Tensor, type, Enum, FunctionType)

_keys = (f"solver {number}" for number in itertools.count())
_solvers: weakref.WeakValueDictionary[str, Solver] = weakref.WeakValueDictionary()
_sites: weakref.WeakKeyDictionary[Solver, list[tuple[Any, ...]]] = weakref.WeakKeyDictionary()


def enrol(solver: Solver) -> str:
    key = next(_keys)
    _solvers[key], _sites[solver] = solver, []
    return key


def can_trace(value: object) -> bool:
    """Whether the compiler can hand these arguments to `_new_site`."""
    if TRACES_OBJECTS or isinstance(value, _PLAIN):
        return True
    if isinstance(value, list | tuple | dict):
        return all(map(can_trace, value.values() if isinstance(value, dict) else value))
    return False


def traced(
    key: str, args: list[Any], kwargs: dict[str, Any], places: list[Place], tensors: list[Tensor]
) -> Tensor:
    """What the compiler sees of a call."""
    # Numbers and arrays travel as tensors, so that a new value needs no new graph.
    carried, data, fixed, objects = [], [], [], []
    for place, each in [*enumerate(args), *kwargs.items()]:
        if isinstance(each, np.ndarray):
            carried.append((place, False))
            data.append(torch.as_tensor(each))
        elif isinstance(each, int | float) and not isinstance(each, bool):
            dtype = torch.float64 if isinstance(each, float) else torch.int64
            carried.append((place, True))
            data.append(torch.ones((), dtype=dtype) * each)
        else:
            fixed.append(place)
            objects.append(each)
            if not isinstance(each, str | bool | tuple | list | dict | None):
                id(each)  # Makes the compiler trace again for another object.
    site = _new_site(key, len(args), tuple(places), tuple(carried), tuple(fixed), *objects)
    shape: tuple[int, ...] = ()
    if not _is_scalar(key):
        for each in (*tensors, *data):
            for length in each.shape:
                operator.index(length)  # Likewise for another shape, on which the value's depends.
        shape = _shape_of_value(key, site, len(tensors), *tensors, *data)
    wanted = [torch.is_grad_enabled() and tensor.requires_grad for tensor in tensors]
    outputs = _solve(tensors, data, key, site, list(shape), wanted, _has_vjp(key))
    value: Tensor = outputs[0]
    return value


@run_while_tracing
def _is_scalar(key: str) -> bool:
    return _solvers[key].is_scalar


@run_while_tracing
def _has_vjp(key: str) -> bool:
    return _solvers[key].vjp is not None


@run_while_tracing
def _new_site(key: str, *site: Any) -> int:
    sites = _sites[_solvers[key]]
    sites.append(site)
    return len(sites) - 1


@run_while_tracing
def _shape_of_value(key: str, site: int, count: int, *tensors: Tensor) -> tuple[int, ...]:
    return tuple(_call(key, site, tensors[count:]).value(tensors[:count]).shape)


def _call(key: str, site: int, data: Sequence[Tensor]) -> Call:
    solver = _solvers[key]
    count, places, carried, fixed, *objects = _sites[solver][site]
    values = dict(zip(fixed, objects, strict=True))
    for (place, is_number), tensor in zip(carried, data, strict=True):
        values[place] = tensor.item() if is_number else tensor.numpy(force=True).copy()
    args = [values.pop(place) for place in range(count)]
    return Call(solver, args, values, places)


def _picked(call: Call, parts: Sequence[Tensor | None], wanted: list[bool]) -> list[Tensor]:
    picked = []
    for index in itertools.compress(itertools.count(), wanted):
        part = parts[index]
        if part is None:
            raise call.no_derivative(index)
        picked.append(part)
    return picked


def _empty_derivatives(tensors: list[Tensor], rows: list[int], wanted: list[bool]) -> list[Tensor]:
    return [
        each.new_empty([*rows, *each.shape], dtype=torch.promote_types(each.dtype, torch.float32))
        for each in itertools.compress(tensors, wanted)
    ]


@torch.library.custom_op("stoker::solve", mutates_args=())
def _solve(
    tensors: list[Tensor],
    data: list[Tensor],
    key: str,
    site: int,
    shape: list[int],
    wanted: list[bool],
    has_vjp: bool,
) -> list[Tensor]:
    """The value, and then the Jacobians that are wanted."""
    call = _call(key, site, data)
    call.wanted = any(wanted) and not has_vjp
    value = call.value(tensors)
    if list(value.shape) != shape:
        raise ValueError(
            f"{call.solver.objective} returned shape {tuple(value.shape)}, but {tuple(shape)} when "
            "it was compiled. Under torch.compile the shape cannot depend on the values."
        )
    return [value, *_picked(call, call.jacobians(tensors), wanted)] if call.wanted else [value]


@_solve.register_fake
def _(tensors: Any, data: Any, key: Any, site: Any, shape: Any, wanted: Any, has_vjp: Any) -> Any:
    dtype, device = result_type(tensors)
    value = torch.empty(shape, dtype=dtype, device=device)
    return [value] if has_vjp else [value, *_empty_derivatives(tensors, shape, wanted)]


@torch.library.custom_op("stoker::solver_vjp", mutates_args=())
def _vjp(
    upstream: Tensor,
    tensors: list[Tensor],
    data: list[Tensor],
    key: str,
    site: int,
    wanted: list[bool],
) -> list[Tensor]:
    call = _call(key, site, data)
    return _picked(call, call.vjp(tensors, upstream), wanted)


@_vjp.register_fake
def _(upstream: Any, tensors: Any, data: Any, key: Any, site: Any, wanted: Any) -> Any:
    return _empty_derivatives(tensors, [], wanted)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    tensors, data, ctx.key, ctx.site, ctx.shape, ctx.wanted, ctx.has_vjp = inputs
    ctx.counts = len(tensors), len(tensors) + len(data)
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*tensors, *data, *output[1:])


def _backward(ctx: Any, upstream: list[Tensor]) -> tuple[Any, ...]:
    saved, (first, second) = list(ctx.saved_tensors), ctx.counts
    tensors, data, jacobians = saved[:first], saved[first:second], saved[second:]
    if ctx.has_vjp:
        parts = _vjp(upstream[0], tensors, data, ctx.key, ctx.site, ctx.wanted)
    else:
        parts = [pull_back(upstream[0], jacobian) for jacobian in jacobians]
    error = NotImplementedError("a compiled solver has no second derivative. Call it uncompiled.")
    remaining = (final(part, error, *tensors) for part in parts)
    gradients = [next(remaining) if each else None for each in ctx.wanted]
    # Torch takes an empty list for a list of tensors, and wants it back.
    return gradients, [None] * len(data), None, None, None if ctx.shape else [], None, None


_solve.register_autograd(_backward, setup_context=_setup)
