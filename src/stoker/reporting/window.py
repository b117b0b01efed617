"""Weighted means of what was reported during some stretch of a run."""

from collections.abc import Mapping
from typing import Any

from stoker.media import Media
from stoker.reporting.values import Number


class _Sum:
    """Floats until a value from an accelerator joins, then float64 tensors on that device."""

    __slots__ = ("constant", "total", "weight")

    def __init__(self, total: Number, weight: Number, constant: float | None) -> None:
        self.total, self.weight = total, weight
        # While all values are one float, that is the mean: 0.1 * 3 / 3 is not 0.1.
        self.constant = constant


class Window:
    """Collects reports until it is cleared. Its memory does not grow with their number.

    Connect it with `engine.listen(window.add)`. `media` holds the latest wrapper of each key.

    >>> window = Window()
    >>> window.add("accuracy", 1.0, 3)
    >>> window.add("accuracy", 0.5, 2)
    >>> window.means()
    {'accuracy': 0.8}
    """

    def __init__(self) -> None:
        self._sums: dict[str, _Sum] = {}
        self.media: dict[str, Media] = {}

    def add(self, key: str, value: Number | Media, weight: Number) -> None:
        """Take one value, in the form in which an engine hands it to its listeners."""
        constant = None
        if type(value) is float:
            constant = value
        elif isinstance(value, Media):
            self.media[key] = value
            return
        entry = self._sums.get(key)
        if entry is None:
            self._sums[key] = _Sum(value * weight, weight, constant)
            return
        # Never in place: a tensor may be shared with other windows, or be an inference tensor.
        entry.total = entry.total + value * weight
        entry.weight = entry.weight + weight
        if entry.constant != constant:
            entry.constant = None

    def means(self, *, read_back: bool = True) -> dict[str, float]:
        """The mean of each key. `read_back=False` leaves out those that are on an accelerator."""
        means = {}
        for key, entry in self._sums.items():
            if (read_back or isinstance(entry.total, float)) and (weight := float(entry.weight)):
                constant = entry.constant
                means[key] = float(entry.total) / weight if constant is None else constant
        return means

    def clear(self) -> None:
        self._sums = {}
        self.media = {}

    def state_dict(self) -> dict[str, Any]:
        """The sums, from which the means go on to the same bits. Media are not saved."""
        return {
            key: [float(entry.total), float(entry.weight), entry.constant]
            for key, entry in self._sums.items()
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._sums = {key: _Sum(*entry) for key, entry in state.items()}
        self.media = {}
