"""Sorts out what `differentiable` was given: which callable does what."""

import functools
import weakref
from collections.abc import Callable
from difflib import get_close_matches
from typing import Any, NamedTuple

import numpy as np

from stoker.arguments import check_functions
from stoker.messages import describe, name_of
from stoker.solvers.internals import cyipopt_size

Callback = Callable[..., Any]


class Role(NamedTuple):
    """One of the user's callables. In a message it reads "the objective (energy)"."""

    name: str
    function: Callback

    def __str__(self) -> str:
        return f"the {self.name} ({name_of(self.function)})"


class _LatestPoint:
    """Where a solver was last evaluated. All functions made from one object share it."""

    point: object = None


_latest_points: weakref.WeakValueDictionary[int, _LatestPoint] = weakref.WeakValueDictionary()


def _owner(objective: Any) -> object:
    """What holds a solver's state, as far as can be seen. Too wide a guess only costs a call."""
    while isinstance(objective, functools.partial):
        objective = objective.func
    # Closures from one line of code, as in a loop over load cases, may well share a solver.
    return getattr(objective, "__self__", getattr(objective, "__code__", objective))


class Solver:
    """The callables behind one `differentiable`. With no derivative, the objective gives a pair."""

    def __init__(self, objective: Any, *derivatives: Any) -> None:
        named = zip(("gradient", "hessian", "jacobian", "vjp"), derivatives, strict=True)
        given = {role: each for role, each in named if each is not None}
        first = [role for role in given if role != "hessian"]
        if len(first) > 1:
            raise TypeError(
                f"{first[0]}= and {first[1]}= are both given. Give one: gradient= for a function "
                "that returns a number, jacobian= or vjp= for one that returns an array."
            )
        self.is_scalar = first in ([], ["gradient"])
        if "hessian" in given and not self.is_scalar:
            rule = "hessian= goes with gradient=, for a function that returns a number"
            raise TypeError(f"{rule}, not with {first[0]}=.")
        if isinstance(objective, type):
            fix = f"Pass an instance: differentiable({objective.__name__}(...))."
            raise TypeError(f"the objective is {describe(objective)}. {fix}")
        if given.get("gradient") is True:  # As SciPy's jac=True
            del given["gradient"]

        self._owner = _owner(objective)
        method = _find_method(objective, "objective")
        if method is not None and not first:
            given["gradient"] = _find_method(objective, "gradient")
            if given["gradient"] is None:
                raise _missing_method(objective, "gradient")
        if method is None and not callable(objective):
            if hasattr(objective, "shape") or type(objective).__module__ == "builtins":
                raise TypeError(
                    f"the objective is {describe(objective)}, not a function or a problem object. "
                    "Pass the function itself, and call the result: differentiable(f, g)(x)."
                )
            raise _missing_method(objective, "objective")

        check_functions(**{f"{role}=": each for role, each in given.items()})
        roles = {role: Role(role, each) for role, each in given.items()}
        self.objective = Role("objective", method or objective)
        self.jacobian = roles.get("gradient") or roles.get("jacobian")
        self.vjp, self.hessian = roles.get("vjp"), roles.get("hessian")
        self.returns_pair = self.jacobian is None and self.vjp is None
        self.latest = _latest_points.setdefault(id(self._owner), _LatestPoint())

    def missing_derivative(self) -> NotImplementedError:
        order, why = "second", "it has no Hessian. Pass it: differentiable(..., hessian=...)."
        if self.hessian:
            order, why = "third", "differentiable() gives two at most."
        elif not self.is_scalar:
            why = "only a function that returns a number can have one, through hessian=."
        return NotImplementedError(f"a {order} derivative of {self.objective} is needed, but {why}")


def _find_method(problem: object, name: str) -> Callback | None:
    """A method of a problem object, whatever Python has done to its name."""
    mangled = (f"_{cls.__name__.lstrip('_')}__{name}" for cls in type(problem).__mro__)
    for spelling in (name, *mangled, f"__{name}", f"_{name}"):
        if callable(problem) and spelling not in dir(problem):
            continue  # A proxy of a function may answer to any name.
        method: Callback | None = getattr(problem, spelling, None)
        if callable(method):
            size = cyipopt_size(problem)
            return _on_a_vector(method, size) if isinstance(size, int) else method
    return None


def _missing_method(problem: object, name: str) -> TypeError:
    owner = type(problem).__name__
    names = [each for each in dir(problem) if not each.endswith("__")]
    close = get_close_matches(name, names)
    near = [each for each in names if each in close or name[:3] in each.lower()]
    return TypeError(
        f"the {owner} has no method {name!r}, nor one called _{owner.lstrip('_')}__{name}, "
        f"__{name} or _{name}. "
        + (f"The nearest names are {', '.join(near[:6])}. " if near else "")
        + f"(Inside a class body Python rewrites __{name} to _ClassName__{name}, with the name of "
        "the class in which it is written: this is name mangling.) Pass the methods themselves: "
        "differentiable(problem.my_objective, problem.my_gradient)."
    )


def _on_a_vector(method: Callback, size: int) -> Callback:
    """IPOPT's callbacks count on a vector of the problem's own length."""

    def call(x: Any, *args: Any, **kwargs: Any) -> Any:
        if np.size(x) != size:
            raise ValueError(
                f"the problem has {size} variables, but the tensor has shape {np.shape(x)}. Give "
                "it one point at a time, or a batch through torch.func.vmap."
            )
        return method(np.ravel(x), *args, **kwargs)

    call.__name__ = name_of(method)
    return call
