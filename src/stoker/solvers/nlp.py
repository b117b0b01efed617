"""A nonlinear program in NumPy: its limits, and its values and sparse derivatives at any point."""

import copy
import functools
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from stoker.solvers.arrays import Array, Indices
from stoker.solvers.bounds import Bounds, read_bounds
from stoker.solvers.program import Evaluation, Program, backward
from stoker.solvers.sparsity import Jacobian, Pattern, SparseDerivative, TooDense

MOST_IN_A_HESSIAN = 4_000_000
MOST_IN_A_JACOBIAN = 10_000_000


class Point:
    """The program at one x. Each derivative is taken when it is first needed."""

    def __init__(self, here: Evaluation, jacobian: SparseDerivative) -> None:
        self.here, self._jacobian = here, jacobian
        self.x, self.constraints = here.rows(here.x), here.rows(here.constraints)
        self.value = here.rows(here.value)[:, 0]

    @cached_property
    def gradient(self) -> Array:
        here = self.here
        return here.rows(backward([here.value], [np.ones(here.members)], [here.x])[0])

    @cached_property
    def jacobian(self) -> tuple[Pattern, Array]:
        if not self.constraints.size:
            return self._jacobian.pattern, self.constraints
        try:
            return self._jacobian.read(_jacobian_of(self.here))
        except TooDense as error:
            raise _too_many_constraints(self.here, error) from None

    @cached_property
    def slopes(self) -> Array:
        """The largest entry in the gradient of the objective, and then of each constraint."""
        (pattern, values), slopes = (
            self.jacobian,
            np.zeros((len(self.x), 1 + len(self.constraints.T))),
        )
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
        self,
        program: Program,
        x: Array,
        limits: tuple[Bounds | None, Bounds | None],
        options: Mapping[str, Any],
        is_warm: bool,
    ) -> None:
        self.program, self.options, self.size = program, options, x.shape[1]
        self.bounds = read_bounds(limits[0], program.shape)
        x = self._inside(x)
        first = program.at(x)
        self.constraint_shape = tuple(first.constraints.shape)
        shape = self.constraint_shape[program.is_batched :]
        low, high = read_bounds(limits[1], shape, "constraint_bounds")
        self.lower, self.upper = np.append(self.bounds[0], low), np.append(self.bounds[1], high)
        nudged = functools.cache(lambda side: self._nudged(x, side))

        def probes() -> Iterator[Evaluation]:
            """On both sides of x, which is often on a kink, or where many entries vanish."""
            return filter(None, map(nudged, (1, -1)))

        try:
            jacobians = map(_jacobian_of, probes())
            self.jacobian = SparseDerivative(_jacobian_of(first), jacobians, MOST_IN_A_JACOBIAN)
        except TooDense as error:
            raise _too_many_constraints(first, error) from None
        self._latest = Point(first, self.jacobian)
        self.first_scales = self.scales(self._latest, may_loosen=is_warm)
        if not is_warm:  # Far from a solution, a constraint's small slope says little.
            self.first_scales[:, 1:] = self.first_scales[:, 1:].clip(max=1)

        weights = np.tile(np.random.default_rng(0).uniform(1, 2, len(low)), (len(x), 1))
        hessian = _hessian_of(first, weights)
        self.why_no_hessian = program.why_no_hessian(first, hessian.output, weights, self.bounds)
        if self.why_no_hessian is None:
            try:
                hessians = (_hessian_of(each, weights) for each in probes())
                self.hessian = SparseDerivative(hessian, hessians, MOST_IN_A_HESSIAN)
            except TooDense as error:
                self._give_up_hessian(error)

    @property
    def uses_hessian(self) -> bool:
        return bool(self.hessian) and self.options.get("hessian_approximation") != "limited-memory"

    @property
    def patterns(self) -> tuple[Pattern, Pattern | None]:
        return self.jacobian.pattern, self.hessian.pattern if self.hessian else None

    def select(self, members: Indices) -> "NLP":
        """Some members of the batch. They go on sharing its patterns."""
        if len(members) == len(self._latest.x):
            return self
        part = copy.copy(self)
        part.program = self.program.select(members)
        part._latest = Point(part.program.at(self._latest.x[members]), self.jacobian)
        return part

    def at(self, x: Array) -> Point:
        """IPOPT asks for one thing at a time, so the latest point is kept."""
        if self._latest.x.tobytes() != x.tobytes():
            self._latest = Point(self.program.at(x.reshape(-1, self.size)), self.jacobian)
        return self._latest

    def hessian_at(
        self, point: Point, multipliers: Array, factors: Array | None = None
    ) -> tuple[Pattern, Array] | None:
        """The Lagrangian's Hessian, in which `factors` multiply the objectives."""
        try:
            return self.hessian and self.hessian.read(_hessian_of(point.here, multipliers, factors))
        except TooDense as error:
            self._give_up_hessian(error)
        return None

    def _give_up_hessian(self, error: TooDense) -> None:
        self.hessian = None
        self.why_no_hessian = (
            f"the Hessian of these {self.size:,} variables is dense. It would need {error}, and "
            f"may have {MOST_IN_A_HESSIAN:,}."
        )

    def gaps(self, values: Array) -> Array:
        """To the nearer side of each limit. Beyond it, a gap is negative."""
        return np.minimum(values - self.lower, self.upper - values)

    def scales(self, point: Point, may_loosen: bool) -> Array:
        """Factors for the objective and each constraint that suit IPOPT's absolute tolerances.

        They bring a slope above 100 down to that, and one below 0.1 up to 1. Slopes are taken at
        a nearby point too, since this one may be a minimum.
        """
        slopes = point.slopes
        if (may_loosen or slopes.min() < 0.1) and (nearby := self._nudged(point.x, 1)):
            others = Point(nearby, self.jacobian).slopes
            slopes = np.maximum(slopes, others if may_loosen else np.minimum(others, 1))
        slopes = np.where(slopes > 1e-300, slopes, 1)
        return np.where(slopes < 0.1, 1, np.minimum(slopes, 100)) / slopes

    def lengths(self, x: Array) -> Array:
        """A typical size for each variable."""
        return np.minimum(np.maximum(np.abs(x), 1), self.bounds[1] - self.bounds[0])

    def _inside(self, x: Array) -> Array:
        """A point off the bounds, much as IPOPT starts from: functions may be undefined on them."""
        x, (lower, upper) = np.clip(x, *self.bounds), self.bounds
        margin = 0.01 * self.lengths(x)
        return np.clip(x, lower + margin, upper - margin)

    def _nudged(self, x: Array, side: int) -> Evaluation | None:
        """The functions at a fixed random offset from x. None if they fail there."""
        offset = 0.1 * self.lengths(x) * np.random.default_rng(0).uniform(0.5, 1, self.size)
        offset = side * np.where(x + offset < self.bounds[1], offset, -offset)
        return self.program.try_at(self._inside(x + offset))


def _jacobian_of(here: Evaluation) -> Jacobian:
    return Jacobian(here.constraints, here.x, here.members)


def _hessian_of(here: Evaluation, multipliers: Array, factors: Array | None = None) -> Jacobian:
    gradient = here.lagrangian_gradient(multipliers, factors)
    return Jacobian(gradient, here.x, here.members, is_symmetric=True)


def _too_many_constraints(here: Evaluation, error: TooDense) -> ValueError:
    return ValueError(
        "{:,} constraints on {:,} variables are too many, ".format(*_jacobian_of(here).shape)
        + f"because their Jacobian is dense. It would need {error}, and may have "
        f"{MOST_IN_A_JACOBIAN:,}. If many constraints share a quantity, such as a sum or a state, "
        "make it a variable with an equality of its own."
    )
