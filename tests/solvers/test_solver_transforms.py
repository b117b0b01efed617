"""A solver under torch.func and torch.compile, against the same function written in torch."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from test_differentiable import Forgetful, cubes, leaf
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close

from stoker.solvers import compiling, differentiable

X = torch.tensor([1.0, 2.0, -3.0], dtype=torch.float64)
BATCH = torch.stack([X, X + 1, 2 * X, X])
FIRST_ORDER = {
    "grad": lambda f: grad(lambda x: f(x).sum() * f(2 * x).sum())(X),
    "vmap": lambda f: vmap(f)(BATCH),
    "vmap along columns": lambda f: vmap(f, in_dims=1)(BATCH.T),
    "vmap of vmap": lambda f: vmap(vmap(f))(BATCH.reshape(2, 2, 3)),
    "jacrev": lambda f: jacrev(f)(X),
    "jacfwd": lambda f: jacfwd(f)(X),
    "jvp": lambda f: jvp(f, (X,), (X + 5,)),
    "jvp in float32": lambda f: jvp(f, (X.float(),), (X.float() + 5,)),
    "vmap of jacrev": lambda f: vmap(jacrev(f))(BATCH),
    "vmap of jacfwd": lambda f: vmap(jacfwd(f))(BATCH),
    "jacrev of vmap": lambda f: jacrev(vmap(f))(BATCH),
    "jacfwd of vmap": lambda f: jacfwd(vmap(f))(BATCH),
}
SECOND_ORDER = {
    "hessian": lambda f: hessian(f)(X),
    "reverse twice": lambda f: jacrev(jacrev(f))(X),
    "forward twice": lambda f: jacfwd(jacfwd(f))(X),
    "reverse of forward": lambda f: jacrev(jacfwd(f))(X),
    "vmap of hessian": lambda f: vmap(hessian(f))(BATCH),
    "vectorized": lambda f: torch.autograd.functional.hessian(f, X, vectorize=True),
}


def pair(kind):
    """A solver with state, and its twin in torch."""
    solver = Forgetful()
    if kind == "gradient":
        return differentiable(solver), cubes
    derivative = solver.vjp if kind == "vjp" else lambda x: np.diag(solver.gradient(x))
    return differentiable(solver.each, **{kind: derivative}), lambda x: x**3


@pytest.mark.parametrize("kind", ["gradient", "jacobian", "vjp"])
@pytest.mark.parametrize("transform", FIRST_ORDER)
def test_first_order_transforms(transform, kind):
    ours, torchs = pair(kind)
    assert_close(FIRST_ORDER[transform](ours), FIRST_ORDER[transform](torchs))


@pytest.mark.parametrize("transform", SECOND_ORDER)
def test_second_order_transforms_are_right_with_a_hessian_and_an_error_without(transform):
    solver, apply = Forgetful(), SECOND_ORDER[transform]
    assert_close(apply(differentiable(solver, hessian=solver.hessian)), apply(cubes))
    with pytest.raises(RuntimeError, match="hessian="):
        apply(differentiable(solver))


@pytest.mark.parametrize("outer", [jacrev, jacfwd])
def test_a_third_derivative_is_an_error(outer):
    solver = Forgetful()
    with pytest.raises(RuntimeError, match="third derivative"):
        outer(hessian(differentiable(solver, hessian=solver.hessian)))(X)


@pytest.mark.parametrize(
    ("use", "calls"),
    [
        (lambda f: vmap(f)(BATCH), ["value"] * 4),
        (lambda f: vmap(grad(f))(BATCH), ["value", "gradient"] * 4),
        (
            lambda f: vmap(f)(BATCH.clone().requires_grad_()).sum().backward(),
            ["value", "gradient"] * 4,
        ),
        (lambda f: jacfwd(f)(X), ["value", "gradient"]),
    ],
)
def test_transforms_call_the_solver_once_per_point(use, calls):
    solver = Forgetful()
    use(differentiable(solver))
    assert solver.calls == calls


def test_transforms_leave_constants_and_integer_tensors_alone():
    f = differentiable(
        lambda x, w, i: w * x[i] ** 2, lambda x, w, i: 2 * w * x * (np.arange(3) == i)
    )
    weight, indices = torch.tensor(2.0), torch.tensor([0, 2])
    expected = torch.tensor([[4.0, 0, 0], [0, 0, -12]], dtype=torch.float64)
    for derivative in (grad, jacfwd):
        assert_close(vmap(derivative(f), in_dims=(None, None, 0))(X, weight, indices), expected)


def test_transforms_refuse_an_empty_batch_and_a_tangent_for_a_constant():
    f = differentiable(lambda x, load: x @ load, lambda x, load: load)
    with pytest.raises(ValueError, match="empty batch"):
        vmap(f)(BATCH[:0], BATCH[:0])
    with pytest.raises(ValueError, match="argument 1 .* needs a gradient"):
        jvp(f, (X, X), (X, X))


@pytest.fixture
def compile_whole():
    yield lambda f, backend="aot_eager": torch.compile(f, fullgraph=True, backend=backend)
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("kind", "backend"),
    [
        pytest.param("gradient", "inductor", marks=pytest.mark.compiler),
        ("gradient", "eager"),
        ("jacobian", "aot_eager"),
        ("vjp", "aot_eager"),
    ],
)
def test_a_whole_graph_compiles(kind, backend, compile_whole):
    ours, torchs = pair(kind)

    def loss(f, x):
        return f(x.sin()).sum() * f(x).sum()

    compiled = compile_whole(lambda x: loss(ours, x), backend)
    for values in [(1, 2), (3, 4)] + [(1, 2, 3), (1, 2, 3, 4)] * (backend != "inductor"):
        x = leaf(*values, dtype=torch.float32)
        assert_close(compiled(x), loss(torchs, x))
        assert_close(torch.autograd.grad(compiled(x), x), torch.autograd.grad(loss(torchs, x), x))


def test_compiled_code_calls_the_solver_once_per_use(compile_whole):
    solver = Forgetful()
    f = compile_whole(differentiable(solver))
    f(leaf(1, 2)).backward()
    with torch.no_grad():
        f(leaf(1, 2))
    assert solver.calls == ["value", "gradient", "value"]


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # The compiler's own, at a graph break
@pytest.mark.parametrize("traces_objects", sorted({False, compiling.TRACES_OBJECTS}))
@pytest.mark.usefixtures("compile_whole")
def test_compiled_code_sees_each_change_of_the_other_arguments_and_of_the_solver(
    traces_objects, monkeypatch
):
    """With torch 2.11, an argument that is an object breaks the graph."""
    monkeypatch.setattr(compiling, "TRACES_OBJECTS", traces_objects)

    def solver(sign):
        def both(x, power, loads, mesh, *, scale, how):
            assert (type(power), type(scale), type(loads)) == (int, float, np.ndarray)
            factor = sign * scale * mesh.size * loads * len(how)
            return factor @ x**power, factor * power * x ** (power - 1)

        return differentiable(both)

    def use(f, x, power, loads, mesh, scale, how):
        return f(x, power, loads, mesh, scale=scale, how=how)

    compiled, x = torch.compile(use, fullgraph=traces_objects, backend="aot_eager"), leaf(1, 2)
    arguments = [solver(1), x, 2, np.ones(2), SimpleNamespace(size=1), 0.1, "a"]
    changes = [(2, 3), (2, 4), (3, np.arange(2.0)), (4, SimpleNamespace(size=5)), (5, 0.3)]
    for place, value in [(1, x), *changes, (5, 0.7), (6, "abc"), (0, solver(-1))]:
        arguments[place] = value
        assert compiled(*arguments).item() == use(*arguments).item()
        assert_close(*(torch.autograd.grad(each(*arguments), x) for each in (compiled, use)))


def test_plain_arguments_need_no_graph_break_in_any_torch(compile_whole, monkeypatch):
    monkeypatch.setattr(compiling, "TRACES_OBJECTS", False)
    f = differentiable(lambda x, w, names, on: (on * w @ x * len(names), on * w * len(names)))
    weights = np.array([3.0, 4.0])
    assert compile_whole(lambda x: f(x, weights, ("a", {"b": None}), on=True))(leaf(1, 2)) == 22


@pytest.mark.parametrize("transform", ["grad", "vmap", "jvp"])
@pytest.mark.usefixtures("compile_whole")
def test_a_transform_inside_compiled_code_is_right(transform):
    (ours, torchs), apply = pair("gradient"), FIRST_ORDER[transform]
    assert_close(torch.compile(lambda: apply(ours), backend="aot_eager")(), apply(torchs))


def test_a_compiled_value_cannot_change_its_shape(compile_whole):
    f = compile_whole(differentiable(lambda x: x[x > 0], vjp=lambda x, upstream: x))
    f(X)
    with pytest.raises(ValueError, match=r"shape \(1,\), but \(2,\) when it was compiled"):
        f(-X)


def test_a_second_derivative_of_compiled_code_is_an_error(compile_whole):
    x = leaf(1, 2)
    f = compile_whole(differentiable(Forgetful()), "eager")
    (first,) = torch.autograd.grad(f(x), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        (first.sum() + x.sum()).backward()
