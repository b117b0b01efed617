"""Finds a problem object's methods, whatever Python has done to their names."""

from collections.abc import Callable
from difflib import get_close_matches
from typing import Any

import numpy as np

from stoker.messages import name_of
from stoker.solvers.internals import cyipopt_size

Callback = Callable[..., Any]


def find_method(problem: object, name: str) -> Callback | None:
    mangled = (f"_{cls.__name__.lstrip('_')}__{name}" for cls in type(problem).__mro__)
    for spelling in (name, *mangled, f"__{name}", f"_{name}"):
        if callable(problem) and spelling not in dir(problem):
            continue  # A proxy of a function may answer to any name.
        method: Callback | None = getattr(problem, spelling, None)
        if callable(method):
            size = cyipopt_size(problem)
            return method if size is None else _on_a_vector(method, size)
    return None


def missing_method(problem: object, name: str) -> TypeError:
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
