"""Writes each row as one line, to a logger or a file."""

import itertools
import logging
import os
import sys
from typing import Any

from tqdm import tqdm

from stoker.arguments import file_name
from stoker.log.formatting import cell_text, shown_keys, utf8
from stoker.log.rows import Row
from stoker.log.sink import Run
from stoker.media import Media, Text, Vector
from stoker.messages import describe, number_text, printable, warn
from stoker.reporting.keys import KeysLike
from stoker.sinks.file_sink import FileSink

_MAX_NUMBERS = 20

Logger = logging.Logger | logging.LoggerAdapter  # type: ignore[type-arg]


class Message(FileSink):
    """Writes each row as one line to a logger, to a file, or to both.

    A line reads `epoch=1 iteration=45 loss=0.2500`. It includes `Text`, and the first 20 numbers of
    a `Vector`. With neither a logger nor a file, it goes to the logger `stoker.log`, or to stderr
    if logging has not been set up.

    >>> from stoker.extensions import LogReport
    >>> log = LogReport(to=[Message(filename="train.log", keys=["loss", "val/*"])])

    Args:
        logger: A logger or its name. Lines are logged at the level INFO.
        filename: A file in the run's folder.
        keys: Names or glob patterns of the keys to write. By default all.
    """

    media_types = (Text, Vector)
    lightweight = True

    def __init__(
        self,
        logger: Logger | str | None = None,
        filename: str | os.PathLike[str] | None = None,
        *,
        keys: KeysLike = None,
    ) -> None:
        super().__init__("" if filename is None else file_name(self, "filename", filename), keys)
        if isinstance(logger, str) and not logger.endswith((".log", ".txt")):
            logger = logging.getLogger(logger)
        self._is_default = logger is None and filename is None
        if self._is_default:
            logger = logging.getLogger("stoker.log")
            logger.setLevel(logger.level or logging.INFO)
        if logger is not None and not callable(getattr(logger, "info", None)):
            raise TypeError(
                f"logger= is {describe(logger)}, not a logger. For a file, write "
                'Message(filename="train.log"). To pick keys, write Message(keys=["loss"]).'
            )
        self._logger: Any = logger
        self._last_keys: tuple[str, ...] = ()
        self._labels: list[tuple[str, str]] = []  # Reused while rows have those keys.

    def open(self, run: Run, rows: list[Row]) -> None:
        if self.output_name:
            super().open(run, rows)
        logger = self._logger
        is_given = isinstance(logger, Logger) and not self._is_default
        if is_given and not (logger.isEnabledFor(logging.INFO) and logger.hasHandlers()):
            warn(
                f"the logger {logger.name!r} shows nothing at the level INFO, at which Message "
                "writes. Call logging.basicConfig(level=logging.INFO) before the run."
            )

    def __call__(self, row: Row) -> None:
        if self._is_default and not self._logger.hasHandlers():
            tqdm.write(self._line(row), file=sys.stderr, nolock=True)
        elif self._logger is not None:
            self._logger.info(self._line(row))
        if self.output_name:
            super().__call__(row)

    def _line(self, row: Row) -> str:
        if (keys := tuple(row)) != self._last_keys:
            picked = shown_keys(row, self._keys)
            self._last_keys, self._labels = keys, [(key, f"{printable(key)}=") for key in picked]
        parts = []
        for key, label in self._labels:
            value = row[key]
            if not isinstance(value, Media):
                parts.append(label + cell_text(key, value))
            elif isinstance(value, Text | Vector):
                parts.append(label + self._encode(value))
        return " ".join(parts)

    def _encode(self, value: Text | Vector) -> str:
        if isinstance(value, Text):
            return repr(value.value)
        numbers = value.numpy()
        shown = [number_text(number) for number in numbers[:_MAX_NUMBERS].tolist()]
        more = [f"and {len(numbers) - len(shown)} more"] if len(numbers) > len(shown) else []
        return f"[{', '.join(shown + more)}]"

    def _truncate(self, count: int) -> int:
        """The file's nth line is the nth row."""
        self._folder.keep(self.output_name)
        with open(self._path, "a+b") as file:
            file.seek(0)
            sizes = [len(line) for line in itertools.islice(file, count) if line.endswith(b"\n")]
            file.truncate(sum(sizes))
        return len(sizes)

    def _append(self, first: int, media: dict[str, Any]) -> None:
        rows = [*self._rows[first:-1], self._rows[-1] | media]
        with open(self._path, "ab") as file:
            file.write(utf8("\n".join(map(self._line, rows)) + "\n"))
