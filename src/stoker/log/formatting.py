"""Formats a log's keys, values and settings as text."""

import itertools
import unicodedata
from collections.abc import Collection, Mapping
from typing import Any

from stoker.messages import number_text, printable
from stoker.reporting.keys import Keys

POSITION_KEYS = ("epoch", "iteration")
"""They identify a row, so they are always shown, and come first."""


def cell_text(key: str, value: object) -> str:
    """A value for people to read: short, and on one line."""
    if not isinstance(value, (int, float)):
        return printable(str(value))
    return f"{value:.1f}" if key == "elapsed_time" else number_text(value)


def position_text(row: Mapping[str, object]) -> str:
    """As in "epoch 3, iteration 135"."""
    return ", ".join(f"{key} {row[key]}" for key in POSITION_KEYS if key in row)


def shown_keys(present: Collection[str], keys: Keys) -> list[str]:
    """The position keys, and then those that `keys` selects."""
    leading = [key for key in POSITION_KEYS if key in present]
    return leading + [key for key in present if key not in POSITION_KEYS and key in keys]


def utf8(text: str) -> bytes:
    """Escapes a lone surrogate, which a name from the file system may hold."""
    return text.encode(errors="backslashreplace")


def duration_text(seconds: float) -> str:
    """
    >>> [duration_text(seconds) for seconds in (2.34, 125, 7500, 200_000)]
    ['2.3 s', '2 min 5 s', '2 h 5 min', '2 d 7 h']
    """
    units = (86400, "d"), (3600, "h"), (60, "min"), (1, "s")
    for (size, unit), (part, smaller) in itertools.pairwise(units):
        if seconds >= size:
            return f"{seconds // size:.0f} {unit} {seconds % size // part:.0f} {smaller}"
    return f"{seconds:.1f} s"


def value_text(value: float) -> str:
    """
    >>> [value_text(value) for value in (0.25, 1200.0, 1234567.89)]
    ['0.2500', '1200', '1234567.89']
    """
    return f"{value:.2f}".removesuffix(".00") if 1e3 <= abs(value) < 1e12 else number_text(value)


def coordinate_text(at: float) -> str:
    return str(int(at)) if float(at).is_integer() and abs(at) < 1e15 else number_text(at)


def display_width(text: str) -> int:
    return len(text) + sum(unicodedata.east_asian_width(letter) in "FW" for letter in text)


def shortened(text: str, width: int) -> str:
    """Cut in the middle, since names and paths differ at both ends."""
    shown = text = printable(text)
    for kept in range((width - 1) // 2, 0, -1):
        if display_width(shown) > width:
            shown = f"{text[:kept]}…{text[-kept:]}"
    return shown


def flattened(value: Any, prefix: str = "") -> dict[str, Any]:
    """Nested mappings as one, with dotted keys."""
    if not isinstance(value, Mapping) or not value:
        return {prefix[:-1]: value} if prefix else {}
    inner = (flattened(item, f"{prefix}{key}.") for key, item in value.items())
    return {key: item for each in inner for key, item in each.items()}
