"""Batches, multipliers and warm starts, against one solve at a time and the KKT conditions."""

import io
import pickle

import numpy as np
import pytest
import torch
from test_differentiable import leaf
from test_minimize import (
    close,
    distance,
    exp_by_hand,
    in_numpy,
    in_torch,
    nearest,
    randoms,
    soft,
    soft_hessian,
)
from test_minimize_scaling import BOX, braking, steep_at_first
from torch.testing import assert_close

from benchmarks.solver_problems import random_qps, solve_qps, van_der_pol
from stoker.solvers import SolveError, differentiable, minimize

pytestmark = pytest.mark.ipopt


def assert_same_as_a_loop(solve, *params):
    batch = solve(*params)
    alone = [solve(*each) for each in zip(*params, strict=True)]
    for name in ("x", "value"):
        found, expected = getattr(batch, name), torch.stack([getattr(r, name) for r in alone])
        weights = randoms(*found.shape).detach()
        assert_close(found, expected, rtol=1e-6, atol=1e-6)
        gradients = (torch.autograd.grad(y, params, weights, True) for y in (found, expected))
        assert_close(*gradients, rtol=1e-5, atol=1e-6)
    for name, found in vars(batch.multipliers).items():
        expected = torch.stack([getattr(each.multipliers, name) for each in alone])
        assert_close(found, expected, rtol=1e-5, atol=1e-5)
    assert batch.status.tolist() == [each.status for each in alone]
    assert batch.iterations.shape == (len(alone),)
    assert batch.iterations.min() > 0


def test_a_batch_of_qps_equals_a_loop():
    assert_same_as_a_loop(solve_qps, *random_qps(12))


def test_a_batch_of_sparse_control_problems_equals_a_loop():
    def solve(first):
        return van_der_pol(60, first, batched=first.dim() == 2)

    assert_same_as_a_loop(solve, leaf([0, 1], [0.3, 0.5], [1, -0.5]))


def branching(x, p):
    return (x.exp().sum() if p.sum().item() > 4 else x.exp() @ torch.ones_like(x)) - p @ x


@pytest.mark.parametrize(
    "objective", [branching, differentiable(soft, hessian=soft_hessian), exp_by_hand(in_torch)]
)
@pytest.mark.parametrize("members", [1, 3])
def test_functions_that_vmap_cannot_take_or_takes_one_by_one_are_batched_too(objective, members):
    p = (randoms(members, 2).detach().abs() + 1.5).requires_grad_()
    result = minimize(objective, torch.zeros(members, 2), p, batched=True)
    result.x.sum().backward()
    close(result.x, p.log())
    close(p.grad, 1 / p)


@pytest.mark.parametrize("objective", [differentiable(soft), exp_by_hand(in_numpy)])
def test_a_batch_without_a_hessian_has_the_derivative_of_its_value(objective):
    p = leaf([2, 3], [1, 5], [4, 4])
    result = minimize(objective, torch.zeros(3, 2), p, batched=True)
    close(torch.autograd.grad(result.value.sum(), p, retain_graph=True)[0], -p.log())
    with pytest.raises(NotImplementedError, match="but not its x"):
        result.x.sum().backward()


def test_the_functions_see_one_problem_and_what_they_capture_is_shared():
    shared, p, shapes = leaf(1, 2), randoms(4, 3, 2), set()

    def objective(x, data, shift, power):
        shapes.add((x.shape, data["p"].shape, shift.shape))
        return ((x - data["p"] * shared - float(shift)) ** power).sum()

    result = minimize(objective, torch.zeros(4, 3, 2), {"p": p}, np.arange(4.0), 2, batched=True)
    result.x.sum().backward()
    assert shapes == {((3, 2), (3, 2), ())}
    close(result.x, p * shared + torch.arange(4)[:, None, None])
    close(shared.grad, p.sum((0, 1)))


def test_each_member_has_its_own_scaling():
    sizes, p = torch.tensor([1e-12, 1e-4, 1, 1e8], dtype=torch.float64), leaf(0.2, 0.3, 0.4, 1.5)
    x0 = torch.tensor([[0, 0.5], [20, 0.5], [30, 0.5], [1, 0.5]])
    result = minimize(
        lambda x, p, size: size * steep_at_first(x, p), x0, p, sizes, bounds=BOX, batched=True
    )
    result.x[:, 1].sum().backward()
    close(result.x, [[np.log(2), each] for each in (0.2, 0.3, 0.4, 1)])
    close(p.grad, [1, 1, 1, 0])


def test_the_error_names_the_members_that_failed_and_keeps_the_others_solutions():
    radii = torch.tensor([1.0, -1, 4, 9, 1, -2, 1])
    with pytest.raises(SolveError, match="members 1, 5 of the batch.*infeasible") as caught:
        minimize(
            lambda x, radius: x.sum(),
            torch.ones(7, 1),
            radii,
            constraints=lambda x, radius: x @ x - radius,
            constraint_bounds=(None, 0),
            batched=True,
        )
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.status.tolist() == [0, 2, 0, 0, 0, 2, 0]
    assert_close(error.x[radii > 0, 0], -radii[radii > 0].sqrt())


def test_a_member_that_is_nan_fails_alone():
    with pytest.raises(SolveError, match="member 2 of the batch.*NaN") as caught:
        nearest(torch.tensor([[1.0], [2], [np.nan]]), batched=True)
    assert caught.value.status.tolist() == [0, 0, -13]


def test_a_warning_names_its_members_and_leaves_the_others_right():
    first = leaf([0.3], [0], [-0.4], [1])
    with pytest.warns(UserWarning, match="For members 1, 3 of the batch.*coincides"):
        (found,) = torch.autograd.grad(braking(first, batched=True).x.sum(), first)
    with torch.no_grad():
        after, before = (braking(first + s, batched=True).x.sum((1, 2)) for s in (1e-5, 0))
    close(found[:, 0], (after - before) / 1e-5, atol=1e-3)


@pytest.mark.parametrize(
    ("objective", "words"),
    [
        (lambda x, p: (x[0] - p[0]) ** 2 + p[1] * x[1] ** 2, "other points near it are as good"),
        (lambda x, p: (x[0] - p[0]) ** 2 + (1 - 2 * p[1]) * x[1].cos(), "saddle point"),
        (lambda x, p: (x[0] - p[0]) ** 2 + (x[1] - 1) ** 4 + p[1] * x[1], "no finite derivative"),
    ],
)
def test_a_degenerate_member_counts_only_if_it_is_used(objective, words):
    p = leaf([1, 1], [2, 0], [3, 1])
    x = minimize(objective, torch.zeros(3, 2), p, batched=True).x
    close(torch.autograd.grad(x[::2, 0].sum(), p, retain_graph=True)[0], [[1, 0], [0, 0], [1, 0]])
    with pytest.warns(UserWarning, match=f"For member 1 of the batch.*{words}"):
        assert torch.autograd.grad(x.sum(), p)[0][::2].isfinite().all()


@pytest.mark.parametrize("hessian", ["exact", "limited-memory"])
@pytest.mark.parametrize("size", [1e-8, 1, 1e6])
def test_the_multipliers_balance_the_gradient(size, hessian):
    p = torch.tensor([[-3.0, 4, 2], [0.7, 5, -4]], dtype=torch.float64)

    def objective(x):
        return size * distance(x, p)

    def constraints(x):
        return torch.stack([x[0, 1] + x[1, 1] ** 2, x[0, 2] - x[1, 0], -x[0, 2], x.sum()])[None]

    result = minimize(
        objective,
        torch.zeros(2, 3),
        constraints=constraints,
        bounds=([[-1] * 3, [-1, -1, 0.5]], [[1, 1, 3], [1, 9, 0.5]]),
        constraint_bounds=([None, 0, -0.5, None], [5, 0, None, 99]),
        options={"hessian_approximation": hessian},
    )
    x, found = result.x.requires_grad_(), result.multipliers
    (gradient,) = torch.autograd.grad(objective(x) + (found.constraints * constraints(x)).sum(), x)
    close((gradient - found.lower + found.upper) / size, torch.zeros(2, 3), atol=1e-6)
    assert (found.lower / size > 1e-6).tolist() == [[True, False, False], [False, False, True]]
    assert (found.upper / size > 1e-6).tolist() == [[False, True, False], [False, False, False]]
    assert (found.constraints / size).round(decimals=5).sign().tolist() == [[1, -1, -1, 0]]
    assert min(found.lower.min(), found.upper.min()) >= 0


@pytest.mark.parametrize("first", [[0, 1], [[0, 1], [0.5, 0.5]]])
def test_a_warm_start_takes_fewer_iterations_to_the_same_solution(first):
    first = torch.tensor(first, dtype=torch.float64)
    options = {"batched": first.dim() == 2}
    earlier, cold = van_der_pol(100, first, **options), van_der_pol(100, first + 0.01, **options)
    warm = van_der_pol(100, first + 0.01, start=earlier, **options)
    close(warm.x, cold.x)
    assert torch.as_tensor(warm.iterations < 0.6 * cold.iterations).all()


def test_a_warm_start_overrides_x0_and_passes_no_gradient_back():
    def wells(x0, p, **start):
        return minimize(lambda x, p: ((x**2 - p) ** 2).sum(), x0, p, **start)

    p, q = leaf(4), leaf(9)
    earlier = wells([-1], p)
    for x0 in ([1], None):
        result = wells(x0, q, start=earlier)
        close(result.x, [-3])
    result.x.backward()
    assert p.grad is None
    close(q.grad, [-1 / 6])


def test_a_warm_start_from_a_far_active_set_or_on_a_bound_still_solves():
    params, result = random_qps(8), None
    for each in zip(*params, strict=True):
        result = solve_qps(*each, start=result)
        close(result.x, solve_qps(*each).x)


def test_a_saved_state_starts_to_the_same_bits_as_the_result():
    earlier, file = van_der_pol(30, leaf(0, 1)), io.BytesIO()
    torch.save(earlier.state_dict(), file)
    file.seek(0)
    starts = earlier, torch.load(file, weights_only=True)
    assert torch.equal(*(van_der_pol(30, leaf(0.1, 1), start=each).x for each in starts))


@pytest.mark.parametrize(
    ("solve", "message"),
    [
        (lambda: minimize(distance, [0, 0], leaf(1, 2, 3), batched=True), r"p\.expand\("),
        (lambda: minimize(distance, [0, 0], torch.ones(()), batched=True), r"shape \(\), but"),
        (lambda: minimize(distance, 0, leaf(1), batched=True), "dimension 0 of x0"),
        (lambda: nearest(torch.ones(0, 2), batched=True), "dimension 0 of x0"),
        (lambda: nearest(torch.ones(0)), "one or more finite numbers"),
        (lambda: nearest(torch.ones(3, 2), bounds=(torch.zeros(3, 2), 1), batched=True), r"\(2,\)"),
        (lambda: nearest(leaf(1, 2), start=torch.ones(2)), "Give a starting point as x0"),
        (lambda: nearest(leaf(1, 2), start=nearest(leaf(1))), r"\(1,\) for x, but .* \(2,\)"),
        (
            lambda: nearest(
                leaf(1), constraints=distance, constraint_bounds=(0, 1), start=nearest(leaf(1))
            ),
            "for constraints",
        ),
        (
            lambda: minimize(lambda x, p: distance(x, p.add_(1)), [0, 0], leaf(1, 2), batched=True),
            "changes a param in place",
        ),
    ],
)
def test_slips_are_explained(solve, message):
    with pytest.raises((TypeError, ValueError), match=message):
        solve()
