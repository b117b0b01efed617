"""Formats a row's keys and values as text."""

from collections.abc import Collection, Mapping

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
