"""`minimize` on problems that are badly scaled, ill-conditioned or degenerate."""

import contextlib
import warnings

import numpy as np
import pytest
import scipy.optimize
import torch
from test_differentiable import gradient_of, leaf
from test_minimize import close, distance, randoms
from torch.testing import assert_close

from stoker.solvers import SolveError, minimize

pytestmark = pytest.mark.ipopt

BOX = [-50, 0], [50, 1]


def steep_at_first(x, p):
    return x[0].exp() - 2 * x[0] + 1e-3 * (x[1] - p) ** 2


@pytest.mark.parametrize("hessian", ["exact", "limited-memory"])
@pytest.mark.parametrize("size", [1e-12, 1, 1e6])
@pytest.mark.parametrize("first", [20, 45])
def test_a_steep_start_does_not_loosen_the_tolerance(first, size, hessian):
    p = leaf(0.2)
    result = minimize(
        lambda x, p: size * steep_at_first(x, p),
        [first, 0.5],
        p,
        bounds=BOX,
        options={"hessian_approximation": hessian},
    )
    close(result.x, [np.log(2), 0.2], atol=1e-7 if hessian == "exact" else 1e-4)
    close(torch.autograd.grad(result.x[1], p)[0], [1])


def test_a_steep_start_does_not_hide_a_gentle_slope():
    result = minimize(lambda x: x[0].exp() - 2 * x[0] + 1e-3 * x[1], [20, 0.5], bounds=BOX)
    close(result.x, [np.log(2), 0])
    assert result.status == 0


@pytest.mark.parametrize("stiffness", [1e3, 1e6, 1e9])
@pytest.mark.parametrize("mixing", [[[1, 0], [0, 1]], [[1, -1], [1, 1]]])
def test_a_stiff_term_does_not_hide_a_soft_one(stiffness, mixing):
    mixing, target = torch.tensor(mixing).double(), leaf(1 / 3, 0.2)
    weights = torch.tensor([stiffness, 1e-3]).double()
    result = minimize(
        lambda x, p: weights @ (mixing @ (x - p)) ** 2, [0.9, 0.6], target, bounds=(0, 1)
    )
    close(result.x, target)
    close(torch.autograd.grad(result.x[1], target)[0], [0, 1], atol=1e-3)


@pytest.mark.parametrize("size", [1e-12, 1e-6, 1e9])
@pytest.mark.parametrize("limits", [(0, 0), (None, 0)])
def test_a_constraint_of_any_size_is_met(size, limits):
    p = leaf(1)
    result = minimize(
        lambda x, p: distance(x, 2),
        [0, 0],
        p,
        constraints=lambda x, p: size * (x.sum() - p),
        constraint_bounds=limits,
    )
    close(result.x, [0.5, 0.5])
    close(size * result.multipliers.constraints, [3], atol=1e-6)
    close(torch.autograd.grad(result.x[0], p)[0], [0.5])


def bending(x):
    """The curvature along a beam of unit length that is clamped at one end."""
    return torch.cat([x.new_zeros(2), x]).diff(n=2) * len(x) ** 2


@pytest.mark.parametrize("nodes", [60, 600, 1500])
def test_a_cantilever_has_the_derivative_of_its_closed_form(nodes):
    load = leaf(1)
    result = minimize(
        lambda x, load: (bending(x) ** 2).mean() / 2 - load * x.mean(), torch.zeros(nodes), load
    )
    # Each node's moment, times its arm to the tip. The beam itself would give 1/8.
    arms = np.arange(1, nodes + 1) / nodes
    tip = (arms * (arms + 1 / nodes) / 2 * arms).mean()
    assert result.x[-1].item() == pytest.approx(tip, rel=1e-5)
    assert torch.autograd.grad(result.x[-1], load)[0].item() == pytest.approx(tip, rel=1e-3)


def test_a_poisson_equation_as_the_constraints_gives_the_derivative_of_its_closed_form():
    """Its KKT matrix has a condition number past 1e16, and LU still solves it."""
    nodes, load = 20_000, leaf(1)

    def poisson(x, load):
        return torch.nn.functional.pad(x, (1, 1)).diff(n=2) + load / (nodes + 1) ** 2

    result = minimize(
        lambda x, load: (x**2).mean(),
        torch.zeros(nodes),
        load,
        constraints=poisson,
        constraint_bounds=(0, 0),
    )
    middle = result.x[nodes // 2]
    close(middle, 1 / 8, atol=1e-6)
    close(torch.autograd.grad(middle, load)[0], [1 / 8], atol=1e-6)


@pytest.mark.parametrize("condition", [1e2, 1e6])
def test_least_squares_has_the_derivative_of_the_pseudoinverse(condition):
    left, _, right = torch.linalg.svd(randoms(40, 8).detach(), full_matrices=False)
    matrix = left * torch.logspace(0, -np.log10(condition), 8, dtype=torch.float64) @ right
    data = (matrix @ randoms(8, seed=1)).detach().requires_grad_()
    result = minimize(lambda x, data: distance(matrix @ x, data), torch.zeros(8), data)
    expected = torch.linalg.pinv(matrix)
    close(result.x, expected @ data, atol=1e-6)
    (found,) = torch.autograd.grad(result.x[0], data)
    assert (found - expected[0]).norm() < 1e-3 * expected[0].norm()


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_a_fit_of_a_decay_moves_with_its_data_as_scipys_does(unit):
    times = np.linspace(0, 4, 30)
    data = unit * (2 * np.exp(-1.3 * times) + 0.5 + 0.01 * np.sin(17 * times))

    def by_scipy(data):
        def misfits(x):
            return x[0] * np.exp(-x[1] * times) + x[2] - data / unit

        return scipy.optimize.least_squares(
            misfits, [1, 1, 0], xtol=1e-15, ftol=1e-15, gtol=1e-15
        ).x

    def misfit(x, data):
        return distance(unit * (x[0] * (-x[1] * torch.tensor(times)).exp() + x[2]), data)

    tensor, change = torch.tensor(data, requires_grad=True), 1e-3 * unit * np.cos(times)
    result = minimize(misfit, [1, 1, 0], tensor, bounds=(0, None))
    close(result.x, by_scipy(data))
    slope = torch.autograd.grad(result.x[1], tensor)[0].numpy() @ change
    expected = (by_scipy(data + change) - by_scipy(data - change))[1] / 2
    assert slope == pytest.approx(expected, rel=1e-3)


def hs26(tilt, level, **arguments):
    """Problem 26 of Hock and Schittkowski has no tilt and a level of 3. x goes as ∛tilt."""
    return minimize(
        lambda x: (x[0] - x[1]) ** 2 + (x[1] - x[2]) ** 4 + tilt * x[2],
        [-2.6, 2, 2],
        constraints=lambda x: (1 + x[1] ** 2) * x[0] + x[2] ** 4 - level,
        constraint_bounds=(0, 0),
        **arguments,
    )


def test_an_infinite_derivative_is_nan_with_a_warning():
    p, result = leaf(0), None
    for _ in range(3):
        result = hs26(p, 3, start=result)
        close(result.x, [1, 1, 1], atol=1e-3)
        with pytest.warns(UserWarning, match="no finite derivative here"):
            assert torch.autograd.grad(result.x[2], p)[0].isnan().all()
    close(gradient_of(lambda p: hs26(p, 3).value, p), [1], atol=1e-3)


def test_a_minimum_without_curvature_keeps_a_derivative_that_is_finite():
    p = leaf(2, 3)
    close(
        gradient_of(lambda p: minimize(lambda x, p: ((x - p) ** 4).sum(), [0, 0], p).x.sum(), p),
        1 + 0 * p,
    )
    level = leaf(3)
    slope = gradient_of(lambda level: hs26(0, level).x[2], level)
    close(slope, [1 / 8], atol=1e-3)


def test_a_ring_of_minima_is_warned_about():
    p = leaf(2)
    result = minimize(lambda x, p: (x @ x - p) ** 2, [0.3, 0.7], p)
    with pytest.warns(UserWarning, match="other points near it are as good"):
        (result.x @ result.x).backward()
    close(p.grad, [1])


def braking(first, **arguments):
    """Go as far as a speed of 1 and a limit of 3 on the position allow, and then come back."""
    goals = torch.tensor([9.0, 9, 9, 2.5, 2.5], dtype=torch.float64)
    return minimize(
        lambda x, first: distance(x[:, 0], goals) + 0.1 * (x[:, 1] ** 2).sum(),
        torch.zeros(*first.shape[:-1], 5, 2),
        first,
        constraints=lambda x, first: torch.cat([first, x[:, 0]]).diff() - x[:, 1],
        bounds=([None, -1], [3, 1]),
        constraint_bounds=(0, 0),
        **arguments,
    )


@pytest.mark.parametrize("part", ["x", "value"])
def test_a_state_and_a_control_bound_that_are_active_together_give_a_one_sided_slope(part):
    def output(first):
        return getattr(braking(first), part).sum()

    first, step = leaf(0), 1e-5
    with torch.no_grad():
        right, left = ((output(first + s) - output(first)).item() / s for s in (step, -step))
    assert abs(right - left) > 0.5
    with pytest.warns(UserWarning, match="coincides with other.*The gradient is one-sided"):
        close(gradient_of(output, first), [right], atol=1e-3)


@pytest.mark.parametrize("seed", range(40))
def test_at_a_degenerate_vertex_the_gradient_is_a_true_slope_and_a_kink_is_warned_about(seed):
    """Small whole numbers make limits coincide, repeat and vanish."""
    rng = np.random.default_rng(seed)
    size, count, curvature = rng.integers(1, 5), rng.integers(1, 8), rng.choice([0, 0.5])
    rows = torch.tensor(rng.integers(-1, 2, (count, size + 2)), dtype=torch.float64)
    target, weights = 3 * randoms(2, size, seed=seed).detach()

    def outputs(p):
        result = minimize(
            lambda x, p: curvature * x @ x - target @ x,
            torch.zeros(size),
            p,
            constraints=lambda x, p: rows[:, 2:] @ x - rows[:, 0].abs() - rows[:, 1] * p,
            bounds=(-1, 1),
            constraint_bounds=(None, 0),
            options={"max_iter": 100},
        )
        return torch.stack([weights @ result.x, result.value])

    p, slopes = leaf(0), []
    middle = outputs(p)
    for step in (1e-4, -1e-4):
        with contextlib.suppress(SolveError), torch.no_grad():
            slopes.append((outputs(p + step) - middle).sum().item() / step)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        middle.sum().backward()
    matches = [p.grad.item() == pytest.approx(each, abs=1e-2) for each in slopes]
    assert any(matches) if slopes else p.grad.isnan()
    assert warned or matches == [True, True]


def test_the_slope_is_that_of_the_feasible_side():
    p = leaf(1)
    result = minimize(
        lambda x, p: distance(x, 2),
        [0],
        p,
        constraints=lambda x, p: x - p,
        bounds=(None, 1),
        constraint_bounds=(0, 0),
    )
    with pytest.warns(UserWarning, match="The gradient is one-sided"):
        close(torch.autograd.grad(result.x, p)[0], [1])


def test_equalities_that_any_change_would_make_inconsistent_give_nan():
    p = leaf(1)
    result = minimize(
        lambda x, p: distance(x, 2),
        [0, 0, 0],
        p,
        constraints=lambda x, p: [x.sum() - p, x.sum() - 1],
        constraint_bounds=(0, 0),
    )
    with pytest.warns(UserWarning, match="The gradient is NaN"):
        assert torch.autograd.grad(result.x[0], p)[0].isnan().all()


@pytest.mark.parametrize(
    "constant", [lambda x, p: -1, lambda x, p: torch.tensor(-1.0), lambda x, p: 0 * x.sum() - 1]
)
def test_a_constant_objective_solves_the_constraints(constant):
    """Problem 8 of Hock and Schittkowski, which has p = (25, 9)."""

    def closed_form(p):
        total, difference = (p[0] + 2 * p[1]).sqrt(), (p[0] - 2 * p[1]).sqrt()
        return torch.stack([total + difference, total - difference]) / 2

    p = leaf(25, 9)
    result = minimize(
        constant,
        [2, 1],
        p,
        constraints=lambda x, p: torch.stack([x @ x, x.prod()]) - p,
        constraint_bounds=(0, 0),
    )
    assert_close((result.x, result.value.item()), (closed_form(p), -1.0))
    assert_close(*(torch.autograd.grad(x[0], p) for x in (result.x, closed_form(p))))


def test_an_objective_that_only_looks_constant_is_refused():
    with pytest.raises(ValueError, match="no gradient leads from the objective"):
        minimize(lambda x: (x @ x).item(), [1, 0], constraints=torch.sum, constraint_bounds=(1, 1))


def test_a_negative_scaling_factor_maximizes():
    p = leaf(0.5, 3)
    options = {"obj_scaling_factor": -1}
    result = minimize(lambda x, p: -distance(x, p), [0, 0], p, bounds=(0, 1), options=options)
    close(result.x, [0.5, 1])
    close(torch.autograd.grad(result.x.sum(), p)[0], [1, 0])


def test_a_softmax_with_vanishing_entries_has_its_derivative():
    def solved(p):
        return minimize(
            lambda x, p: (x * x.log() - p * x).sum(),
            torch.ones(8) / 8,
            p,
            constraints=lambda x, p: x.sum(),
            bounds=(0, None),
            constraint_bounds=(1, 1),
        ).x

    p = leaf(0, -1, -5, -10, -15, -20, -30, -60)
    close(solved(p), p.softmax(0))
    close(gradient_of(lambda p: solved(p)[0], p), gradient_of(lambda p: p.softmax(0)[0], p))
