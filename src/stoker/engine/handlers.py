"""The handlers of one event, in the order in which they run."""

import weakref
from bisect import insort
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from stoker.engine.binding import Call
from stoker.engine.extension import Extension
from stoker.events import CountFilter, Events, Filter
from stoker.reporting.reports import Scope

_NEVER: float = 2**30 - 1
"""The largest integer that Python compares fast. Past that count, no event is skipped."""


class RemovableEventHandle:
    """What `Engine.add_event_handler` returns. It undoes that one call.

    Call `remove()`, or use it in a `with` block, at whose end the handler is removed.

    >>> from stoker import Engine, Events
    >>> engine = Engine(lambda batch: None)
    >>> engine.add_event_handler(Events.STARTED, print, "hello").remove()
    >>> engine.has_event_handler(print)
    False
    """

    def __init__(self, engine: Any, event_name: Any, undo: Callable[[Any], None]) -> None:
        self.event_name = event_name
        self._engine, self._undo = weakref.ref(engine), undo

    def remove(self) -> None:
        """Remove the handler, if it is still attached."""
        if (engine := self._engine()) is not None:
            self._undo(engine)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


class HandlerInfo(NamedTuple):
    """What `Engine.handlers` tells about a handler."""

    handler: Callable[..., Any]
    event: Any
    priority: float
    has_run: bool


@dataclass(slots=True, eq=False)
class HandlerEntry:
    """One handler on one event."""

    handler: Callable[..., Any]
    call: Call
    owner: Extension | None  # The extension that it belongs to, and is removed with.
    label: str  # A name that it has on every rank.
    event: Any
    filter: Filter | None
    priority: float
    serial: int  # Counts attachments. The entries of one tuple trigger share it.
    unit: str | None  # The unit of that tuple, if there was one.
    scope: Scope | None  # That of its reports. None on a user's event, which may fire anywhere.
    arguments: dict[int | str, Any] = field(default_factory=dict)  # Those it was attached with.
    has_run: bool = False
    skip_from: int = 0
    skip_until: float = 0  # Its filter passes no count in `range(skip_from, skip_until)`.
    order: tuple[float, int] = field(init=False)

    def __post_init__(self) -> None:
        self.order = (-self.priority, self.serial)

    def passes(self, engine: object, count: int) -> object:
        """Ask the filter, and note for how long it need not be asked again."""
        if isinstance(self.filter, CountFilter):
            self.skip_from, self.skip_until = count + 1, min(self.filter.next_due(count), _NEVER)
        return self.filter is None or self.filter(engine, count)


class HandlerList:
    """An event's entries. The loop skips the event for counts in `range(skip_from, skip_until)`.

    The range has both ends, so that it stays right if a handler sets the counter back.
    """

    __slots__ = ("counter", "entries", "event", "has_value", "skip_from", "skip_until")

    def __init__(self, event: Any, counter: str | None) -> None:
        self.event, self.counter = event, counter
        self.has_value = event in (Events.EXCEPTION_RAISED, Events.TERMINATE_SINGLE_EPOCH)
        """Whether the event brings its handlers a value, such as the exception."""
        self.entries: list[HandlerEntry] = []
        self.skip_from = 0
        self.skip_until: float = 0

    def add(self, entry: HandlerEntry) -> None:
        # In place, so that an event that is firing reaches the new entry.
        insort(self.entries, entry, key=lambda entry: entry.order)
        self.skip_until = 0

    def update_skip(self) -> None:
        """Work out the range of counts in which no entry is due."""
        skip_from, skip_until = 0, _NEVER
        for entry in self.entries:
            if entry.skip_from > skip_from:
                skip_from = entry.skip_from
            if entry.skip_until < skip_until:
                skip_until = entry.skip_until
        self.skip_from, self.skip_until = skip_from, skip_until
