"""Numbers the passes over some data, so that each can have its own seed."""

import operator
from collections.abc import Mapping
from typing import Any

from stoker.messages import describe


class Passes:
    """Names each pass `(epoch, repeat)`.

    Left alone, passes count as epochs 0, 1, 2, so a plain `for` loop gets what an engine would.
    After `set_epoch` they count as repeats of that epoch, so one that is longer than the data
    never meets the order of the epoch that follows.
    """

    def __init__(self) -> None:
        self.upcoming = (0, 0)
        self._was_set = False

    def set_epoch(self, epoch: int) -> None:
        if not hasattr(epoch, "__index__") or operator.index(epoch) < 0:
            raise ValueError(f"set_epoch takes a whole number from 0 up, not {describe(epoch)}.")
        self.upcoming, self._was_set = (operator.index(epoch), 0), True

    def begin(self) -> tuple[int, int]:
        epoch, repeat = self.upcoming
        self.upcoming = (epoch, repeat + 1) if self._was_set else (epoch + 1, 0)
        return epoch, repeat

    def state_dict(self) -> dict[str, Any]:
        return {"upcoming": list(self.upcoming), "was_set": self._was_set}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        epoch, repeat = state["upcoming"]
        self.upcoming, self._was_set = (epoch, repeat), state["was_set"]
