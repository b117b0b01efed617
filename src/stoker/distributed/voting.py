"""Lets ranks agree on requests, such as to stop, without a collective in every iteration."""

import time
from typing import Any

from stoker.distributed.barrier import barrier
from stoker.distributed.coordinator import RankCoordinator
from stoker.distributed.uneven import UnevenDataWatch

_VOTE_SECONDS, _MOST_ITERATIONS = 0.4, 64
_BARRIER_SECONDS = 2.0


class Voting:
    """The votes of one run. Each sets the next for about 0.4 seconds later, by rank 0's clock."""

    def __init__(self, coordinator: RankCoordinator, run: str) -> None:
        self.coordinator, self._run = coordinator, run
        self.watch = UnevenDataWatch(coordinator, run)
        self.next_vote = 0  # The iteration after which the next vote is due.
        self.elapsed = 0.0  # Rank 0's seconds since the run started, at the last vote.
        self._began = time.perf_counter()
        self._interval = 1
        self._voted_at: int | None = None

    def vote(self, topic: str, requests: dict[Any, Any], iteration: int) -> dict[Any, Any]:
        """The requests of all ranks together. Where two differ, the lower rank's counts."""
        since = 0 if self._voted_at is None else iteration - self._voted_at
        mine = (requests, time.perf_counter() - self._began, since)
        votes = self.coordinator.gather_small(topic, mine)
        _, elapsed, iterations = votes[0]
        if iterations:
            fitting = int(iterations * _VOTE_SECONDS / max(elapsed - self.elapsed, 1e-6))
            self._interval = max(1, min(fitting, 4 * self._interval, _MOST_ITERATIONS))
        self.elapsed, self._voted_at = elapsed, iteration
        self.next_vote = iteration + self._interval
        return {key: value for theirs, *_ in reversed(votes) for key, value in theirs.items()}

    def is_unanimous(self, statement: str) -> bool:
        """Between votes: whether every rank makes this same statement within two seconds."""
        return barrier(f"{self._run}/{statement}", _BARRIER_SECONDS)
