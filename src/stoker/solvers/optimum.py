"""`minimize`: its arguments, and its result."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoker.arguments import whole_number
from stoker.messages import describe
from stoker.solvers.arrays import Array, Indices, Shape, float64_device, read_numbers, to_array
from stoker.solvers.bounds import Bounds
from stoker.solvers.internals import is_forward_mode, is_transforming, tree_flatten
from stoker.solvers.program import Program, has_batch
from stoker.solvers.solver import Callback, Role


class SolveError(RuntimeError):
    """Raised by `minimize` when IPOPT finds no solution. The message gives the reason in words."""

    status: Any
    """IPOPT's code. For a batch, a tensor with one for each member."""
    x: Any
    """The last point, as a tensor. In a batch, a member that did not fail has its solution here."""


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
    """Minimize `objective(x, *params)` with IPOPT, and differentiate the solution in the params.

    >>> target = torch.tensor([0.5, 3.0], requires_grad=True)
    >>> result = minimize(lambda x, p: ((x - p) ** 2).sum(), torch.zeros(2), target, bounds=(0, 1))
    >>> result.x.sum().backward()
    >>> result.x.detach(), target.grad, result.multipliers.upper
    (tensor([0.5000, 1.0000]), tensor([1., 0.]), tensor([0., 4.]))

    Args:
        objective: A torch function that returns one number. It may call what `differentiable`
            returns. To solve the constraints alone, return a constant.
        x0: The starting point. Variables are not scaled, so keep them at about 1.
        *params: Passed to both functions. These get `x` and the params in float64, so any other
            tensor that they use should be float64 too. MPS has no float64: there they get both on
            the CPU, and the result goes back to the device.
        constraints: A torch function of `(x, *params)` that returns the quantities to be limited.
        bounds: `(lower, upper)` for `x`. Each side is a number, an array, or None for no bound.
            SciPy's pair for each entry is an error. So are two tuples that could be read either
            way, such as `((0, 5), (0, 10))`: write the sides as lists. So is a bound that needs a
            gradient: write it as a constraint.
        constraint_bounds: The same for the constraints. Equal sides make an equality.
        options: IPOPT's own options, which replace Stoker's defaults.
        batched: Whether dimension 0 of `x0`, and of each tensor or array among the params, is a
            batch of separate problems. The functions see one member. Bounds, other params and
            captured tensors are shared.
        start: An earlier result of the same shapes, or its `state_dict()`, for a warm start. IPOPT
            starts from its `x` and multipliers in place of `x0`, and no gradient flows back into
            it. The last digits of a result depend on its start, so for an exact resume keep the
            `state_dict()` on `engine.state`. Nothing else carries over from call to call.

    Raises:
        SolveError: If IPOPT finds no solution.

    **The result** has these members:

    - `x` and `value`: A local minimum, and the objective there.
    - `status`: IPOPT's. It is 0 if solved, or 1 if only to its acceptable level.
    - `iterations`: IPOPT's count.
    - `multipliers`: Its `constraints`, `lower` and `upper` satisfy
      `∇f + Jᵀ constraints - lower + upper = 0`. They carry no gradient.
    - `state_dict()`: `x` and the multipliers, as plain tensors.

    **Derivatives.** `x` and `value` are differentiable in the params, and in any tensor that the
    functions capture. The backward pass differentiates the optimality (KKT) conditions. That is one
    sparse linear solve, however many params and iterations there were, and is as accurate as LU
    makes it. It is right for equal bounds, and for active constraints that repeat one another for
    all params. These cases give a warning:

    - A bound or constraint is reached with no force on it. The gradient of `x` is one-sided.
    - Active bounds or constraints coincide only at these params, such as a state's bound and a
      control's. The gradients of `x` and `value` are one-sided, or NaN if neither side is feasible.
    - The derivative is infinite, as for `x**4 + p * x` at `p = 0`. The gradient of `x` is NaN.
    - `x` is a saddle point, or a minimum that is not isolated.

    Without a Hessian, `value` has a derivative, and that of `x` is an error. There is no Hessian
    for a `differentiable` without `hessian=`, for a `Function` that gives a false one, or past the
    size below. Second derivatives, forward mode and `torch.func` are errors. `torch.compile` breaks
    its graph here.

    **Batches.** Each member has its own scaling. `status` and `iterations` are tensors, and a
    warning or a `SolveError` names its members.

    - The members are solved as one block-diagonal problem, so they share their count of iterations.
      If that does not fully succeed, each half is solved by itself, and so on. A limit on time
      applies to each of those solves. Without a Hessian the members are solved one by one.
    - A member with several local minima may end in another one than it would alone.
    - The functions run under `torch.vmap`. If they cannot, as when they branch on a value, they are
      called once for each member, which is slower.

    **Size.** A large problem gets sparse Jacobians and Hessians. Their patterns are found at two
    fixed points near the start, and each matrix then takes a few autograd products, by colouring. A
    dense row or column, such as a sum or a free final time, costs one more. Since a `relu` or a
    `where` can hide entries at those points, each evaluation is checked with a random product. If
    that fails, the pattern grows, and IPOPT goes on from where it was.

    - The Hessian may have 4 million entries, as when 2,000 variables are all coupled. Past that,
      IPOPT uses its limited-memory approximation.
    - The Jacobian may have 10 million entries. More is an error.
    - Either may always have 100 entries for each of its rows and columns.

    A dense problem's time grows with the cube of its size, so inside a training loop it suits up to
    a few hundred variables. To keep a problem sparse, make each state, and each sum that many terms
    share, a variable with an equality of its own. Use whole-tensor operations: a Python loop over
    steps is slow.

    **Accuracy.** IPOPT's tolerances are absolute, so the objective and each constraint are scaled
    by their gradients near the start. If those were far steeper than at the solution, the problem
    is solved again from there with new scales. Where there is a Hessian, up to four Newton steps
    then bring the error in `x` under about 1e-8.
    """
    if torch.compiler.is_compiling():
        disable: Callable[..., Callable[..., Minimum]] = torch.compiler.disable
        limits = {"bounds": bounds, "constraint_bounds": constraint_bounds}
        how = {"constraints": constraints, "options": options, "batched": batched, "start": start}
        return disable(minimize)(objective, x0, *params, **limits, **how)
    try:  # Imported late, since the rest of this package works without cyipopt and SciPy.
        import cyipopt  # noqa: F401

        from stoker.solvers import implicit, nlp, solve
    except ModuleNotFoundError as error:
        raise ImportError(
            "minimize needs the package cyipopt, and SciPy. Get them with `conda install -c "
            "conda-forge cyipopt scipy`, or with `pip install cyipopt scipy` after `apt-get "
            "install coinor-libipopt-dev pkg-config liblapack-dev libblas-dev`."
        ) from error

    _check_arguments(objective, constraints, constraint_bounds, options := options or {})
    start = start.state_dict() if isinstance(start, Minimum) else start
    x0 = start.get("x") if x0 is None and isinstance(start, Mapping) else x0
    like = read_numbers(x0, "x0").detach()
    (leaves, tree), shape, batched = tree_flatten(params), tuple(like.shape), bool(batched)
    members = _batch_size(like, leaves) if batched else 1
    x = _rows({"x": like} if start is None else start, "x", shape, members)
    if not x.size or not np.isfinite(x).all():
        given, fault = "x0" if start is None else "start=", "NaN or inf" if x.size else "nothing"
        raise ValueError(f"{given} holds {fault}, but one or more finite numbers are expected.")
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
        problem = nlp.NLP(program.detach(), x, (bounds, constraint_bounds), options)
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


def _check_arguments(
    objective: object, constraints: object, limits: object, options: object
) -> None:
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
    if (constraints is None) != (limits is None):
        raise TypeError(
            "constraints= and constraint_bounds= go together. The second is (lower, upper): (0, 0) "
            "for equalities, (None, 0) for at most zero, (0, None) for at least zero."
        )
    if not isinstance(options, Mapping):
        raise TypeError(f'options= is {describe(options)}, not a dict such as {{"tol": 1e-8}}.')
    whole_number("the option max_iter", options.get("max_iter", 0), 0)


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
