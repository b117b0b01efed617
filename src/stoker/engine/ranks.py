"""Joins an engine's run to those of the other ranks, and decides which means they share."""

import functools
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from stoker.distributed import ddp, gloo, rank, world_size
from stoker.distributed.barrier import barrier, count_call
from stoker.distributed.coordinator import Coordinator, connect
from stoker.distributed.voting import Voting
from stoker.engine.extension_list import ExtensionList
from stoker.engine.loop import Loop
from stoker.messages import say, warn
from stoker.reporting.window import Gather, Window, sharing

JOIN_SECONDS = 30.0
"""How long an engine without extensions waits for the other ranks to run theirs."""

_timed_out: set[str] = set()


class Ranks:
    """`engine.ranks`: this run's link to the other ranks. Without one, `coordinator.size` is 1."""

    def __init__(self, loop: Loop, extensions: ExtensionList, alone: bool) -> None:
        self._loop, self._control = loop, loop.control
        self._extensions, self._alone = extensions, alone
        self.coordinator = Coordinator()
        self._outer: tuple[Ranks, str] | None = None
        self._uneven: set[str] = set()  # The labels of what some rank lacks.

    @contextmanager
    def nested_in(self, outer: "Ranks", name: str) -> Iterator[None]:
        """Within the block, run as part of the outer engine's extension of that name.

        Each rank then goes at its own pace, without votes. They share only the epoch's means.
        """
        self._outer = outer, name
        try:
            yield
        finally:
            self._outer = None

    @contextmanager
    def joined(self) -> Iterator[None]:
        """Encloses each call of `run`."""
        self._control.called_at = time.monotonic()
        token = sharing.set(None)
        try:
            if not self._extensions.are_running:
                self._join()
            sharing.set(self.gather_for if self.coordinator.size > 1 else None)
            with voting.watch.watching() if (voting := self._control.voting) else nullcontext():
                yield
        except BaseException:
            if self._control.voting:
                self._control.voting.coordinator.close()
            raise
        finally:
            sharing.reset(token)
            if not self._extensions.are_running:
                self.coordinator, self._control.voting = Coordinator(), None

    @property
    def is_writer(self) -> bool:
        """Rank 0 writes a run's files, and any rank those of a run that is its own."""
        is_own = self.coordinator.size == 1 and (self._alone or not ddp.is_in_uneven_join())
        return rank() == 0 or is_own

    def compare_lengths(self, length: int | None) -> None:
        """At a run's start. Inside DDP's `join`, ranks whose data may differ go on separately.

        One that runs out of data must reach the end of the block, where it stands in for itself in
        the others' steps. So it may not wait for them in any exchange before that.
        """
        if self._control.voting is None or self._extensions.saver is not None:
            return
        lengths = set(self.coordinator.gather("the length of the data", length))
        if len(lengths) == 1 and None not in lengths:
            return
        joins = ddp.open_joins()
        if all(self.coordinator.gather("the length of the data", bool(joins))):
            ddp.note_uneven_data(joins)
            self.coordinator, self._control.voting = Coordinator(), None
            if rank() == 0:
                say("Inside join(), each rank has its own means, and the log holds rank 0's.")

    def leave(self) -> None:
        """After an error: give the ranks that wait for this one an error too."""
        if self._control.voting:
            self._control.voting.coordinator.leave()

    def all_have(self, label: str) -> bool:
        """Whether there are several ranks, and all have this extension or handler."""
        return self.coordinator.size > 1 and label not in self._uneven

    def gather_for(self, window: Window, default: str | None = None) -> Gather | None:
        """A window is shared unless some rank lacks its listener, or the handler that reads it.

        `default` stands for that handler. With "", a window that is no listener is not shared.
        """
        is_epoch = window is self._loop.reports.epoch
        if self._outer is not None:
            outer, name = self._outer
            return outer.gather_for(window, name if is_epoch else "")
        default = self._loop.dispatcher.caller if default is None else default
        label = "the epoch" if is_epoch else self._window_labels().get(id(window), default)
        return functools.partial(self._gather, label) if label and self.all_have(label) else None

    def _gather(self, label: str, value: Any) -> list[Any]:
        self._control.vote_after(0)  # Means lead to the same requests on all ranks.
        return self.coordinator.gather(f"the means of {label}", value)

    def _window_labels(self) -> dict[int, str]:
        windows = self._loop.reports.routes.windows()
        return {id(window): getattr(owner, "name", "a window") for window, owner in windows}

    def _join(self) -> None:
        if self._outer is not None:
            outer, name = self._outer
            self.coordinator = outer.coordinator if outer.all_have(name) else Coordinator()
        elif world_size() == 1 or self._alone or ddp.is_in_uneven_join():
            return
        elif run := _wait_for_all(self._loop.step, must_join=bool(list(self._extensions))):
            self._control.voting = Voting(connect(run), run)
            self.coordinator = self._control.voting.coordinator
            self._compare()

    def _compare(self) -> None:
        """Find what some rank lacks. It must make no exchange, which that rank would miss."""
        names = [extension.name for extension in self._extensions]
        handlers = {entry.label for entry in self._loop.dispatcher.entries() if entry.owner is None}
        mine = Counter([*names, *handlers])
        mine["a window"] = list(self._window_labels().values()).count("a window")
        gathered = self.coordinator.gather("a run's start", (mine, self._extensions.saver is None))
        counts, hooks = zip(*gathered, strict=True)
        if len(set(hooks)) > 1:
            raise ValueError(
                "Checkpoint is attached on some ranks only. Attach it on all: each has its own RNG "
                "state and position in the data to save."
            )
        self._uneven = {label for label in mine if len({each[label] for each in counts}) > 1}
        if uneven := sorted(self._uneven.intersection(names)):
            warn(
                f"{', '.join(uneven)} is not attached alike on all ranks, so on rank {rank()} it "
                "sees only that rank's reports. Attach it on all: only rank 0 writes."
            )


def _wait_for_all(step: Any, must_join: bool) -> str | None:
    """A name that this run has on every rank, or None if they do not all start it."""
    step = getattr(step, "func", step)
    name = getattr(step, "__qualname__", type(step).__name__)
    run = f"{name}/{count_call(name)}"
    # A script may evaluate on one rank alone. With extensions it is probably training, so wait.
    timeout = 0.0 if name in _timed_out else JOIN_SECONDS
    if must_join:
        timeout = gloo.timeout().total_seconds()
    overdue = (
        f"rank {rank()} is waiting for the other ranks to run the engine of {name}. If it is meant "
        "to run on this rank only, write Engine(step, alone=True)."
    )
    if barrier(run, timeout, overdue):
        return run
    if must_join:
        raise RuntimeError(f"after the process group's timeout of {timeout:.0f} s, {overdue}")
    if name not in _timed_out:
        _timed_out.add(name)
        warn(
            f"not all ranks ran the engine of {name} within {JOIN_SECONDS:.0f} s, so on rank "
            f"{rank()} it runs alone, and its means are this rank's own. Run it on all ranks, or "
            "write Engine(step, alone=True)."
        )
    return None
