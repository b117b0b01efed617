"""`differentiable`, against closed forms and torch's own derivatives."""

import copy
import pickle
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

from stoker.solvers import differentiable

A = np.array([[1.0, 2.0], [3.0, 4.0]])


def leaf(*values, dtype=torch.float64):
    return torch.tensor(values, dtype=dtype, requires_grad=True)


def gradient_of(function, x, *args, **kwargs):
    return torch.autograd.grad(function(x, *args, **kwargs), x)[0]


def cubes(x):
    return (x**3).sum()


def cubes_gradient(x):
    return 3 * x**2


def rosenbrock_problem(size):
    import cyipopt

    methods = SimpleNamespace(objective=scipy.optimize.rosen, gradient=scipy.optimize.rosen_der)
    return cyipopt.Problem(n=size, m=0, problem_obj=methods)


class Private:
    def __objective(self, x):
        return cubes(x)

    def __gradient(self, x):
        return cubes_gradient(x)


class Heir(Private):
    pass


class _Underscored:
    def __objective(self, x):
        return cubes(x)

    def _gradient(self, x):
        return cubes_gradient(x)


class Forgetful:
    """Every derivative is that of the latest objective call, as in many finite-element codes."""

    def __init__(self):
        self.calls = []

    def objective(self, x):
        self.calls.append("value")
        self.x = x
        return cubes(x)

    def gradient(self, x):
        self.calls.append("gradient")
        return cubes_gradient(self.x)

    def hessian(self, x):
        return np.diag(6 * self.x)

    def each(self, x):
        self.objective(x)
        return x**3

    def vjp(self, x, upstream):
        return upstream * self.gradient(x)


@differentiable
def decorated(x):
    """The sum of cubes."""
    return cubes(x), cubes_gradient(x)


@pytest.mark.ipopt
def test_a_cyipopt_problem_passes_gradcheck():
    nlp = rosenbrock_problem(100)
    assert not hasattr(nlp, "objective")
    x = torch.full((100,), 0.6, dtype=torch.float64, requires_grad=True)
    assert gradcheck(differentiable(nlp), (x,), eps=1e-6, atol=1e-4)


@pytest.mark.ipopt
def test_a_cyipopt_problem_gets_a_vector_of_its_own_length():
    f = differentiable(rosenbrock_problem(6))
    x = torch.linspace(0, 1, 6, dtype=torch.float64).reshape(2, 3).requires_grad_()
    expected = scipy.optimize.rosen_der(np.linspace(0, 1, 6)).reshape(2, 3)
    assert_close(gradient_of(f, x), torch.tensor(expected))
    with pytest.raises(ValueError, match=r"6 variables, but the tensor has shape \(4, 6\)"):
        f(torch.ones(4, 6))


@pytest.mark.parametrize(
    "given",
    [
        (cubes, cubes_gradient),
        (lambda x: (cubes(x), cubes_gradient(x)),),
        (lambda x: [cubes(x), list(cubes_gradient(x))], True),
        (lambda x: np.array([[cubes(x)]]), lambda x: cubes_gradient(x)[:, None]),
        (Mock(side_effect=cubes), Mock(side_effect=cubes_gradient)),
        (Forgetful(),),
        (Private(),),
        (Heir(),),
        (_Underscored(),),
        (SimpleNamespace(__objective=cubes, __gradient=cubes_gradient),),
        (SimpleNamespace(_objective=cubes), cubes_gradient),
    ],
)
def test_every_way_to_give_a_solver(given):
    x = leaf(1, 2)
    value = differentiable(*given)(x)
    (2 * value).backward()
    assert (value.shape, value.item(), x.grad.tolist()) == ((), 9, [6, 24])


def test_a_missing_method_lists_the_near_names_and_explains_mangling():
    class Beam:
        def __objective_value(self, x): ...

    with pytest.raises(TypeError, match=r"names are _Beam__objective_value\..*Python rewrites"):
        differentiable(Beam())
    with pytest.raises(TypeError, match=r"no method 'gradient'.*nearest names are grad\."):
        differentiable(SimpleNamespace(objective=cubes, grad=cubes_gradient))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x.T, lambda x: x[:, ::2], lambda x: x[0].expand(4, 3)]
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_solver_gets_contiguous_float64_and_the_result_is_like_the_input(dtype, view, device):
    seen = []
    f = differentiable(lambda x: seen.append(x) or cubes(x), cubes_gradient)
    x = torch.tensor([[1, 2, 3], [0, 1, 2]], dtype=dtype, device=device, requires_grad=True)
    assert_close(f(view(x)), cubes(view(x)))
    assert_close(gradient_of(lambda x: f(view(x)), x), gradient_of(lambda x: cubes(view(x)), x))
    assert (seen[0].dtype, seen[0].flags.c_contiguous) == (np.float64, True)


def test_no_precision_is_lost():
    f = differentiable(lambda x: 1 + 2.0**-50, lambda x: np.full(1, 1 + 2.0**-50))
    assert f(leaf(0)).item() == gradient_of(f, leaf(0)).item() == 1 + 2.0**-50
    steep = differentiable(lambda x: 0.0, lambda x: np.full(1, 2.0**20))
    assert gradient_of(lambda x: steep(x) / 1024, leaf(0, dtype=torch.float16)).item() == 1024


def test_a_solver_may_change_its_argument_reuse_its_buffers_and_return_negative_strides():
    value, buffer = np.zeros(()), np.zeros(2)

    def objective(x):
        value[()] = cubes(x)
        x[:] = np.nan
        return value

    def gradient(x):
        x **= 2
        buffer[:] = 3 * x[::-1]
        return buffer[::-1]

    f, a, b = differentiable(objective, gradient), leaf(1, 2), leaf(3, 4)
    first, second = f(a), f(b)
    (first + second).backward()
    assert (first.item(), second.item(), a.tolist()) == (9, 91, [1, 2])
    assert (a.grad.tolist(), b.grad.tolist()) == ([3, 12], [27, 48])


def test_each_derivative_is_taken_at_its_own_point():
    solver, a, b = Forgetful(), leaf(1, 2), leaf(3, 4)
    f = differentiable(solver, hessian=solver.hessian)
    first = torch.autograd.grad(f(a) + f(b), (a, b), create_graph=True)
    assert [each.tolist() for each in first] == [[3, 12], [27, 48]]
    second = torch.autograd.grad(first[0].sum() + first[1].sum(), (a, b))
    assert [each.tolist() for each in second] == [[6, 12], [18, 24]]


def test_a_vjp_is_taken_at_its_own_point_when_two_functions_share_the_solver():
    solver, a, b = Forgetful(), leaf(1, 2), leaf(3, 4)
    each, total = differentiable(solver.each, vjp=solver.vjp), differentiable(solver)
    (each(a).sum() + total(b)).backward()
    assert (a.grad.tolist(), b.grad.tolist()) == ([3, 12], [27, 48])


@pytest.mark.parametrize("wrap", [partial, lambda method: lambda x: method(x)])
def test_a_vjp_is_taken_at_its_own_point_when_wrappers_share_the_solver(wrap):
    solver, a, b = Forgetful(), leaf(1, 2), leaf(3, 4)
    f, g = (differentiable(wrap(solver.each), vjp=solver.vjp) for _ in range(2))
    (f(a) + g(b)).sum().backward()
    assert (a.grad.tolist(), b.grad.tolist()) == ([3, 12], [27, 48])


@pytest.mark.parametrize("by_keyword", [False, True])
def test_an_array_argument_may_be_refilled_before_the_backward_pass(by_keyword):
    x, load, total = leaf(1), np.zeros(1), 0
    for value in (1, 2):
        load[:] = value
        if by_keyword:
            f = differentiable(lambda x, load: load * x, vjp=lambda x, up, load: load * up)
            total = total + f(x, load=load)
        else:
            f = differentiable(lambda x, load: load * x, vjp=lambda x, load, up: load * up)
            total = total + f(x, load)
    total.backward()
    assert x.grad.tolist() == [3]


def test_a_keyword_does_not_take_the_place_of_upstream():
    def vjp(x, upstream, power=1):
        return power * x ** (power - 1) * upstream

    f, x = differentiable(lambda x, power=1: x**power, vjp=vjp), leaf(2)
    assert gradient_of(lambda x: 5 * f(x=x, power=3), x).tolist() == [60]


@pytest.mark.parametrize("make", [differentiable, lambda s: differentiable(s.each, vjp=s.vjp)])
def test_one_value_and_one_gradient_per_use_and_no_gradient_where_none_is_needed(make):
    solver = Forgetful()
    f = make(solver)
    f(leaf(1, 2)).sum().backward()
    assert solver.calls == ["value", "gradient"]
    solver.calls.clear()
    with torch.no_grad():
        f(leaf(1, 2))
    with torch.inference_mode():
        f(torch.ones(2))
    f(torch.ones(2))
    assert solver.calls == ["value"] * 3


@pytest.mark.parametrize(
    "derivative",
    [
        {"jacobian": lambda x: A},
        {"jacobian": lambda x: scipy.sparse.csr_array(A)},
        {"vjp": lambda x, upstream: upstream @ A},
    ],
)
def test_an_array_valued_function_uses_the_transposed_jacobian(derivative):
    f, x = differentiable(lambda x: A @ x, **derivative), leaf(5, 6)
    f(x).backward(torch.tensor([1.0, 0.0]))
    assert x.grad.tolist() == [1, 2]
    assert gradcheck(f, (x,), check_forward_ad=True)


def product(matrix, power, vector, rows, *, factor=1.0):
    return factor * (matrix[rows] @ vector**power).sum()


def product_gradient(matrix, power, vector, rows, *, factor=1.0):
    by_matrix = np.zeros_like(matrix)
    by_matrix[rows] = vector**power
    return factor * by_matrix, factor * power * vector ** (power - 1) * matrix[rows].sum(0)


def test_several_arrays_and_arguments_that_pass_through():
    f = differentiable(product, product_gradient)
    matrix, vector = leaf([1, 2, 3], [4, 5, 6], [7, 8, 9]), leaf(1, 2, 3)
    rows = torch.tensor([0, 2])
    assert_close(f(matrix, 2, vector, rows, factor=3), product(matrix, 2, vector, rows, factor=3))
    assert gradcheck(lambda m, v: f(m, 2, v, rows, factor=3), (matrix, vector))
    assert gradcheck(lambda m, v: f(vector=v, rows=rows, power=3, matrix=m), (matrix, vector))
    assert f(matrix.float(), 2, vector, [0]).dtype == torch.float64


def test_a_tensor_that_gets_no_gradient_is_a_constant_or_an_error():
    for gradient in (lambda x, load: load, lambda x, load: (load, None)):
        f = differentiable(lambda x, load: x @ load, gradient)
        assert gradient_of(f, leaf(1, 2), torch.tensor([3.0, 4.0])).tolist() == [3, 4]
        with pytest.raises(ValueError, match="argument 1 .* needs a gradient, but the gradient"):
            f(leaf(1, 2), leaf(3, 4)).backward()
    f = differentiable(product, product_gradient)
    with pytest.raises(ValueError, match="given as factor= needs a gradient"):
        f(leaf([1.0]), 1, leaf(1), [0], factor=leaf(2)[0]).backward()
    with pytest.raises(TypeError, match="argument 1 is a dict that holds a tensor"):
        f(leaf(1), {"loads": [leaf(2)]})


def test_more_derivatives_than_tensors_are_refused():
    f = differentiable(lambda x, y: x @ y, lambda x, y: (y, x, x))
    with pytest.raises(ValueError, match="returned 3 arrays for 2 floating-point tensors"):
        f(leaf(1, 2), leaf(3, 4))


def test_a_second_derivative_without_a_hessian_is_an_error_not_zeros():
    solver = Forgetful()
    for f in (
        differentiable(solver),
        differentiable(solver.each, vjp=solver.vjp),
        differentiable(solver.each, jacobian=lambda x: np.diag(cubes_gradient(x))),
    ):
        x = leaf(1, 2)
        (first,) = torch.autograd.grad(f(x).sum(), x, create_graph=True)
        assert first.tolist() == [3, 12]
        with pytest.raises(RuntimeError, match="second derivative of the objective.*hessian="):
            (first.sum() + x.sum()).backward()


@pytest.mark.parametrize("join", [lambda blocks: blocks, np.block])
def test_second_derivatives_in_several_arguments(join):
    def hessian(x, y):
        mixed = np.outer(2 * x, 3 * y**2)
        return join([[2 * cubes(y) * np.eye(2), mixed], [mixed.T, np.diag(6 * y * (x @ x))]])

    f = differentiable(
        lambda x, y: x @ x * cubes(y),
        lambda x, y: (2 * x * cubes(y), x @ x * cubes_gradient(y)),
        hessian=hessian,
    )
    assert gradgradcheck(f, (leaf(1, 2), leaf(3, 4, 5)), check_fwd_over_rev=True)


@pytest.mark.parametrize(
    ("hessian", "message"),
    [
        (lambda x, y: np.ones(3), r"the hessian .* shape \(3,\).*\(4, 4\)"),
        (lambda x, y: np.tril(np.ones((4, 4))), "one triangle"),
        (lambda x, y: np.eye(2), "leaves out argument 1"),
        (lambda x, y: (np.eye(2), np.eye(2)), "do not make a square"),
    ],
)
def test_a_hessian_that_is_not_whole_is_refused(hessian, message):
    f = differentiable(lambda x, y: x @ y, lambda x, y: (y, x), hessian=hessian)
    with pytest.raises((ValueError, RuntimeError), match=message):
        torch.autograd.functional.hessian(f, (leaf(1, 2), leaf(3, 4)))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ((cubes, lambda x: np.ones(5)), r"gradient \(<lambda>\) returned shape \(5,\).*\(2, 3\)"),
        ((cubes, lambda x: x.T), "Transpose it"),
        ((cubes, lambda x: 1.0), r"gradient .* shape \(\)"),
        ((cubes, lambda x: None), "gradient .* returned None.*return statement"),
        ((cubes, lambda x: x * 1j), "gradient .* complex128"),
        ((cubes_gradient, cubes), r"objective \(cubes_gradient\) .* \(2, 3\).*jacobian= or vjp="),
        ((cubes,), r"objective \(cubes\) .* not a pair"),
        ((lambda x: (1.0, x), cubes_gradient), "pass the function alone"),
        ((lambda x: (1.0, np.ones(5)),), r"as its gradient, returned shape \(5,\)"),
    ],
)
def test_a_wrong_result_names_the_callable(given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        differentiable(*given)(torch.ones(2, 3, requires_grad=True))


@pytest.mark.parametrize("role", ["objective", "gradient", "jacobian", "vjp", "hessian"])
def test_a_solvers_exception_keeps_its_type_and_names_the_callable(role):
    def singular(*args):
        return np.linalg.inv(np.zeros((2, 2)))

    first = {} if role in ("jacobian", "vjp") else {"gradient": cubes_gradient}
    f = differentiable(**{"objective": cubes, **first, role: singular})
    with pytest.raises(np.linalg.LinAlgError, match=rf"Raised by the {role} \(singular\)"):
        torch.autograd.functional.hessian(f, leaf(1, 2))


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (lambda: differentiable(Private), r"Pass an instance: differentiable\(Private"),
        (lambda: differentiable(cubes(A), cubes_gradient), "not a function or a problem object"),
        (lambda: differentiable(cubes, cubes_gradient(A)), "gradient= is a float64 ndarray"),
        (lambda: differentiable(cubes, cubes, vjp=cubes), "gradient= and vjp= are both given"),
        (lambda: differentiable(cubes, vjp=cubes, hessian=cubes), "hessian= goes with gradient="),
        (lambda: decorated(A), "at least one floating-point tensor.*ndarray"),
        (lambda: decorated(torch.arange(3)), "at least one floating-point tensor.*int64"),
        (lambda: decorated(torch.ones(2) * 1j), "view_as_real"),
    ],
)
def test_slips_are_explained(slip, message):
    with pytest.raises(TypeError, match=message):
        slip()


@pytest.mark.parametrize(
    "f", [differentiable(cubes, cubes_gradient), differentiable(Heir()), decorated]
)
def test_the_function_can_be_pickled_and_copied(f):
    for twin in (pickle.loads(pickle.dumps(f)), copy.deepcopy(f)):
        assert gradient_of(twin, leaf(1, 2)).tolist() == [3, 12]
