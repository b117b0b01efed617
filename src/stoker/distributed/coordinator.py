"""Exchanges Python values between the ranks of a run, of which there may be only one."""

import itertools
import pickle
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

from stoker.distributed import gloo
from stoker.distributed.barrier import any_rank
from stoker.messages import warn

Result = TypeVar("Result")

_SMALL_BYTES = 512
_OVERDUE_SECONDS = 60


class Coordinator:
    """That of one process. All ranks make the same calls, and `topic` names each of them."""

    rank, size = 0, 1
    process_group: Any = None

    def gather(self, topic: str, value: Any) -> list[Any]:
        """Every rank's `value`, in the order of the ranks."""
        return [value]

    def run_on_all(self, topic: str, work: Callable[[], Result]) -> list[Result]:
        """Every rank's result of `work()`. If it raises on one rank, this raises on all."""
        return [work()]

    def for_thread(self) -> "Coordinator":
        """A second coordinator, for a background thread to use at the same time."""
        return self


class RankCoordinator(Coordinator):
    """That of several ranks, which create it together. If their topics differ, all get an error.

    It has a gloo group of its own, so that its collectives are never paired with the model's, and
    never wait for an accelerator.
    """

    def __init__(self) -> None:
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        self._world = distributed.group.WORLD
        self.process_group = gloo.new_group()
        self._timeout = gloo.timeout().total_seconds()
        self._for_thread: RankCoordinator | None = None
        self.is_waiting = False
        self.while_waiting: Callable[[], None] = lambda: None
        """Called each second while an exchange lasts. It may raise, to give that up."""

    @property
    def is_open(self) -> bool:
        return self.process_group is not None and self._world is distributed.group.WORLD

    def close(self) -> None:
        if self._for_thread is not None:
            self._for_thread.close()
        self.leave()

    def leave(self) -> None:
        """Give ranks that wait for this one an error at once. A background write goes on."""
        if self.is_open:
            distributed.destroy_process_group(self.process_group)
        self.process_group = self._world = None

    def for_thread(self) -> Coordinator:
        self._for_thread = self._for_thread or RankCoordinator()
        return self._for_thread

    def gather_small(self, topic: str, value: Any) -> list[Any]:
        """`gather` for a few numbers, in one collective instead of two."""
        received = self._all_gather(topic, pickle.dumps((topic[:100], value)), _SMALL_BYTES)
        for rank, (other, _) in enumerate(received):
            if other != topic[:100]:
                raise RuntimeError(
                    f"the ranks are out of sync: rank {self.rank} is at {topic}, and rank {rank} "
                    f"at {other}. Give every rank the same extensions and limits, and training "
                    "data with as many batches, and read means on all ranks or on none."
                )
        return [value for _, value in received]

    def gather(self, topic: str, value: Any) -> list[Any]:
        message = pickle.dumps(value)
        return self._all_gather(topic, message, max(self.gather_small(topic, len(message))))

    def run_on_all(self, topic: str, work: Callable[[], Result]) -> list[Result]:
        try:
            result = work()
        except Exception as error:
            self.gather(topic, (f"{type(error).__name__}: {error}", None))
            raise
        outcomes = self.gather(topic, (None, result))
        for rank, (problem, _) in enumerate(outcomes):
            if problem is not None:
                raise RuntimeError(f"rank {rank} failed with {problem}")
        return [result for _, result in outcomes]

    def _all_gather(self, topic: str, message: bytes, size: int) -> list[Any]:
        assert len(message) <= size
        if not self.is_open:  # To torch, no group means the model's.
            raise RuntimeError(f"rank {self.rank} left its run after an error, before {topic}.")
        buffers = [bytearray(size) for _ in range(self.size)]
        tensors = [torch.frombuffer(buffer, dtype=torch.uint8) for buffer in buffers]
        mine = torch.frombuffer(bytearray(message.ljust(size, b"\0")), dtype=torch.uint8)
        began, self.is_waiting = time.monotonic(), True
        try:
            work = distributed.all_gather(tensors, mine, self.process_group, async_op=True)
            for seconds in itertools.count(1):
                with suppress(RuntimeError):  # In short turns, so that a second Ctrl-C is heard.
                    work.wait(timedelta(seconds=1))
                if work.is_completed():
                    break
                self.while_waiting()
                if seconds == _OVERDUE_SECONDS:
                    warn(self._overdue(topic, seconds))
            work.wait()
        except RuntimeError as error:
            if time.monotonic() - began >= self._timeout:
                raise RuntimeError(
                    f"{self._overdue(topic, self._timeout)} For a longer wait, call "
                    "init_process_group(timeout=...) before setup()."
                ) from error
            raise RuntimeError(
                f"rank {self.rank} has lost another rank, at {topic}. For the cause, see the error "
                "in that rank's output."
            ) from error
        finally:
            work, self.is_waiting = None, False  # A traceback would keep its sockets open.
        return [pickle.loads(buffer) for buffer in buffers]

    def _overdue(self, topic: str, seconds: float) -> str:
        return (
            f"rank {self.rank} has waited {seconds:.0f} s for the others, at {topic}. Unless one "
            "is busy, they are out of sync: the training data must have as many batches on each, "
            "and handlers that read means or report what a monitor watches must run on all."
        )


_cached: list[RankCoordinator] = []


def connect(run: str) -> RankCoordinator:
    """The same coordinator from run to run, unless an error has closed it on some rank."""
    if any_rank(f"{run}/closed", not _cached or not _cached[0].is_open):
        for coordinator in _cached:
            coordinator.close()
        _cached[:] = [RankCoordinator()]
    return _cached[0]
