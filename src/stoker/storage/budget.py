"""Limits repeated work, such as rewriting a file, to a share of the run's time."""

import time


class TimeBudget:
    """Time the work with `with budget:`, and skip it while `budget.spent` is true.

    The total stays linear in the length of the run, even if each repetition costs more.
    """

    def __init__(self, share: float, allowance: float = 0.0) -> None:
        self._share = share
        self._free_from = time.perf_counter() - allowance / share

    @property
    def spent(self) -> bool:
        return time.perf_counter() < self._free_from

    def charge(self, seconds: float) -> None:
        """For a cost that the clock does not show, such as the load on a shared disk."""
        self._free_from += seconds

    def __enter__(self) -> None:
        self._began = time.perf_counter()

    def __exit__(self, *exception: object) -> None:
        self._free_from += (time.perf_counter() - self._began) / self._share
