"""One run of IPOPT. The members of a batch are stacked into a single block-diagonal problem."""

import contextlib
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.solvers.arrays import Array, Indices, Mask
from stoker.solvers.nlp import NLP

_PUSHES = "bound_push", "bound_frac", "slack_bound_push", "slack_bound_frac", "mult_bound_push"
_FAILURES = {
    2: "the constraints cannot be met: the problem is infeasible, at least near the points that it "
    "tried. Check the bounds and the constraints, or start elsewhere",
    3: "its steps became too small to make progress. Scale the variables to about 1",
    4: "the iterates diverge: the objective may be unbounded below. Check its sign, or add bounds",
    -1: 'it reached the maximum number of iterations. Raise options={"max_iter": ...}, or run '
    "check_gradient on the objective",
    -2: "it could not get back to a feasible point. Run check_gradient on the objective and the "
    "constraints, or start elsewhere",
    -3: "it could not compute a step. Look for constraints that repeat one another",
    -4: 'it ran out of time. Raise options={"max_cpu_time": ...}',
    -5: 'it ran out of time. Raise options={"max_wall_time": ...}',
    -12: "an option is not valid, or asks for what this build of IPOPT lacks",
    -10: "there are too few degrees of freedom: more equality constraints than free variables. "
    "Remove those that repeat others",
    -13: "a function or a derivative was NaN or infinite. Start where all are finite, and add "
    "bounds that keep them so",
}


@dataclass
class Iterate:
    """Where IPOPT starts or ends. Each field has a row for each member."""

    x: Array
    multipliers: Array
    """Of each limit: positive at an upper one, and negative at a lower one."""
    scales: Array
    """The factors for the objective and for each constraint."""
    status: Indices
    iterations: Indices
    is_convex: Mask
    """Whether IPOPT's last factorization showed that there is no way down from here."""

    def __getitem__(self, members: Indices | Mask) -> "Iterate":
        return Iterate(*(each[members] for each in vars(self).values()))

    def __setitem__(self, members: Indices, other: "Iterate") -> None:
        for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True):
            mine[members] = theirs

    @property
    def is_solved(self) -> Mask:
        return np.isin(self.status, (0, 1, 6))  # Solved; nearly so; fixed by the constraints alone

    def failure(self, member: int) -> str:
        reason = _FAILURES.get(self.status[member], 'of what options={"print_level": 5} shows')
        return f"with status {self.status[member]}, because {reason}."


class _Callbacks:
    """What cyipopt calls. `factors` put the members' objectives on one scale."""

    iterations, barrier, is_convex = 0, 0.0, False

    def __init__(self, nlp: NLP, factors: Array) -> None:
        self._nlp, self._factors, self._patterns = nlp, factors, nlp.patterns
        self._jacobian, self._hessian = nlp.jacobian.pattern.keys, np.zeros(0, np.int64)
        if nlp.uses_hessian and (hessian := self._patterns[1]):
            self._hessian = hessian.keys[hessian.rows >= hessian.columns]

    def _structure(self, keys: Indices, height: int) -> tuple[Indices, Indices]:
        width, members = self._nlp.size, np.arange(len(self._factors))[:, None]
        return (keys // width + height * members).ravel(), (keys % width + width * members).ravel()

    def jacobianstructure(self) -> tuple[Indices, Indices]:
        return self._structure(self._jacobian, self._patterns[0].shape[0])

    def hessianstructure(self) -> tuple[Indices, Indices]:
        return self._structure(self._hessian, self._nlp.size)

    def objective(self, x: Array) -> float:
        return float(self._factors @ self._nlp.at(x).value)

    def gradient(self, x: Array) -> Array:
        return (self._factors[:, None] * self._nlp.at(x).gradient).ravel()

    def constraints(self, x: Array) -> Array:
        return self._nlp.at(x).constraints.ravel()

    def jacobian(self, x: Array) -> Array:
        pattern, values = self._nlp.at(x).jacobian
        return values[:, pattern.keys.searchsorted(self._jacobian)].ravel()

    def hessian(self, x: Array, multipliers: Array, factor: float) -> Array:
        found = self._nlp.hessian_at(self._nlp.at(x), multipliers, factor * self._factors)
        if found is None:  # It has just grown too dense, so the run is about to stop.
            return np.zeros(len(self._factors) * len(self._hessian))
        return found[1][:, found[0].keys.searchsorted(self._hessian)].ravel()

    def intermediate(self, mode: int, iteration: int, *progress: float) -> bool:
        """Stops IPOPT once a pattern has grown: it cannot be told of more entries."""
        self.iterations, self.barrier, regularization = iteration, progress[3], progress[5]
        self.is_convex = iteration > 0 and regularization == 0 and self._nlp.uses_hessian
        return self._nlp.patterns == self._patterns


def all_options(nlp: NLP) -> dict[str, Any]:
    """The user's, over the defaults."""
    limited_memory = {"tol": 1e-8, "acceptable_tol": 1e-4, "acceptable_obj_change_tol": 1e-9}
    return {
        "print_level": 0,
        "sb": "yes",  # No banner
        "max_iter": 3000,
        # Tighter than IPOPT's own, since a derivative is only as good as the solution. Limited
        # memory often stalls short of it, so that stops once the value has stopped changing.
        **({"tol": 1e-10} if nlp.uses_hessian else limited_memory),
        # By default IPOPT steps a little outside the bounds, where a solver may be undefined.
        "bound_relax_factor": 0.0,
        # If rounding keeps it from the tolerance, go on to the acceptable level, not to an error.
        "tiny_step_tol": 0.0,
        "min_refinement_steps": 0,  # It still refines a step that is not accurate.
        "check_derivatives_for_naninf": "yes",
        "nlp_scaling_method": "user-scaling",
        **nlp.options,
        **({} if nlp.hessian else {"hessian_approximation": "limited-memory"}),
    }


def run(nlp: NLP, start: Iterate, barrier: float | None, most: int) -> tuple[Iterate, float]:
    """Where IPOPT ends, and its barrier parameter there. With a `barrier` the start is warm."""
    import cyipopt  # Not at the top, where tools that import every file would need it.

    (members, size), scale = start.x.shape, start.scales[:, 0].min()
    factors, sides = start.scales[:, :1] / scale, np.clip([nlp.lower, nlp.upper], -2e19, 2e19)
    callbacks = _Callbacks(nlp, factors[:, 0])
    of_x, of_g = np.tile(sides[:, :size], members), np.tile(sides[:, size:], members)
    problem = cyipopt.Problem(start.x.size, len(of_g[0]), callbacks, *of_x, *of_g)
    # A user's obj_scaling_factor replaces a scale that is over 1, and adds to one that is under.
    options: dict[str, Any] = {"obj_scaling_factor": max(scale, 1.0)}
    if barrier:
        options |= {f"warm_start_{name}": min(barrier, 1e-3) for name in _PUSHES}
        options |= {"warm_start_init_point": "yes", "mu_init": barrier}
    options |= all_options(nlp) | {"max_iter": max(most - int(start.iterations.max()), 0)}
    bound, general = map(np.ravel, np.hsplit(factors * start.multipliers, [size]))
    try:
        # For a large matrix MUMPS would choose SCOTCH's ordering, which differs from call to call.
        with contextlib.suppress(TypeError):  # A build without MUMPS
            problem.add_option("mumps_pivot_order", 6), problem.add_option("mumps_mem_percent", 100)
        for name, value in options.items():
            _set_option(problem, name, value)
        problem.set_problem_scaling(min(scale, 1.0), None, start.scales[:, 1:].ravel())
        x, info = problem.solve(start.x.ravel(), general, (-bound).clip(0), bound.clip(0))
    finally:
        problem.close()
    parts = info["mult_x_U"] - info["mult_x_L"], info["mult_g"]
    multipliers = np.hstack([each.reshape(members, -1) for each in parts]) / factors
    status, is_convex = np.full(members, info["status"]), np.full(members, callbacks.is_convex)
    counts = start.iterations + callbacks.iterations
    end = Iterate(x.reshape(members, size), multipliers, start.scales, status, counts, is_convex)
    return end, callbacks.barrier


def _set_option(problem: Any, name: str, value: Any) -> Any:
    """IPOPT takes each option in one exact type, and does not say which."""
    forms = [value]
    if isinstance(value, bool):
        forms = ["yes" if value else "no"]
    elif isinstance(value, numbers.Real):
        forms = [float(value)]
        if forms[0].is_integer() and abs(forms[0]) < 2**31:
            # The likelier one first, since IPOPT prints a complaint about the other.
            is_real = name.endswith(("tol", "time", "factor")) or not hasattr(value, "__index__")
            forms.insert(is_real and not name.endswith("iter"), int(forms[0]))
    for form in forms:
        with contextlib.suppress(TypeError):
            return problem.add_option(name, form)
    raise ValueError(
        f"IPOPT refuses the option {name!r} with the value {value!r}. Its manual lists each "
        'name, type and range, as in options={"max_iter": 100, "tol": 1e-8, "print_level": 5}.'
    )
