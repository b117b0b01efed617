"""`minimize`: its arguments, and its result."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoker.messages import describe
from stoker.solvers.arrays import Array, Indices, Shape, float64_device, to_array
from stoker.solvers.bounds import Bounds
from stoker.solvers.internals import disable_compile, is_forward_mode, is_transforming, tree_flatten
from stoker.solvers.program import Program, has_batch
from stoker.solvers.solver import Callback, Role


class SolveError(RuntimeError):
    """IPOPT found no solution. `status` is its code, and `x` its last point, as a tensor."""

    status: Any
    """For a batch, a tensor. The members that were solved have their solution in `x`."""
    x: Any


@dataclass(frozen=True)
class Multipliers:
    """At the minimum, `∇f + Jᵀ constraints - lower + upper = 0`. They carry no gradient."""

    constraints: Tensor
    lower: Tensor
    upper: Tensor


@dataclass(frozen=True)
class Minimum:
    """A local minimum. `status` is IPOPT's: 0 if solved, 1 if only to its acceptable level."""

    x: Tensor
    value: Tensor
    status: Any
    iterations: Any
    """Like `status`, an int, or for a batch a tensor."""
    multipliers: Multipliers

    def state_dict(self) -> dict[str, Tensor]:
        """What a warm start needs, as plain tensors for a checkpoint. `start=` takes it too."""
        return {"x": self.x.detach(), **vars(self.multipliers)}


def minimize(
    objective: Callback,
    x0: Any,
    *params: Any,
    constraints: Callback | None = None,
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
    if torch.compiler.is_compiling():
        limits = {"bounds": bounds, "constraint_bounds": constraint_bounds}
        how = {"constraints": constraints, "options": options, "batched": batched, "start": start}
        return disable_compile(minimize)(objective, x0, *params, **limits, **how)
    try:  # Imported late, since the rest of this package works without cyipopt and SciPy.
        import cyipopt  # noqa: F401

        from stoker.solvers import implicit, nlp, solve
    except ModuleNotFoundError as error:
        raise ImportError(
            "minimize needs the package cyipopt, and SciPy. Get them with `conda install -c "
            "conda-forge cyipopt scipy`, or with `pip install cyipopt scipy` after `apt-get "
            "install coinor-libipopt-dev pkg-config liblapack-dev libblas-dev`."
        ) from error

    _check_arguments(objective, constraints, constraint_bounds)
    start = start.state_dict() if isinstance(start, Minimum) else start
    x0 = start.get("x") if x0 is None and isinstance(start, Mapping) else x0
    like = x0.detach() if isinstance(x0, Tensor) else torch.tensor(np.array(x0, np.float64))
    (leaves, tree), shape, batched = tree_flatten(params), tuple(like.shape), bool(batched)
    members = _batch_size(like, leaves) if batched else 1
    x = _rows({"x": like} if start is None else start, "x", shape, members)
    if not x.size or not np.isfinite(x).all():
        raise ValueError(f"x0 is {describe(x0)}, but one or more finite numbers are expected.")
    tensors = [each for each in (like, *leaves) if isinstance(each, Tensor)]
    dtypes = [each.dtype for each in tensors if each.is_floating_point()] or [torch.float64]
    dtype, wants_gradient = functools.reduce(torch.promote_types, dtypes), torch.is_grad_enabled()

    def shaped(rows: Array | Tensor, shape: Shape = shape) -> Tensor:
        return torch.as_tensor(rows).reshape(shape).to(dtype).to(like.device)

    def counts(numbers: Indices) -> Any:
        return torch.tensor(numbers.tolist(), device=like.device) if batched else int(numbers[0])

    with torch.inference_mode(False), torch.enable_grad():
        leaves = [_in_float64(each) if isinstance(each, Tensor) else each for each in leaves]
        limited = None if constraints is None else Role("constraints", constraints)
        program = Program(Role("objective", objective), limited, like, leaves, tree, batched)
        problem = nlp.NLP(program.detach(), x, (bounds, constraint_bounds), options or {})
        multipliers = None
        if start is not None:
            net = _rows(start, "upper", shape, members) - _rows(start, "lower", shape, members)
            multipliers = np.hstack([net, _rows(start, "constraints", problem.shape, members)])
        end = solve.solve(problem, multipliers)
        if failed := np.flatnonzero(~end.is_solved).tolist():
            who = f"failed on {implicit.name_members(failed)}. On member {failed[0]} it " * batched
            failure = SolveError(f"IPOPT {who}stopped {end.failure(failed[0])}")
            failure.status, failure.x = counts(end.status), shaped(end.x)
            raise failure
        solution, value = implicit.tie(problem, program, end, wants_gradient)
        solution, value = shaped(solution), shaped(value, shape[:batched])
    net, general = np.hsplit(end.multipliers, [problem.size])
    lower, upper = shaped(net.clip(0) - net), shaped(net.clip(0))
    found = Multipliers(shaped(general, problem.shape), lower, upper)
    return Minimum(solution, value, counts(end.status), counts(end.iterations), found)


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


def _rows(start: object, name: str, shape: Shape, members: int) -> Array:
    """One of a start's tensors, with a flat row for each member."""
    tensor = start.get(name) if isinstance(start, Mapping) else None
    if not isinstance(tensor, Tensor) or tensor.shape != shape:
        found = f"is {describe(start)}" if tensor is None else f"has {describe(tensor)} for {name}"
        raise (TypeError if tensor is None else ValueError)(
            f"start= {found}, but the result of an earlier problem with {name} of shape {shape} is "
            "expected, or its state_dict(). Give a starting point as x0."
        )
    return to_array(tensor).astype(np.float64).reshape(members, -1)


def _in_float64(tensor: Tensor) -> Tensor:
    dtype = torch.float64 if tensor.is_floating_point() else tensor.dtype
    return tensor.to(float64_device(tensor.device)).to(dtype, copy=True)
