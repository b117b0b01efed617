"""Finite differences along random directions, with their own error.

A step is a fraction of each entry's scale. Noise (rounding, a solver's tolerance) calls for a long
step and curvature for a short one. A cubic, fitted to a few values on a line, measures both.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stoker.solvers.arrays import Array, length
from stoker.solvers.checked_function import CheckedFunction, random_weights

LONGEST_STEP = 0.03
SURE = 4.0
"""A difference counts from this many times the likely error."""
# Uneven, so that the errors of rounding to a grid cannot fall into a pattern.
_OFFSETS = np.array([-1.0, -0.71, -0.31, 0.0, 0.37, 0.67, 1.0])
_POWERS = np.vander(_OFFSETS, 4, increasing=True)
_FIT = np.linalg.pinv(_POWERS)


def rms(values: Array) -> float:
    return length(values) / math.sqrt(len(values))


class Fit(NamedTuple):
    """What seven values say of the slope at this step, and of the two sources of its error."""

    step: float
    slope: float
    noise: float
    curvature: float
    is_flat: bool
    is_curve: bool


class Slopes:
    """The gradient that a function claims at a point, and the slopes that are measured there."""

    step, error, is_at_x = 0.0, math.inf, False

    def __init__(self, function: CheckedFunction, point: Array, *call: Tensor) -> None:
        leaf, output = call or function.forward(point)
        self.function, self.point, self.value = function, point, function.value(output)
        self.gradient = function.gradient(leaf, output)

    def start(self, scale: Array, rtol: float, rng: np.random.Generator) -> None:
        self.scale, self.free, self.rtol, self.rng = scale, np.flatnonzero(scale), rtol, rng
        self.directions = scale * random_weights(rng, 4 * len(scale)).reshape(4, -1)

    def measure(self, count: int = 4) -> None:
        self.slopes = np.array([self.slope(each) for each in self.directions[:count]])

    def _value(self, offset: Array) -> float:
        return self.function.value(self.function.outputs(self.point + offset))

    def slope(self, direction: Array, step: float | None = None) -> float:
        step = step or self.step
        return (self._value(step * direction) - self._value(-step * direction)) / (2 * step)

    def slope_and_doubt(self, direction: Array) -> tuple[float, float]:
        """The slope, and how far a kink within the step can have moved it from the gradient's."""
        step = self.step * direction
        ahead, behind = (Slopes(self.function, self.point + each) for each in (step, -step))
        turn = (ahead.gradient + behind.gradient - 2 * self.gradient) * direction / 2
        # If the two ends agree there is no kink, and it is the middle that is out of line.
        spread = np.abs((ahead.gradient - behind.gradient) * direction).sum()
        doubt = min(max(abs(turn.sum()), length(turn)), spread)
        # A gradient that is far too long overstates its own changes too.
        trust = 1 if self.is_at_x else min(1, 2 * rms(self.slopes) / (self.claimed or math.inf))
        return (ahead.value - behind.value) / (2 * self.step), float(doubt * trust)

    def fit(self, direction: Array, step: float) -> Fit:
        rises = np.array([t and self._value(t * step * direction) - self.value for t in _OFFSETS])
        cubic = _FIT @ rises
        noise = max(math.hypot(*(rises - _POWERS @ cubic)) / math.sqrt(3), self.function.rounding)
        bend = abs(cubic[3]) if abs(cubic[3]) > 6 * noise else 0.0
        is_curve = bend > 0 or abs(cubic[2]) > 50 * noise
        return Fit(step, cubic[1] / step, noise / step, bend / step, not rises.any(), is_curve)

    def calibrate(self, direction: Array) -> None:
        """Choose the step, and find its error."""
        step = max(torch.finfo(self.function.dtype).eps ** (1 / 3), 1e-5)
        first = second = self.fit(direction, min(step, LONGEST_STEP / 3))
        enough = 1e-6 * abs(first.slope)
        if first.is_flat or first.noise + first.curvature > enough:
            factor = max(first.noise / (3 * enough), 10) if enough else math.inf
            step = first.step * (0.01 if first.curvature > 3 * first.noise else factor)
            second = self.fit(direction, min(step, LONGEST_STEP))
        short, long = sorted([first, second])
        # Equal values mean a constant function, or a step that is below its resolution.
        noise = long.noise * long.step if short.is_flat else short.noise * short.step
        if long.noise * long.step < 10 * noise:  # The same noise, seen twice
            noise = math.hypot(noise, long.noise * long.step) / math.sqrt(2)
        # Only a curve is regular between the steps. What the cubic leaves of it looks like noise.
        shares = np.geomspace(short.step / long.step, 1, 30 if long.is_curve else 2)
        errors = np.maximum(noise / long.step / shares, long.noise * shares)
        errors += long.curvature * shares**2
        self.step, self.error = long.step * shares[errors.argmin()], errors.min()

    def misfits(self, gradient: Array) -> Array:
        return np.asarray(self.slopes - self.directions[: len(self.slopes)] @ gradient)

    def misfit(self, gradient: Array | None = None) -> float:
        return rms(self.misfits(self.gradient if gradient is None else gradient))

    @property
    def worst(self) -> Array:
        """The direction in which the claim is furthest off."""
        return self.directions[int(np.abs(self.misfits(self.gradient)).argmax()), :]

    @property
    def claimed(self) -> float:
        """A typical slope, according to the gradient."""
        return 0.76 * length(self.scale * self.gradient)  # The random weights' mean size

    @property
    def tolerance(self) -> float:
        size = rms(self.slopes)
        return SURE * self.error + self.rtol * min(max(self.claimed, size), 5 * size)

    @property
    def blur(self) -> float:
        """The largest mistake that noise could hide, beside the gradient's length."""
        longest = max(rms(self.slopes), self.claimed)
        return SURE * self.error / longest if longest else 0.0

    def review(self) -> None:
        """Before blaming the gradient, see whether the step or its error was misjudged."""
        # A short step avoids a kink or a ripple. A warm-started solver responds only to a long one.
        for step in (self.step / 8, LONGEST_STEP / 3):
            direction, misfit = self.worst, np.abs(self.misfits(self.gradient)).max()
            claimed, is_off = direction @ self.gradient, self.misfit() > self.tolerance
            if is_off and abs(self.slope(direction, step) - claimed) < 0.2 * misfit:
                fit = self.fit(direction, step)
                if not fit.is_flat and SURE * (fit.noise + fit.curvature) < misfit:
                    self.step, self.error = step, fit.noise + fit.curvature
                    self.measure()
        if self.tolerance < self.misfit() < max(100 * self.error, 0.05 * rms(self.slopes)):
            fit = self.fit(self.worst, 0.9 * self.step)
            self.error = max(self.error, fit.noise + fit.curvature)
        if self.misfit() > self.tolerance:
            self.error = max(self.error, self.slope_and_doubt(self.worst)[1] / 2)
