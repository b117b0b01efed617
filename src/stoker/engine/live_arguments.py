"""Handler arguments that are read at each call, not once on attaching."""

import weakref
from collections.abc import Callable
from difflib import get_close_matches
from typing import Any, NoReturn

from stoker.messages import describe, name_of


class Live:
    """A handler's argument that is read at each call. A `warning` is given when it is attached."""

    def __init__(self, read: Callable[[], Any], label: str, warning: str | None = None) -> None:
        self.read, self.label, self.warning = read, label, warning

    def __getitem__(self, key: Any) -> "Live":
        return Live(lambda: self.read()[key], f"{self.label}[{key!r}]", self.warning)

    def __repr__(self) -> str:
        return self.label

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError(
            f"{self.label} has a value only as an argument of add_event_handler or on. Inside a "
            "handler, read engine.state. To pass a result, write stoker.live(lambda: ...)."
        )

    __bool__ = __format__ = __iter__ = __int__ = __float__ = _refuse
    __add__ = __sub__ = __mul__ = __mod__ = __lt__ = __gt__ = _refuse


def live(function: Callable[[], Any]) -> Live:
    """Mark a handler's argument to be worked out each time that the handler is called.

    For a plain attribute of the state, `Engine.live` is shorter.

    >>> from stoker import Engine, Events
    >>> engine = Engine(lambda batch: None)
    >>> _ = engine.add_event_handler(
    ...     Events.EPOCH_COMPLETED, print, live(lambda: f"epoch {engine.state.epoch}")
    ... )
    >>> _ = engine.run([0], max_epochs=2)
    epoch 1
    epoch 2

    Args:
        function: Takes no arguments, and returns the value.
    """
    if not callable(function):
        raise TypeError(
            f"live() takes a function without arguments, not {describe(function)}. "
            "Write live(lambda: ...)."
        )
    return Live(function, f"live({name_of(function)})")


class LiveState:
    """`engine.live`: each attribute is a live view of the state's attribute of that name."""

    def __init__(self, engine: Any) -> None:
        # Weak, because the engine keeps its handlers' arguments.
        self._engine = weakref.proxy(engine)

    def __getattr__(self, name: str) -> Live:
        if name.startswith("__"):
            raise AttributeError(name)
        engine = self._engine
        warning = None
        # An unknown name may yet be set by a handler, so only a likely slip is worth a word.
        if not hasattr(engine.state, name):
            for near in get_close_matches(name, vars(engine.state), n=1, cutoff=0.8):
                warning = f"the state has no attribute {name!r} yet. Did you mean live.{near}?"
        return Live(lambda: getattr(engine.state, name), f"engine.live.{name}", warning)
