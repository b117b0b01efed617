"""Notices when ranks with different numbers of batches have come to wait for each other.

That is harmless in an evaluation, so the numbers alone tell nothing. It is a deadlock once one rank
waits in an exchange of Stoker's, and another in a collective that the first has not begun. The
second can do nothing then, so it has a thread that says where it is. No iteration pays for this.
"""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import NamedTuple

import torch
from torch import distributed

from stoker.distributed.barrier import barrier, count_collectives, default_store
from stoker.distributed.coordinator import RankCoordinator

_PERIOD_SECONDS, _FAREWELL_SECONDS = 0.5, 2.0


class Batches(NamedTuple):
    """Those of one rank, in this epoch."""

    begun: int
    length: int | None
    have_ended: bool


class UnevenDataWatch:
    def __init__(self, coordinator: RankCoordinator, run: str) -> None:
        self._coordinator, self._run = coordinator, run
        self._blocked, self._error = f"stoker/{run}/blocked", f"stoker/{run}/uneven"
        self.batches: Callable[[], Batches] = lambda: Batches(0, None, False)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Within the block, a rank that waits in an exchange raises at such a deadlock."""
        coordinator, has_ended = self._coordinator, threading.Event()
        thread = threading.Thread(
            target=self._publish, args=[has_ended], name="stoker-ranks", daemon=True
        )
        outer, coordinator.while_waiting = coordinator.while_waiting, self._check
        thread.start()
        try:
            yield
        finally:
            coordinator.while_waiting = outer
            has_ended.set()
            thread.join()

    def explain(self, error: RuntimeError) -> None:
        """If this rank has failed because another has noticed the deadlock, raise that instead."""
        message = None
        with suppress(RuntimeError, ValueError):  # The store may have gone with its rank.
            if default_store().check([self._error]):
                message = default_store().get(self._error).decode()
                barrier(f"{self._run}/explained", _FAREWELL_SECONDS)
        if message:
            raise ValueError(message) from error

    def _publish(self, has_ended: threading.Event) -> None:
        earlier = None
        with suppress(RuntimeError, ValueError):
            while not has_ended.wait(_PERIOD_SECONDS):
                now = self._coordinator.rank, count_collectives(), self.batches()
                if now == earlier and not self._coordinator.is_waiting:
                    default_store().set(self._blocked, json.dumps(now))
                earlier = now

    def _check(self) -> None:
        store, mine = default_store(), self.batches()
        if not store.check([self._blocked]):
            return
        rank, collectives, batches = json.loads(store.get(self._blocked))
        theirs = Batches(*batches)
        lengths_differ = None not in (mine.length, theirs.length) and mine.length != theirs.length
        has_fewer = mine.have_ended and mine.begun < theirs.begun
        if collectives <= count_collectives() or not (lengths_differ or has_fewer):
            return
        own = mine.length if lengths_differ else mine.begun
        other = theirs.length if lengths_differ else f"at least {theirs.begun}"
        message = (
            f"the data has {own} batches on rank {self._coordinator.rank} and {other} on rank "
            f"{rank}, whose step waits for all ranks. Give each the same number, with "
            "DistributedSampler or run(..., epoch_length=n). A run without a Checkpoint may "
            "instead be enclosed in DDP's `with model.join():`."
        )
        store.set(self._error, message)
        _break_connections(rank)
        barrier(f"{self._run}/explained", _FAREWELL_SECONDS)  # This process may hold the store.
        raise ValueError(message)


def _break_connections(rank: int) -> None:
    """Make the blocked collective fail. gloo has no abort, but closes all sockets at a timeout."""
    if "gloo" in distributed.get_backend():
        with suppress(RuntimeError):
            work = distributed.irecv(torch.zeros(1), rank)
            assert work is not None
            work.wait(timedelta(milliseconds=1))
