"""Requests to stop, pause or save a run, and how several ranks agree on them."""

import time
from collections.abc import Callable, Mapping
from typing import Any, Literal, get_args

from stoker.distributed.voting import Voting
from stoker.engine.loop_state import LoopState
from stoker.messages import describe

Reason = Literal["stop", "end_epoch", "pause", "suspend", "save", "safe_point"]
"""The loop acts on the first three after the event that is firing, and on the others at the next
safe point. "suspend" ends the run without another event, once the run's hook has saved it.
"safe_point" asks for no more than a call of the hook, and is for one process only."""

_AFTER_EVENT = ("stop", "end_epoch", "pause")


class StopRequest(BaseException):
    """Unwinds the loop, as far as its reason says. EXCEPTION_RAISED handlers never see it."""

    def __init__(self, reason: Reason, at_max_iters: bool = False) -> None:
        self.reason, self.at_max_iters = reason, at_max_iters


class RunControl:
    """`engine.control`. A request wakes the loop's events, so the loop never polls for one.

    With several ranks, a rank that has a request waits briefly to see whether all have it, as they
    do if it comes from a counter. If not, it goes on, because the others may be waiting for it in
    their next step, and postpones the request to the next vote.
    """

    def __init__(self, loop_state: LoopState, wake: Callable[[], None]) -> None:
        self._loop, self._wake = loop_state, wake
        self.requests: dict[str, Any] = {}
        """The detail of each request that the loop has yet to act on, by its reason."""
        self.voting: Voting | None = None
        self.started_at = 0.0
        self.called_at = 0.0  # When `run` was last called, by `time.monotonic`.
        self._postponed: dict[str, Any] = {}
        self._agreed = ""

    def request(self, reason: Reason, detail: Any = True) -> None:
        """Make a request, or withdraw it with a false `detail`. A signal handler may call this."""
        if reason not in get_args(Reason):
            raise ValueError(f"the reason is {describe(reason)}, not one of {get_args(Reason)}.")
        if not detail:
            self.requests.pop(reason, None)
        elif reason == "suspend" and self.voting:  # It reaches each rank at another moment.
            self._postponed[reason] = detail
        else:
            self.requests[reason] = detail
            self._wake()

    def get(self, reason: Reason) -> Any:
        """The detail of a request, or False. A suspension counts before it is agreed on."""
        return self.requests.get(reason) or (
            reason == "suspend" and self._postponed.get(reason, False)
        )

    def clear(self, *reasons: str) -> None:
        for reason in reasons:
            self.requests.pop(reason, None)
            self._postponed.pop(reason, None)

    def elapsed(self) -> float:
        """The seconds since the run started, the same on all ranks."""
        return self.voting.elapsed if self.voting else time.perf_counter() - self.started_at

    def state_dict(self) -> dict[str, Any]:
        return {"terminate": self.get("stop"), "terminate_epoch": self.get("end_epoch")}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.request("stop", self.get("stop") or saved["terminate"])
        self.request("end_epoch", saved["terminate_epoch"])

    def vote(self, has_batches: bool = True) -> bool:
        """Give every rank the requests of all. Returns whether any has batches in this epoch."""
        if self.voting is None:
            return has_batches
        mine = self._postponed | self.requests | ({"batches": True} if has_batches else {})
        topic = "an iteration's end" if self._loop.in_epoch else "an epoch's end"
        agreed = self.voting.vote(topic, mine, int(self._loop.counters.iteration))
        any_has_batches = bool(agreed.pop("batches", False))
        self.clear(*agreed)
        self.requests.update(agreed)
        if not self._loop.in_epoch:
            self.clear("end_epoch")
        self._agreed = self._statement(_AFTER_EVENT)
        self._wake()
        return any_has_batches

    def agree(self, at_safe_point: bool) -> None:
        """Leave only requests that all ranks have: by a vote if one is due, or else a barrier."""
        if self.voting is None:
            return
        is_due = self._loop.counters.iteration >= self.voting.next_vote or not self._loop.in_epoch
        if at_safe_point and is_due:
            self.vote()
            return
        reasons = (*_AFTER_EVENT, "save") if at_safe_point else _AFTER_EVENT
        mine = [reason for reason in reasons if reason in self.requests]
        if not mine or self._statement(reasons) == self._agreed:
            return
        has_waited = self._postponed.keys() - {"suspend"}  # One wait between two votes is enough.
        if not has_waited and self.voting.is_unanimous(self._statement(reasons)):
            self._agreed = self._statement(_AFTER_EVENT)
        else:
            self._postponed.update({reason: self.requests.pop(reason) for reason in mine})

    def all_ranks_failed(self) -> bool:
        """After an exception: whether every rank has had one in this iteration."""
        return self.voting is None or self.voting.is_unanimous(self._statement(()) + "/error")

    def vote_after(self, iteration: int) -> None:
        """Move the next vote. There is one at each epoch's end in any case."""
        if self.voting:
            self.voting.next_vote = iteration
            self._wake()

    def _statement(self, reasons: tuple[str, ...]) -> str:
        requests = [(r, self.requests[r]) for r in reasons if r in self.requests]
        return f"{self._loop.counters.epoch}/{self._loop.counters.iteration}/{requests}"
