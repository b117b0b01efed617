"""Reads the lengths of sequences, in whatever form they are given."""

from collections.abc import Mapping, Set
from typing import Any

from stoker.messages import describe


def read_lengths(lengths: Any) -> list[int]:
    """One whole number from 0 up for each sequence, or an error that names the first misfit."""
    values = _plain(lengths)
    is_listed = hasattr(values, "__iter__") and not isinstance(values, str | Mapping | Set)
    found: list[Any] = list(values) if is_listed else [None]
    if set(map(type, found)) == {int} and min(found) >= 0:
        return found
    return [_length(lengths, index, _plain(value)) for index, value in enumerate(found)]


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _length(lengths: object, index: int, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(
            f"lengths is {describe(lengths)}, not a list, array or 1-D tensor with one number for "
            "each sequence. Write [len(s) for s in sequences], or sum a mask over time."
        )
    if not float(value).is_integer():
        raise ValueError(
            f"lengths[{index}] is {value:.7g}, not a whole number. If you scale lengths, as after "
            "a strided convolution, divide with // or round them."
        )
    if value < 0:
        raise ValueError(f"lengths[{index}] is {int(value)}, not a length from 0 up.")
    return int(value)
