"""A nonlinear program in NumPy: its limits, and its values and sparse derivatives at any point."""

import copy
import itertools
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from stoker.solvers.arrays import Array, Indices
from stoker.solvers.bounds import read_bounds
from stoker.solvers.program import Evaluation, NoGradient, Program, backward
from stoker.solvers.sparsity import Jacobian, Pattern, SparseDerivative, TooDense

MOST_IN_A_HESSIAN = 4_000_000
MOST_IN_A_JACOBIAN = 10_000_000


class Point:
    """The program at one x. Each derivative is taken when it is first needed."""

    _entries: tuple[Pattern, Array] | None = None

    def __init__(self, here: Evaluation, jacobian: SparseDerivative) -> None:
        self.here, self._jacobian = here, jacobian
        self.x, self.constraints = here.rows(here.x), here.rows(here.constraints)
        self.value = here.rows(here.value)[:, 0]

    @cached_property
    def gradient(self) -> Array:
        return self.here.rows(backward([self.here.value], [np.ones(len(self.x))], [self.here.x])[0])

    @property
    def jacobian(self) -> tuple[Pattern, Array]:
        if self._entries is None or self._entries[0] is not self._jacobian.pattern:  # It has grown.
            self._entries = self._jacobian.read(_jacobian_of(self.here))
        return self._entries

    @cached_property
    def slopes(self) -> Array:
        """The largest entry in the gradient of the objective, and then of each constraint."""
        pattern, values = self.jacobian
        slopes = np.zeros((len(self.x), 1 + pattern.shape[0]))
        slopes[:, 0] = np.fmax.reduce(np.abs(self.gradient), 1)
        starts = np.flatnonzero(np.diff(pattern.rows, prepend=-1))
        slopes[:, 1 + pattern.rows[starts]] = np.fmax.reduceat(np.abs(values), starts, 1)
        return np.where(np.isfinite(slopes), slopes, 0)

    def lagrangian_gradient(self, multipliers: Array) -> Array:
        (pattern, values), (members, size) = self.jacobian, self.x.shape
        positions = pattern.columns + size * np.arange(members)[:, None]
        terms = values * multipliers[:, size + pattern.rows]
        sums = np.bincount(positions.ravel(), terms.ravel(), self.x.size)
        return self.gradient + sums.reshape(self.x.shape)


class NLP:
    """A *limit* is a bound on a variable or on a constraint. Arrays list the variables first."""

    hessian: SparseDerivative | None = None

    def __init__(
        self, program: Program, x: Array, limits: Sequence[Any], options: Mapping[str, Any]
    ) -> None:
        self.program, self.start, self.options, self.size = program, x, options, x.shape[1]
        self.bounds = read_bounds(limits[0], program.shape)
        first = program.at(x := self.inside(x))
        self.shape = tuple(first.constraints.shape)
        """Of the constraints."""
        low, high = read_bounds(limits[1], self.shape[program.is_batched :], "constraint_bounds")
        self.lower, self.upper = np.append(self.bounds[0], low), np.append(self.bounds[1], high)

        # Probe on both sides of x, which is often on a kink, or where many entries vanish.
        probes, again = itertools.tee(filter(None, (self.nearby(x, side) for side in (1, -1))))
        what = (
            f"{len(low):,} constraints on {self.size:,} variables are too many, because their "
            "Jacobian {}. If many of them share a quantity, such as a sum or a state, make it a "
            "variable with an equality of its own."
        )
        jacobians = map(_jacobian_of, probes)
        self.jacobian = SparseDerivative(_jacobian_of(first), jacobians, MOST_IN_A_JACOBIAN, what)
        self.latest = Point(first, self.jacobian)

        weights = np.tile(np.random.default_rng(0).uniform(1, 2, len(low)), (len(x), 1))
        hessian, hessians = _hessian_of(first, weights), (_hessian_of(p, weights) for p in again)
        self.why_no_hessian = program.why_no_hessian(first, hessian.output, weights, self.bounds)
        try:
            if self.why_no_hessian is None:
                what = f"the Hessian of these {self.size:,} variables {{}}."
                self.hessian = SparseDerivative(hessian, hessians, MOST_IN_A_HESSIAN, what)
        except TooDense as error:
            self.why_no_hessian = str(error)

    @property
    def uses_hessian(self) -> bool:
        return bool(self.hessian) and self.options.get("hessian_approximation") != "limited-memory"

    @property
    def patterns(self) -> tuple[Pattern, Pattern | None]:
        return self.jacobian.pattern, self.hessian.pattern if self.hessian else None

    def select(self, members: Indices) -> "NLP":
        """Some members of the batch. They go on sharing its patterns."""
        if len(members) == len(self.latest.x):
            return self
        part = copy.copy(self)
        part.program = self.program.select(members)
        part.latest = Point(part.program.at(self.latest.x[members]), self.jacobian)
        return part

    def at(self, x: Array) -> Point:
        """IPOPT asks for one thing at a time, so the latest point is kept."""
        if self.latest.x.tobytes() != x.tobytes():
            self.latest = Point(self.program.at(x.reshape(-1, self.size)), self.jacobian)
        return self.latest

    def hessian_at(
        self, point: Point, multipliers: Array, factors: Array | None = None
    ) -> tuple[Pattern, Array] | None:
        """The Lagrangian's Hessian, in which `factors` multiply the objectives."""
        try:
            if self.hessian is not None:
                return self.hessian.read(_hessian_of(point.here, multipliers, factors))
        except TooDense as error:
            self.hessian, self.why_no_hessian = None, str(error)
        return None

    def gaps(self, values: Array) -> Array:
        """To the nearer side of each limit. Beyond it, a gap is negative."""
        return np.minimum(values - self.lower, self.upper - values)

    def lengths(self, x: Array) -> Array:
        """A typical size for each variable."""
        return np.minimum(np.maximum(np.abs(x), 1), self.bounds[1] - self.bounds[0])

    def inside(self, x: Array) -> Array:
        """A point off the bounds, much as IPOPT starts from: functions may be undefined on them."""
        x, (lower, upper) = np.clip(x, *self.bounds), self.bounds
        margin = 0.01 * self.lengths(x)
        return np.clip(x, lower + margin, upper - margin)

    def nearby(self, x: Array, side: int) -> Evaluation | None:
        """The functions at a fixed random offset from x. None if they fail there."""
        offset = 0.1 * self.lengths(x) * np.random.default_rng(0).uniform(0.5, 1, self.size)
        offset = side * np.where(x + offset < self.bounds[1], offset, -offset)
        try:
            return self.program.at(self.inside(x + offset))
        except NoGradient:
            raise
        except Exception:  # IPOPT itself may never go there.
            return None


def _jacobian_of(here: Evaluation) -> Jacobian:
    return Jacobian(here.constraints, here.x, here.members)


def _hessian_of(here: Evaluation, multipliers: Array, factors: Array | None = None) -> Jacobian:
    gradient = here.lagrangian_gradient(multipliers, factors)
    return Jacobian(gradient, here.x, here.members, is_symmetric=True)
