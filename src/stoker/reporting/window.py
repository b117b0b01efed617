"""Weighted means of what was reported between two points of a run."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from stoker.media import Media
from stoker.reporting.values import Number

Gather = Callable[[Any], list[Any]]
"""Takes this rank's value, and returns every rank's."""

sharing: ContextVar["Callable[[Window], Gather | None] | None"] = ContextVar(
    "sharing", default=None
)
"""Set while an engine runs on several ranks. It tells how they share a window, if they do."""


class Sum:
    """The running sum of one key. It moves to an accelerator if a value comes from there."""

    __slots__ = ("first", "first_weight", "total", "weight")

    def __init__(self) -> None:
        self.set()

    def set(
        self, total: float = 0.0, weight: float = 0.0, first: float = 0.0, first_weight: float = 0.0
    ) -> None:
        self.total: Number = total
        self.weight: Number = weight
        # If one float has all the weight, it is the mean: 0.1 * 3 / 3 is not 0.1.
        self.first, self.first_weight = first, first_weight

    def add(self, value: Number, weight: Number) -> None:
        # Never in place, which is refused for a tensor made in inference mode.
        self.total = self.total + value * weight
        self.weight = self.weight + weight
        if not isinstance(value, float) or isinstance(weight, Tensor):
            return
        if value == self.first or not self.first_weight:
            self.first = value
            self.first_weight += weight

    def mean(self) -> float | None:
        """None if nothing with a weight has been added."""
        weight = float(self.weight)
        if not weight:
            return None
        return self.first if weight == self.first_weight else float(self.total) / weight


class Window:
    """Weighted means of what has been reported since it was last cleared.

    Connect it with `engine.listen(window.add)`. Its memory does not grow with the number of
    reports.

    >>> window = Window()
    >>> window.add("accuracy", 1.0, 3)
    >>> window.add("accuracy", 0.5, 2)
    >>> window.means()
    {'accuracy': 0.8}

    Attributes:
        media (dict[str, Media]): The latest image, vector, histogram or text of each key.
    """

    def __init__(self) -> None:
        self._sums: defaultdict[str, Sum] = defaultdict(Sum)
        self.media: dict[str, Media] = {}

    def add(self, key: str, value: Number | Media, weight: Number) -> None:
        """Take one value, in the form in which an engine hands it to its listeners."""
        if isinstance(value, Media):
            self.media[key] = value
        else:
            self.sum_of(key).add(value, weight)

    def means(self, *, read_back: bool = True) -> dict[str, float]:
        """The mean of each key. During a run it is over all ranks, which must all call this.

        Args:
            read_back: With False it waits for nothing. It then leaves out the other ranks, and
                keys whose sums are on an accelerator.
        """
        if read_back and (gather := self._gather()):
            return _joined(gather(self.state_dict())).means(read_back=False)
        means = {}
        for key, entry in self._sums.items():
            if (read_back or isinstance(entry.total, float)) and (mean := entry.mean()) is not None:
                means[key] = mean
        return means

    def has_reports(self) -> bool:
        """Whether any rank has added a number or media. All ranks must call this."""
        has_some = bool(self.media) or any(float(entry.weight) for entry in self._sums.values())
        return any(gather(has_some)) if (gather := self._gather()) else has_some

    def clear(self) -> None:
        """Forget all numbers and media."""
        for entry in self._sums.values():
            entry.set()
        self.media = {}

    def state_dict(self) -> dict[str, Any]:
        """The sums, from which the means go on to the same bits. Media are not saved."""
        return {
            key: [float(entry.total), float(entry.weight), entry.first, entry.first_weight]
            for key, entry in self._sums.items()
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace its contents with the sums that `state_dict` gave."""
        self.clear()
        for key, numbers in state.items():
            self.sum_of(key).set(*numbers)

    def sum_of(self, key: str) -> Sum:
        """A key's running sum. It stays the same object, so an engine may add to it directly."""
        return self._sums[key]

    def _gather(self) -> Gather | None:
        gather_for = sharing.get()
        return gather_for(self) if gather_for else None


def _joined(states: list[dict[str, Any]]) -> Window:
    """Summed in the order of the ranks, so that all get the same bits."""
    window = Window()
    for state in states:
        for key, (total, weight, first, first_weight) in state.items():
            entry = window.sum_of(key)
            entry.total, entry.weight = entry.total + total, entry.weight + weight
            if first == entry.first or not entry.first_weight:
                entry.first, entry.first_weight = first, entry.first_weight + first_weight
    return window
