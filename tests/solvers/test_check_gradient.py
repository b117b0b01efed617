"""`check_gradient` on gradients that are known to be right, or wrong in a known way."""

import random

import numpy as np
import pytest
import torch
from scipy.optimize import rosen, rosen_der, rosen_hess
from test_differentiable import Forgetful
from torch import nn

from benchmarks.gradient_cases import right_cases, wrong_cases
from stoker.solvers import check_gradient, differentiable

WEIGHTS = np.random.default_rng(1).uniform(1, 2, 10_000)


def spread(*shape, seed=0):
    return torch.tensor(np.random.default_rng(seed).uniform(0.1, 1, shape))


def weighted(spoil=np.asarray, dtype=np.float64):
    """The sum of w sin(x), whose gradient goes through `spoil`."""

    def both(x):
        w, x = WEIGHTS[: x.size].reshape(x.shape).astype(dtype), x.astype(dtype)
        return (w * np.sin(x)).sum(), spoil(w * np.cos(x))

    return differentiable(both)


def times_at(indices, factor):
    def spoil(gradient):
        gradient.flat[indices] *= factor
        return gradient

    return spoil


def by_hand(forward, backward):
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("ByHand", (torch.autograd.Function,), methods)


def test_ten_thousand_variables_take_at_most_30_evaluations_which_are_counted():
    solver = Forgetful()
    result = check_gradient(differentiable(solver), spread(10_000))
    assert (bool(result), result.ok, result.cause, result.indices) == (True, True, None, [])
    assert result.evaluations == solver.calls.count("value")
    assert len(solver.calls) <= 30
    assert str(result) == "The gradient is right, to within 0.2% of its length."


@pytest.mark.parametrize("index", [0, 1234, 9999])
@pytest.mark.parametrize("factor", [-1, 0, 1.05, 1000])
def test_one_wrong_entry_in_ten_thousand_is_located_in_80_evaluations(index, factor):
    result = check_gradient(weighted(times_at(index, factor)), spread(100, 100))
    assert (bool(result), result.cause, result.indices) == (False, "entries", [index])
    assert f"[{index // 100}, {index % 100}] is" in str(result)
    assert result.evaluations <= 80


@pytest.mark.parametrize(
    ("size", "indices"), [(3, [1]), (12, [0, 11]), (40, [0, 39]), (10_000, [5, 6, 4000, 9000])]
)
def test_several_wrong_entries_are_all_located(size, indices):
    result = check_gradient(weighted(times_at(indices, 1.5)), spread(size))
    assert (result.cause, result.indices) == ("entries", indices)
    assert f"wrong in {len(indices)} of its {size} entries" in str(result)


@pytest.mark.parametrize("index", [0, 4321, 5000, 9999])
def test_a_wrong_entry_is_located_however_small_it_is_near_x(index):
    f = differentiable(rosen, lambda x: times_at(index, 1.5)(rosen_der(x)))
    result = check_gradient(f, torch.full((10_000,), 0.6))
    assert (result.indices, result.evaluations <= 80) == ([index], True)


def test_many_wrong_entries_are_reported_in_part():
    result = check_gradient(weighted(times_at(np.arange(100), 2)), spread(100, 100))
    assert result.cause == "entries"
    assert "at least 10" in str(result)
    assert set(result.indices) < set(range(100))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    ("spoil", "cause", "advice"),
    [
        (np.negative, "sign", "Negate it"),
        (lambda g: 2 * g, "scale", "Divide it by 2."),
        (lambda g: -3 * g, "scale", "Divide it by -3."),
        (lambda g: 1.02 * g, "scale", "Divide it by 1.02."),
        (lambda g: g / g.size, "scale", "a mean where the other takes a sum"),
        (np.zeros_like, "zero", "filled in"),
        (times_at(7, np.nan), "non-finite", "[7] is nan"),
    ],
)
def test_a_mistake_in_the_whole_gradient_is_named_quickly(spoil, cause, advice, dtype):
    result = check_gradient(weighted(spoil, dtype), spread(10_000))
    assert (result.ok, result.cause) == (False, cause)
    assert advice in str(result)
    assert result.evaluations <= 40


@pytest.mark.parametrize(
    ("shape", "spoil"),
    [
        ((1200,), np.flip),
        ((1200,), lambda g: g.reshape(20, 60).ravel("F")),
        ((1200,), lambda g: g.reshape(20, 60)[::-1].ravel()),
        ((1200,), lambda g: np.roll(g, 1)),
        ((30, 30), np.transpose),
        ((20, 60), np.fliplr),
        ((4, 5, 6), lambda g: g.ravel("F")),
        ((4, 5, 6), lambda g: g.transpose(1, 0, 2).ravel()),
    ],
)
def test_a_wrong_order_is_found_at_a_uniform_point_and_the_advice_mends_it(shape, spoil):
    def with_gradient(gradient):
        return differentiable(lambda x: (x**3).sum(), lambda x: gradient(spoil(3 * x**2)))

    x = torch.full(shape, 0.6, dtype=torch.float64)
    result = check_gradient(with_gradient(np.asarray), x, bounds=(0, 1))
    assert result.cause == "order"
    advice = str(result).split("Return ")[1].rstrip(".")
    assert check_gradient(with_gradient(lambda g: eval(advice, {"np": np, "gradient": g})), x)


def test_any_shuffle_of_a_few_entries_is_a_wrong_order():
    result = check_gradient(weighted(lambda g: g[[2, 1, 4, 3, 0]]), spread(5))
    assert (result.cause, result.indices) == ("order", [0, 2, 4])


def test_a_missing_term_is_unknown_and_comes_with_examples():
    result = check_gradient(weighted(lambda g: g + 0.5), spread(500))
    assert (result.cause, result.indices) == ("unknown", [])
    assert "missing term" in str(result)
    assert str(result).count("but measures") == 3


def test_a_transposed_jacobian_is_caught():
    matrix = spread(30, 30).numpy()
    assert check_gradient(differentiable(matrix.dot, vjp=lambda x, v: v @ matrix), spread(30))
    result = check_gradient(differentiable(matrix.dot, vjp=lambda x, v: matrix @ v), spread(30))
    assert not result
    assert "not transposed" in str(result)


@pytest.mark.parametrize("ratio", [1e3, 1e12])
@pytest.mark.parametrize("outputs", [2, 300])
@pytest.mark.parametrize("factor", [1, -1, 0, 1.5])
def test_each_output_is_checked_on_its_own_scale(ratio, outputs, factor):
    matrix = spread(outputs, 8).numpy() * np.append(np.full(outputs - 1, ratio), 1)[:, None]
    claimed = matrix * np.append(np.ones(outputs - 1), factor)[:, None]
    f = differentiable(lambda x: matrix @ np.sin(x), jacobian=lambda x: claimed * np.cos(x))
    assert check_gradient(f, spread(8)).ok == (factor == 1)


@pytest.mark.parametrize("size", [3, 40])
@pytest.mark.parametrize(
    "spoil",
    [np.negative, np.zeros_like, lambda h: h / 2, lambda h: np.diag(np.diag(h)), times_at(0, 2)],
)
def test_a_hessian_is_checked_too(size, spoil):
    right = check_gradient(differentiable(rosen, rosen_der, hessian=rosen_hess), spread(size))
    assert str(right).startswith("The gradient is right, as is the Hessian")
    f = differentiable(rosen, rosen_der, hessian=lambda x: spoil(rosen_hess(x)))
    for function in (f, lambda x: f(x.sin()).log()):
        result = check_gradient(function, spread(size))
        assert (result.cause, "hessian= is not" in str(result)) == ("hessian", True)


def test_a_hessian_that_cannot_be_reached_is_not_said_to_be_right():
    f, g = (differentiable(rosen, rosen_der, hessian=each) for each in (rosen_hess, None))
    assert str(check_gradient(lambda x: f(x) + g(x), spread(3))).startswith(
        "The gradient is right, to"
    )


def test_a_function_of_symmetric_matrices_is_said_to_be_right_only_for_those():
    x = spread(4, 4) @ spread(4, 4).T + torch.eye(4)
    assert str(check_gradient(torch.linalg.cholesky, x)).startswith("For symmetric matrices")
    assert not check_gradient(torch.linalg.cholesky, x + 0.1 * spread(4, 4).triu(1))


def test_a_hand_written_function_is_checked_with_its_usual_mistakes():
    kept = {"sum": 0}

    def forward(ctx, x):
        ctx.x = kept["x"] = x.clone()
        return (x**2).sum()

    def accumulate(ctx, upstream):
        kept["sum"] = kept["sum"] + 2 * ctx.x
        return upstream * kept["sum"]

    def overwrite(ctx, x):
        value = forward(ctx, x)
        x.detach().numpy()[:] = 0
        return value

    def right(ctx, upstream):
        return upstream * 2 * ctx.x

    x = torch.full((50,), 0.6)
    assert check_gradient(by_hand(forward, right), x)
    assert check_gradient(by_hand(lambda ctx, x: forward(ctx, x).float(), right).apply, x)
    for function, cause, advice in [
        (by_hand(forward, lambda ctx, upstream: 2 * ctx.x), "scale", "grad_output * gradient"),
        (
            by_hand(forward, lambda ctx, upstream: upstream * 2 * kept["x"]),
            "stateful",
            "f(a) + f(b)",
        ),
        (by_hand(forward, accumulate), "stateful", "summed into"),
        (by_hand(overwrite, right), "stateful", "changes its argument"),
        (by_hand(forward, lambda ctx, upstream: None), "zero", "returns None"),
        (lambda x: torch.tensor(x.sum().item()), "zero", "item()"),
    ]:
        result = check_gradient(function, x)
        assert (result.cause, advice in str(result)) == (cause, True)


def test_random_or_drifting_functions_are_stateful():
    calls = []
    for function in (
        lambda x: nn.functional.dropout(x).sum(),
        lambda x: x.sum() + random.random() * 10,
        lambda x: calls.append(1) or x.sum() + len(calls),
    ):
        assert check_gradient(function, spread(50)).cause == "stateful"


def jacobi(tolerance, warm):
    """A compliance by an iteration that stops early, and may start from its last answer."""
    last = np.zeros(200)

    def both(x):
        u = last.copy() if warm else np.zeros(200)
        while True:
            residual = WEIGHTS[:200] + np.roll(u, 1) + np.roll(u, -1) - (3 + x) * u
            if np.abs(residual).max() < tolerance:
                last[:] = u
                return WEIGHTS[:200] @ u, -(u**2)
            u = u + residual / (3 + x)

    return differentiable(both)


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("tolerance", [1e-3, 1e-4, 1e-6, 1e-9])
def test_an_iterative_solver_raises_no_false_alarm(tolerance, warm):
    f = jacobi(tolerance, warm)
    assert check_gradient(f, spread(200))
    assert check_gradient(lambda x: 2 * f(x).detach() - f(x), spread(200)).cause == "sign"


def test_heavy_noise_is_met_with_longer_steps():
    def noisy(spoil):
        f, rng = weighted(spoil), np.random.default_rng(0)
        return lambda x: f(x) * (1 + 1e-4 * rng.normal())

    x = spread(50)
    assert check_gradient(noisy(np.asarray), x, bounds=(0, 1))
    assert not check_gradient(noisy(lambda g: g + 0.1 * np.sin(np.arange(50))), x, bounds=(0, 1))


def test_a_float32_solver_raises_no_false_alarm():
    f = differentiable(*(lambda x, g=g: g(x.astype(np.float32)) for g in (rosen, rosen_der)))
    result = check_gradient(f, torch.full((10_000,), 0.6))
    assert result
    assert result.evaluations <= 30


RIGHT = {
    "a minimum": (lambda x: ((x - 1) ** 2).sum(), torch.ones(100)),
    "an inflection": (lambda x: (x**3).sum(), torch.zeros(100)),
    "a constant": (lambda x: 0 * x.sum() + 3, spread(5)),
    "a line": (torch.sum, torch.zeros(7)),
    "a number": (torch.exp, torch.tensor(1.0)),
    "kinks at x": (lambda x: (x.relu() * torch.linspace(-1, 2, 100)).sum(), torch.zeros(100)),
    "a tie": (lambda x: x.max(0).values, torch.full((50,), 0.6)),
    "a cone": (torch.linalg.norm, torch.zeros(20)),
    "a pole nearby": (lambda x: (1 / x).sum(), torch.logspace(-6, 0, 100)),
    "an edge nearby": (lambda x: (1 - x).log().sum(), torch.full((10,), 0.999)),
    "far from zero": (lambda x: x.sin().sum(), 1e6 + spread(20)),
    "tiny by chance": (lambda x: x.exp().sum(), 1e-14 * spread(20)),
    "tiny by nature": (lambda x: (1e9 * x).exp().sum(), 1e-9 * spread(20)),
    "mixed units": (lambda x: x[0] * x[1] ** 3 / x[2], [2e11, 1e-3, 4.0]),
    "a large constant": (lambda x: 1e10 + x.sin().sum(), spread(20)),
    "huge values": (lambda x: 1e200 * x.sin().sum(), spread(20)),
    "an array": (lambda x: x.softmax(1), spread(6, 7)),
    "in place": (lambda x: x.mul_(2).sin().sum(), spread(5)),
    "its own autograd": (
        lambda x: torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0],
        spread(5),
    ),
    "a short wave": (lambda x: (x / 1e-9 + 1).sin().sum(), torch.zeros(1)),
    "a short wave among others": (
        lambda x: (x[0] / 1e-9 + 1).sin() + x.exp().sum(),
        torch.zeros(9),
    ),
    "a pulse at a timestamp": (lambda x: (-((x - 1.7e9) ** 2)).exp().sum(), [1.7e9 + 0.5]),
    "pulses": (lambda x: (-((x - 1.7e9) ** 2) / 1e4).exp(), 1.7e9 + 100 * spread(6)),
    "outputs of all sizes": (lambda x: x.sin() * 10 ** torch.arange(-9.0, 11), spread(20)),
    "outputs of mere rounding": (lambda x: torch.cat([x, x.softmax(0).sum()[None] - 1]), spread(9)),
    "cholesky": (torch.linalg.cholesky, spread(4, 4) @ spread(4, 4).T + torch.eye(4)),
    "cholesky near singular": (torch.linalg.cholesky, torch.ones(2, 5, 5) + 1e-2 * torch.eye(5)),
    "eigenvalues": (torch.linalg.eigvalsh, spread(5, 5) + spread(5, 5).T),
    "a problem": (Forgetful(), np.full(100, 0.6)),
}


@pytest.mark.parametrize("name", RIGHT)
def test_awkward_right_gradients_pass(name):
    result = check_gradient(*RIGHT[name])
    assert result, result


@pytest.mark.parametrize("name", sorted(RIGHT.keys() - {"a constant", "a problem"}))
def test_the_same_gradients_fail_once_negated(name):
    function, x = RIGHT[name]
    negated = by_hand(lambda ctx, x: x.clone(), lambda ctx, upstream: -upstream)
    assert not check_gradient(lambda x: negated.apply(function(x)), x)


@pytest.mark.parametrize("seed", range(10))
def test_a_float32_network_passes_and_keeps_its_gradients_empty(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(50, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3)
    )
    x = torch.randn(seed + 1, 50, requires_grad=True)
    assert check_gradient(model, x)
    assert not check_gradient(lambda x: model(x + 0.5 * x.detach()), x)
    assert [each.grad for each in (x, *model.parameters())] == [None] * 7


def test_a_gradient_that_is_wrong_only_at_x_is_caught():
    result = check_gradient(lambda x: (x.relu() - (-x).relu()).sum(), torch.zeros(5))
    assert result.cause == "zero"
    assert str(result).startswith("At x itself")
    x = spread(10_000)
    x[77] = 0
    assert check_gradient(lambda x: (x.relu() - (-x).relu() + 9 * x).sum(), x).indices == [77]


def test_values_that_are_not_finite_are_told_apart():
    x = torch.tensor([1.0, 0.0, 2.0])
    assert check_gradient(lambda x: x.sqrt().sum(), x).indices == [1]
    assert "The value is -inf at x" in str(check_gradient(lambda x: x.log().sum(), x))
    edge, x = (lambda x: ((1 - x) ** 2.5).sum()), torch.ones(20)
    assert "bounds=(lower, upper)" in str(check_gradient(edge, x))
    assert check_gradient(edge, x, bounds=(None, 1))


def test_a_check_that_can_see_nothing_does_not_pass():
    result = check_gradient(lambda x: (1e9 + x.sum()).float(), spread(5))
    assert (result.ok, result.cause) == (False, "unknown")
    assert "could not be checked" in str(result)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("spoil", [np.asarray, np.flip, times_at(3, 2)])
def test_the_function_is_never_called_outside_the_bounds(spoil, dtype):
    seen, f = [], weighted(spoil, dtype)
    x, lower, upper = torch.arange(40.0) % 2, np.zeros(40), np.ones(40)
    lower[5] = 1
    result = check_gradient(lambda x: seen.append(x.tolist()) or f(x), x, bounds=(lower, upper))
    assert result.ok == (spoil is np.asarray)
    assert ((lower <= seen) & (seen <= upper)).all()


def test_an_exception_near_x_suggests_bounds():
    def picky(x):
        assert x.max() <= 1
        return x.sum()

    with pytest.raises(AssertionError, match=r"bounds=\(lower, upper\)"):
        check_gradient(picky, torch.ones(20))


def test_the_global_random_streams_are_left_alone_and_do_not_sway_the_verdict():
    def draws():
        return torch.rand(()).item(), np.random.rand(), random.random()

    def seed(value):
        torch.manual_seed(value), np.random.seed(value), random.seed(value)

    results = []
    for value in (1, 2):
        seed(value)
        expected = draws()
        seed(value)
        f = weighted(times_at(3, 2))
        results.append(check_gradient(lambda x, f=f: f(x) + 0 * sum(draws()), spread(99)))
        assert draws() == expected
    assert results[0] == results[1]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_check_works_where_gradients_are_off(mode):
    with mode():
        assert check_gradient(weighted(), spread(5))


def test_rtol_says_how_much_is_forgiven():
    f = weighted(lambda g: g * (1 + 1e-4 * np.sin(np.arange(g.size))))
    assert check_gradient(f, spread(1000))
    assert not check_gradient(f, spread(1000), rtol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"function": torch.tensor(1.0)}, "Pass the function itself"),
        ({"function": lambda x: 1.0}, r"returned 1.0, not a .*differentiable\("),
        ({"function": np.linalg.norm}, "wrap NumPy code in differentiable"),
        ({"x": torch.arange(3)}, "int64.*floating-point"),
        ({"x": (torch.ones(2), torch.ones(2))}, "one is checked at a time"),
        ({"x": [1, np.nan]}, r"x\[1\] is nan"),
        ({"bounds": (2, 3)}, r"x\[0\] is 1.0, but .* from 2.0 to 3.0"),
        ({"bounds": (1, 1)}, "nothing to check"),
        ({"rtol": 0}, "rtol= is 0"),
        ({"rtol": None}, "rtol= is None"),
        ({"x": None}, "x is None, not a tensor"),
        ({"x": np.ones(2) * 1j}, "complex128 .* real numbers"),
        ({"function": lambda x: x[: 1 + (x[0] == 1)]}, "2 numbers at x, but 1 near it"),
    ],
)
def test_slips_are_explained(arguments, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        check_gradient(**{"function": torch.sum, "x": torch.ones(2), **arguments})


def test_no_false_alarm_in_200_right_gradients_and_98_percent_of_200_wrong_ones_caught():
    assert [case.label for case in right_cases() if not case.check()] == []
    assert sum(not case.check() for case in wrong_cases()) >= 196
