"""Writes the log as TensorBoard's event files."""

import os
import re
import struct
import textwrap
import time
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from stoker.arguments import file_name
from stoker.log.formatting import utf8
from stoker.log.rows import NUMBER_TYPES, as_float, seconds_of, step_of
from stoker.log.sink import require_package
from stoker.media import Histogram, Image, Text
from stoker.plotting.columns import is_wanted
from stoker.reporting.keys import KeysLike
from stoker.sinks.file_sink import FileSink
from stoker.storage import disk

_FILE = re.compile(r"events\.out\.tfevents\.(\d+)\.stoker\.(\d+)")
_PREAMBLE = 2  # Records in a file before its first row: the version, and the start.
_PLAIN_TEXT = re.compile(r"[^\W\d_](?:[^\W_]|[ .,;:!?'\"()%=/+-])*")


class TensorBoard(FileSink):
    """Writes numbers, images, histograms and text as event files, with the iteration as the step.

    It needs the package `tensorboard`, and writes faster if `google-crc32c` is installed too. The
    extra `stoker[tensorboard]` has both. Histograms leave out non-finite values. Text that Markdown
    would change is written as a code block.

    >>> from stoker.extensions import LogReport
    >>> log = LogReport(to=[TensorBoard()])  # Then: tensorboard --logdir runs

    Args:
        folder: A folder in the run's folder. Other files in it are left alone.
        keys: Names or glob patterns of the keys to write. By default all.
    """

    media_types = (Image, Histogram, Text)

    def __init__(
        self, folder: str | os.PathLike[str] = "tensorboard", *, keys: KeysLike = None
    ) -> None:
        super().__init__(file_name(self, "folder", folder), keys)
        require_package(self, "tensorboard")
        from tensorboard.compat.proto.event_pb2 import Event

        self._event = Event
        self._tags: dict[str, bytes | None] = {}
        self._event_file: Path | None = None
        self._timestamp = 0

    def _files(self) -> list[tuple[int, int, Path]]:
        """Each event file's timestamp, first row and path. A row is exactly one record."""
        paths = (self._path / name for name in disk.names_in(self._path))
        named = ((_FILE.fullmatch(path.name), path) for path in paths)
        return sorted((int(match[1]), int(match[2]), path) for match, path in named if match)

    def _set_aside(self) -> None:
        for stamp, _, path in self._files():
            self._timestamp = max(self._timestamp, stamp)
            self._folder.set_aside(path)

    def _truncate(self, count: int) -> int:
        self._event_file = None
        for stamp, first, path in reversed(self._files()):
            self._timestamp = max(self._timestamp, stamp)
            kept = _truncate_records(path, _PREAMBLE + count - first) if first < count else 0
            if kept > _PREAMBLE:
                return first + kept - _PREAMBLE
            path.unlink()
        return 0

    def _begin_file(self, first: int) -> Path:
        """Start a new file. Its START event makes a running TensorBoard drop the later steps."""
        self._timestamp = max(int(time.time()), self._timestamp + 1)
        path = self._path / f"events.out.tfevents.{self._timestamp}.stoker.{first}"
        step = step_of(self._rows[first - 1], first - 1) + 1 if first else 0
        preamble = [
            self._event(wall_time=time.time(), file_version="brain.Event:2"),
            self._event(wall_time=time.time(), step=step, session_log={"status": "START"}),
        ]
        self._replace(path, _records(preamble))
        return path

    def _append(self, first: int, media: dict[str, Any]) -> None:
        if self._event_file is None or not disk.is_file(self._event_file):
            self._event_file = self._begin_file(first)
        origin, events, tags = time.time() - seconds_of(self._rows[-1]), [], self._tags
        for number, row in enumerate(self._rows[first:], first):
            event = self._event(wall_time=origin + seconds_of(row), step=step_of(row, number))
            add = event.summary.value.add
            for key, value in row.items():
                if key not in tags:
                    tags[key] = utf8(key) if is_wanted(key, self._keys) else None
                if tags[key] is not None and isinstance(value, NUMBER_TYPES):
                    scalar = add()
                    scalar.tag = tags[key]
                    scalar.simple_value = value if type(value) is float else as_float(value)
            events.append(event)
        for key, fields in media.items():
            events[-1].summary.value.add(tag=utf8(key), **fields)
        with open(self._event_file, "ab") as file:
            file.write(_records(events))

    def _encode(self, value: Image | Histogram | Text) -> dict[str, Any]:
        if isinstance(value, Image):
            width, height, _, colour_type = struct.unpack_from(">IIBB", value.png(), 16)
            size = {"height": height, "width": width, "colorspace": {0: 1, 2: 3, 6: 4}[colour_type]}
            return {"image": {**size, "encoded_image_string": value.png()}}
        if isinstance(value, Histogram):
            return {"histo": _histogram(value)}
        # TensorBoard reads text as Markdown, and would swallow an <unk>. A code block stays as is.
        text = value.value
        text = text if _PLAIN_TEXT.fullmatch(text) else textwrap.indent(text, "    ")
        return {
            "metadata": {"plugin_data": {"plugin_name": "text"}},
            "tensor": {
                "dtype": "DT_STRING",
                "tensor_shape": {"dim": [{"size": 1}]},
                "string_val": [utf8(text)],
            },
        }


def _records(events: Iterable[Any]) -> bytes:
    """The events as TFRecords: each is a length, a checksum, the event and a checksum."""
    crc, parts = _crc32c(), []

    def checksum(data: bytes) -> bytes:
        value = crc(data)
        return struct.pack("<I", ((value >> 15 | value << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    @cache
    def header(length: int) -> bytes:
        return (packed := struct.pack("<Q", length)) + checksum(packed)

    for event in events:
        data = event.SerializeToString()
        parts += [header(len(data)), data, checksum(data)]
    return b"".join(parts)


def _truncate_records(path: Path, limit: int) -> int:
    """Keep at most `limit` whole records. Returns how many are kept."""
    with open(path, "r+b") as file:
        size, end, count = os.fstat(file.fileno()).st_size, 0, 0
        while count < limit and len(header := file.read(8)) == 8:
            length = int.from_bytes(header, "little")
            if not length or end + length + 16 > size:
                break
            end, count = file.seek(end + length + 16), count + 1
        file.truncate(end)
    return count


@cache
def _crc32c() -> Any:
    """TensorBoard's own is a loop in Python, which costs more than all the rest of a row."""
    try:
        import google_crc32c

        return google_crc32c.value
    except ImportError:
        from tensorboard.compat.tensorflow_stub import pywrap_tensorflow

        return pywrap_tensorflow.crc32c


def _histogram(histogram: Histogram) -> dict[str, Any]:
    values, (counts, edges) = histogram.numpy().astype(np.float64), histogram.bins()
    values = values[np.isfinite(values)]
    with np.errstate(over="ignore"):
        sums = {"sum": values.sum(), "sum_squares": (values * values).sum()}
    return {
        "min": values.min() if values.size else 0,
        "max": values.max() if values.size else 0,
        "num": values.size,
        **sums,
        "bucket_limit": edges[1:].tolist(),
        "bucket": counts.tolist(),
    }
