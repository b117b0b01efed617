"""Runs IPOPT until each member of a batch has an answer of its own, on the right scale."""

from dataclasses import replace

import numpy as np

from stoker.solvers import ipopt
from stoker.solvers.arrays import Array, Indices
from stoker.solvers.ipopt import Iterate
from stoker.solvers.nlp import NLP

_WARM_BARRIER = 1e-6
_MOST_STACKED_ITERATIONS = 200


def solve(nlp: NLP, x: Array, multipliers: Array | None) -> Iterate:
    """The start is warm if there are `multipliers`."""
    is_warm = multipliers is not None
    multipliers = np.zeros((len(x), len(nlp.lower))) if multipliers is None else multipliers
    end = _solve_each(nlp, Iterate.first(x, multipliers, nlp.first_scales), is_warm)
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


def _too_loose(nlp: NLP, end: Iterate) -> tuple[Indices, Array]:
    """The members that miss the tolerance under scales that are chosen now, and those scales."""
    point, size = nlp.at(end.x), nlp.size
    scales = nlp.scales(point, may_loosen=end.scales.min() < 0.1)
    has_risen = scales > 10 * end.scales
    if has_risen.any():
        gaps = np.nan_to_num(nlp.gaps(np.hstack([end.x, point.constraints])), posinf=0)
        residuals = point.lagrangian_gradient(end.multipliers) + end.multipliers[:, :size]
        residuals = np.hstack([residuals * np.not_equal(*nlp.bounds), gaps * end.multipliers])
        errors = np.column_stack([np.abs(residuals).max(1), -gaps[:, size:]])
        has_risen &= scales * errors > ipopt.all_options(nlp)["tol"]
    return np.flatnonzero(has_risen.any(1)), scales
