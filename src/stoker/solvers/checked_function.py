"""The function under a gradient check, as a number that depends on a flat array."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoker.messages import describe
from stoker.solvers.arrays import Array, float64_device, length, to_array
from stoker.torch_internals import tensor_version


class Undefined(Exception):
    """The value is not finite at a point near x, or the function raised this error's cause."""


class CheckedFunction:
    """Evaluates in float64 if the function takes that, and sums its outputs with `weights`."""

    evaluations, changes_its_input, has_graph, _needs_graph = 0, False, True, False
    rounding = 0.0
    """How far rounding its outputs can have moved the latest value."""

    def __init__(self, function: Callable[[Tensor], Any], like: Tensor, x: Array) -> None:
        self._function, self._device, self.shape = function, like.device, tuple(like.shape)
        self.dtype = torch.float64 if float64_device(like.device) == like.device else like.dtype
        try:
            self.first = self._call(x)
        except Exception:  # A float32 layer, say. Any other fault will show again.
            self.dtype = like.dtype
            self.first = self._call(x)
        size = self.first[1].numel()
        weights = random_weights(np.random.default_rng(1), size) if size > 1 else np.ones(1)
        self.weights: Array = np.round(64 * weights) / 64  # Exact in every floating type

    def outputs(self, point: Array) -> Tensor:
        if not self._needs_graph:
            # With no graph a solver skips its gradient, but the function may use autograd itself.
            with torch.no_grad(), contextlib.suppress(Undefined):
                return self.forward(point)[1]
        output, self._needs_graph = self.forward(point)[1], True
        return output

    def forward(self, point: Array) -> tuple[Tensor, Tensor]:
        """The input and the output, at a point near x."""
        try:
            leaf, output = self._call(point)
        except Exception as error:
            raise Undefined from error
        if output.numel() != self.weights.size:
            counts = f"{self.weights.size} numbers at x, but {output.numel()} near it"
            raise ValueError(f"the function returned {counts}. Give it a fixed shape, or sum it.")
        if not output.isfinite().all():
            raise Undefined
        return leaf, output

    def value(self, output: Tensor) -> float:
        terms = self.weights * to_array(output).ravel()
        self.rounding = torch.finfo(output.dtype).eps * length(terms)
        return float(terms.sum())

    def gradient(self, leaf: Tensor, output: Tensor, upstream: float = 1.0) -> Array:
        gradient = None
        if output.requires_grad:
            weights = torch.tensor(upstream * self.weights).reshape(output.shape).to(output)
            (gradient,) = torch.autograd.grad(output, leaf, weights, allow_unused=True)
        self.has_graph &= gradient is not None
        return np.zeros(leaf.numel()) if gradient is None else to_array(gradient.to_dense()).ravel()

    def _call(self, point: Array) -> tuple[Tensor, Tensor]:
        self.evaluations += 1
        leaf = torch.tensor(point.reshape(self.shape), dtype=self.dtype, device=self._device)
        x = leaf.requires_grad_().clone()
        try:
            output = self._function(x)
        except Exception as error:
            if "numpy" in str(error):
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
        return leaf, output


def random_weights(rng: np.random.Generator, size: int) -> Array:
    """None is near zero, so no entry hides. No two are alike, so no two errors cancel."""
    return np.copysign(rng.uniform(0.5, 1.0, size), rng.uniform(-1, 1, size))
