"""Newton's method on the KKT conditions, from IPOPT's last iterate to the exact solution.

IPOPT's tolerance is absolute, and it stops a little way inside each limit. Newton's steps do not
depend on units. They settle which limits are active, show and mend an error in x, and converge
slowly only where the solution is degenerate. The backward pass reuses the last factorization.
"""

import numpy as np
import scipy.optimize
import scipy.sparse

from stoker.solvers.arrays import Array, Mask
from stoker.solvers.ipopt import Iterate
from stoker.solvers.kkt import Factorization, kkt_matrix
from stoker.solvers.nlp import NLP

_ACCURATE, _MOST_STEPS, _MOST_ACTIVE_SETS = 1e-8, 4, 12
_VANISHED = 1e-4
"""A gap or a multiplier counts as zero once it has shrunk to this share of IPOPT's."""


class NewtonStep:
    """The step from one point. Arrays have a row for each member, and a column for each limit."""

    sides: Array
    """The active set: 1 at an upper limit, -1 at a lower one, and 0 if inactive."""
    is_slow: Mask
    """The members that converge only linearly: their curvature vanishes at the solution."""
    previous: "NewtonStep | None"

    def __init__(self, nlp: NLP, x: Array, multipliers: Array) -> None:
        self.x, self.multipliers, point = x, multipliers, nlp.at(x)
        self._is_inequality = nlp.lower != nlp.upper
        self._is_variable = np.arange(len(nlp.lower)) < nlp.size
        hessian = nlp.hessian_at(point, multipliers[:, nlp.size :])
        self._matrix = kkt_matrix(hessian, point.jacobian)
        slopes = point.slopes[:, 1:]
        self._slopes = np.hstack([np.ones(x.shape), np.where(slopes > 0, slopes, 1)])
        self.value, self._values = point.value, np.hstack([x, point.constraints])
        self._gradient = point.lagrangian_gradient(multipliers)
        blocks = self._matrix.data.reshape(len(x), -1)
        self.is_finite = np.isfinite(np.hstack([blocks, self._values, self._gradient])).all(1)
        for each in (blocks, self._values, self._gradient):
            each[~self.is_finite] = 0

    def factorize(self, sides: Array) -> Factorization:
        return Factorization(self._matrix, (sides != 0) != self._is_variable, self.x.shape[1])

    def find(self, nlp: NLP, force: Array, earlier: "NewtonStep | None") -> None:
        """Find an active set under which the step crosses no limit and pulls at none.

        `force` is a typical size of the objective's gradient. It is negative for a maximum.
        """
        gaps, size, self._sense = nlp.gaps(self._values), nlp.size, np.sign(force[0, 0])
        if earlier is None:  # IPOPT ends with gap * multiplier tiny. The smaller stands for zero.
            pressure = np.abs(self.multipliers / force) * self._slopes**2
            sides = (~self._is_inequality | (pressure > gaps)) * _nearer_sides(nlp, self._values)
            no_gap = _VANISHED * np.abs(gaps) + 1e-15 * np.abs(self._values)
            self.zeros: list[Array] = [_VANISHED * np.abs(self.multipliers), no_gap]
        else:
            sides, self.zeros = earlier.sides, earlier.zeros
        for _ in range(_MOST_ACTIVE_SETS if nlp.hessian else 1):
            self.sides, self.lu = sides, self.factorize(sides)
            values, multipliers = self._solve(np.where(sides > 0, nlp.upper, nlp.lower))
            margins = np.where(sides, self._sense * sides * multipliers, nlp.gaps(values))
            zero = np.where(sides, self.zeros[0], self.zeros[1])
            is_wrong = self._is_inequality & (margins < -zero)
            if not is_wrong.any():
                break
            sides = np.where(is_wrong, (sides == 0) * _nearer_sides(nlp, values), sides)
        self.is_weak = self._is_inequality & (margins <= zero) & np.isfinite(margins)
        """The limits that are reached with no force on them. The solution has a kink there."""

        # Stay off the bounds themselves, where the functions may be undefined.
        (lower, upper), margin = nlp.bounds, 1e-9 * np.minimum(gaps[:, :size], 1)
        inner = np.maximum(lower + margin, np.nextafter(lower, upper))
        outer = np.minimum(upper - margin, np.nextafter(upper, lower))
        self.next_x, self.next_multipliers = np.clip(values[:, :size], inner, outer), multipliers
        primal = np.abs(self.next_x - self.x) / (nlp.lengths(self.x) + 1e-300)
        dual = 1e-3 * np.abs((multipliers - self.multipliers) / force) * self._slopes
        is_usable = self.is_finite & ~is_wrong.any(1) & bool(nlp.hessian)
        self.error = np.where(is_usable, np.maximum(primal.max(1), dual.max(1)), np.inf)
        """The step's relative length, which estimates the error in the point."""

    def _solve(self, limits: Array) -> tuple[Array, Array]:
        """The values of the limited quantities after the step, and the multipliers."""
        is_active, is_variable = self.sides != 0, self._is_variable
        moves = np.where(is_active, limits - self._values, 0)
        step = np.where(is_variable, moves, -self.multipliers * ~is_active)
        wanted = np.hstack([-self._gradient, moves[:, ~is_variable]])
        step += self.lu.solve(wanted - (self._matrix @ step.ravel()).reshape(step.shape))
        response = (self._matrix @ step.ravel()).reshape(step.shape)
        multipliers = np.where(is_variable, wanted - response, self.multipliers + step)
        return self._values + np.where(is_variable, step, response), multipliers * is_active

    def one_sided_multipliers(self, member: int, is_dependent: Mask, shifts: Array) -> Array | None:
        """Dependent limits have many sets of multipliers. Find the one that holds once they part.

        It is the set under which the `shifts` of the constraints cost the most: a linear program.
        That is unbounded if they leave no feasible point, so the opposite side is tried too.
        """
        size, first, sides = self.x.shape[1], member * len(is_dependent), self.sides[member]
        chosen = np.flatnonzero(is_dependent | (self._is_variable & (sides != 0)))
        block = self._matrix[first : first + size, first + size : first + len(sides)]
        slopes, multipliers = self._slopes[member, chosen], self.multipliers[member] * (sides != 0)
        gradients = scipy.sparse.hstack([scipy.sparse.identity(size), block], "csc")[:, chosen]
        force = gradients @ multipliers[chosen]
        gradients, unit = gradients @ scipy.sparse.diags(1 / slopes), np.abs(force).max() or 1.0
        costs = np.append(np.zeros(size), shifts)[chosen] / slopes
        signs = (self._sense * sides * self._is_inequality)[chosen, None]
        ranges = np.where(signs == [1, -1], 0, [-np.inf, np.inf])
        for cost in (-costs, costs) if np.isfinite(costs).all() and costs.any() else ():
            balance = {"A_eq": gradients, "b_eq": force / unit, "bounds": ranges}
            found = scipy.optimize.linprog(cost / np.abs(cost).max(), **balance, method="highs-ds")
            if found.success:
                multipliers[chosen] = found.x * unit / slopes
                return np.asarray(multipliers)
        return None


def _nearer_sides(nlp: NLP, values: Array) -> Array:
    return np.where(nlp.upper - values < values - nlp.lower, 1.0, -1.0)


def polish(nlp: NLP, end: Iterate) -> NewtonStep:
    """Take each member's steps, until its x is accurate or they stop getting shorter."""
    scale, sense = end.scales[:, 0], np.sign(nlp.options.get("obj_scaling_factor", 1))
    force = sense * np.maximum(np.minimum(1 / scale, 1), nlp.at(end.x).slopes[:, 0])[:, None]
    first = last = previous = NewtonStep(nlp, end.x, end.multipliers)
    first.find(nlp, force, None)
    is_moving = np.isfinite(first.error) & nlp.uses_hessian

    def advance() -> NewtonStep:
        x = np.where(is_moving[:, None], last.next_x, last.x)
        multipliers = np.where(is_moving[:, None], last.next_multipliers, last.multipliers)
        step = NewtonStep(nlp, x, multipliers)
        step.find(nlp, force, last)
        return step

    for _ in range(_MOST_STEPS):
        # An ill-conditioned matrix may turn out singular at the exact solution.
        is_ill = (last.lu.condition > 1e8) & ~last.lu.is_singular
        is_moving &= last.error > np.where(is_ill, 1e-15, _ACCURATE)
        if not is_moving.any():
            break
        step = advance()
        rise = sense * (step.value - last.value) - 1e-6 * (np.abs(last.value) + 1 / scale)
        is_worse = is_moving & ~((step.error < 0.95 * last.error) & (rise <= 0))
        is_moving &= ~is_worse
        if is_moving.any():
            previous, last = last, advance() if is_worse.any() else step
    last.is_weak &= first.is_weak
    last.is_slow = is_moving & (last.error > 0.3 * previous.error + 1e-12)  # More than rounding
    last.previous = previous if last.is_slow.any() else None
    return last
