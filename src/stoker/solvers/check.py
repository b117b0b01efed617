"""`check_gradient`: its arguments, and its verdict."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoker.messages import describe
from stoker.rng import fork_rng
from stoker.solvers.arrays import to_array
from stoker.solvers.bounds import Bounds, read_bounds
from stoker.solvers.bridge import differentiable
from stoker.solvers.diagnosis import Cause, entry_name
from stoker.solvers.inquiry import Inquiry
from stoker.solvers.subject import Subject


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
    function: Callable[[Tensor], Tensor] | Any,
    x: Any,
    *,
    bounds: Bounds | None = None,
    rtol: float = 2e-3,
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

    rng = np.random.default_rng(0)
    subject = Subject(function, like, rng)
    with fork_rng(), torch.inference_mode(False), torch.enable_grad():
        inquiry = Inquiry(subject, lower, upper, rtol, rng)
        finding = inquiry.run(np.clip(point, lower, upper))
    if finding is not None:
        return GradientCheck(
            False, finding.cause, list(finding.indices), subject.evaluations, finding.text
        )
    text = f"The gradient is right, to within {100 * inquiry.resolution:.2g}% of its length."
    if inquiry.resolution > 0.3:
        text = (
            "The gradient's sign and size are right. Noise in the value would hide anything else."
        )
    return GradientCheck(True, None, [], subject.evaluations, text)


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
