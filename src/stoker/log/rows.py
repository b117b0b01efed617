"""A row of the log: plain data in memory, strict JSON in the file."""

import json
import math
from collections.abc import Mapping
from typing import Any

from stoker.messages import describe

Row = dict[str, Any]

COUNTERS = ("epoch", "iteration", "elapsed_time")

_strict = json.JSONEncoder(allow_nan=False).encode


def plain_row(row: Mapping[Any, Any]) -> Row:
    """A copy in which tensors and NumPy values have become numbers and lists."""
    return {str(key): _plain(key, value) for key, value in row.items()}


def encode(row: Row) -> bytes:
    """Strict JSON, with NaN and the infinities as strings."""
    try:
        text = _strict(row)
    except ValueError:
        text = _strict(_quote_non_finite(row))
    return text.encode()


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


def _quote_non_finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _quote_non_finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_quote_non_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value
