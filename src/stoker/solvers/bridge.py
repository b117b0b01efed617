"""`differentiable`: a NumPy solver as a function of tensors."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stoker.messages import describe
from stoker.solvers import compiling
from stoker.solvers.call import Arguments, Call, Slot
from stoker.solvers.internals import is_forward_mode, is_transforming
from stoker.solvers.nodes import evaluate
from stoker.solvers.solver import Callback, Solver


def differentiable(
    objective: Any,
    gradient: Callback | None = None,
    *,
    hessian: Callback | None = None,
    jacobian: Callback | None = None,
    vjp: Callback | None = None,
) -> "Differentiable":
    """Make a function of tensors, whose value and derivatives come from NumPy code.

    >>> f = differentiable(lambda x: x @ x, lambda x: 2 * x)
    >>> x = torch.tensor([1.0, 2.0], requires_grad=True)
    >>> f(x).backward()
    >>> x.grad
    tensor([2., 4.])

    Args:
        objective: A function that returns the value. Without a derivative beside it, it returns
            `(value, gradient)`, as for SciPy's `jac=True`, so `@differentiable` works as a
            decorator. Or an object with the methods `objective` and `gradient`, private or not,
            such as a `cyipopt.Problem`, which gets its argument flattened.
        gradient: Returns the gradient of a value that is one number.
        hessian: Returns that value's whole symmetric Hessian. Without it, a second derivative is
            an error. A problem's own `hessian` method is not used, since that is of IPOPT's
            Lagrangian or, often, a placeholder.
        jacobian: For a value that is an array, returns shape `value.shape + x.shape`.
        vjp: In place of `jacobian`: `vjp(*args, upstream)` returns `upstream @ jacobian`.

    **Arguments.** Every callable gets the arguments of the call. A floating-point tensor arrives as
    a contiguous float64 copy, any other tensor as an array of its own type, and everything else as
    it is. The result has the tensors' widest dtype, and the first one's device. A solver may change
    the copies and reuse its buffers, and you may refill an array argument before the backward pass.

    **Derivatives.** One may be flat, in C order, or a SciPy sparse matrix, which is made dense:
    give `vjp` for a large one. With several floating-point tensors, a derivative is a tuple with an
    array for each, and a Hessian is a list of blocks, `[[xx, xy], [yx, yy]]`. A tensor whose array
    is None or left off the end is a constant, and asking for its gradient is an error.

    >>> energy = differentiable(lambda x, k, n: k @ x**n, lambda x, k, n: (n * k * x**(n-1), x**n))
    >>> k = torch.tensor([3.0, 4.0], requires_grad=True)
    >>> torch.autograd.grad(energy(x, k, n=3), (x, k))
    (tensor([ 9., 48.]), tensor([1., 8.]))

    **Solvers with state.** Each use calls the objective once and, if a gradient can be needed, the
    gradient straight after it. Under `no_grad` it calls only the objective. `vjp` and `hessian` run
    in the backward pass, after one more objective call if the solver has been used at another point
    since. Stoker sees the uses through `differentiable` of one function, or of one object's
    methods. Do not call the solver in between yourself, or through a second function of your own.

    **Errors.** A wrong shape names the callable. A solver's own exception keeps its type, and gains
    a note that names the callable.

    **Transforms.** All of `torch.func` works. `vmap` calls the solver once for each point, and
    forward mode calls a `vjp` once for each output. `torch.compile(fullgraph=True)` gives first
    derivatives. It calls an array-valued function once more to learn its shape, and calls the
    objective again before a `vjp`. A `torch.func` transform inside compiled code breaks the graph
    at the solver. With torch 2.11, so does an argument that is an object, such as a mesh.

    The result can be pickled if the solver can. A `cyipopt.Problem` cannot: wrap its `problem_obj`.
    """
    return Differentiable(objective, gradient, hessian, jacobian, vjp)


class Differentiable:
    """What `differentiable` returns."""

    def __init__(self, *given: Any) -> None:
        self._given, self._solver, objective = given, Solver(*given), given[0]
        self._key = compiling.register(self._solver)
        if inspect.isfunction(objective):  # For use as a decorator
            self.__module__, self.__doc__ = objective.__module__, objective.__doc__
            self.__name__ = objective.__name__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs and any(isinstance(each, Tensor) for each in kwargs.values()):
            args, kwargs = self._by_position(args, kwargs)
        pairs: list[tuple[Slot, Any]] = [*enumerate(args), *kwargs.items()]
        arguments, slots, tensors, has_variable = dict(pairs), [], [], False
        for slot, each in pairs:
            if isinstance(each, Tensor):
                if each.is_complex():
                    raise TypeError(
                        f"argument {slot} is {describe(each)}, but a solver takes real numbers. "
                        "Pass torch.view_as_real(x)."
                    )
                arguments[slot] = None
                slots.append(slot)
                tensors.append(each)
                has_variable |= isinstance(slot, int) and each.is_floating_point()
            elif isinstance(each, list | tuple | dict) and _hides_a_gradient(each):
                raise TypeError(
                    f"argument {slot} is a {type(each).__name__} that holds a tensor which needs "
                    "a gradient, and would get none. Pass the tensor as an argument of its own."
                )
        if not has_variable:
            given = ", ".join(describe(each) for each in args) or "nothing by position"
            raise TypeError(
                f"{self!r} takes at least one floating-point tensor, but was given {given}. "
                "Write torch.as_tensor(x, dtype=torch.float64)."
            )
        if not torch.compiler.is_compiling():
            return self._evaluate(arguments, slots, tensors)
        # The operator has no rules for transforms, and its tangent would silently be zero.
        if is_transforming() or is_forward_mode() or not compiling.can_trace(arguments):
            disable: Callable[..., Callable[..., Tensor]] = torch.compiler.disable
            return disable(self._evaluate)(arguments, slots, tensors)
        return compiling.traced(self._key, arguments, slots, tensors)

    def _evaluate(self, arguments: Arguments, slots: list[Slot], tensors: list[Tensor]) -> Tensor:
        return evaluate(Call(self._solver, arguments, slots), *tensors)

    def _by_position(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Derivatives come in the order of the parameters, whatever the order of the keywords."""
        bound = inspect.signature(self._solver.objective.function).bind(*args, **kwargs)
        # Keywords after the last tensor stay so, or they would take the place of vjp's upstream.
        names, count = list(bound.arguments), len(bound.args)
        while count > len(args) and not isinstance(bound.args[count - 1], Tensor):
            count -= 1
        moved = names[len(args) : count]
        return bound.args[:count], {k: v for k, v in kwargs.items() if k not in moved}

    def __reduce__(self) -> str | tuple[Any, ...]:
        # As a decorator it has taken the name under which pickle would look for the function.
        name = self.__dict__.get("__name__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return str(name)
        # Made again from the object, because a private method cannot be pickled by its name.
        return Differentiable, self._given

    def __repr__(self) -> str:
        return f"<differentiable: {self._solver.objective}>"


def _hides_a_gradient(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(_hides_a_gradient, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled()
