"""The handlers of one event, in the order in which they run."""

import math
from bisect import insort
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stoker.engine.calls import Call
from stoker.events import Events, Filter, Timetable
from stoker.reporting.reports import Place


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

    def runs_after(self, other: "Entry") -> bool:
        if self.priority == other.priority:
            return self.serial > other.serial
        return self.priority < other.priority


class Channel:
    """An event's entries, and a span of iterations in which none of them is due.

    The span has both ends, so it stays right if a handler sets the iteration back.
    """

    __slots__ = ("_timetables", "counter", "entries", "event", "quiet_from", "quiet_until")

    def __init__(self, event: Any, counter: str | None) -> None:
        self.event = event
        self.counter = counter
        self.entries: list[Entry] = []
        self.quiet_until: float
        self._changed()

    def add(self, entry: Entry) -> None:
        # In place, so that an event that is firing reaches the newcomer.
        insort(self.entries, entry, key=lambda entry: (-entry.priority, entry.serial))
        self._changed()

    def remove(self, unwanted: Callable[[Entry], bool]) -> None:
        kept = [entry for entry in self.entries if not unwanted(entry)]
        if len(kept) < len(self.entries):
            # A new list, so that an event that is firing skips nobody.
            self.entries = kept
            self._changed()

    def rest_after(self, iteration: int) -> None:
        """Note how long it is until a handler is next due."""
        if self._timetables:
            self.quiet_from = iteration + 1
            self.quiet_until = min([table.next_due(iteration) for table in self._timetables])

    def place_of(self, unit: str | None) -> Place | None:
        if self.event in _INSIDE_ITERATION or unit in ("iteration", "second"):
            return "iteration"
        return "outside" if isinstance(self.event, Events) else None

    def _changed(self) -> None:
        tables = [entry.filter for entry in self.entries if isinstance(entry.filter, Timetable)]
        predictable = self.counter == "iteration" and len(tables) == len(self.entries)
        self._timetables = tables if predictable else []
        self.quiet_from = 0
        self.quiet_until = 0 if self.entries else math.inf


_INSIDE_ITERATION = (
    Events.GET_BATCH_COMPLETED,
    Events.ITERATION_STARTED,
    Events.ITERATION_COMPLETED,
)
