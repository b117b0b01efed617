"""A `.npy` file of vectors, which grows by a line without being written again."""

import contextlib
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from stoker.storage.folder import RunFolder


def push(folder: RunFolder, name: str, vector: NDArray[Any]) -> None:
    """Add a line of float64. Lines that are shorter than the longest are filled with NaN."""
    path, lines = folder.path(name), np.empty((0, 0))
    if path.exists():
        with open(path, "r+b") as file:
            count, width, start = _shape(file)
            if len(vector) <= width:
                # The numbers before the header, so that a reader always finds a whole array.
                file.seek(start + 8 * count * width)
                file.write(_widened(vector[None], width).tobytes())
                _set_shape(file, count + 1, width)
                return
        lines = np.load(path)
    _write(folder, name, np.vstack([_widened(lines, len(vector)), vector[None]]).astype("<f8"))


def cut(folder: RunFolder, name: str, count: int, width: int) -> None:
    """Keep the first `count` lines, the longest of which has `width` numbers.

    Lost ones become NaN, so that the nth line still belongs to the nth entry of the index.
    """
    lines = np.full((count, width), np.nan, "<f8")
    with contextlib.suppress(FileNotFoundError, EOFError, ValueError):  # Deleted, or torn.
        kept = np.load(folder.path(name))[:count, :width]
        lines[: len(kept), : kept.shape[1]] = kept
    _write(folder, name, lines)


def _write(folder: RunFolder, name: str, lines: NDArray[Any]) -> None:
    with folder.write(name, sync=False) as file:
        np.save(file, lines)


def _widened(lines: NDArray[Any], width: int) -> NDArray[Any]:
    wide = np.full((len(lines), width), np.nan, "<f8")
    wide[:, : lines.shape[1]] = lines
    return wide


def _shape(file: BinaryIO) -> tuple[int, int, int]:
    npy.read_magic(file)
    (count, width), _, _ = npy.read_array_header_1_0(file)
    return count, width, file.tell()


def _set_shape(file: BinaryIO, count: int, width: int) -> None:
    # NumPy pads the header so that its length stays the same as the first axis grows.
    file.seek(0)
    header = {"descr": "<f8", "fortran_order": False, "shape": (count, width)}
    npy.write_array_header_1_0(file, header)
