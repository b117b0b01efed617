"""`minimize`: its arguments, and its result."""

import functools
import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoker.messages import describe
from stoker.solvers.arrays import Array, float64_device, to_array
from stoker.solvers.bounds import Bounds
from stoker.solvers.internals import is_forward_mode, is_transforming, tree_flatten
from stoker.solvers.program import Program, TorchFunction, has_batch


class SolveError(RuntimeError):
    """IPOPT found no solution. `status` is its code, and `x` its last point, as a tensor.

    For a batch, `status` is a tensor, and the members that were solved have their solution in `x`.
    """

    status: Any
    x: Any


@dataclass(frozen=True)
class Multipliers:
    """At the minimum, `∇f + Jᵀ constraints - lower + upper = 0`. They carry no gradient."""

    constraints: Tensor
    lower: Tensor
    upper: Tensor


@dataclass(frozen=True)
class Minimum:
    """A local minimum. `status` is IPOPT's: 0 if solved, 1 if only to its acceptable level.

    For a batch, `status` and `iterations` are tensors with an entry for each member.
    """

    x: Tensor
    value: Tensor
    status: Any
    iterations: Any
    multipliers: Multipliers

    def state_dict(self) -> dict[str, Tensor]:
        """What a warm start needs, as plain tensors for a checkpoint. `start=` takes it too."""
        return {"x": self.x.detach(), **vars(self.multipliers)}


def minimize(
    objective: TorchFunction,
    x0: Any,
    *params: Any,
    constraints: TorchFunction | None = None,
    bounds: Bounds | None = None,
    constraint_bounds: Bounds | None = None,
    options: Mapping[str, Any] | None = None,
    batched: bool = False,
    start: Minimum | Mapping[str, Tensor] | None = None,
) -> Minimum:
    """Minimize `objective(x, *params)` with IPOPT. The result is differentiable in the params.

    `bounds` limits x, and `constraint_bounds` limits `constraints(x, *params)`. Each is a pair
    `(lower, upper)` of numbers or arrays, with None for no limit. `options` are IPOPT's own. Raises
    `SolveError` if no solution is found.

    With `batched=True`, dimension 0 of `x0` and of each param is a batch of separate problems, and
    the functions see one of them. `start` is an earlier result to start from, in place of `x0`.

    >>> target = torch.tensor([0.5, 3.0], requires_grad=True)
    >>> result = minimize(lambda x, p: ((x - p) ** 2).sum(), torch.zeros(2), target, bounds=(0, 1))
    >>> result.x.sum().backward()
    >>> result.x.detach(), target.grad, result.multipliers.upper
    (tensor([0.5000, 1.0000]), tensor([1., 0.]), tensor([0., 4.]))
    """
    run: Any = _minimize
    if torch.compiler.is_compiling():
        run = torch.compiler.disable(run)  # type: ignore[no-untyped-call]
    limits = bounds, constraint_bounds
    result: Minimum = run(objective, x0, params, constraints, limits, options or {}, batched, start)
    return result


def _minimize(
    objective: TorchFunction,
    x0: Any,
    params: tuple[Any, ...],
    constraints: TorchFunction | None,
    limits: tuple[Bounds | None, Bounds | None],
    options: Mapping[str, Any],
    batched: bool,
    start: object,
) -> Minimum:
    _check_packages()
    # Imported late, since the rest of this package works without SciPy.
    from stoker.solvers.implicit import name_members, polish_and_tie
    from stoker.solvers.nlp import NLP
    from stoker.solvers.solve import solve

    _check_arguments(objective, constraints, limits[1])
    state = None if start is None else _read_start(start)
    x0 = state["x"] if state and x0 is None else x0
    like = x0.detach() if isinstance(x0, Tensor) else torch.tensor(np.array(x0, np.float64))
    leaves, tree = tree_flatten(params)
    batch = (_batch_size(like, leaves),) if batched else ()
    x = _rows(state["x"] if state else like, "x", tuple(like.shape), batch)
    if not x.size or not np.isfinite(x).all():
        raise ValueError(f"x0 is {describe(x0)}, but one or more finite numbers are expected.")
    tensors = [each for each in (like, *leaves) if isinstance(each, Tensor)]
    dtypes = [each.dtype for each in tensors if each.is_floating_point()] or [torch.float64]
    dtype, wants_gradient = functools.reduce(torch.promote_types, dtypes), torch.is_grad_enabled()

    def shaped(rows: Array | Tensor, shape: tuple[int, ...] = tuple(like.shape)) -> Tensor:
        return torch.as_tensor(rows).reshape(shape).to(dtype).to(like.device)

    def counts(numbers: Any) -> Any:
        return torch.tensor(numbers, device=like.device) if batched else int(numbers[0])

    with torch.inference_mode(False), torch.enable_grad():
        leaves = [_in_float64(each) if isinstance(each, Tensor) else each for each in leaves]
        shape, device = tuple(like.shape[len(batch) :]), float64_device(like.device)
        program = Program(objective, constraints, shape, device, leaves, tree, batched)
        nlp = NLP(program.detach(), x, limits, options, is_warm=bool(state))
        constraint_shape, multipliers = nlp.constraint_shape, None
        if state:
            lower, upper = (_rows(state[k], k, batch + shape, batch) for k in ("lower", "upper"))
            general = _rows(state["constraints"], "constraints", constraint_shape, batch)
            multipliers = np.hstack([upper - lower, general])

        end = solve(nlp, x, multipliers)
        if failed := np.flatnonzero(~end.is_solved).tolist():
            who = f"failed on {name_members(failed)}. On member {failed[0]} it " * batched
            error = SolveError(f"IPOPT {who}stopped {end.failure(failed[0])}")
            error.status, error.x = counts(end.status), shaped(end.x)
            raise error
        solution, value = polish_and_tie(nlp, program, end, wants_gradient)
        solution, value = shaped(solution), shaped(value, batch)
    bound, general = np.hsplit(end.multipliers, [nlp.size])
    parts = (
        shaped(general, constraint_shape),
        shaped((0 - bound).clip(0)),
        shaped(bound.clip(0) + 0),
    )
    return Minimum(solution, value, counts(end.status), counts(end.iterations), Multipliers(*parts))


def _check_packages() -> None:
    try:
        importlib.import_module("cyipopt"), importlib.import_module("scipy")
    except ModuleNotFoundError as error:
        raise ImportError(
            "minimize needs the package cyipopt, and SciPy. Get them with `conda install -c "
            "conda-forge cyipopt scipy`, or with `pip install cyipopt scipy` after `apt-get "
            "install coinor-libipopt-dev pkg-config liblapack-dev libblas-dev`."
        ) from error


def _check_arguments(objective: object, constraints: object, constraint_bounds: object) -> None:
    if is_transforming() or is_forward_mode():
        raise NotImplementedError(
            "minimize does not work under torch.func or in forward mode. Use backward() or "
            "torch.autograd.grad, and batched=True for a batch."
        )
    if not callable(objective):
        raise TypeError(
            f"the objective is {describe(objective)}, not a function of (x, *params). For a "
            "problem object, pass differentiable(problem)."
        )
    if constraints is not None and not callable(constraints):
        raise TypeError(
            f"constraints= is {describe(constraints)}, not a function. Give one function of "
            "(x, *params) that returns them all, and their limits as constraint_bounds=."
        )
    if (constraints is None) != (constraint_bounds is None):
        raise TypeError(
            "constraints= and constraint_bounds= go together. The second is (lower, upper): (0, 0) "
            "for equalities, (None, 0) for at most zero, (0, None) for at least zero."
        )


def _read_start(start: object) -> Mapping[str, Tensor]:
    state = start.state_dict() if isinstance(start, Minimum) else start
    names = ("x", "constraints", "lower", "upper")
    if not isinstance(state, Mapping) or not all(isinstance(state.get(n), Tensor) for n in names):
        raise TypeError(
            f"start= is {describe(start)}, not an earlier result of minimize or its state_dict(). "
            "Give a starting point as x0."
        )
    return state


def _batch_size(x0: Tensor, params: list[Any]) -> int:
    for each in (x0, *filter(has_batch, params)):
        if not each.ndim or len(each) != len(x0) or not len(each):
            other = "" if each is x0 else f" and a param is {describe(each)}"
            raise ValueError(
                f"x0 is {describe(x0)}{other}, but with batched=True dimension 0 of x0 and of each "
                "param is the batch. To share a tensor p, pass p.expand(batch_size, *p.shape), or "
                "let the functions capture it."
            )
    return len(x0)


def _rows(tensor: Tensor, name: str, shape: tuple[int, ...], batch: tuple[int, ...]) -> Array:
    """A flat row for each member."""
    if tensor.shape != shape:
        raise ValueError(
            f"start= has shape {tuple(tensor.shape)} for {name}, but this problem has {shape}. "
            "Pass the result of a problem of the same shapes, or start=None."
        )
    return to_array(tensor).astype(np.float64).reshape(*(batch or [1]), -1)


def _in_float64(tensor: Tensor) -> Tensor:
    dtype = torch.float64 if tensor.is_floating_point() else tensor.dtype
    return tensor.to(float64_device(tensor.device)).to(dtype, copy=True)
