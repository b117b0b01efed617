"""Takes batches from the data, as a `for` loop would."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from stoker.data.loader import DataLoader
from stoker.data.parts import length_of, parts_of
from stoker.data.workers import start_pass
from stoker.messages import describe

END: Any = object()

_SAVED = ("is_open", "has_ended", "taken", "measured_length")
_being_read: ContextVar[tuple[object, ...]] = ContextVar("being_read", default=())


class DataFetcher:
    """`engine.loop.fetcher`: one pass over the data after another. A pass may span epochs."""

    def __init__(self) -> None:
        self.batches: Iterator[Any] = iter(())
        self.is_open = False
        self.has_ended = False  # The open pass has been read to its end.
        self.taken = 0  # From this pass. The loop counts.
        self.measured_length: int | None = None  # Of data without a length, once it has ended.
        self.keeps_data = False  # `run` leaves the data alone once it is in use, or was set.
        self.group_size: int | None = None
        """If set, an iteration gets a list of so many batches, or of those left in the pass."""
        self.make_iterator: Callable[[Iterable[Any]], Iterator[Any]] | None = None
        """A run's hook may set this, to start each pass in place of `iter`."""

    def open(self, data: Iterable[Any] | None) -> None:
        """Begin a pass."""
        start = self.make_iterator or start_pass
        self.batches = itertools.repeat(None) if data is None else start(data)
        self.is_open, self.has_ended, self.taken = True, False, 0

    def next_group(self, batches: Iterator[Any], end: Any) -> Any:
        """Stands in for `next`. The loop counts the group's last batch, and this the others."""
        if (batch := next(batches, end)) is end:
            return end
        group = [batch]
        for _ in range((self.group_size or 1) - 1):
            self.taken += 1
            if (batch := next(batches, end)) is end:
                self.taken -= 1
                # It is not asked again, since some iterators would start anew.
                self.batches, self.has_ended = iter(()), True
                break
            group.append(batch)
        return group

    def iterations_in(self, data: Iterable[Any] | None) -> int | None:
        """Those of one pass, if the data has a length."""
        length = length_of(data)
        return length and -(-length // (self.group_size or 1))

    def finish(self, data: Iterable[Any] | None) -> None:
        """If the pass has given all its batches, let it run to its end.

        A sampler may draw from its generator or count an epoch there, and workers shut down. A
        `for` loop does this before the code below it, so the engine does it before EPOCH_COMPLETED.
        """
        is_own_iterator = self.batches is data or (
            self.make_iterator and isinstance(data, Iterator)
        )
        if not is_own_iterator and self.taken == (length_of(data) or self.measured_length):
            extra = next(self.batches, END)
            self.has_ended = extra is END
            self.batches = iter(()) if extra is END else itertools.chain([extra], self.batches)

    def close(self) -> None:
        """Drop this pass. The next batch begins a new one."""
        self.batches, self.is_open = iter(()), False

    def reset(self, keeps_data: bool) -> None:
        """Drop this pass, and what was learnt about the data."""
        self.close()
        self.measured_length, self.keeps_data = None, keeps_data

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SAVED}

    def restore(self, saved: Mapping[str, Any], batches: Iterator[Any]) -> None:
        """Go on with a saved pass. `batches` are those that it had yet to give."""
        for name in _SAVED:
            setattr(self, name, saved[name])
        self.batches = batches


@contextmanager
def reading(data: object) -> Iterator[None]:
    """Note that a run reads this data, so that runs nested in it leave its epoch alone."""
    token = _being_read.set((*_being_read.get(), data))
    try:
        yield
    finally:
        _being_read.reset(token)


def is_inside_run() -> bool:
    return bool(_being_read.get())


def check_data(data: object) -> None:
    if data is not None and not isinstance(data, Iterable):
        fix = "Wrap a dataset in a DataLoader." if hasattr(data, "__getitem__") else ""
        raise TypeError(
            f"the data must be iterable, but is {describe(data)}. "
            + (fix or "Pass a DataLoader, a list of batches or a generator.")
        )


def set_epoch(data: object, epoch: int) -> None:
    """Call `set_epoch` on the data and its parts, but not on those that an outer run reads."""
    shared = {id(part) for outer in _being_read.get()[:-1] for part in parts_of(outer)}
    for part in parts_of(data):
        if id(part) in shared:
            continue
        if getattr(type(part), "set_epoch", None) is DataLoader.set_epoch:
            part.seeding.set_epoch(epoch)  # Its own method would reach the shared parts too.
        elif callable(getattr(part, "set_epoch", None)):
            part.set_epoch(epoch)
