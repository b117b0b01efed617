"""A `.npy` file of vectors, to which a vector is appended in place."""

import contextlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from stoker.storage.folder import RunFolder


def append(folder: RunFolder, path: Path, vector: NDArray[Any]) -> None:
    """Add a line of float64. Lines that are shorter than the longest are filled with NaN."""
    lines = np.empty((0, 0))
    if path.exists():
        with open(path, "r+b") as file:
            npy.read_magic(file)
            (count, width), _, _ = npy.read_array_header_1_0(file)
            if len(vector) <= width:
                # The numbers before the header, so that a reader always finds a whole array.
                file.seek(file.tell() + 8 * count * width)
                file.write(_padded(vector[None], width).tobytes())
                # NumPy pads the header, so its length stays the same as the first axis grows.
                file.seek(0)
                header = {"descr": "<f8", "fortran_order": False, "shape": (count + 1, width)}
                npy.write_array_header_1_0(file, header)
                return
        lines = np.load(path)
    _write(folder, path, np.vstack([_padded(lines, len(vector)), vector[None]]).astype("<f8"))


def truncate(folder: RunFolder, path: Path, count: int, width: int) -> None:
    """Keep the first `count` lines, the longest of which has `width` numbers.

    Lost lines become NaN, so that the nth line still belongs to the nth entry of the index.
    """
    lines = np.full((count, width), np.nan, "<f8")
    with contextlib.suppress(FileNotFoundError, EOFError, ValueError):  # Deleted, or torn.
        kept = np.load(path)[:count, :width]
        lines[: len(kept), : kept.shape[1]] = kept
    _write(folder, path, lines)


def _write(folder: RunFolder, path: Path, lines: NDArray[Any]) -> None:
    with folder.write(path, sync=False) as file:
        np.save(file, lines)


def _padded(lines: NDArray[Any], width: int) -> NDArray[Any]:
    wide = np.full((len(lines), width), np.nan, "<f8")
    wide[:, : lines.shape[1]] = lines
    return wide
