"""`check_gradient`: its arguments, and its verdict."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoker.messages import describe
from stoker.rng import fork_rng
from stoker.solvers.arrays import length, to_array
from stoker.solvers.bounds import Bounds, read_bounds
from stoker.solvers.bridge import differentiable
from stoker.solvers.checked_function import CheckedFunction
from stoker.solvers.diagnosis import Cause, Finding, entry_name
from stoker.solvers.nodes import has_hessian
from stoker.solvers.search import Search


@dataclass(frozen=True)
class GradientCheck:
    """A verdict, which is true if the gradient is right. `str` of it says what to change."""

    ok: bool
    cause: Cause | None
    indices: list[int]
    """The wrong entries that were found, as positions in `x.flatten()`."""
    evaluations: int
    _message: str

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return self._message


def check_gradient(
    function: Any, x: Any, *, bounds: Bounds | None = None, rtol: float = 2e-3
) -> GradientCheck:
    """Compare the gradient of `function` with its values, at `x` and near it, and name any mistake.

    The function is never called outside `bounds`, a pair `(lower, upper)`. A gradient may be off by
    `rtol` of its length, as that of an iterative solver is.

    >>> f = differentiable(lambda x: x @ x, lambda x: -2 * x)
    >>> check_gradient(f, torch.ones(10_000))
    The gradient has the wrong sign. Negate it.
    """
    if isinstance(function, type) and issubclass(function, torch.autograd.Function):
        function = function.apply
    elif isinstance(function, Tensor):
        raise TypeError(
            f"the function is {describe(function)}. Pass the function itself, and then the point: "
            "check_gradient(f, x)."
        )
    elif not callable(function):
        function = differentiable(function)
    if not 0 < rtol < 1:
        raise ValueError(f"rtol= is {rtol!r}, but a fraction between 0 and 1 is expected.")
    like = _point(x)
    point, (lower, upper) = to_array(like).ravel(), read_bounds(bounds, tuple(like.shape))
    # A bound that x's type cannot hold may have been rounded outwards in x.
    slack = torch.finfo(like.dtype).eps * np.abs(point)
    bad = np.flatnonzero(~np.isfinite(point) | (point < lower - slack) | (point > upper + slack))
    if bad.size:
        raise ValueError(
            f"x{entry_name(bad[0], tuple(like.shape))} is {point[bad[0]]}, but a finite number "
            f"from {lower[bad[0]]} to {upper[bad[0]]} is expected."
        )
    if (lower == upper).all():
        raise ValueError("bounds= fixes every entry of x, so there is nothing to check.")

    searches, point = [], np.clip(point, lower, upper)

    def check(function: Any) -> Finding | None:
        searches.append(Search(CheckedFunction(function, like, point), point, lower, upper, rtol))
        return searches[-1].run()

    with fork_rng(), torch.inference_mode(False), torch.enable_grad():
        finding, what = check(function), "The gradient is right"
        if finding and _has_symmetric_gradient(searches[0]):
            finding = check(lambda x: function((x + x.mT) / 2))
            what = "For symmetric matrices, which the function expects, the gradient is right"
        if not finding and has_hessian(searches[0].function.first[1]):
            with contextlib.suppress(NotImplementedError):  # Another part of the function has none.
                finding, what = check(_gradient_of(function)), f"{what}, as is the Hessian"
                text = "The gradient is right, but hessian= is not. As the gradient's own Jacobian:"
                finding = finding and Finding("hessian", f"{text} {finding.text}", finding.indices)
    evaluations = sum(each.function.evaluations for each in searches)
    if finding:
        return GradientCheck(False, finding.cause, list(finding.indices), evaluations, finding.text)
    text = f"{what}, to within {100 * searches[-1].resolution:.2g}% of its length."
    if searches[-1].resolution > 0.3:
        text = "The gradient's sign and size are right. Noise in the value hides anything else."
    return GradientCheck(True, None, [], evaluations, text)


def _has_symmetric_gradient(search: Search) -> bool:
    """Whether x and its bounds are symmetric, and the gradient even near x, as cholesky's is."""
    shape = search.function.shape
    if len(shape) < 2 or not 1 < shape[-1] == shape[-2] or search.near is None:
        return False
    arrays = search.x, search.near.gradient, np.arctan(search.lower), np.arctan(search.upper)
    matrices = (each.reshape(shape) for each in arrays)
    return all(length(m - m.swapaxes(-1, -2)) <= 1e-5 * length(m) for m in matrices)


def _gradient_of(function: Any) -> Callable[[Tensor], Tensor]:
    @torch.enable_grad()
    def gradient(x: Tensor) -> Tensor:
        output = function(x.requires_grad_().clone())
        weights = output.new_tensor(np.random.default_rng(0).uniform(1, 2, output.shape))
        return torch.autograd.grad(output, x, weights, create_graph=True)[0]

    return gradient


def _point(x: Any) -> Tensor:
    if isinstance(x, list | tuple) and any(isinstance(each, Tensor) for each in x):
        if len(x) > 1:
            raise TypeError(
                f"x is {len(x)} tensors, but one is checked at a time. Hold the others fixed: "
                "check_gradient(lambda a: f(a, b), a)."
            )
        (x,) = x  # As gradcheck takes it
    tensor = x if isinstance(x, Tensor) else torch.tensor(np.array(x, np.float64))
    if not tensor.is_floating_point() or not tensor.numel():
        raise TypeError(f"x is {describe(x)}, but one or more floating-point numbers are expected.")
    return tensor
