"""Warnings and notices, and how values are described in them."""

import inspect
import reprlib
import sys
import warnings
from collections.abc import Iterable
from difflib import get_close_matches

_NOT_THE_USERS = ("stoker", "contextlib", "torch")
"""Stoker's code is also called through the other two, as in a `with` block or a module's call."""


def warn(message: str) -> None:
    """Warn, pointing at the nearest line of the user's own code."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_USERS:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def say(message: str) -> None:
    """Tell the user something that is no cause for a warning."""
    print(message, file=sys.stderr, flush=True)


def describe(value: object) -> str:
    """A short account of a value that was refused. It never reads a tensor's contents."""
    shape = getattr(value, "shape", None)
    if isinstance(shape, tuple) and hasattr(value, "dtype"):
        kind, dtype = type(value).__name__, str(value.dtype)
        text = (
            f"{dtype} scalar"
            if dtype.startswith(kind)
            else f"{dtype} {kind} of shape {tuple(shape)}"
        )
        return f"{'an' if dtype[0] in 'io' else 'a'} {text}"
    if isinstance(value, type):
        return f"the class {value.__name__}"
    if value is None or isinstance(value, str | int | float | complex | list | tuple | dict):
        return _Abridged().repr(value)
    if hasattr(value, "__code__") or inspect.isbuiltin(value):
        return f"the function {name_of(value)}"
    return f"an object of type {type(value).__name__}"


class _Abridged(reprlib.Repr):
    def repr_instance(self, value: object, level: int) -> str:
        if isinstance(value, list | tuple | dict):  # A subclass, such as a named tuple.
            return f"an object of type {type(value).__name__}"
        is_plain = value is None or isinstance(value, str | int | float | complex)
        return super().repr_instance(value, level) if is_plain else f"<{describe(value)}>"


def name_of(function: object) -> str:
    """What the user calls this callable."""
    name = getattr(getattr(function, "func", function), "__name__", None)
    return name if isinstance(name, str) else type(function).__name__


def suggestion(wrong: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or nothing if none is near."""
    near = get_close_matches(wrong, list(known), n=1)
    return f" Did you mean {near[0]!r}?" if near else ""


def printable(text: str) -> str:
    """The user's text on one line, with control characters spelled out, not obeyed."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def number_text(number: float) -> str:
    """Four significant digits, and whole numbers in full."""
    if isinstance(number, int):
        return str(number)
    return f"{number:.0f}" if 999.95 <= abs(number) < 1e9 else f"{number:#.4g}"
