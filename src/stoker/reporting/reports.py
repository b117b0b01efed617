"""`report`, and the part of an engine that receives it."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from types import MethodType
from typing import Any, Literal, NamedTuple, cast

import torch
from torch import Tensor

from stoker.media import Media
from stoker.messages import describe, warn
from stoker.reporting.batches import batch_size
from stoker.reporting.keys import Keys
from stoker.reporting.metrics import Published
from stoker.reporting.values import Number, checked_weight, one_element, scalar
from stoker.reporting.window import Sum, Window

Listener = Callable[[str, Number | Media, Number], object]
Source = Literal["step", "handler"]
Place = Literal["step", "iteration", "outside"]
"""What is running: the step, a handler inside an iteration, or a handler outside any."""

receiver: ContextVar["Reports | None"] = ContextVar("receiver", default=None)


def report(values: Mapping[str, Any], *, weight: Any = None) -> None:
    """Send named numbers, or media, to the engine that is running this code.

    Means are weighted by `weight`, which is the batch's size unless given. Outside a run nothing
    happens, so a model may call this.

    >>> report({"loss": torch.tensor(0.25)}, weight=512)
    """
    if torch.compiler.is_compiling():
        # Traced, the sums would become guards of the compiled code, and fail at every call.
        torch.compiler.disable(_report)(values, weight)  # type: ignore[no-untyped-call]
    else:
        _report(values, weight)


def _report(values: Mapping[str, Any], weight: Any) -> None:
    reports = receiver.get()
    if reports is not None:
        reports.add(values, weight)


class _Subscription(NamedTuple):
    listener: Listener
    keys: Keys
    source: Source | None
    owner: object


class _Route:
    """The listeners of one key, and the same again as the sums of plain windows and the others."""

    __slots__ = ("listeners", "others", "sums")

    def __init__(self, key: str, listeners: list[Listener]) -> None:
        self.listeners = listeners
        self.sums: list[Sum] = []
        self.others: list[Listener] = []
        for listener in listeners:
            if isinstance(listener, MethodType) and listener.__func__ is Window.add:
                self.sums.append(cast(Window, listener.__self__)._sum_of(key))
            else:
                self.others.append(listener)


class Reports:
    """Hands each reported value to the listeners that want it, and keeps the epoch's means.

    Every window sums for itself, so that no mean depends on when another window was read.
    """

    def __init__(self, state: Any) -> None:
        self.state = state
        self.place: Place = "step"
        self.seen: dict[str, None] = {}
        self.epoch = Window()
        self._published = Published()
        self._subscriptions = [_Subscription(self.epoch.add, Keys(None), None, None)]
        self._routes: dict[Source, dict[str, _Route]] = {"step": {}, "handler": {}}
        self._handlers_keys: set[str] = set()
        self._reported_at: dict[str, int] = {}
        self._unlogged: set[str] = set()

    def listen(self, listener: Listener, keys: Keys, source: Source | None, owner: object) -> None:
        self._subscriptions.append(_Subscription(listener, keys, source, owner))
        self._forget_routes()

    def release(self, owner: object) -> None:
        self._subscriptions = [s for s in self._subscriptions if s.owner is not owner]
        self._forget_routes()

    def reset(self) -> None:
        """Forget the previous run."""
        self._published.withdraw(self.state.metrics)
        self._forget_routes()
        self.epoch.clear()
        self.seen.clear()
        self._reported_at.clear()

    def publish_means(self) -> None:
        """Put the epoch's means in `state.metrics`, in place of the step's earlier ones."""
        means = self.epoch.means()
        self._published.withdraw(self.state.metrics, keep=self._handlers_keys | set(means))
        self._published.put(self.state.metrics, means)

    def add(self, values: Mapping[str, Any], weight: Any) -> None:
        """Take the arguments of `report`. If one of them is refused, none is counted."""
        if type(values) is not dict and not isinstance(values, Mapping):
            raise TypeError(
                f"report() takes a mapping from names to values, not {describe(values)}. "
                'Write report({"loss": loss}).'
            )
        checked = {key: _checked_value(key, value) for key, value in values.items()}
        if weight is not None:
            weight = checked_weight(weight)
        else:
            size = None if self.place == "outside" else batch_size(self.state.batch)
            weight = 1.0 if size is None else float(size)
        source: Source = "step"
        if self.place == "step":
            self._reported_at.update(dict.fromkeys(checked, self.state.iteration))
        else:
            source = "handler"
            self._handlers_keys.update(checked)
            numbers = {key: v for key, v in checked.items() if not isinstance(v, Media)}
            self._published.put(self.state.metrics, numbers)
        routes = self._routes[source]
        for key, value in checked.items():
            route = routes.get(key) or self._route(key, source)
            # A mean of no samples is often NaN, and NaN times a weight of 0 would spoil the sum.
            if not isinstance(value, Media):
                if isinstance(weight, Tensor):
                    value = torch.where(weight > 0, value, torch.zeros_like(weight))
                elif not weight:
                    continue
            for listener in route.listeners:
                listener(key, value, weight)

    def add_output(self, output: Any) -> None:
        """Take the numbers and media in what the step returned, and pass over the rest."""
        if type(output) is not dict and not isinstance(output, Mapping):
            if type(output) is tuple or isinstance(output, Media):
                return
            output = {"loss": output}
        if self._reported_at:
            output = self._not_yet_reported(output)
        size = batch_size(self.state.batch)
        if size == 0:
            return
        weight, routes = float(size or 1), self._routes["step"]
        for key, given in output.items():
            # Every step comes here with its loss, so that case goes straight to the sums.
            route = routes.get(key)
            if route is not None and type(given) is Tensor and given.is_cpu and not given.ndim:
                number = given.item()
                if type(number) is float:
                    for entry in route.sums:
                        entry.total = entry.total + number * weight
                        entry.weight = entry.weight + weight
                    for listener in route.others:
                        listener(key, number, weight)
                    continue
            value = given if isinstance(given, Media) else scalar(given)
            if value is None:
                self._explain_if_meant_as_number(key, given, weight)
            elif isinstance(key, str):
                for listener in (route or self._route(key, "step")).listeners:
                    listener(key, value, weight)

    def _not_yet_reported(self, output: Mapping[str, Any]) -> dict[str, Any]:
        """`report({"loss": loss}, weight=tokens); return loss` means one loss, not two."""
        now = self.state.iteration
        return {key: value for key, value in output.items() if self._reported_at.get(key) != now}

    def _explain_if_meant_as_number(self, key: str, value: object, size: float) -> None:
        # One element for a batch of one may be a prediction. For a larger batch it cannot be.
        if (
            isinstance(value, Tensor)
            and value.numel() == 1
            and value.ndim
            and key not in self._unlogged
            and size > 1
        ):
            self._unlogged.add(key)
            warn(
                f"the step returned {key!r} as {describe(value)}, which is not averaged: of what "
                "a step returns, only tensors without dimensions are. Return it with .squeeze(), "
                "or pass it to report()."
            )

    def _route(self, key: str, source: Source) -> _Route:
        self.seen[key] = None
        wanted = [s for s in self._subscriptions if s.source in (None, source) and key in s.keys]
        route = self._routes[source][key] = _Route(key, [s.listener for s in wanted])
        return route

    def _forget_routes(self) -> None:
        for routes in self._routes.values():
            routes.clear()


def _checked_value(key: object, value: object) -> Number | Media:
    if not isinstance(key, str):
        raise TypeError(f"report() takes names that are strings, not {describe(key)}.")
    number = one_element(value)
    if number is not None:
        return number
    if isinstance(value, Media):
        return value
    problem = ValueError if hasattr(value, "shape") else TypeError
    raise problem(
        f"report() got {describe(value)} for {key!r}, but can average only one real number. "
        "Reduce it with .mean(), leave the key out, or wrap it in Vector, Image, Histogram or "
        "Text from stoker.media to have it shown."
    )
