"""`differentiable`: a NumPy solver as a function of tensors."""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor

from stoker.messages import describe
from stoker.solvers import compiling
from stoker.solvers.call import Arguments, Call, Slot
from stoker.solvers.internals import disable_compile, is_forward_mode, is_transforming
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
    """A function from tensors to a tensor, whose value and derivatives come from NumPy code.

    Give `objective` and `gradient`; or one function that returns `(value, gradient)`; or an object
    with those two methods, such as a `cyipopt.Problem`. If the value is an array, give
    `jacobian(*args)` or `vjp(*args, upstream)` instead of `gradient`. Second derivatives need
    `hessian`.

    Each callable gets the call's arguments, with a float64 array in place of each floating-point
    tensor. For several such tensors, a derivative is a tuple with an array for each.

    >>> f = differentiable(lambda x: x @ x, lambda x: 2 * x)
    >>> x = torch.tensor([1.0, 2.0], requires_grad=True)
    >>> f(x).backward()
    >>> x.grad
    tensor([2., 4.])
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
        arguments: Arguments = dict([*enumerate(args), *kwargs.items()])
        slots, has_variable = [], False
        for slot, each in arguments.items():
            if isinstance(each, Tensor):
                if each.is_complex():
                    raise TypeError(
                        f"argument {slot} is {describe(each)}, but a solver takes real numbers. "
                        "Pass torch.view_as_real(x)."
                    )
                slots.append(slot)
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
        tensors = [arguments[slot] for slot in slots]
        arguments |= dict.fromkeys(slots)
        if not torch.compiler.is_compiling():
            return self._evaluate(arguments, slots, tensors)
        # The operator has no rules for transforms, and its tangent would silently be zero.
        if is_transforming() or is_forward_mode() or not compiling.can_trace(arguments):
            return disable_compile(self._evaluate)(arguments, slots, tensors)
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
