"""Writes each key to a file of its own."""

import io
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from stoker.arguments import file_name
from stoker.log.formatting import utf8
from stoker.log.media_log import DATA_INDEX, MediaLog
from stoker.log.rows import NUMBER_TYPES
from stoker.media import Image, Text, Vector, kind_of
from stoker.messages import printable
from stoker.plotting.columns import is_wanted
from stoker.reporting.keys import KeysLike
from stoker.sinks.file_names import FileStems
from stoker.sinks.file_sink import FileSink
from stoker.storage import disk

_SUFFIXES = {"number": ".txt", "Vector": ".npy", "Image": ".png", "Text": ".txt"}


class DataFiles(FileSink):
    """Writes each key to a file of its own, which other programs can read.

    - A number, `val/loss`, goes to `val/loss.txt`. Its columns are epoch, iteration and value, for
      `numpy.loadtxt` or gnuplot.
    - A `Vector`, `scores`, goes to `scores.npy`, as one line of float64 for each. Shorter lines are
      filled with NaN, and so are lines that a resume finds lost.
    - An `Image`, `sample`, goes to `sample/00000045.png`, named by its iteration. `sample.png` is
      the latest. A `Text` is kept in the same way, as `.txt`.

    `.index.jsonl` has the file, epoch and iteration of each vector, image and text. A resume needs
    it. What a file name cannot hold is percent-encoded, so `../x` is written to `%2E%2E/x.txt`. Of
    two keys that differ only in case, the second gets `~2`.

    >>> from stoker.extensions import LogReport
    >>> log = LogReport(to=[DataFiles(keys=["loss", "val/reconstruction"])])

    Args:
        folder: A folder in the run's folder. Other files in it are left alone.
        keys: Names or glob patterns of the keys to write. By default all.
    """

    media_types = (Vector, Image, Text)

    def __init__(self, folder: str | os.PathLike[str] = "data", *, keys: KeysLike = None) -> None:
        super().__init__(file_name(self, "folder", folder), keys)

    @property
    def _index(self) -> MediaLog:
        """Lists each file before it is written. Files that it does not list are the user's."""
        return MediaLog(self._path / DATA_INDEX)

    def _encode(self, value: Vector | Image | Text) -> tuple[str, Any]:
        if isinstance(value, Vector):
            return "Vector", value.numpy()
        return kind_of(value), value.png() if isinstance(value, Image) else utf8(value.value)

    def _set_aside(self) -> None:
        for entry in self._listed():
            for name in {entry["file"], entry.get("copy", entry["file"])}:
                self._folder.set_aside(self._path_of(name))
        self._folder.set_aside(self._index.path)

    def _truncate(self, count: int) -> int:
        self._stems = FileStems()
        self._files: dict[tuple[str, str], str] = {}  # By kind and key.
        self._tables: dict[str, str] = {}  # Each key's path, or "" if it is left out.
        kept: dict[str, dict[str, Any]] = {}  # The last entry of each file, with totals.
        self._copies: set[str] = set()
        dropped = set()
        for entry in self._listed():
            if entry["row"] < count:
                self._copies.add(entry.get("copy", ""))
                before = kept.get(entry["file"], {"count": 0, "length": 0})
                length = max(entry.get("length", 0), before["length"])
                kept[entry["file"]] = entry | {"count": before["count"] + 1, "length": length}
            else:
                dropped |= {entry["file"], entry.get("copy", entry["file"])}
        for name in dropped - kept.keys():
            self._path_of(name).unlink(missing_ok=True)
        for name, entry in kept.items():
            self._restore(name, entry)
        self._index.truncate(count)
        self._folder.keep(self._index.path)
        return 0

    def _restore(self, name: str, entry: dict[str, Any]) -> None:
        self._files[entry["kind"], entry["key"]] = name
        self._stems.reserve(name.rpartition(".")[0])
        self._folder.keep(path := self._path_of(name))
        if entry["kind"] == "number":
            path.unlink(missing_ok=True)  # It is written again from the rows.
        elif entry["kind"] == "Vector":
            lines = np.empty((0, 0))
            # Lost lines become NaN, so that the nth line is still the nth entry of the index.
            with suppress(FileNotFoundError, EOFError, ValueError):  # Deleted, or torn.
                lines = np.load(path)
            self._save(path, _resized(lines, entry["count"], entry["length"]))
        elif disk.is_file(copy := self._path_of(entry["copy"])):
            self._replace(path, copy.read_bytes())

    def _append(self, first: int, media: dict[str, Any]) -> None:
        disk.make_folder(self._path)
        lines: dict[str, list[str]] = defaultdict(list)
        tables = self._tables
        for number, row in enumerate(self._rows[first:], first):
            position = f"{row.get('epoch', 'nan')} {row.get('iteration', 'nan')} "
            for key, value in row.items():
                if isinstance(value, NUMBER_TYPES):
                    if key not in tables:
                        is_shown = is_wanted(key, self._keys)
                        tables[key] = self._begin_table(key, number) if is_shown else ""
                    if table := tables[key]:
                        lines[table].append(f"{position}{+value}\n")
        for table, added in lines.items():
            with open(table, "ab") as file:
                file.write("".join(added).encode())
        for key, (kind, content) in media.items():
            self._add_media(kind, key, content)

    def _begin_table(self, key: str, number: int) -> str:
        if ("number", key) not in self._files:
            name = self._file_of("number", key)
            self._index.add(number, self._rows[number], key=key, kind="number", file=name)
        path = self._path_of(self._files["number", key])
        self._replace(path, utf8(f"# epoch iteration {printable(key)}\n"))
        return str(path)

    def _add_media(self, kind: str, key: str, content: Any) -> None:
        number, row, name = len(self._rows) - 1, self._rows[-1], self._file_of(kind, key)
        if kind == "Vector":
            self._index.add(number, row, key=key, kind=kind, file=name, length=len(content))
            self._add_vector(self._path_of(name), content)
            return
        stem, suffix = os.path.splitext(name)
        iteration = row["iteration"] if isinstance(row.get("iteration"), int) else number
        copy = f"{stem}/{iteration:08d}{suffix}"
        while copy in self._copies or self._is_taken(copy, content):  # As by a second row.
            copy = f"{copy.removesuffix(suffix)}_{number}{suffix}"
        self._copies.add(copy)
        self._index.add(number, row, key=key, kind=kind, file=name, copy=copy)
        disk.make_folder(self._path_of(copy).parent)
        # Not through `_replace`, which would add each name to every checkpoint.
        self._path_of(copy).write_bytes(content)
        self._replace(self._path_of(name), content)

    def _add_vector(self, path: Path, vector: NDArray[Any]) -> None:
        """In place, unless it is the longest so far."""
        lines = np.empty((0, 0))
        if disk.is_file(path):
            with open(path, "r+b") as file:
                npy.read_magic(file)
                (count, width), _, _ = npy.read_array_header_1_0(file)
                if len(vector) <= width:
                    # The numbers before the header, so that a reader always finds a whole array.
                    file.seek(file.tell() + 8 * count * width)
                    file.write(_resized(vector[None], 1, width).tobytes())
                    # NumPy pads the header, so its length stays the same as the first axis grows.
                    file.seek(0)
                    header = {"descr": "<f8", "fortran_order": False, "shape": (count + 1, width)}
                    npy.write_array_header_1_0(file, header)
                    return
            lines = np.load(path)
        lines = _resized(lines, len(lines) + 1, len(vector))
        lines[-1] = vector
        self._save(path, lines)

    def _save(self, path: Path, lines: NDArray[Any]) -> None:
        np.save(content := io.BytesIO(), lines)  # Its own writes to a file fail without an errno.
        self._replace(path, content.getvalue())

    def _is_taken(self, name: str, content: bytes) -> bool:
        """The same file is one that a killed run had taken back, but not yet from its bucket."""
        return disk.is_file(path := self._path_of(name)) and path.read_bytes() != content

    def _file_of(self, kind: str, key: str) -> str:
        if (kind, key) not in self._files:
            name = self._stems.new(key) + _SUFFIXES[kind]
            self._folder.set_aside(self._path_of(name))  # Before the index lists it as ours.
            self._files[kind, key] = name
        return self._files[kind, key]

    def _listed(self) -> Iterator[dict[str, Any]]:
        return (e.metadata for e in self._index.entries() if "file" in e.metadata)

    def _path_of(self, name: str) -> Path:
        return self._folder.path(f"{self.output_name}/{name}")


def _resized(lines: NDArray[Any], count: int, width: int) -> NDArray[Any]:
    """As float64, cut or filled with NaN."""
    resized, kept = np.full((count, width), np.nan, "<f8"), lines[:count, :width]
    resized[: len(kept), : kept.shape[1]] = kept
    return resized
