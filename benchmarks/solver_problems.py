"""Optimization problems for `minimize`, and the same ones for CasADi and cvxpylayers."""

import numpy as np
import torch

from stoker.solvers import minimize

DURATION = 10.0
LOWER, UPPER = [-0.25, -np.inf, -1], [np.inf, np.inf, 1]
CASADI_OPTIONS = {
    "print_time": False,
    "ipopt": {"print_level": 0, "sb": "yes", "tol": 1e-10, "bound_relax_factor": 0},
}


def van_der_pol(steps, first, **options):
    """Bring the oscillator to rest by Euler steps. A row of x is a state and the control for it."""
    dt = DURATION / steps

    def defects(x, first):
        a, b = torch.cat([first[None], x[:-1, :2]]).unbind(1)
        return x[:, :2] - torch.stack([a + dt * ((1 - b**2) * a - b + x[:, 2]), b + dt * a], 1)

    return minimize(
        lambda x, first: dt * (x**2).sum(),
        torch.zeros(*first.shape[:-1], steps, 3, dtype=torch.float64),
        first,
        constraints=defects,
        bounds=(LOWER, UPPER),
        constraint_bounds=(0, 0),
        **options,
    )


def van_der_pol_in_casadi(steps, first, symbols="MX"):
    import casadi

    dt, kind = DURATION / steps, getattr(casadi, symbols)
    x, p = kind.sym("x", 3, steps), kind.sym("first", 2)
    a, b = casadi.vertsplit(casadi.horzcat(p, x[:2, :-1]))
    defects = x[:2, :] - casadi.vertcat(a + dt * ((1 - b**2) * a - b + x[2, :]), b + dt * a)
    problem = {"x": casadi.vec(x), "p": p, "f": dt * casadi.sumsqr(x), "g": casadi.vec(defects)}
    solver = casadi.nlpsol("solver", "ipopt", problem, CASADI_OPTIONS)
    return solver(x0=0, p=first, lbg=0, ubg=0, lbx=LOWER * steps, ubx=UPPER * steps)


def random_qps(count=128, size=20, inequalities=10):
    """The params of `solve_qps`. Zero is feasible in each."""
    rng = np.random.default_rng(0)
    arrays = (
        rng.normal(size=(count, size, size)) / np.sqrt(size),
        rng.normal(size=(count, size)),
        rng.normal(size=(count, inequalities, size)),
        rng.uniform(0.1, 1, (count, inequalities)),
    )
    return [torch.tensor(each, requires_grad=True) for each in arrays]


def solve_qps(root, linear, rows, limits, **options):
    return minimize(
        lambda x, root, linear, *_: ((root @ x) ** 2).sum() / 2 + 0.05 * x @ x + linear @ x,
        torch.zeros_like(linear),
        *(root, linear, rows, limits),
        constraints=lambda x, _, __, rows, limits: rows @ x - limits,
        bounds=(-1, 1),
        constraint_bounds=(None, 0),
        batched=linear.dim() == 2,
        **options,
    )


def solve_qps_in_cvxpylayers(*params):
    import cvxpy
    from cvxpylayers.torch import CvxpyLayer

    root, linear, rows, limits = symbols = [cvxpy.Parameter(each.shape[1:]) for each in params]
    x = cvxpy.Variable(linear.shape)
    cost = cvxpy.sum_squares(root @ x) / 2 + 0.05 * cvxpy.sum_squares(x) + linear @ x
    problem = cvxpy.Problem(cvxpy.Minimize(cost), [rows @ x <= limits, x >= -1, x <= 1])
    one_thread = {"n_jobs_forward": 1, "n_jobs_backward": 1}
    return CvxpyLayer(problem, symbols, [x])(*params, solver_args=one_thread)[0]


def portfolio(size):
    """A quadratic on the simplex, whose whole matrix is a parameter."""
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(size, size))
    risk = torch.tensor(factors @ factors.T / size + np.eye(size), requires_grad=True)
    gain = torch.tensor(rng.normal(size=size) / size, requires_grad=True)
    return lambda: minimize(
        lambda x, risk, gain: x @ risk @ x / 2 - gain @ x,
        torch.full((size,), 1 / size),
        risk,
        gain,
        constraints=lambda x, *_: x.sum(),
        bounds=(0, None),
        constraint_bounds=(1, 1),
    )
