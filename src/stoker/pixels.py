"""Turns an array, in whichever layout and range it comes, into the pixels of one picture."""

import io
import math
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]

LAYOUTS = ("HW", "CHW", "HWC", "NHW", "NCHW", "NHWC")

_CHANNELS = (1, 3, 4)
_PLAIN_BANDS = [("1",), ("L",), ("I",), ("F",), ("R", "G", "B")]
_GAP, _GAP_LEVEL = 2, 128


def to_grey_or_rgb(x: Any) -> Any:
    """Convert a PIL image whose array would hold CMYK values or palette indices, not colours."""
    pil = sys.modules.get("PIL.Image")
    if pil is None or not isinstance(x, pil.Image) or x.getbands() in _PLAIN_BANDS:
        return x
    return x.convert("RGBA" if "A" in x.getbands() or "transparency" in x.info else "RGB")


def plausible_layouts(shape: tuple[int, ...]) -> list[str]:
    """The layouts that fit a shape, the likeliest first."""
    if len(shape) == 2:
        return ["HW"]
    first, last = shape[-3] in _CHANNELS, shape[-1] in _CHANNELS
    if len(shape) == 4:
        return ["NCHW", "NHWC"] if first == last else ["NCHW" if first else "NHWC"]
    if first and last:
        return ["CHW", "HWC"]
    if first:
        return ["NHW", "CHW"] if shape[0] == 4 else ["CHW"]
    if last:
        return ["HWC"]
    return ["NHW", "HWC"] if shape[2] == 2 or shape[0] == shape[1] > shape[2] else ["NHW"]


def render(
    array: NDArray[Any], layout: str, value_range: tuple[float, float] | None, columns: int | None
) -> Pixels:
    """Height by width by 1, 3 or 4 channels. A batch becomes a grid."""
    if not array.size:
        raise ValueError(f"an image of shape {array.shape} has no pixels")
    absent = [axis for axis in "NHWC" if axis not in layout]
    batch: NDArray[Any] = array.reshape(array.shape + (1,) * len(absent))
    batch = batch.transpose([[*layout, *absent].index(axis) for axis in "NHWC"])
    if batch.shape[3] not in _CHANNELS:  # Feature maps: a grey picture for each.
        batch = np.moveaxis(batch, 3, 1).reshape(-1, *batch.shape[1:3], 1)
    return _grid(_to_uint8(batch, value_range), columns)


def encode_png(pixels: Pixels) -> bytes:
    import PIL.Image

    file = io.BytesIO()
    picture = PIL.Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    picture.save(file, format="png", compress_level=1)
    return file.getvalue()


def _to_uint8(batch: NDArray[Any], value_range: tuple[float, float] | None) -> Pixels:
    if batch.dtype == np.uint8 and value_range is None:
        return batch
    values = batch.astype(np.float64)
    if value_range is None:
        finite = values[np.isfinite(values)]
        low, high = (finite.min(), finite.max()) if finite.size else (0, 1)
        if low >= 0 and high <= 1:
            value_range = (0, 1)
        elif low >= 0 and high <= 255 and (batch.dtype.kind in "iu" or low == high):
            value_range = (0, 255)
        else:
            value_range = (low, high if high > low else math.inf)
    low, high = value_range
    with np.errstate(all="ignore"):
        shares = np.nan_to_num((values - low) / (high - low)).clip(0, 1)
    levels: Pixels = np.rint(255 * shares).astype(np.uint8)
    return levels


def _grid(batch: Pixels, columns: int | None) -> Pixels:
    count, height, width, channels = batch.shape
    columns = min(columns or math.ceil(math.sqrt(count)), count)
    down, across = height + _GAP, width + _GAP
    shape = (math.ceil(count / columns) * down - _GAP, columns * across - _GAP, channels)
    grid = np.full(shape, _GAP_LEVEL, np.uint8)
    for index, tile in enumerate(batch):
        top, left = index // columns * down, index % columns * across
        grid[top : top + height, left : left + width] = tile
    return grid
