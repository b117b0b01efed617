"""Large problems, against CasADi, closed forms and autograd's dense derivatives."""

import casadi
import numpy as np
import pytest
import scipy.sparse
import torch
from scipy.sparse.linalg import spsolve
from test_differentiable import leaf
from test_minimize import close, distance, nearest, randoms
from torch.autograd.functional import jacobian

from benchmarks.solver_problems import CASADI_OPTIONS, van_der_pol, van_der_pol_in_casadi
from stoker.solvers import SolveError, differentiable, minimize
from stoker.solvers.sparsity import Jacobian, SparseDerivative

pytestmark = pytest.mark.ipopt


def flat(matrix):
    return np.array(matrix).ravel()


def jacobian_at(function, x, products=None):
    x = x.detach().requires_grad_()
    matrix = Jacobian(function(x), x, members=1)
    if products is not None:
        vjp, jvp = matrix.vjp, matrix.jvp
        matrix.vjp = lambda vectors: products.append(len(vectors)) or vjp(vectors)
        matrix.jvp = lambda vectors: products.append(len(vectors)) or jvp(vectors)
    return matrix


def dense(pattern, values):
    return scipy.sparse.coo_array(
        (values[0], (pattern.rows, pattern.columns)), pattern.shape
    ).toarray()


SHUFFLED = torch.tensor(np.random.default_rng(0).integers(400, size=(3, 500)))
STRUCTURES = {
    "banded": lambda x: x[2:] * x[1:-1].sin() - x[:-2],
    "shuffled": lambda x: x[SHUFFLED].prod(0),
    "a dense row": lambda x: torch.cat([x.diff() ** 2, (x @ x)[None]]),
    "a dense column": lambda x: x[1:].diff() * x[0],
    "an arrow": lambda x: torch.cat([x[1:] ** 2 * x[0], (x @ x)[None]]),
    "blocks": lambda x: x.reshape(-1, 8).softmax(1),
    "cancelling entries": lambda x: x - x.roll(1),
}


@pytest.mark.parametrize("name", STRUCTURES)
def test_a_jacobian_equals_autograds_in_few_products_and_has_no_needless_entry(name):
    function, x, products = STRUCTURES[name], randoms(400, seed=1), []
    probe = jacobian_at(function, randoms(400))
    pattern, values = SparseDerivative(probe, [probe], 10**6, "{}").read(
        jacobian_at(function, x, products)
    )
    expected = jacobian(function, x, vectorize=True).reshape(-1, 400).numpy()
    np.testing.assert_allclose(dense(pattern, values), expected, atol=1e-14)
    assert len(pattern.keys) == np.count_nonzero(expected)
    assert sum(products) <= 16


@pytest.mark.parametrize("name", ["banded", "an arrow"])
def test_finding_a_pattern_takes_products_by_the_logarithm_of_its_size(name):
    products = []
    probe = jacobian_at(STRUCTURES[name], randoms(20_000), products)
    SparseDerivative(probe, [probe], 10**6, "{}")
    assert sum(products) < 400


@pytest.mark.parametrize("size", [1, 1e-8])
def test_an_entry_that_the_probes_missed_is_found_at_the_point_that_has_it(size):
    def function(x):
        return x**2 + size * (x.roll(77) - 5).relu()

    probe, x = jacobian_at(function, randoms(400).clamp(max=4)), randoms(400, seed=1).detach()
    derivative = SparseDerivative(probe, [probe], 10**6, "{}")
    assert len(derivative.read(jacobian_at(function, x))[0].keys) == 400
    x[123] = 6
    found = dense(*derivative.read(jacobian_at(function, x)))
    np.testing.assert_allclose(found, jacobian(function, x, vectorize=True), rtol=1e-12)


def test_rounding_in_float32_is_not_taken_for_new_entries_at_every_point():
    def function(x):
        return STRUCTURES["banded"](x.float()).double()

    probe, products = jacobian_at(function, randoms(400)), []
    derivative = SparseDerivative(probe, [probe], 10**6, "{}")
    derivative.read(jacobian_at(function, randoms(400, seed=1)))
    for seed in range(2, 7):
        derivative.read(jacobian_at(function, randoms(400, seed=seed), products))
    assert sum(products) <= 5 * 5


@pytest.mark.parametrize("steps", [333, 3333])
def test_van_der_pol_control_has_casadis_solution_multipliers_and_slopes(steps):
    first, direction = leaf(0, 1), np.array([0.6, 0.8])
    result, expected = van_der_pol(steps, first), van_der_pol_in_casadi(steps, [0, 1])
    found = result.multipliers
    close(result.value, float(expected["f"]), atol=1e-6)
    close(result.x.ravel(), flat(expected["x"]), atol=1e-3)
    close(found.constraints.ravel(), flat(expected["lam_g"]), atol=1e-3)
    close((found.upper - found.lower).ravel(), flat(expected["lam_x"]), atol=1e-3)
    (slope,) = torch.autograd.grad(result.value, first, retain_graph=True)
    close(slope, -flat(expected["lam_p"]), atol=1e-5)

    ahead, behind = (van_der_pol_in_casadi(steps, [0, 1] + s * direction) for s in (1e-4, -1e-4))
    change = flat(ahead["x"] - behind["x"])[1::3].mean() / 2e-4
    (slope,) = torch.autograd.grad(result.x[:, 1].mean(), first)
    assert slope.numpy() @ direction == pytest.approx(change, rel=5e-3)
    # A step that is short enough to keep the active set would drown in CasADi's tolerance.
    moved = van_der_pol(steps, first.detach() + 1e-7 * torch.tensor(direction), start=result)
    change = (moved.x - result.x)[:, 1].mean().item() / 1e-7
    assert slope.numpy() @ direction == pytest.approx(change, rel=1e-4)


def against_casadi(objective, constraints, x0, p, bounds, limits, atol=1e-6):
    """Each function takes x, p and the module to compute with. Compares x and its derivative."""
    x, symbols = casadi.MX.sym("x", len(x0)), casadi.MX.sym("p", len(p))
    problem = {"x": x, "p": symbols, "f": objective(x, symbols, casadi)}
    problem["g"] = casadi.vertcat(*constraints(x, symbols, casadi))
    solver = casadi.nlpsol("solver", "ipopt", problem, CASADI_OPTIONS)

    def theirs(p):
        sides = dict(zip(("lbx", "ubx", "lbg", "ubg"), (*bounds, *limits), strict=True))
        return flat(solver(x0=x0, p=p, **sides)["x"])

    tensor, weights = leaf(*p), np.cos(np.arange(len(x0)) / 50)
    result = minimize(
        lambda x, p: objective(x, p, torch),
        x0,
        tensor,
        constraints=lambda x, p: constraints(x, p, torch),
        bounds=bounds,
        constraint_bounds=limits,
    )
    close(result.x, theirs(p), atol=atol)
    (result.x @ torch.tensor(weights)).backward()
    steps = 1e-5 * np.diag(p)
    expected = [weights @ (theirs(p + h) - theirs(p - h)) / (2 * h.sum()) for h in steps]
    np.testing.assert_allclose(tensor.grad, expected, rtol=2e-3, atol=1e-5)
    return result


@pytest.mark.parametrize("unit", [1, 1e4])
def test_a_hanging_chain_of_given_length_has_one_dense_row(unit):
    def links(x, module):
        return module.sqrt((x[1:] - x[:-1]) ** 2 + 1 / 399**2)

    against_casadi(
        lambda x, p, module: unit * module.sum(links(x, module) * (x[1:] + x[:-1]) / 2),
        lambda x, p, module: [x[0] - 1, x[-1] - p[0], (module.sum(links(x, module)) - p[1]) / unit],
        np.linspace(1, 3, 400) - 4 * np.linspace(0, 1, 400) * np.linspace(1, 0, 400),
        np.array([3.0, 4.0]),
        (-np.inf, np.inf),
        (0, 0),
    )


def test_a_free_final_time_is_one_dense_column():
    steps = 300

    def parts(x):
        return x[0], x[1 : steps + 2], x[steps + 2 : 2 * steps + 3], x[2 * steps + 3 :]

    def objective(x, p, module):
        time, _, _, push = parts(x)
        return time + p[0] * time * module.sum(push**2) / steps

    def constraints(x, p, module):
        time, place, speed, push = parts(x)
        drag = 0.3 * speed[:-1] ** 2
        return [
            place[1:] - place[:-1] - time / steps * speed[:-1],
            speed[1:] - speed[:-1] - time / steps * (push - drag),
            *(place[0], speed[0], place[-1] - p[1], speed[-1]),
        ]

    lower = np.append(0.1, np.full(3 * steps + 2, -np.inf))
    x0 = np.append(2, np.full(3 * steps + 2, 0.5))
    against_casadi(objective, constraints, x0, np.array([0.5, 2.0]), (lower, np.inf), (0, 0))


def test_terms_that_only_become_active_far_from_the_start_are_differentiated():
    ramp = np.linspace(0, 1, 300)

    def objective(x, p, module):
        excess = x[:150] + x[150:] - 12
        goals = p[0] * (torch.tensor(ramp) if module is torch else ramp)
        return module.sum((x - goals) ** 2) + module.sum(((excess + abs_(excess)) / 2) ** 3)

    def abs_(x):
        return x.abs() if isinstance(x, torch.Tensor) else casadi.fabs(x)

    def constraints(x, p, module):
        excess = x[-100:] - 6
        return [x[:100] + ((excess + abs_(excess)) / 2) ** 2 - p[1]]

    p, limits = np.array([20.0, 7.0]), (-np.inf, 0)
    result = against_casadi(objective, constraints, np.zeros(300), p, (-np.inf, np.inf), limits)
    assert (result.multipliers.constraints > 1e-3).any()
    assert (result.x[:150] + result.x[150:] > 12).any()


def test_a_membrane_has_the_derivative_of_a_sparse_solve():
    def energy(x, load):
        x = torch.nn.functional.pad(x, (1, 1, 1, 1))
        return ((x.diff(dim=0) ** 2).sum() + (x.diff(dim=1) ** 2).sum()) / 2 - (
            load * x[1:-1, 1:-1]
        ).sum()

    load = randoms(60, 60)
    result = minimize(energy, torch.zeros(60, 60), load)
    result.x.sum().backward()
    line = scipy.sparse.diags([-1.0, 2, -1], [-1, 0, 1], (60, 60))
    stiffness = scipy.sparse.kronsum(line, line, "csc")
    close(result.x.ravel(), spsolve(stiffness, load.detach().ravel()))
    close(load.grad.ravel(), spsolve(stiffness, np.ones(3600)))


def test_numpy_constraints_with_only_a_vjp_are_sparse_too():
    squares = differentiable(lambda x: x**2, vjp=lambda x, upstream: 2 * x * upstream)
    p = 2 * randoms(4000)
    result = nearest(p, constraints=lambda x, p: squares(x), constraint_bounds=(None, 1))
    close(result.x, p.clamp(-1, 1), atol=1e-3)


def test_a_dense_hessian_past_the_limit_falls_back_to_limited_memory():
    p = randoms(5000)
    result = minimize(lambda x, p: distance(x, p) + x.sum() ** 2 / 5000, torch.zeros(5000), p)
    close(result.x, p - p.mean() / 2)
    close(torch.autograd.grad(result.value, p, retain_graph=True)[0], 0 * p + p.mean())
    with pytest.raises(RuntimeError, match=r"5,000 variables is dense.*25,000,000 entries"):
        result.x.sum().backward()


def test_a_hessian_that_turns_dense_on_the_way_falls_back_too():
    result = minimize(lambda x: distance(x, 9) + 3000 * (x.mean() - 5).relu() ** 2, [0] * 3000)
    close(result.x, [7] * 3000)


@pytest.mark.parametrize("constraints", [lambda x: x - x.mean(), lambda x: x.cumsum(0)])
def test_a_dense_jacobian_past_the_limit_is_refused_at_once(constraints):
    products = []

    def counted(x):
        x.register_hook(lambda gradient: products.append(1))
        return constraints(x)

    with pytest.raises(ValueError, match=r"Jacobian is dense.*25,000,000 entries \(200 MB\)"):
        minimize(lambda x: x @ x, torch.ones(5000), constraints=counted, constraint_bounds=(0, 1))
    assert len(products) < 10


def test_a_function_that_fails_beside_the_start_is_still_solved():
    def picky(x):
        assert x.min() > 0
        return distance(x, 1) + (x.diff() ** 2).sum()

    close(minimize(picky, torch.full((300,), 0.01)).x, [1] * 300)


def test_no_result_depends_on_an_earlier_call_or_on_the_global_rng():
    def solved(first):
        first = leaf(*first)
        result = van_der_pol(100, first)
        return result.x, torch.autograd.grad(result.x.sum(), first)[0]

    before, state = solved((0, 1)), torch.get_rng_state()
    solved((0.5, -2))
    assert torch.equal(state, torch.get_rng_state())
    torch.manual_seed(5), np.random.seed(5)
    assert all(map(torch.equal, before, solved((0, 1))))


def test_a_mesh_that_is_large_enough_for_a_randomized_ordering_gives_the_same_bits_twice():
    def last_iterate():
        with pytest.raises(SolveError, match="maximum number") as caught:
            minimize(energy, torch.zeros_like(load), bounds=(-0.3, 0.3), options={"max_iter": 3})
        return caught.value.x

    def energy(x):
        return (x.diff(dim=0) ** 2).sum() + (x.diff(dim=1) ** 2).sum() + distance(x, load)

    load = randoms(120, 120).detach()
    assert torch.equal(last_iterate(), last_iterate())
