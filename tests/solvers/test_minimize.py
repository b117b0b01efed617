"""`minimize` with real IPOPT, against closed forms and finite differences of re-solves."""

import gc
import pickle
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from test_check_gradient import by_hand
from test_differentiable import gradient_of, leaf
from torch import nn
from torch.autograd import gradcheck
from torch.autograd.function import once_differentiable
from torch.autograd.functional import jacobian
from torch.testing import assert_close

from stoker.solvers import SolveError, differentiable, minimize

pytestmark = pytest.mark.ipopt


def distance(x, p):
    return ((x - p) ** 2).sum()


def nearest(p, **limits):
    return minimize(distance, torch.zeros(p.shape), p, **limits)


def close(actual, expected, atol=1e-7):
    assert_close(actual, torch.as_tensor(expected, dtype=actual.dtype), rtol=1e-7, atol=atol)


def randoms(*shape, seed=0):
    return torch.tensor(np.random.default_rng(seed).normal(size=shape), requires_grad=True)


def hs71(p, **options):
    """Problem 71 of Hock and Schittkowski, which has p = (1, 25, 40)."""
    return minimize(
        lambda x, p: p[0] * x[0] * x[3] * x[:3].sum() + x[2],
        [1, 5, 5, 1],
        p,
        constraints=lambda x, p: [x.prod() - p[1], x @ x - p[2]],
        bounds=(1, 5),
        constraint_bounds=([0, 0], [None, 0]),
        options=options,
    )


@pytest.mark.parametrize("hessian", ["exact", "limited-memory"])
def test_hock_schittkowski_71_is_solved_quietly(hessian, capfd):
    result = hs71(leaf(1, 25, 40), hessian_approximation=hessian)
    close(result.x, [1, 4.7429996, 3.8211500, 1.3794083])
    close(result.value, 17.014017)
    assert result.status == 0
    assert capfd.readouterr() == ("", "")


def test_x_and_value_have_the_derivatives_of_re_solves():
    def both(p):
        result = hs71(p)
        return result.x, result.value

    assert gradcheck(both, (leaf(1, 25, 40),), eps=1e-4, atol=1e-6, rtol=1e-5)


def test_an_equality_constrained_quadratic_has_the_derivatives_of_its_closed_form():
    def closed_form(root, linear, rows, targets):
        system = torch.cat(
            [
                torch.cat([root @ root.T + torch.eye(5), rows.T], 1),
                torch.cat([rows, torch.zeros(2, 2)], 1),
            ]
        )
        return torch.linalg.solve(system, torch.cat([-linear, targets]))[:5]

    def solved(*params):
        return minimize(
            lambda x, root, linear, *_: ((x @ root) ** 2).sum() / 2 + x @ x / 2 + linear @ x,
            torch.zeros(5),
            *params,
            constraints=lambda x, _, __, rows, targets: rows @ x - targets,
            constraint_bounds=(0, 0),
        ).x

    params = randoms(5, 5), randoms(5, seed=1), randoms(2, 5, seed=2), randoms(2, seed=3)
    assert_close(solved(*params), closed_form(*params))
    assert_close(jacobian(solved, params), jacobian(closed_form, params))


def test_the_largest_entropy_is_a_softmax_though_the_start_is_where_it_is_undefined():
    def solved(p):
        return minimize(
            lambda x, p: (x * x.log() - p * x).sum(),
            torch.zeros(2, 3),
            p,
            constraints=lambda x, p: x.sum(1),
            bounds=(0, None),
            constraint_bounds=(1, 1),
        )

    p = randoms(2, 3)
    close(jacobian(lambda p: solved(p).x, p), jacobian(lambda p: p.softmax(1), p))
    close(gradient_of(lambda p: solved(p).value, p), -p.softmax(1))


@pytest.mark.parametrize("size", [1e-12, 1e-6, 1, 1e6, 1e10])
@pytest.mark.parametrize("unit", [1e-3, 1, 1e4])
def test_active_limits_are_told_from_loose_ones_at_any_scale(size, unit):
    def solved(p):
        return minimize(
            lambda x, p: size * distance(x / unit, p),
            torch.zeros(6),
            p,
            constraints=lambda x, p: x[4:] * 100 / unit,
            bounds=(0, [unit] * 4 + [None] * 2),
            constraint_bounds=(None, 100),
        )

    p = leaf(-0.01, 0.01, 0.99, 1.01, 0.99, 1.01)
    close(solved(p).x / unit, p.clamp(0, 1), atol=1e-5 if unit >= 1 else 2e-3)
    close(gradient_of(lambda p: solved(p).x.sum() / unit, p), [0, 1, 1, 0, 1, 0])


def test_a_solution_as_exact_as_rounding_allows_is_acceptable():
    def objective(x):
        return distance(x, 1e7 / 3) + 1e-3 * (x.sum() - 1) ** 2

    result = minimize(objective, [3316750.0] * 5)
    close(result.x, [(1e7 / 3 + 1e-3) / 1.005] * 5)
    assert result.status == 1


def test_a_linear_program_moves_with_its_vertex():
    def solved(p):
        return minimize(
            lambda x, p: -x[0] - x[1],
            [0, 0],
            p,
            constraints=lambda x, p: torch.stack([2 * x[0] + x[1], x[0] + 2 * x[1], x[0]]) - p,
            constraint_bounds=(None, 0),
        )

    p = leaf(3, 3, 5)
    close(jacobian(lambda p: solved(p).x, p), [[2 / 3, -1 / 3, 0], [-1 / 3, 2 / 3, 0]])
    close(gradient_of(lambda p: solved(p).value, p), [-1 / 3, -1 / 3, 0])


@pytest.mark.parametrize("limits", [(0, 0), (None, 0), ([None, 0], [0, None])])
def test_duplicate_constraints_give_the_right_derivative(limits):
    def solved(p):
        return minimize(
            lambda x, p: distance(x, p[:2]),
            [0, 0],
            p,
            constraints=lambda x, p: [x.sum() - p[2], 3 * (x.sum() - p[2])],
            constraint_bounds=limits,
        )

    p = leaf(2, 3, 1)
    close(jacobian(lambda p: solved(p).x, p), [[0.5, -0.5, 0.5], [-0.5, 0.5, 0.5]])
    close(gradient_of(lambda p: solved(p).value, p), [4, 4, -4], atol=1e-5)


@pytest.mark.parametrize("part", ["x", "value"])
def test_limits_that_coincide_only_by_chance_are_warned_about(part):
    p = leaf(1)
    result = minimize(
        lambda x, p: distance(x, 2),
        [0, 0],
        p,
        constraints=lambda x, p: x[0] - p,
        bounds=(None, [1, None]),
        constraint_bounds=(None, 0),
    )
    with pytest.warns(UserWarning, match="no derivative here, because constraint 0 coincides"):
        getattr(result, part).sum().backward()


@pytest.mark.parametrize(
    ("limits", "name"),
    [
        ({"bounds": (0, 1)}, "the bound on entry 1 of x"),
        ({"constraints": lambda x, p: 50 * x, "constraint_bounds": (0, 50)}, "constraint 1"),
    ],
)
def test_a_weakly_active_limit_is_warned_about_but_the_value_has_a_derivative(limits, name):
    p = leaf(0.5, 1, 2)
    close(gradient_of(lambda p: nearest(p, **limits).value, p), [0, 0, 2], atol=1e-4)
    with pytest.warns(UserWarning, match=f"no derivative here, because {name} is weakly active"):
        nearest(p, **limits).x.sum().backward()
    assert p.grad.round(decimals=6).tolist() in ([1, 0, 0], [1, 1, 0])


def test_equal_bounds_fix_an_entry():
    def solved(p):
        objective = lambda x, p: distance(x, p) + x[0] * x[1]  # noqa: E731
        return minimize(objective, [0, 0], p, bounds=([2, None], [2, None]))

    p = leaf(5, 3)
    close(solved(p).x, [2, 2])
    close(jacobian(lambda p: solved(p).x, p), [[0, 0], [0, 1]])
    close(gradient_of(lambda p: solved(p).value, p), [6, 2])
    close(gradient_of(lambda p: nearest(p, bounds=(1, 1)).x.sum(), p), [0, 0])


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        (lambda x, p: (x.sum() - p.sum()) ** 2, "other points near it are as good"),
        (lambda x, p: (x[0] - p[0]) ** 2 + x[1].cos(), "saddle point"),
    ],
)
def test_a_solution_that_is_no_strict_minimum_is_warned_about(objective, message):
    result = minimize(objective, [0, 0], leaf(1))
    with pytest.warns(UserWarning, match=message):
        result.x.sum().backward()


def test_a_network_gets_its_gradient_as_a_param_or_captured_by_the_objective():
    torch.manual_seed(0)
    network, features = nn.Linear(3, 4).double(), randoms(3)
    expected = torch.autograd.grad(network(features).relu().sum(), network.weight)
    for result in (
        nearest(network(features), bounds=(0, None)),
        minimize(lambda x: distance(x, network(features)), torch.zeros(4), bounds=(0, None)),
        minimize(
            lambda x, d: distance(x, d["p"]), [0] * 4, {"p": network(features)}, bounds=(0, None)
        ),
    ):
        assert network.weight.grad is None
        assert_close(torch.autograd.grad(result.x.sum(), network.weight), expected)


def test_x_and_value_in_one_loss():
    p = leaf(0.5, 3)
    result = nearest(p, bounds=(0, 1))
    (result.x.sum() + result.value).backward()
    close(p.grad, [1, 4])


def test_the_backward_pass_calls_no_function():
    calls, p = [], randoms(500, 4)
    result = minimize(lambda x, p: calls.append("objective") or distance(x, p), torch.zeros(4), p)
    calls.clear()
    result.x.sum().backward()
    assert calls == []
    close(p.grad, torch.full((500, 4), 1 / 500, dtype=torch.float64))


def soft(x, p):
    return np.exp(x).sum() - p @ x, (np.exp(x) - p, -x)


def soft_hessian(x, p):
    return [[np.diag(np.exp(x)), -np.eye(len(x))], [-np.eye(len(x)), np.zeros((len(x),) * 2)]]


def test_a_numpy_solver_with_a_hessian_is_differentiated():
    p = leaf(2, 3)
    result = minimize(differentiable(soft, hessian=soft_hessian), [0, 0], p)
    result.x.sum().backward()
    close(result.x, p.log())
    close(p.grad, 1 / p)


def exp_by_hand(backward):
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.exp()

    function = by_hand(forward, backward)
    return lambda x, p: function.apply(x).sum() - p @ x


def in_torch(ctx, upstream):
    return upstream * ctx.saved_tensors[0].exp()


def in_numpy(ctx, upstream):
    return upstream * torch.from_numpy(np.exp(ctx.saved_tensors[0].detach().numpy()))


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        (differentiable(soft), "hessian="),
        (exp_by_hand(in_numpy), "backward of ByHand cannot itself be differentiated"),
        (exp_by_hand(once_differentiable(in_torch)), "ByHand|once_differentiable"),
    ],
)
def test_without_a_hessian_the_value_is_differentiated_and_x_is_refused(objective, message):
    p = leaf(2, 3)
    result = minimize(objective, [0, 0], p)
    close(result.x, p.log())
    with pytest.raises(RuntimeError, match=f"but not its x.*({message})"):
        result.x.sum().backward()
    close(gradient_of(lambda p: minimize(objective, [0, 0], p).value, p), -p.log())


def test_a_hand_written_function_with_a_true_second_derivative_is_used():
    p = leaf(2, 3)
    close(gradient_of(lambda p: minimize(exp_by_hand(in_torch), [0, 0], p).x.sum(), p), 1 / p)


def test_numpy_constraints_with_a_vjp():
    squares = differentiable(lambda x: x**2, vjp=lambda x, upstream: 2 * x * upstream)
    result = nearest(leaf(3, 0.5), constraints=lambda x, p: squares(x), constraint_bounds=(None, 1))
    close(result.x, [1, 0.5])


def test_a_second_derivative_of_the_result_is_an_error():
    for part in ("x", "value"):
        p = leaf(0.5, 3)
        output = getattr(nearest(p, bounds=(0, 1)), part).sum()
        (first,) = torch.autograd.grad(output, p, create_graph=True)
        with pytest.raises(RuntimeError, match="it has only a first"):
            (first.sum() + p.sum()).backward()


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # The compiler's own, at a graph break
def test_torch_func_is_refused_and_compile_steps_round_it():
    with pytest.raises(RuntimeError, match="does not work under torch.func"):
        torch.func.grad(lambda p: nearest(p).value)(torch.ones(2))
    compiled = torch.compile(lambda p: nearest(2 * p).x.sum(), backend="eager")
    close(gradient_of(compiled, leaf(1, 2)), [2, 2])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_works_where_gradients_are_off(mode):
    with mode():
        result = nearest(2 * leaf(0.25, 3), bounds=(0, 1))
    close(result.x, [0.5, 1])
    assert not result.x.requires_grad


def test_float32_in_gives_float32_out_and_the_solve_is_in_float64():
    seen, p = set(), leaf([1, 2], dtype=torch.float32)
    x0 = torch.zeros(1, 2)
    result = minimize(lambda x, p: seen.update({x.dtype, p.dtype}) or distance(x, p), x0, p)
    result.x.sum().backward()
    assert (seen, result.value.dtype, x0.any()) == ({torch.float64}, torch.float32, False)
    assert_close((result.x, p.grad), (p, torch.ones(1, 2)))


class OnMps(torch.Tensor):
    """Stands for a tensor on Apple's GPU, under `FakeMps`."""

    device = torch.device("mps")


class FakeMps(torch.overrides.TorchFunctionMode):
    """Moves tensors to and from `OnMps`, and refuses float64 there, as MPS does."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        given = [*args, *(kwargs or {}).values()]
        targets = {each.type for each in given if isinstance(each, torch.device)}

        def real(each):
            return torch.device("cpu") if isinstance(each, torch.device) else each

        result = function(*map(real, args), **{k: real(v) for k, v in (kwargs or {}).items()})
        if isinstance(result, torch.Tensor):
            if result.dtype is torch.float64 and ("mps" in targets or isinstance(result, OnMps)):
                raise TypeError("MPS has no float64")
            if targets:
                return result.as_subclass(OnMps if "mps" in targets else torch.Tensor)
        return result


def test_tensors_on_a_device_without_float64_are_solved_on_the_cpu_and_come_back():
    p = leaf([0.5, 3], [2, 0.25], dtype=torch.float32)
    with FakeMps():
        on_mps = p.to(torch.device("mps"))
        with pytest.raises(TypeError, match="MPS has no float64"):
            on_mps.double()
        arguments = distance, torch.zeros(2, 2, device=on_mps.device), on_mps
        result = minimize(*arguments, bounds=(0, 1), batched=True)
        result = minimize(*arguments, bounds=(0, 1), batched=True, start=result)
    parts = result.x, result.value, result.status, result.multipliers.upper
    assert [type(each) for each in parts] == [OnMps] * 4
    result.x.as_subclass(torch.Tensor).sum().backward()
    assert result.x.tolist() == [[0.5, 1], [1, 0.25]]
    close(p.grad, [[1, 0], [0, 1]])


def test_a_result_that_is_dropped_frees_its_graph_at_once():
    class Token: ...

    token = Token()
    gc.disable()
    try:
        result = minimize(lambda x, p, _: distance(x, p), [0, 0], leaf(1, 2), token)
        result.x.sum().backward()
        alive = weakref.ref(token)
        del result, token
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("solve", "status", "words"),
    [
        (
            lambda: nearest(leaf(1), constraints=distance, constraint_bounds=(None, -1)),
            2,
            "infeasible",
        ),
        (lambda: minimize(lambda x: -x.sum(), [0]), 4, "unbounded"),
        (lambda: hs71(leaf(1, 25, 40), max_iter=2), -1, "maximum number of iterations"),
        (lambda: minimize(lambda x: x.log().sum(), [-1]), -13, "NaN or infinite"),
    ],
)
def test_a_failure_is_an_error_with_the_status_in_words(solve, status, words):
    with pytest.raises(SolveError, match=f"status {status}, because .*{words}") as caught:
        solve()
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.status, error.x.isfinite().all()) == (status, True)


@pytest.mark.parametrize("kind", [ZeroDivisionError, KeyboardInterrupt])
def test_an_exception_in_the_middle_of_a_solve_comes_through(kind):
    calls = []

    def objective(x):
        calls.append(1)
        if len(calls) > 6:
            raise kind
        return (x - 5).cosh().sum()

    with pytest.raises(kind):
        minimize(objective, [0])


def test_options_reach_ipopt_in_any_numeric_type(capfd):
    loose = hs71(leaf(1, 25, 40), tol=np.float32(1e-2), max_iter=1e3, max_cpu_time=100, sb=True)
    assert loose.iterations < hs71(leaf(1, 25, 40)).iterations
    assert capfd.readouterr() == ("", "")
    hs71(leaf(1, 25, 40), print_level=5)
    assert "Optimal Solution Found" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"objective": lambda x: x**2}, r"shape \(2,\), not one number"),
        ({"objective": lambda x: 1.0}, "not a floating-point tensor"),
        (
            {"objective": lambda x: torch.tensor(x.sum().item())},
            "no gradient leads from the objective",
        ),
        ({"objective": lambda x: np.sum(np.exp(x))}, "wrap NumPy code in differentiable"),
        ({"objective": lambda x: x @ torch.ones(2)}, r"works in float64: call \.double\(\)"),
        ({"objective": distance}, r"calls as objective\(x, \*params\)"),
        ({"objective": object()}, r"differentiable\(problem\)"),
        ({"x0": [0, np.nan]}, "x0 holds NaN or inf, but .* finite numbers"),
        ({"start": {"x": torch.zeros(2) / 0}}, "start= holds NaN"),
        ({"x0": torch.ones(2) * 1j}, "x0 is a torch.complex64 .* real numbers"),
        ({"x0": [leaf(1), leaf(1, 2)]}, "Join several tensors"),
        ({"bounds": (0, "one")}, "upper side of bounds= is 'one', not"),
        ({"options": [("tol", 1)]}, "options= is .* not a dict"),
        ({"options": {"max_iter": "5"}}, "max_iter= is '5', .* whole number"),
        ({"bounds": (1, 0)}, r"The order is \(lower, upper\)"),
        ({"bounds": (0, [1, 1, 1])}, r"upper side of bounds= has shape \(3,\)"),
        ({"bounds": [(0, 1), (0, 2)]}, "SciPy's pair for each entry"),
        ({"bounds": ((0, None), (0, None))}, "SciPy's pair for each entry"),
        ({"bounds": ((0, 5), (0, 10))}, "SciPy's pair for each entry"),
        ({"bounds": ((None, 5), (1, None))}, "write the two as lists"),
        ({"bounds": 1}, "not a pair"),
        ({"bounds": (0, leaf(1))}, "move it into a constraint"),
        ({"constraints": torch.sum}, "go together"),
        ({"constraints": [{"type": "eq"}]}, "not a function"),
        ({"constraints": lambda x: x > 0, "constraint_bounds": (0, 0)}, "Return the quantities"),
        ({"options": {"maxiter": 5}}, "refuses the option 'maxiter'"),
    ],
)
def test_slips_are_explained(arguments, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        minimize(**{"objective": lambda x: x @ x, "x0": [1, 1], **arguments})


@pytest.mark.parametrize("bounds", [((0, 0), (1, 2)), ((0, 1), (1, 2)), ([0, 0.5], [1, 2])])
def test_bounds_that_have_one_reading_are_taken(bounds):
    assert_close(nearest(torch.tensor([5.0, 5.0]), bounds=bounds).x, torch.tensor([1.0, 2.0]))


def test_a_transform_is_refused():
    with pytest.raises(NotImplementedError, match="does not work under torch.func"):
        torch.func.grad(lambda p: minimize(distance, [0, 0], p).value)(torch.ones(2))


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # The compiler's own, at a graph break
def test_compiled_code_breaks_its_graph_at_minimize():
    p = leaf(1, 2)
    solve = torch.compile(lambda p: minimize(distance, [0, 0], p).x.sum(), backend="eager")
    assert_close(torch.autograd.grad(solve(p), p)[0], torch.ones_like(p))
    torch.compiler.reset()


def test_a_param_that_is_changed_in_place_is_refused():
    def drifting(x, p):
        p -= 1e-3
        return distance(x, p)

    with pytest.raises(ValueError, match=r"\(drifting\) changes a param in place"):
        minimize(drifting, torch.zeros(2), leaf(1, 2), options={"max_iter": 3})


def test_only_minimize_needs_cyipopt_and_scipy():
    script = """
import sys
sys.modules["cyipopt"] = sys.modules["scipy"] = None
import torch
from stoker.solvers import check_gradient, differentiable, minimize
assert "torch._dynamo" not in sys.modules
f = differentiable(lambda x: (x @ x, 2 * x))
assert check_gradient(f, torch.ones(3))
minimize(f, torch.ones(3))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "ImportError: minimize needs the package cyipopt" in result.stderr
    assert "pip install cyipopt" in result.stderr
