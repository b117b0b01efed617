"""Takes batches from the data, as a `for` loop would."""

import itertools
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any

from stoker.messages import describe

END: Any = object()

enclosing_data: ContextVar[tuple[object, ...]] = ContextVar("enclosing_data", default=())
"""The data of the runs that this one is nested in, as an evaluation is in training."""


class Feed:
    """One pass over the data after another. A pass may span epochs, or end inside one."""

    def __init__(self) -> None:
        self.batches: Iterator[Any] = iter(())
        self.is_open = False
        self.taken = 0  # From this pass. The loop counts.
        self.measured_length: int | None = None  # Of data without a length, once it has ended.

    def open(self, data: Iterable[Any] | None) -> Iterator[Any]:
        """Begin a pass, unless one is under way."""
        if not self.is_open:
            self.batches = itertools.repeat(None) if data is None else iter(data)
            self.is_open, self.taken = True, 0
        return self.batches

    def finish(self, data: Iterable[Any] | None) -> None:
        """If the pass has given all its batches, let it run to its end.

        A sampler may draw from its generator or count an epoch there, and workers shut down. A
        `for` loop gets there before the code below it, so we do before the epoch's handlers.
        """
        if self.batches is not data and self.taken == (length_of(data) or self.measured_length):
            extra = next(self.batches, END)
            self.batches = iter(()) if extra is END else itertools.chain([extra], self.batches)

    def close(self) -> None:
        """Drop this pass. The next batch begins a new one."""
        self.batches, self.is_open = iter(()), False

    def reset(self) -> None:
        """Drop this pass, and what was learnt about the data."""
        self.close()
        self.measured_length = None


def check_data(data: object) -> None:
    if data is not None and not isinstance(data, Iterable):
        fix = "Wrap a dataset in a DataLoader." if hasattr(data, "__getitem__") else ""
        raise TypeError(
            f"the data must be iterable, but is {describe(data)}. "
            + (fix or "Pass a DataLoader, a list of batches or a generator.")
        )


def length_of(data: Any) -> int | None:
    try:
        return len(data)
    except TypeError:  # Also from a DataLoader whose dataset has no length.
        return None


def parts_of(data: object) -> list[Any]:
    """The data itself, and the samplers and dataset behind it, each once."""
    batch_sampler = getattr(data, "batch_sampler", None)
    parts = [
        data,
        getattr(data, "sampler", None),
        batch_sampler,
        getattr(batch_sampler, "sampler", None),
        getattr(data, "dataset", None),
    ]
    return list({id(part): part for part in parts if part is not None}.values())


def set_epoch(data: object, epoch: int) -> None:
    """Tell whatever wants to know the epoch, apart from what an enclosing run is reading."""
    shared = {id(part) for outer in enclosing_data.get()[:-1] for part in parts_of(outer)}
    for part in parts_of(data):
        if id(part) not in shared and callable(getattr(part, "set_epoch", None)):
            part.set_epoch(epoch)
