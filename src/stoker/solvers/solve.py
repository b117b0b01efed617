"""Runs IPOPT until each member of a batch has an answer of its own, on the right scale."""

from dataclasses import replace

import numpy as np

from stoker.solvers import ipopt
from stoker.solvers.arrays import Array, Indices
from stoker.solvers.ipopt import Iterate
from stoker.solvers.nlp import NLP, Point

_WARM_BARRIER = 1e-6
_MOST_STACKED_ITERATIONS = 200


def solve(nlp: NLP, multipliers: Array | None) -> Iterate:
    """The start is warm if there are `multipliers`."""
    is_warm, zeros = multipliers is not None, np.zeros((3, len(nlp.start)), np.int64)
    scales = _scales(nlp, nlp.at(nlp.inside(nlp.start)), may_loosen=is_warm)
    if multipliers is None:
        multipliers = np.zeros((len(scales), len(nlp.lower)))
        scales[:, 1:] = scales[:, 1:].clip(max=1)  # Far from a solution, a small slope says little.
    start = Iterate(nlp.start, multipliers, scales, zeros[0], zeros[1], zeros[2] > 0)
    end = _solve_each(nlp, start, is_warm)
    if not end.is_solved.all():
        return end
    # The scales were chosen at the start. If it was steep there, they have loosened the tolerance.
    for _ in range(4):
        members, scales = _too_loose(nlp, end)
        if not len(members):
            break
        again = _solve_each(nlp.select(members), replace(end, scales=scales)[members], True)
        end.status[members], end.scales[members] = 1, scales[members]
        end[members[again.is_solved]] = again[again.is_solved]
    # IPOPT takes a variable with equal bounds out of the problem, and may give it no multiplier.
    if len(fixed := np.flatnonzero(np.equal(*nlp.bounds))):
        end.multipliers[:, fixed] = -nlp.at(end.x).lagrangian_gradient(end.multipliers)[:, fixed]
    return end


def _solve_each(nlp: NLP, start: Iterate, is_warm: bool) -> Iterate:
    """Solve the members together. Unless that fully succeeds, solve each half by itself."""
    members, most = np.arange(len(start.x)), ipopt.all_options(nlp)["max_iter"]
    if len(members) == 1:
        return _run(nlp, start, is_warm, most)
    if nlp.uses_hessian:  # One limited memory would not do for many problems.
        end = _run(nlp, start, is_warm, min(most, _MOST_STACKED_ITERATIONS))
        if not end.status.any():
            return end
    end = start[members]
    for half in np.array_split(members, 2):
        end[half] = _solve_each(nlp.select(half), start[half], is_warm)
    return end


def _run(nlp: NLP, start: Iterate, is_warm: bool, most: int) -> Iterate:
    """IPOPT's patterns are fixed. When one grows, another run takes over where that one stopped."""
    barrier = _WARM_BARRIER if is_warm else None
    while True:
        patterns = nlp.patterns
        start, barrier = ipopt.run(nlp, start, barrier, most)
        if nlp.patterns == patterns:
            return start


def _scales(nlp: NLP, point: Point, may_loosen: bool) -> Array:
    """Factors for the objective and each constraint that suit IPOPT's absolute tolerances.

    They bring a slope above 100 down to that, and one below 0.1 up to 1. Slopes are taken at a
    nearby point too, since this one may be a minimum.
    """
    slopes = point.slopes
    if (may_loosen or slopes.min() < 0.1) and (nearby := nlp.nearby(point.x, 1)):
        others = Point(nearby, nlp.jacobian).slopes
        slopes = np.maximum(slopes, others if may_loosen else np.minimum(others, 1))
    slopes = np.where(slopes > 1e-300, slopes, 1)
    return np.where(slopes < 0.1, 1, np.minimum(slopes, 100)) / slopes


def _too_loose(nlp: NLP, end: Iterate) -> tuple[Indices, Array]:
    """The members that miss the tolerance under scales that are chosen now, and those scales."""
    point, size = nlp.at(end.x), nlp.size
    scales = _scales(nlp, point, may_loosen=end.scales.min() < 0.1)
    has_risen = scales > (1000 if nlp.uses_hessian else 10) * end.scales  # Newton mends a little.
    if has_risen.any():
        gaps = np.nan_to_num(nlp.gaps(np.hstack([end.x, point.constraints])), posinf=0)
        residuals = point.lagrangian_gradient(end.multipliers) + end.multipliers[:, :size]
        residuals = np.hstack([residuals * np.not_equal(*nlp.bounds), gaps * end.multipliers])
        errors = np.column_stack([np.abs(residuals).max(1), -gaps[:, size:]])
        has_risen &= scales * errors > ipopt.all_options(nlp)["tol"]
    return np.flatnonzero(has_risen.any(1)), scales
