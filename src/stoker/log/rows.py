"""A row of the log: plain data in memory, strict JSON in the file."""

import json
import math
from collections.abc import Mapping
from typing import Any

from stoker.messages import describe

Row = dict[str, Any]

COUNTERS = ("epoch", "iteration", "elapsed_time")
NUMBER_TYPES = (float, int)
NON_FINITE = ("NaN", "Infinity", "-Infinity")

_strict = json.JSONEncoder(allow_nan=False).encode


def plain_row(row: Mapping[Any, Any]) -> Row:
    """A copy in which tensors and NumPy values have become numbers and lists."""
    return {str(key): _plain(key, value) for key, value in row.items()}


def encode(row: Row) -> bytes:
    """Strict JSON, with NaN and the infinities as strings."""
    try:
        return _strict(row).encode()
    except ValueError:
        return _strict(json.loads(json.dumps(row), parse_constant=str)).encode()


def parse_non_finite(value: Any) -> Any:
    """Turn the strings that `encode` writes for NaN and the infinities back into floats."""
    if isinstance(value, dict):
        return {k: v if type(v) is float else parse_non_finite(v) for k, v in value.items()}
    if isinstance(value, list):
        return list(map(parse_non_finite, value))
    return float(value) if isinstance(value, str) and value in NON_FINITE else value


def as_float(number: float) -> float:
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def step_of(row: Row, index: int) -> int:
    """The row's iteration, or its number if `postprocess` has taken that out."""
    iteration = row.get("iteration")
    return iteration if isinstance(iteration, int) else index + 1


def seconds_of(row: Row) -> float:
    """The row's `elapsed_time`, or 0 if `postprocess` has made something else of it."""
    seconds = row.get("elapsed_time")
    return seconds if isinstance(seconds, float) and 0 <= seconds < 1e9 else 0.0


def _plain(key: object, value: Any) -> Any:
    if hasattr(value, "tolist"):  # A tensor or a NumPy value, told without importing torch.
        value = value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [_plain(key, item) for item in value]
    if isinstance(value, Mapping):
        return {str(name): _plain(key, item) for name, item in value.items()}
    raise TypeError(
        f"postprocess put {describe(value)} in the row, under {key!r}, and JSON cannot hold it. "
        "Convert it to a number, a string, a list or a dict."
    )
