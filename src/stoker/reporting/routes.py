"""Finds the listeners of each reported key."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, cast

import torch
from torch import Tensor

from stoker.media import Media
from stoker.messages import describe
from stoker.reporting.keys import Keys
from stoker.reporting.values import Number
from stoker.reporting.window import Sum, Window

Listener = Callable[[str, Number | Media, Number], object]
Source = Literal["step", "handler"]


class Route:
    """The listeners of one key. For numbers, plain windows are replaced by their sums."""

    __slots__ = ("listeners", "others", "sums")

    def __init__(self, key: str, listeners: list[Listener]) -> None:
        self.listeners = listeners
        self.sums: list[Sum] = []
        self.others: list[Listener] = []
        for listener in listeners:
            if getattr(listener, "__func__", None) is Window.add:
                self.sums.append(cast(Any, listener).__self__.sum_of(key))
            else:
                self.others.append(listener)

    def send(self, key: str, value: Number | Media, weight: Number) -> None:
        listeners = self.listeners
        if not isinstance(value, Media):
            # A mean of no samples is often NaN, and NaN times a weight of 0 would spoil the sum.
            if isinstance(weight, Tensor):
                value = torch.where(weight > 0, value, torch.zeros_like(weight))
            elif not weight:
                return
            listeners = self.others
            for entry in self.sums:
                entry.add(value, weight)
        for listener in listeners:
            listener(key, value, weight)


class _Subscription(NamedTuple):
    listener: Listener
    keys: Keys
    source: Source | None
    owner: object


class Routes:
    """Matches a key against the listeners' patterns once, not at each report."""

    def __init__(self) -> None:
        self._known: dict[Source, dict[str, Route]] = {"step": {}, "handler": {}}
        self.direct: dict[Source, dict[str, Route]] = {"step": {}, "handler": {}}
        """The routes of the keys whose last value was a tensor without dimensions."""
        self.seen: dict[str, None] = {}
        self._subscriptions: list[_Subscription] = []

    def listen(self, listener: Listener, keys: Keys, source: Source | None, owner: object) -> None:
        if not callable(listener):
            raise TypeError(
                f"listen takes a function such as window.add, not {describe(listener)}."
            )
        if source not in (None, "step", "handler"):
            raise ValueError(f'source= is {describe(source)}, not "step" or "handler".')
        self._subscriptions.append(_Subscription(listener, keys, source, owner))
        self.forget()

    def windows(self) -> list[tuple[Window, object]]:
        """Each window that listens, with the extension that connected it."""
        bound = ((getattr(s.listener, "__self__", None), s.owner) for s in self._subscriptions)
        return [(window, owner) for window, owner in bound if isinstance(window, Window)]

    def release(self, owner: object) -> None:
        self._subscriptions = [s for s in self._subscriptions if s.owner is not owner]
        self.forget()

    def find(self, key: str, source: Source) -> Route:
        route = self._known[source].get(key)
        if route is None:
            self.seen[key] = None
            wanted = [
                s for s in self._subscriptions if s.source in (None, source) and key in s.keys
            ]
            route = self._known[source][key] = Route(key, [s.listener for s in wanted])
        return route

    def forget(self) -> None:
        for routes in (*self._known.values(), *self.direct.values()):
            routes.clear()
