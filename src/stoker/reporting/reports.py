"""`report`, and the part of an engine that receives it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal

import torch
from torch import Tensor
from torch.compiler import is_compiling

from stoker.media import Media
from stoker.messages import describe, warn
from stoker.reporting.batches import default_weight
from stoker.reporting.keys import Keys
from stoker.reporting.metrics import MetricsView
from stoker.reporting.routes import Routes, Source
from stoker.reporting.values import Number, checked_weight, one_element, scalar
from stoker.reporting.window import Window

Scope = Literal["step", "iteration", "outside"]
"""What is running: the step, a handler inside an iteration, or a handler outside any."""

_receiver: ContextVar["Reports | None"] = ContextVar("_receiver", default=None)


def report(values: Mapping[str, Any], *, weight: Any = None) -> None:
    """Send named numbers, or media, to the engine that is running this code.

    Call it from the step, a model or a handler. Outside a run, and in other threads, it does
    nothing. Under `torch.compile` it breaks the graph.

    What the step returns is reported too: the numbers, media and tensors without dimensions in a
    mapping, or a lone number as `loss`. The rest is ignored, and so is a key that the step has
    already passed to `report` in this iteration.

    At each epoch's end, before its handlers, `state.metrics` gets that epoch's means. What a
    handler reports is put there at once, for later handlers to see. An entry that a handler has
    assigned itself is never replaced.

    Means are summed in float64. No graph is kept, and memory does not grow with the number of
    reports. A value on an accelerator is summed there, and is read back only for a row of the log,
    a monitor, saved state or the epoch's end. MPS has no float64, so its values are read at once.

    >>> from stoker import Engine
    >>> def step(batch):
    ...     report({"per_batch": batch.mean()}, weight=1)
    ...     return {"per_sample": batch.mean(), "predictions": batch}
    >>> Engine(step).run(torch.tensor([1.0, 1, 1, 1, 0]).split(3)).metrics
    {'per_batch': 0.75, 'per_sample': 0.8}

    Args:
        values: By name: Python and NumPy numbers, wrappers from `stoker.media`, and tensors of
            one element, of any shape, dtype and device, with or without a graph.
        weight: The weight of these values in their means: a number, or a tensor such as
            `mask.sum()`. A report of weight 0 is not counted. Time-major batches and per-token
            losses need it, since the default is the batch's size. That is dimension 0 of the
            first tensor or array in the batch, searched through lists, tuples, mappings and
            dataclasses, or the number of sequences in a packed one. It is 1 if there is none,
            and outside an iteration.
    """
    if is_compiling():
        # Traced, the sums would become guards of the compiled code, and fail at every call.
        torch.compiler.disable(_report_eagerly)(values, weight)  # type: ignore[no-untyped-call]
    elif (reports := _receiver.get()) is not None:
        reports.add(values, weight)


def _report_eagerly(values: Mapping[str, Any], weight: Any) -> None:
    if (reports := _receiver.get()) is not None:
        reports.add(values, weight)


@contextmanager
def reporting_to(reports: "Reports | None") -> Iterator[None]:
    """Within the block, `report` sends to these, or with None nowhere."""
    token = _receiver.set(reports)
    try:
        yield
    finally:
        _receiver.reset(token)


class Reports:
    """Hands each reported value to the listeners that want it, and keeps the epoch's means.

    Every window sums for itself, so that no mean depends on when another window was read.
    """

    def __init__(self, state: Any) -> None:
        self.scope: Scope = "step"
        self.batch_weight: float | None = None  # If the loop has measured this batch already.
        self.has_dropped_output = False
        """The step has returned a tuple or a list, and has never called `report`."""
        self.epoch = Window()
        self.routes = Routes()
        self._epoch_is_ending = False
        self._metrics = MetricsView(state)
        self._reported_at: dict[str, int] = {}
        self._explained: set[str] = set()
        self.routes.listen(self.epoch.add, Keys(None), None, None)
        self.routes.listen(self._metrics.put_latest, Keys(None), "handler", None)

    def follow(self, state: Any) -> None:
        self._metrics.state = state

    def state_dict(self) -> dict[str, Any]:
        """The epoch's sums, the keys so far, and which of `state.metrics` are the engine's own."""
        keys, published = list(self.routes.seen), self._metrics.state_dict()
        return {"window": self.epoch.state_dict(), "reported": keys, "published": published}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Call it once `state.metrics` has been restored."""
        self.epoch.load_state_dict(saved["window"])
        self.routes.seen.update(dict.fromkeys(saved["reported"]))
        self._metrics.load_state_dict(saved["published"])

    def reset(self) -> None:
        """Forget the previous run."""
        self._metrics.clear()
        self.routes.forget()
        self.routes.seen.clear()
        self._reported_at.clear()
        self.has_dropped_output = False

    @contextmanager
    def ending_epoch(self) -> Iterator[None]:
        """Publish the epoch's means, and keep them up to date while its last handlers run."""
        means = self.epoch.means()
        self.routes.seen.update(dict.fromkeys(means))  # Some may be other ranks'.
        self._metrics.put_means(means)
        self._epoch_is_ending = True
        try:
            yield
        finally:
            self._epoch_is_ending = False

    def add(self, values: Mapping[str, Any], weight: Any) -> None:
        """Take the arguments of `report`."""
        if type(values) is not dict and not isinstance(values, Mapping):
            raise TypeError(
                f"report() takes a mapping from names to values, not {describe(values)}. "
                'Write report({"loss": loss}).'
            )
        if weight is not None:
            weight = checked_weight(weight)
        elif self.scope == "outside":
            weight = 1.0
        else:
            weight = self.batch_weight or default_weight(self._metrics.state.batch)
        source: Source = "handler"
        if self.scope == "step":
            source = "step"
            for key in values:
                self._reported_at[key] = self._metrics.state.iteration
        self.send(values, weight, source)
        if self._epoch_is_ending:
            for key in values:
                if (mean := self.epoch.sum_of(key).mean()) is not None:
                    self._metrics.put_latest(key, mean, weight)

    def step_has_reported(self, key: str) -> bool:
        """Whether it has called `report` with this key, in this iteration."""
        return bool(self._reported_at.get(key) == self._metrics.state.iteration)

    def send(self, values: Any, weight: Any = None, source: Source = "step") -> None:
        """Hand values to their listeners. Without a `weight`, they are what the step returned."""
        if is_output := weight is None:
            if type(values) is not dict or self._reported_at:
                values = self._unreported_part(values)
            weight = self.batch_weight or default_weight(self._metrics.state.batch)
        direct = self.routes.direct[source] if type(weight) is float and weight else {}
        for key in values:
            given = values[key]
            # Every step comes here with its loss, so a CPU tensor goes straight to the sums.
            # `tolist` gives a float only if it has no dimensions, which saves asking for those.
            if type(given) is Tensor and key in direct and given.is_cpu:
                try:
                    number: Any = given.tolist()
                except RuntimeError:  # It is sparse, say.
                    number = None
                if type(number) is float:
                    route, weighted = direct[key], number * weight
                    for entry in route.sums:
                        entry.total = entry.total + weighted
                        entry.weight = entry.weight + weight
                    if route.others:
                        for listener in route.others:
                            listener(key, number, weight)
                    continue
                del direct[key]
            value = self._if_counted(key, given, weight) if is_output else _checked(key, given)
            if value is not None:
                self.routes.find(key, source).send(key, value, weight)
                if type(given) is Tensor and given.is_cpu and not given.ndim:
                    direct[key] = self.routes.find(key, source)

    def _unreported_part(self, output: Any) -> Any:
        """`report({"loss": loss}, weight=tokens); return loss` means one loss, not two."""
        if type(output) is Tensor or not isinstance(output, Mapping):
            is_sequence = type(output) is not Tensor and isinstance(output, tuple | list)
            self.has_dropped_output = is_sequence and not self._reported_at
            output = {} if is_sequence or isinstance(output, Media) else {"loss": output}
        if not self._reported_at:
            return output
        now = self._metrics.state.iteration
        return {key: value for key, value in output.items() if self._reported_at.get(key) != now}

    def _if_counted(self, key: object, value: object, size: Number) -> Number | Media | None:
        """A value of the step's output, if it is one that counts as reported."""
        if not isinstance(key, str):
            return None
        counted = value if isinstance(value, Media) else scalar(value)
        # One element for a batch of one may be a prediction. For a larger batch it cannot be.
        meant_as_number = counted is None and isinstance(value, Tensor) and value.numel() == 1
        if meant_as_number and size > 1 and key not in self._explained:
            self._explained.add(key)
            warn(
                f"the step returned {key!r} as {describe(value)}, which is not averaged: of what "
                "a step returns, only real tensors without dimensions are. Return it with "
                ".squeeze(), or pass it to report()."
            )
        return counted


def _checked(key: object, value: object) -> Number | Media:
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
