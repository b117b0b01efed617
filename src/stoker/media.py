"""Wrappers for reported values that are shown, not averaged.

The latest one of each key in a window goes to the sinks, and not into the log. A wrapper's `value`
is a copy without a graph, on the device that it came from, so later changes do not reach it.

>>> Vector([1, 2, 3]).value
tensor([1, 2, 3])
"""

from typing import Any

import numpy as np
import torch

from stoker.messages import describe

__all__ = ["Histogram", "Image", "Text", "Vector"]


class Media:
    """The base of all wrappers."""

    value: Any

    def __repr__(self) -> str:
        return f"{type(self).__name__}({describe(self.value)})"


class _Array(Media):
    value: torch.Tensor

    def __init__(self, x: Any) -> None:
        if isinstance(x, torch.Tensor):
            self.value = x.detach().clone()
            return
        array = np.array(x)
        if array.dtype.kind not in "biuf":
            raise TypeError(
                f"{type(self).__name__} takes a tensor, array or list of real numbers, "
                f"not {describe(x)}."
            )
        self.value = torch.from_numpy(array)


class Vector(_Array):
    """A row of numbers, such as a score for each class."""

    def __init__(self, x: Any) -> None:
        super().__init__(x)
        if sum(size != 1 for size in self.value.shape) > 1:
            raise ValueError(
                f"Vector takes one row of numbers, not {describe(self.value)}. "
                "Flatten it, or wrap it in Image or Histogram."
            )
        self.value = self.value.reshape(-1)


class Image(_Array):
    """A picture, or a batch of pictures."""

    def __init__(self, x: Any) -> None:
        super().__init__(x)
        if not 2 <= self.value.ndim <= 4:
            raise ValueError(
                f"Image takes 2 to 4 dimensions, not {describe(self.value)}. "
                "Reshape it to its height and width."
            )


class Histogram(_Array):
    """Numbers of any shape, of which only the distribution matters."""


class Text(Media):
    """A piece of text, such as a generated sample."""

    value: str

    def __init__(self, s: str) -> None:
        if not isinstance(s, str):
            raise TypeError(f"Text takes a string, not {describe(s)}. Write Text(str(...)).")
        self.value = s
