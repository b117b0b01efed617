"""`check_gradient`: its arguments, and its verdict."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoker.messages import describe
from stoker.rng import fork_rng
from stoker.solvers.arrays import length, read_numbers, to_array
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
    """Compare a function's gradient with its values, at `x` and near it, and name any mistake.

    It takes tens of evaluations, in float64 if the function accepts that, and leaves the global RNG
    state alone.

    >>> def forgets_a_factor(x):
    ...     gradient = 3 * x**2
    ...     gradient[1234] /= 3
    ...     return (x**3).sum(), gradient
    >>> result = check_gradient(differentiable(forgets_a_factor), torch.full((10_000,), 0.6))
    >>> result.ok, result.cause, result.indices, result.evaluations <= 80
    (False, 'entries', [1234], True)
    >>> result
    The gradient is wrong in 1 of its 10000 entries. Check the code that fills them in: ...
      [1234] is 0.2772 at a point near x, but measures 0.8316

    Args:
        function: Any function from a tensor to a tensor, an `autograd.Function`, or a problem
            object as `differentiable` takes it.
        x: The point. The check also looks at one that is up to a fifth of each entry away, because
            at a uniform `x` a gradient in the wrong order looks right.
        bounds: `(lower, upper)`, outside which the function is never called.
        rtol: The share of its length by which the gradient may be off, as an iterative solver's is.
            One entry may be off by three times `rtol` of its own size or, unless the others are
            exact, of a typical entry's. What noise hides is allowed too, and so is a kink at `x`,
            as in `relu(0)`.

    **The result** is true when its `ok` is, so `assert check_gradient(f, x)` is a test. Its text
    says what to change, or to within how much the gradient is right. `indices` are the wrong
    entries' positions in `x.flatten()`, and `evaluations` counts the calls of the function. `cause`
    is None for a right gradient, and otherwise one of these:

    - `"sign"`: The gradient is the negative of the right one.
    - `"scale"`: It is off by one factor, or `backward` ignores `grad_output`.
    - `"zero"`: It is zero, or the graph is cut.
    - `"order"`: It is reversed, transposed, flipped or shifted. The text has the fix.
    - `"entries"`: Some entries are wrong. At most about ten are located.
    - `"hessian"`: The gradient is right, but what was given as `hessian=` is not.
    - `"non-finite"`: The value or the gradient is NaN or infinite, at `x` or near it.
    - `"stateful"`: The result depends on other calls or on chance, or the function changes its
      argument.
    - `"unknown"`: It is wrong in some other way, or the value is too noisy to check at all.

    **The method** is to measure the value's noise and curvature, choose a step from them, and
    compare slopes along a few random directions. It checks a second time in these cases:

    - Outputs of very different sizes are each put on their own scale, so a small one cannot hide.
    - If a `differentiable` with `hessian=` takes part, the Hessian is checked too.
    - If the gradient fails, and changes within a tiny share of `x`, the steps shrink to that size.
    - If it fails, but it and `x` are symmetric, as for `cholesky`, only symmetric matrices are
      tried. The text says so.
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
    if not isinstance(rtol, Real | Tensor) or not 0 < rtol < 1:
        raise ValueError(
            f"rtol= is {describe(rtol)}, not a fraction between 0 and 1, such as 0.01."
        )
    like = _point(x)
    point, (lower, upper) = to_array(like).ravel(), read_bounds(bounds, tuple(like.shape))
    # A bound that x's type cannot hold may have been rounded outwards in x.
    slack = torch.finfo(like.dtype).eps * np.abs(point)
    bad = np.flatnonzero(~np.isfinite(point) | (point < lower - slack) | (point > upper + slack))
    if bad.size:
        index, name = bad[0], entry_name(bad[0], tuple(like.shape))
        span = "" if bounds is None else f" from {lower[index]} to {upper[index]}"
        raise ValueError(f"x{name} is {point[index]}, but a finite number{span} is expected.")
    if (lower == upper).all():
        raise ValueError(
            "bounds= fixes every entry of x, so there is nothing to check. Widen them."
        )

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
    tensor = read_numbers(x, "x")
    if not tensor.is_floating_point() or not tensor.numel():
        fix = " Write x.double()." if tensor.numel() else ""
        raise TypeError(f"x is {describe(x)}, not one or more floating-point numbers.{fix}")
    return tensor
