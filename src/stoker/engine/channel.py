"""The handlers of one event, in the order in which they run."""

from bisect import insort
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from stoker.engine.calls import Call
from stoker.events import Events, Filter, Timetable
from stoker.reporting.reports import Place

_FAR: float = 2**30 - 1
"""Stands for never, as the largest integer that Python compares fast. Past it nothing rests."""


@dataclass(slots=True, eq=False)
class Entry:
    """One handler at one event."""

    handler: Callable[..., Any]
    call: Call
    filter: Filter | None
    priority: float
    serial: int
    """Counts attachments. The entries that one trigger made share it."""
    unit: str | None
    """The unit of the tuple that made it, if one did."""
    place: Place | None
    """Where its reports come from. None for a user's event, which may be fired anywhere."""
    owner: object
    """The extension that it belongs to, and is removed with."""
    has_run: bool = False
    rested: int = 0
    due: float = 0
    """Its filter passes no count from `rested` up to, but not including, `due`."""
    rank: tuple[float, int] = field(init=False)

    def __post_init__(self) -> None:
        self.rank = (-self.priority, self.serial)

    def passes(self, engine: object, count: int) -> object:
        """Ask the filter, and note how long a timetable need not be asked again."""
        if isinstance(self.filter, Timetable):
            self.rested, self.due = count + 1, min(self.filter.next_due(count), _FAR)
        return self.filter is None or self.filter(engine, count)


class Channel:
    """An event's entries. None of them runs from count `rested` up to, but not including, `due`.

    The span has both ends, so it stays right if a handler sets the counter back.
    """

    __slots__ = ("counter", "due", "entries", "event", "rested")

    def __init__(self, event: Any, counter: str | None) -> None:
        self.event = event
        self.counter = counter
        self.entries: list[Entry] = []
        self.rested = 0
        self.due: float = 0

    def add(self, entry: Entry) -> None:
        # In place, so that an event that is firing reaches the newcomer.
        insort(self.entries, entry, key=lambda entry: entry.rank)
        self.wake()

    def remove(self, unwanted: Callable[[Entry], bool]) -> None:
        kept = [entry for entry in self.entries if not unwanted(entry)]
        if len(kept) < len(self.entries):
            # A new list, so that an event that is firing skips nobody.
            self.entries = kept

    def wake(self) -> None:
        self.due = 0

    def rest(self) -> None:
        """Work out the span in which all entries rest."""
        rested, due = 0, _FAR
        for entry in self.entries:
            if entry.rested > rested:
                rested = entry.rested
            if entry.due < due:
                due = entry.due
        self.rested, self.due = rested, due

    def place_of(self, unit: str | None) -> Place | None:
        if self.event in _INSIDE_ITERATION or unit in ("iteration", "second"):
            return "iteration"
        return "outside" if isinstance(self.event, Events) else None


_INSIDE_ITERATION = (
    Events.GET_BATCH_COMPLETED,
    Events.ITERATION_STARTED,
    Events.ITERATION_COMPLETED,
)
