"""Barriers on the process group's store. Unlike a collective, they can give up on a rank."""

import math
import time

from torch import distributed

from stoker.messages import warn

_ALL, _SOME = b"all", b"some"
_OVERDUE_SECONDS = 60


def barrier(name: str, timeout: float, overdue: str | None = None) -> bool:
    """Whether all ranks call this within `timeout` seconds. Those that do get the same answer.

    `overdue` is a warning to give after a minute's wait.
    """
    store, verdict = _store(), f"stoker/{name}/verdict"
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
    _store().add(f"stoker/{name}/yes", value)
    barrier(name, math.inf)
    return _store().add(f"stoker/{name}/yes", 0) > 0


def count_call(name: str) -> int:
    """How often this rank has called this with that name, since it joined the process group."""
    return _store().add(f"stoker/{name}/rank-{distributed.get_rank()}", 1)


def _store() -> distributed.Store:
    return distributed.distributed_c10d._get_default_store()
