"""Keeps work that is done over and over, like rewriting a file, to a share of the run's time."""

import time


class Budget:
    """Time the work with `with budget:`, and skip it while `budget.spent` is true.

    However the cost of one piece grows, the total stays linear in the length of the run.
    """

    def __init__(self, share: float, allowance: float = 0.0) -> None:
        self._share = share
        self._free_from = time.perf_counter() - allowance / share

    @property
    def spent(self) -> bool:
        return time.perf_counter() < self._free_from

    def __enter__(self) -> None:
        self._began = time.perf_counter()

    def __exit__(self, *exception: object) -> None:
        self._free_from += (time.perf_counter() - self._began) / self._share
