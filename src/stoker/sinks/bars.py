"""The positions and heights of the bars that show a vector or a histogram."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.media import Histogram, Vector
from stoker.plotting.curves import downsample

_MAX_BARS = 2000


def bars(value: Vector | Histogram) -> tuple[NDArray[Any], NDArray[Any]]:
    if isinstance(value, Histogram):
        counts, edges = value.bins()
        return edges[:-1] / 2 + edges[1:] / 2, counts
    numbers = value.numpy().astype(np.float64)
    kept = downsample(numbers, _MAX_BARS)
    return kept, numbers[kept]
