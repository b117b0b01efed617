"""Wrappers for reported values that are shown, not averaged.

The latest one of each key in a window goes to the sinks with the row, and not into the log. Saved
state holds those of the open window that a sink will show, and no others.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stoker.arguments import whole_number
from stoker.messages import describe, warn
from stoker.pixels import LAYOUTS, Pixels, encode_png, plausible_layouts, render, to_grey_or_rgb

__all__ = ["Histogram", "Image", "Text", "Vector"]

_BIN_COUNT = 40
_LARGEST = 1e300  # So that the width of a histogram does not overflow.


class Media:
    """The base of all wrappers."""

    value: Any

    def __repr__(self) -> str:
        return f"{type(self).__name__}({describe(self.value)})"


class _Array(Media):
    value: torch.Tensor

    def __init__(self, x: Any) -> None:
        self.value = self._to_tensor(x)

    def _to_tensor(self, x: Any) -> torch.Tensor:
        if isinstance(x, torch.Tensor):
            return x.detach().clone()
        if isinstance(x, list | tuple) and not all(map(np.isscalar, x)):
            return self._stack([self._to_tensor(item) for item in x])
        array = np.array(x)
        if array.dtype.kind not in "biuf":
            raise TypeError(
                f"{type(self).__name__} takes a tensor, array or list of real numbers, "
                f"not {describe(x)}."
            )
        # Files such as FITS hold big-endian numbers, which torch does not take.
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))

    def _stack(self, parts: list[torch.Tensor]) -> torch.Tensor:
        if len(shapes := sorted({tuple(part.shape) for part in parts})) > 1:
            raise ValueError(
                f"{type(self).__name__} was given a list with the shapes {shapes[:4]}. Bring "
                "them to one shape, or report each under a key of its own."
            )
        is_mixed = len({part.device for part in parts}) > 1
        return torch.stack([part.cpu() if is_mixed else part for part in parts])

    def numpy(self) -> NDArray[Any]:
        """The value as an array. Half precision becomes float32, and complex numbers moduli."""
        tensor = self.value.cpu().to_dense()
        tensor = tensor.abs() if tensor.is_complex() else tensor
        is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
        return (tensor.float() if is_narrow else tensor).numpy()


class Vector(_Array):
    """A row of numbers, such as a score for each class.

    >>> Vector([1, 2, 3]).value
    tensor([1, 2, 3])

    Args:
        x: A tensor, array or list, with at most one dimension that is longer than 1.

    Attributes:
        value (torch.Tensor): A detached copy of `x`, on the device that it came from.
    """

    def __init__(self, x: Any) -> None:
        super().__init__(x)
        if sum(size != 1 for size in self.value.shape) > 1:
            raise ValueError(
                f"Vector takes one row of numbers, not {describe(self.value)}. "
                "Flatten it, or wrap it in Image or Histogram."
            )
        self.value = self.value.reshape(-1)


class Image(_Array):
    """A picture, or a batch of pictures that is shown as a grid.

    It keeps `layout`, `value_range` and `columns` as attributes.

    >>> Image(torch.rand(6, 3, 10, 10), columns=3).pixels().shape
    (22, 34, 3)

    Args:
        x: A tensor, an array, a PIL image, or a list of pictures of one shape. If it has other
            than 1, 3 or 4 channels, each channel is shown as a grey picture.
        layout: `"HW"`, `"CHW"`, `"HWC"`, `"NHW"`, `"NCHW"` or `"NHWC"`. By default it is inferred
            from the shape, and `(3, H, W)` is one colour picture. A shape that fits two layouts,
            such as `(4, 28, 28)` or `(3, 32, 3)`, gets a warning that says which was taken.
        value_range: The values of black and white, such as `(-1, 1)`. NaN is black. For uint8 the
            default is 0 and 255. Otherwise it is the first of these that holds all values: 0 and
            1; 0 and 255, for an integer dtype; the minimum and the maximum.
        columns: The width of the grid, in pictures. By default the grid is about square.

    Attributes:
        value (torch.Tensor): A detached copy of `x`, on the device that it came from.
    """

    _png = b""

    def __init__(
        self,
        x: Any,
        *,
        layout: str | None = None,
        value_range: tuple[float, float] | None = None,
        columns: int | None = None,
    ) -> None:
        super().__init__(x)
        if not 2 <= self.value.ndim <= 4:
            raise ValueError(
                f"Image takes 2 to 4 dimensions, not {describe(self.value)}. "
                "Reshape it to its height and width."
            )
        self.layout = _layout_of(tuple(self.value.shape), layout)
        self.value_range = None if value_range is None else _checked_range(value_range)
        self.columns = None if columns is None else whole_number("columns", columns, 1)

    def _to_tensor(self, x: Any) -> torch.Tensor:
        return super()._to_tensor(to_grey_or_rgb(x))

    def pixels(self) -> Pixels:
        """What sinks show: a uint8 array of height by width by 1, 3 or 4 channels."""
        return render(self.numpy(), self.layout, self.value_range, self.columns)

    def png(self) -> bytes:
        """The pixels as a PNG file. It is encoded once, however many sinks ask."""
        self._png = self._png or encode_png(self.pixels())
        return self._png


class Histogram(_Array):
    """Numbers of which only the distribution is shown, such as a layer's weights.

    >>> counts, edges = Histogram(torch.randn(10, 10)).bins()
    >>> len(counts), int(counts.sum())
    (40, 100)

    Args:
        x: A tensor, array or list of any shape.

    Attributes:
        value (torch.Tensor): A detached copy of `x`, on the device that it came from.
    """

    def bins(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """The counts and edges of 40 equal bins over the finite values, as from `numpy.histogram`.

        If all values are equal, there is one bin.
        """
        values = self.numpy().astype(np.float64)
        values = values[np.isfinite(values)].clip(-_LARGEST, _LARGEST)
        low, high = (values.min(), values.max()) if values.size else (0.0, 0.0)
        if high - low <= 1e-12 * max(abs(low), abs(high)):  # Too narrow to divide: one bin.
            margin = abs(low) / 100 or 0.5
            return np.array([values.size]), np.array([low - margin, high + margin])
        return np.histogram(values, _BIN_COUNT)


class Text(Media):
    """A piece of text, such as a generated sample.

    >>> Text("Once upon a time").value
    'Once upon a time'

    Args:
        s: The string. Sinks never read it as markup.

    Attributes:
        value (str): The string.
    """

    value: str

    def __init__(self, s: str) -> None:
        if not isinstance(s, str):
            raise TypeError(f"Text takes a string, not {describe(s)}. Write Text(str(...)).")
        self.value = s


_KINDS: dict[str, Any] = {kind.__name__: kind for kind in (Vector, Image, Histogram, Text)}


def kind_of(value: Media) -> str:
    """Which wrapper it is, such as "Image", also for an instance of a subclass."""
    return next(name for name, kind in _KINDS.items() if isinstance(value, kind))


def to_state(value: Media) -> dict[str, Any]:
    """A wrapper as plain data."""
    names = ("layout", "value_range", "columns") if isinstance(value, Image) else ()
    options = {name: getattr(value, name) for name in names}
    return {"kind": kind_of(value), "value": value.value, **options}


def from_state(state: Mapping[str, Any]) -> Media:
    options = dict(state)
    restored: Media = _KINDS[options.pop("kind")](options.pop("value"), **options)
    return restored


def _layout_of(shape: tuple[int, ...], given: str | None) -> str:
    if given is None:
        likeliest, *others = plausible_layouts(shape)
        if others:  # No error: a picture is not worth a run.
            warn(
                f"an Image of shape {shape} is ambiguous, and is shown as {likeliest}. Settle it "
                f'with Image(x, layout="{likeliest}") or layout="{others[0]}".'
            )
        return likeliest
    fitting = [layout for layout in LAYOUTS if len(layout) == len(shape)]
    if (layout := str(given).upper().replace("B", "N")) not in fitting:
        raise ValueError(
            f"layout= is {describe(given)}, but an image of shape {shape} takes one of {fitting}."
        )
    return layout


def _checked_range(value_range: Any) -> tuple[float, float]:
    try:
        low, high = map(float, value_range)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise ValueError(
            f"value_range= is {describe(value_range)}, not the values of black and of white, such "
            "as (-1, 1)."
        )
    return low, high
