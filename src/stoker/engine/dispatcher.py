"""Attaches, removes and fires handlers."""

import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self, TypeVar

from stoker.engine.calls import check_handler, prepare_call
from stoker.engine.channel import Channel, Entry
from stoker.engine.extension import Extension
from stoker.engine.live import LiveState
from stoker.engine.state import State, Unstarted
from stoker.engine.triggers import Point, invalid_trigger, points_of
from stoker.events import Events, Priority, is_event, is_priority, split_events
from stoker.messages import describe, suggestion
from stoker.reporting.reports import Reports

Handler = TypeVar("Handler", bound=Callable[..., Any])


class RemovableEventHandle:
    """Undoes one `add_event_handler`, by `remove()` or at the end of a `with` block."""

    def __init__(self, engine: "Dispatcher", event_name: Any, undo: Callable[[Any], None]) -> None:
        self.event_name = event_name
        self._engine = weakref.ref(engine)
        self._undo = undo

    def remove(self) -> None:
        """Remove the handler, if it is still attached."""
        engine = self._engine()
        if engine is not None:
            self._undo(engine)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


class Attached(NamedTuple):
    """What `Engine.handlers` tells about a handler."""

    handler: Callable[..., Any]
    event: Any
    priority: float
    has_run: bool


class Dispatcher:
    """The part of an engine that keeps handlers and calls them."""

    def __init__(self) -> None:
        self.state = State(iteration=Unstarted.of("iteration"), epoch=Unstarted.of("epoch"))
        self.last_event_name: Any = None
        self._reports = Reports(self.state)
        self._channels: dict[Any, Channel] = {
            event: Channel(event, State.event_to_attr.get(event)) for event in Events
        }
        self._serial = 0
        self._attaching: Extension | None = None
        self._deferred: list[tuple[float, Callable[[Any], object]]] | None = None

    @property
    def live(self) -> LiveState:
        """`engine.live.epoch`, as a handler's argument, is the state's `epoch` at each call."""
        return LiveState(self)

    @property
    def _allowed_events(self) -> list[Any]:
        """Read by Ignite's progress bar."""
        return list(self._channels)

    def register_events(
        self, *event_names: Any, event_to_attr: Mapping[Any, str] | None = None
    ) -> None:
        """Make events of your own known: strings, or members of an `EventEnum`.

        `event_to_attr` names the attribute of the state that an event's filters count by.
        """
        if not isinstance(event_to_attr, Mapping | None):
            raise ValueError(f"event_to_attr is {describe(event_to_attr)}, not a dictionary.")
        for event in event_names:
            if not isinstance(event, str) and not is_event(event):
                raise TypeError(
                    f"register_events takes strings or members of an EventEnum, not "
                    f"{describe(event)}. Unpack a class: register_events(*MyEvents)."
                )
        for event in event_names:
            channel = self._channels.setdefault(event, Channel(event, None))
            channel.counter = (event_to_attr or {}).get(event, channel.counter)
        self._prepare_state()

    def has_registered_events(self, event: Any) -> bool:
        return event in self._allowed_events

    def add_event_handler(
        self, event_name: Any, handler: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> RemovableEventHandle:
        """Call `handler(*args, **kwargs)` on an event or trigger.

        The engine is passed too if a required parameter is left for it.
        """
        points = self._points(event_name)
        check_handler(_name(points[0].event), handler, args, kwargs)
        owner = getattr(handler, "__self__", handler)
        owner = self._attaching or (owner if isinstance(owner, Extension) else None)
        calls: dict[object, Any] = {}
        for point in points:
            # One preparation, and so one warning, for all the events that bring no value.
            kind = point.event if point.event in _BRING_A_VALUE else None
            if kind not in calls:
                calls[kind] = prepare_call(kind, handler, args, kwargs, Dispatcher)

        first = self._serial + 1
        for index, point in enumerate(points):
            if index == 0 or point.unit is None:
                self._serial += 1
            channel = self._channels[point.event]
            priority = _priority_of(handler) if point.priority is None else point.priority
            call = calls.get(point.event) or calls[None]
            place = channel.place_of(point.unit)
            channel.add(
                Entry(handler, call, point.filter, priority, self._serial, point.unit, place, owner)
            )
        serials = range(first, self._serial + 1)
        return RemovableEventHandle(
            self, event_name, lambda engine: engine._remove(lambda e: e.serial in serials)
        )

    def on(self, event_name: Any, *args: Any, **kwargs: Any) -> Callable[[Handler], Handler]:
        """`add_event_handler` as a decorator."""
        self._points(event_name)

        def attach(handler: Handler) -> Handler:
            self.add_event_handler(event_name, handler, *args, **kwargs)
            return handler

        return attach

    def has_event_handler(self, handler: Callable[..., Any], event_name: Any = None) -> bool:
        return any(self._entries_of(handler, event_name))

    def remove_event_handler(self, handler: Callable[..., Any], event_name: Any) -> None:
        """Remove every attachment of this handler, or of one equal to it, from the event."""
        serials = {entry.serial for entry in self._entries_of(handler, event_name)}
        if not serials:
            raise ValueError(
                f"{describe(handler)} is not found among the handlers of {event_name}."
            )
        self._remove(lambda entry: entry.serial in serials)

    def handlers(self) -> list[Attached]:
        """Each attached handler, with its event, its priority and whether it has run yet."""
        entries = [(c.event, entry) for c in self._channels.values() for entry in c.entries]
        have_run = {entry.serial for _, entry in entries if entry.has_run}
        return [
            Attached(e.handler, event, e.priority, e.serial in have_run) for event, e in entries
        ]

    def fire_event(self, event_name: Any) -> None:
        """Run the handlers of a registered event now."""
        channel = self._channel(event_name)
        # Fired by hand, the two events that bring a value have none.
        self._fire(channel, *([None] if channel.event in _BRING_A_VALUE else []))

    def defer(self, callback: Callable[[Any], object]) -> None:
        """Call `callback(engine)` once, later in the event that is firing, at its priority.

        It runs after the handlers of the same priority. Outside any event it runs at once.
        """
        if self._deferred is None:
            callback(self)
        elif all(callback != waiting for _, waiting in self._deferred):
            self._deferred.append((_priority_of(callback), callback))
            self._deferred.sort(key=lambda pair: -pair[0])

    def _fire(self, channel: Channel, *value: object, entries: list[Entry] | None = None) -> None:
        self.last_event_name = channel.event
        reports = self._reports
        outer_place, outer_deferred = reports.place, self._deferred
        deferred = self._deferred = []
        counter = channel.counter or "iteration"
        count = getattr(self.state, counter)
        reached = _BEFORE_ALL
        try:
            for entry in channel.entries if entries is None else entries:
                # A handler that is added in front of the running one shifts the list: see rank.
                if (entry.due and entry.rested <= count < entry.due) or entry.rank <= reached:
                    continue
                reached = entry.rank
                while deferred and deferred[0][0] > entry.priority:
                    deferred.pop(0)[1](self)
                if entry.filter is None or entry.passes(self, count):
                    reports.place = entry.place or _INHERITED[outer_place]
                    entry.has_run = True
                    entry.call(self, *value)
                    count = getattr(self.state, counter)
            while deferred:
                deferred.pop(0)[1](self)
        finally:
            reports.place, self._deferred = outer_place, outer_deferred

    def _prepare_state(self) -> None:
        """Give the state, which the user may have replaced, this engine's counters."""
        state = self.state
        self._reports.follow(state)
        counters = {event: c.counter for event, c in self._channels.items() if c.counter}
        if counters != state.event_to_attr:
            state.event_to_attr = counters
        for counter in counters.values():
            if not hasattr(state, counter):
                setattr(state, counter, 0)

    def _points(self, trigger: Any) -> list[Point]:
        points = points_of(trigger)
        for point in points:
            if self._channel(point.event).counter is None and point.filter is not None:
                raise ValueError(
                    f"{_name(point.event)} has no counter to filter by. Give an event of your own "
                    'one with register_events(event, event_to_attr={event: "attribute"}).'
                )
        return points

    def _channel(self, event: Any) -> Channel:
        if not isinstance(event, str) and not is_event(event):
            order = " The event comes first: @engine.on(event), add_event_handler(event, handler)."
            raise ValueError(invalid_trigger(event) + (order if callable(event) else ""))
        if event not in self._channels:
            hint = suggestion(_name(event).upper(), map(_name, self._channels))
            raise ValueError(
                f"Event {_name(event)} is not a valid event for this engine.{hint} Register an "
                'event of your own with register_events, and write a trigger as (1, "epoch").'
            )
        return self._channels[event]

    def _entries_of(self, handler: object, trigger: Any) -> Iterator[Entry]:
        events = list(self._channels) if trigger is None else split_events(trigger)
        if isinstance(trigger, tuple | list):
            events = [point.event for point in points_of(trigger)]
        for event in events:
            if event in self._channels:
                yield from (e for e in self._channels[event].entries if e.handler == handler)

    def _remove(self, unwanted: Callable[[Entry], bool]) -> None:
        for channel in self._channels.values():
            channel.remove(unwanted)


_BEFORE_ALL = (-math.inf, 0)
_BRING_A_VALUE = (Events.EXCEPTION_RAISED, Events.TERMINATE_SINGLE_EPOCH)
_INHERITED: Any = {"step": "iteration", "iteration": "iteration", "outside": "outside"}


def _name(event: Any) -> str:
    return event if isinstance(event, str) else str(event.name)


def _priority_of(handler: object) -> float:
    owner = getattr(handler, "__self__", None)
    for holder in (handler, owner if isinstance(owner, Extension) else None):
        priority = getattr(holder, "priority", None)
        if is_priority(priority):
            return priority
    return Priority.EDITOR
