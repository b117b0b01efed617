"""Ties a solution into autograd, by implicit differentiation of the KKT conditions.

The functions are evaluated once more at the solution, with a graph that leads to the params and to
any tensor that they captured. Two nodes on top of that graph stand for the solver.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoker.messages import warn
from stoker.solvers.arrays import Array, Mask, to_array
from stoker.solvers.ipopt import Iterate
from stoker.solvers.newton import NewtonStep, polish
from stoker.solvers.nlp import NLP
from stoker.solvers.nodes import Node, last_derivative
from stoker.solvers.program import Evaluation, Program, backward

_WHY = (
    "x has no finite derivative here, because the curvature at the minimum is zero in some "
    "direction, or is not finite. The gradient is NaN. Add a term such as 1e-6 * (x**2).sum().",
    "x is a saddle point or a maximum, so the derivative is not that of a minimum. Start from "
    "another x0.",
    "x has no derivative, because other points near it are as good, to second order. The gradient "
    "ignores moves between them. Add a small term such as 1e-6 * (x**2).sum().",
    "x has no derivative here, because {} is weakly active: reached, but with no force on it. The "
    "gradient is one-sided.",
)
"""The warnings for an infinite derivative, a saddle, a flat direction and a weak limit."""


def tie(nlp: NLP, program: Program, end: Iterate, wants_gradient: bool) -> tuple[Tensor, Tensor]:
    """The polished solution and its value, with a graph if any param needs one. Updates `end`."""
    if step := polish(nlp, end) if nlp.uses_hessian else None:
        end.x, end.multipliers = step.x, step.multipliers
    here = program.at(end.x) if wants_gradient else nlp.at(end.x).here
    if not wants_gradient or not program.walk_graph(here)[0]:
        return here.x.detach(), here.value.detach()
    if step is None and (nlp.hessian or here.constraints.numel()):
        step = polish(nlp, end)
    derivatives = Sensitivity(nlp, program, here, end, step)
    sources = here.value, here.constraints, derivatives.residuals.gradient
    x = Implicit.apply(here.x.detach(), derivatives.pull_x, *sources)
    return x, Implicit.apply(here.value.detach(), derivatives.pull_value, *sources[:2])


class Implicit(Node):
    """Passes `result` on. Its backward pass is `pull`, which gives a gradient for each source."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, pull: Callable[..., Any], *sources: Tensor) -> Tensor:
        ctx.pull = pull
        ctx.save_for_backward(*sources)
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        text = "a second derivative of minimize's result is needed, but it has only a first."
        sources, error = ctx.saved_tensors, NotImplementedError(text)
        pairs = zip(sources, ctx.pull(to_array(upstream[0])), strict=True)
        parts = [source.new_tensor(rows.reshape(source.shape)) for source, rows in pairs]
        return None, None, *(last_derivative(each, error, *upstream, *sources) for each in parts)


class _Residuals:
    """The Lagrangian's gradient and the constraints, as functions of the params."""

    def __init__(self, program: Program, here: Evaluation, multipliers: Array) -> None:
        self._size = here.x.numel() // here.members
        self.here, self.multipliers = here, multipliers[:, self._size :]
        self.gradient = here.lagrangian_gradient(self.multipliers)
        self._inputs = program.walk_graph(here)[0]

    def effect(self, member: int, weights: Array) -> float:
        """How much the params move the sum of one member's residuals under these weights."""
        own = np.where(np.arange(len(weights))[:, None] == member, weights, 0)
        outputs, parts = [self.here.constraints, self.gradient], np.hsplit(own, [self._size])[::-1]
        count = 2 if parts[1].any() else 1  # There may be no second derivatives.
        gradients = backward(outputs[:count], parts[:count], self._inputs)
        return sum(each.abs().sum().item() for each in gradients)

    def shifts(self) -> Array:
        """How the constraints move when all params rise. NaN if autograd cannot say."""
        constraints, rng = self.here.constraints, np.random.default_rng(0)
        weights = torch.zeros_like(constraints, requires_grad=True)
        with contextlib.suppress(RuntimeError):
            parts = torch.autograd.grad(
                constraints, self._inputs, weights, create_graph=True, materialize_grads=True
            )
            rises = [rng.uniform(1, 2, each.shape) for each in parts]
            return self.here.rows(backward(parts, rises, [weights])[0])
        return np.full(self.multipliers.shape, np.nan)


class Sensitivity:
    """The derivatives of a minimum. There is no `step` without a Hessian or constraints."""

    def __init__(
        self, nlp: NLP, program: Program, here: Evaluation, end: Iterate, step: NewtonStep | None
    ) -> None:
        self._size, self._is_batched, self._step = nlp.size, program.is_batched, step
        self._is_convex, self._coinciding = end.is_convex, np.zeros(end.multipliers.shape, bool)
        self._is_nan = np.zeros(len(end.x), bool)
        self.residuals = _Residuals(program, here, end.multipliers)
        self._why_no_hessian = nlp.why_no_hessian or program.why_no_hessian(
            here, self.residuals.gradient, self.residuals.multipliers, nlp.bounds
        )
        if step and (earlier := step.previous):
            self._earlier = _Residuals(program, program.at(earlier.x), earlier.multipliers), earlier
        if step and step.lu.is_singular.any():
            self._choose_a_side(nlp, program, step)

    def _choose_a_side(self, nlp: NLP, program: Program, step: NewtonStep) -> None:
        """Active limits may repeat one another. If the params would part them, release some."""
        weights, effect = step.lu.null_vector(), self.residuals.effect
        weights[:, : nlp.size] = 0
        uncancelled = np.random.default_rng(0).uniform(1, 2, weights.shape) * np.abs(weights)
        for member in np.flatnonzero(weights.any(1)).tolist():
            if effect(member, weights) > 1e-6 * effect(member, uncancelled):
                self._coinciding[member] = weights[member] != 0
        if not self._coinciding.any():
            return
        multipliers, shifts = step.multipliers.copy(), self.residuals.shifts()
        for member in np.flatnonzero(self._coinciding.any(1)).tolist():
            vertex = step.one_sided_multipliers(member, self._coinciding[member], shifts[member])
            self._is_nan[member] = vertex is None
            multipliers[member] = multipliers[member] if vertex is None else vertex
        self.residuals = _Residuals(program, self.residuals.here, multipliers)
        is_released = (multipliers == 0) & (nlp.lower != nlp.upper)
        step.lu = NewtonStep(nlp, step.x, multipliers).factorize(step.sides * ~is_released)

    def pull_value(self, upstream: Array) -> list[Array]:
        """The envelope theorem: at a solution, the value changes as the Lagrangian does."""
        is_used, upstream = upstream.ravel() != 0, upstream.reshape(-1, 1)
        self._warn(is_used, self._coinciding, self._coincidence(is_used))
        upstream[is_used & self._is_nan] = np.nan
        return [upstream, upstream * self.residuals.multipliers]

    def pull_x(self, upstream: Array) -> list[Array]:
        if self._why_no_hessian is not None or (step := self._step) is None:
            text = "minimize can differentiate its value here, but not its x"
            raise NotImplementedError(f"{text}: {self._why_no_hessian}")
        side, size, lu = np.zeros(self._coinciding.shape), self._size, step.lu
        side[:, :size] = upstream.reshape(-1, size)
        weights, is_used = -lu.solve(side), np.asarray(side.any(1))

        # A finite derivative settles as Newton's method converges. An infinite one keeps growing.
        is_infinite = is_used & ~step.is_finite
        for member in np.flatnonzero(is_used & step.is_slow).tolist():
            earlier = self._earlier[0].effect(member, self._earlier[1].lu.solve(side))
            is_infinite[member] = self.residuals.effect(member, weights) > 1.2 * earlier
        weights[is_infinite | (is_used & self._is_nan)] = np.nan

        is_saddle = ~self._is_convex & (not self._is_convex.all() and lu.curves_down())
        is_flat = lu.is_singular & (lu.is_singular.any() and lu.null_vector()[:, :size].any(1))
        is_silent = is_used & ~self._warn(is_used, self._coinciding, self._coincidence(is_used))
        for where, text in zip((is_infinite, is_saddle, is_flat, step.is_weak), _WHY, strict=True):
            is_silent &= ~self._warn(is_silent, where, text)
        return [np.zeros(len(side)), weights[:, size:], weights[:, :size]]

    def _coincidence(self, is_used: Mask) -> str:
        return (
            "result has no derivative here, because {} coincides with other active constraints or "
            "bounds, and a change in the params would part them. If it is redundant, remove it. "
            f"The gradient is {'NaN' if self._is_nan[is_used].any() else 'one-sided'}."
        )

    def _warn(self, among: Mask, where: Mask, text: str) -> Mask:
        """Returns the members that `where` marks. If it marks limits, the text names the first."""
        members, limits = (among[:, None] & where.reshape(len(where), -1)).nonzero()
        if len(members):
            limit = limits[0] - self._size
            name = f"constraint {limit}" if limit >= 0 else f"the bound on entry {limits[0]} of x"
            whose = f"For {name_members(np.unique(members).tolist())}, " * self._is_batched
            warn(f"{whose}minimize's {text.format(name)}")
        return np.bincount(members, minlength=len(where)) > 0


def name_members(members: Sequence[int]) -> str:
    listed = ", ".join(map(str, members[:20])) + ", ..." * (len(members) > 20)
    return f"member{'s' * (len(members) > 1)} {listed} of the batch"
