"""The function under a gradient check, as a number that depends on a flat array."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoker.messages import describe
from stoker.solvers.arrays import Array, length, to_array
from stoker.torch_internals import tensor_version


@dataclass
class Pending:
    """An evaluation whose backward pass has not run yet."""

    value: float
    leaf: Tensor
    output: Tensor


class Subject:
    """Evaluates in float64 if the function takes that, and sums an array with random weights."""

    evaluations = 0
    rounding = 0.0
    """How far rounding its output can have moved the latest value."""
    changes_its_input = False
    has_graph = True

    def __init__(self, function: Callable[[Tensor], Any], like: Tensor, rng: np.random.Generator):
        self._function, self._like, self._rng = function, like, rng
        self._weights: Array | None = None
        self._needs_graph = False
        self.dtype = like.dtype if like.device.type == "mps" else torch.float64
        self.shape = tuple(like.shape)

    @property
    def is_array_valued(self) -> bool:
        return self._weights is not None and self._weights.size > 1

    def value(self, point: Array) -> float:
        if not self._needs_graph:
            try:
                with torch.no_grad():  # Spares the solver its gradient.
                    return self._evaluate(point).value
            except RuntimeError:  # The function may use autograd itself.
                self._needs_graph = True
        return self._evaluate(point).value

    def forward(self, point: Array) -> Pending:
        if not self.evaluations and self.dtype is not self._like.dtype:
            try:
                return self._evaluate(point)
            except Exception:  # A float32 layer, say. Any other fault will show again.
                self.dtype = self._like.dtype
        return self._evaluate(point)

    def backward(self, pending: Pending, upstream: float = 1.0) -> Array:
        """The gradient, for an upstream gradient of this size."""
        assert self._weights is not None
        leaf, output, gradient = pending.leaf, pending.output, None
        if output.requires_grad:
            weights = torch.tensor(upstream * self._weights).reshape(output.shape).to(output)
            (gradient,) = torch.autograd.grad(output, leaf, weights, allow_unused=True)
        if gradient is None:
            self.has_graph = False
            return np.zeros(leaf.numel())
        return to_array(gradient.to_dense()).ravel()

    def _evaluate(self, point: Array) -> Pending:
        self.evaluations += 1
        leaf = torch.tensor(point.reshape(self.shape), dtype=self.dtype, device=self._like.device)
        x = leaf.requires_grad_().clone()
        try:
            output = self._function(x)
        except Exception as error:
            if self._weights is not None:
                error.add_note(
                    "check_gradient called the function at a point near x. If it is defined only "
                    "within limits, pass them: bounds=(lower, upper)."
                )
            elif "numpy" in str(error):
                error.add_note("The function gets a tensor: wrap NumPy code in differentiable().")
            raise
        if not isinstance(output, Tensor) or not output.is_floating_point() or not output.numel():
            raise TypeError(
                f"the function returned {describe(output)}, not a floating-point tensor. Check "
                "NumPy code as check_gradient(differentiable(objective, gradient), x), and several "
                "outputs one at a time."
            )
        # Autograd counts torch's own in-place operations, and allows for them.
        self.changes_its_input |= not tensor_version(x) and not torch.equal(x, leaf)
        values = to_array(output).ravel()
        if self._weights is None:
            weights = random_weights(self._rng, values.size) if values.size > 1 else np.ones(1)
            self._weights = np.round(64 * weights) / 64  # Exact in every floating type
        if values.size != self._weights.size:
            raise ValueError(
                f"the function returned {self._weights.size} numbers at x, but {values.size} near "
                "it."
            )
        terms = self._weights * values
        self.rounding = torch.finfo(output.dtype).eps * length(terms)
        return Pending(float(terms.sum()), leaf, output)


def random_weights(rng: np.random.Generator, size: int) -> Array:
    """None is near zero, so no entry hides. No two are alike, so no two errors cancel."""
    return np.copysign(rng.uniform(0.5, 1.0, size), rng.uniform(-1, 1, size))
