"""Reads a pair of bounds."""

from typing import Any

import numpy as np
from torch import Tensor

from stoker.messages import describe
from stoker.solvers.arrays import Array, Shape, read_numbers, to_array

Bounds = tuple[Any, Any]


def read_bounds(bounds: Bounds | None, shape: Shape, name: str = "bounds") -> tuple[Array, Array]:
    """The lower and the upper bounds, flat, and infinite where there is none."""
    bounds = (None, None) if bounds is None else bounds
    if _is_per_entry(bounds, name):
        raise TypeError(
            f"{name}= is {describe(bounds)}, which looks like SciPy's pair for each entry. Give "
            f"one pair, (lower, upper), of numbers, lists or arrays: {name}=list(map(list, "
            "zip(*pairs))). If it is (lower, upper) already, write the two as lists."
        )
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise TypeError(
            f"{name}= is {describe(bounds)}, not a pair (lower, upper). Each is a number, an "
            "array, or None for no bound."
        )
    lower = _side(bounds[0], -np.inf, shape, f"the lower side of {name}=")
    upper = _side(bounds[1], np.inf, shape, f"the upper side of {name}=")
    wrong = np.flatnonzero(~(lower <= upper) | (lower == np.inf) | (upper == -np.inf))
    if wrong.size:
        raise ValueError(
            f"{name}= leaves no room for entry {wrong[0]}: it goes from {lower[wrong[0]]} to "
            f"{upper[wrong[0]]}. The order is (lower, upper)."
        )
    return lower, upper


def _is_per_entry(bounds: object, name: str) -> bool:
    """With two entries, SciPy's form would be read as other bounds without any complaint."""
    if not isinstance(bounds, tuple | list):
        return False
    if not all(isinstance(each, tuple) and len(each) == 2 for each in bounds):
        return False
    if isinstance(bounds, list) or len(bounds) != 2:
        return True
    if name != "bounds" or any(np.ndim(end) for pair in bounds for end in pair):
        return False
    # Two tuples are in doubt if each is a range, and the two readings differ.
    are_ranges = all(low is None or high is None or low < high for low, high in bounds)
    return are_ranges and bool(bounds[0][1] != bounds[1][0])


def _side(side: Any, no_bound: float, shape: Shape, label: str) -> Array:
    def plain(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [plain(each) for each in value]
        if isinstance(value, Tensor) and value.requires_grad:
            raise ValueError(
                f"{label} needs a gradient, but bounds are constants. Detach it, or move it into a "
                "constraint: constraints=lambda x, limit: x - limit, constraint_bounds=(None, 0)."
            )
        value = no_bound if value is None else value
        return to_array(value) if isinstance(value, Tensor) else value

    values, size = to_array(read_numbers(plain(side), label)), int(np.prod(shape))
    try:
        flat = values if values.shape == (size,) else np.broadcast_to(values, shape).flatten()
    except ValueError:
        raise ValueError(
            f"{label} has shape {values.shape}, but a number or shape {shape} is expected."
        ) from None
    # IPOPT's users write 1e19 or more for no bound.
    return np.where(np.abs(flat) >= 1e19, np.copysign(np.inf, flat), flat)
