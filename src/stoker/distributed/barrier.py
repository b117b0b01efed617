"""Barriers on the process group's store. Unlike a collective, they can give up on a rank.

All private names of the process group are here.
"""

import math
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

from torch import distributed

from stoker.messages import warn

_ALL, _SOME = b"all", b"some"
_OVERDUE_SECONDS = 60


def barrier(name: str, timeout: float, overdue: str | None = None) -> bool:
    """Whether all ranks call this within `timeout` seconds. Those that do get the same answer.

    `overdue` is a warning to give after a minute's wait.
    """
    store, verdict = default_store(), f"stoker/{name}/verdict"
    if store.add(f"stoker/{name}/count", 1) == distributed.get_world_size():
        return store.compare_set(verdict, "", _ALL.decode()) == _ALL
    began = time.monotonic()
    while not store.check([verdict]) and (waited := time.monotonic() - began) < timeout:
        if overdue and waited > _OVERDUE_SECONDS:
            warn(overdue)
            overdue = None
        time.sleep(min(0.0002 + waited / 10, 0.05))
    return store.compare_set(verdict, "", _SOME.decode()) == _ALL


def any_rank(name: str, value: bool) -> bool:
    """Whether `value` is true on any rank. All ranks must call this."""
    default_store().add(f"stoker/{name}/yes", value)
    barrier(name, math.inf)
    return default_store().add(f"stoker/{name}/yes", 0) > 0


def count_call(name: str) -> int:
    """How often this rank has called this with that name, since it joined the process group."""
    return default_store().add(f"stoker/{name}/rank-{distributed.get_rank()}", 1)


def unused_prefix(store: Any, rank: int, size: int) -> str:
    """A prefix for keys that is the same on all ranks, and that no earlier start has used.

    After a restart, torchrun's store still holds the keys of the dead ranks, and each agent has its
    own count of restarts. So each rank draws a new number, and rank 0 answers it with its own.
    """
    number = store.add("stoker/starts", 1)
    if rank:
        prefix: str = store.get(f"stoker/starts/{number}").decode()
        store.add(f"{prefix}/answered", 1)
        return prefix
    prefix, answered = f"start-{number}", max(0, number - size)
    deadline = time.monotonic() + store.timeout.total_seconds()
    while (count := 1 + store.add(f"{prefix}/answered", 0)) < size:
        if time.monotonic() > deadline:
            raise TimeoutError(
                f"only {count} of {size} ranks called setup() within {store.timeout}. Call it on "
                "every rank, and check that all have started."
            )
        drawn = store.add("stoker/starts", 0)
        for other in range(answered + 1, drawn + 1):
            store.set(f"stoker/starts/{other}", prefix)
        answered = drawn
        time.sleep(0.01)
    return prefix


def default_store() -> distributed.Store:
    return distributed.distributed_c10d._get_default_store()


def default_timeout() -> timedelta | None:
    """The default group's, unless its back end does not tell."""
    group: Any = distributed.group.WORLD
    with suppress(AttributeError, IndexError, RuntimeError):
        return group._get_backend(group._device_types[0]).options._timeout  # type: ignore[no-any-return]
    return None


def count_collectives() -> int:
    """How many this rank has begun on the default group, or 0 if its back end does not count."""
    group: Any = distributed.group.WORLD
    with suppress(AttributeError, RuntimeError):
        return int(group._get_sequence_number_for_group())
    return 0
