"""Says each row in one line."""

import itertools
import logging
import os
import sys
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from stoker.arguments import file_name
from stoker.engine.engine import Engine
from stoker.extensions.outlets import Sink
from stoker.extensions.rows import Row
from stoker.media import Media, Text, Vector
from stoker.messages import describe, number_text, printable, warn
from stoker.reporting.keys import Keys, KeysLike
from stoker.sinks.cells import cell_text, shown_keys, utf8
from stoker.sinks.recorder import Recorder

_MOST_NUMBERS = 20

Logger = logging.Logger | logging.LoggerAdapter  # type: ignore[type-arg]


class Message(Sink):
    """Says `epoch`, `iteration` and the `keys` (all by default) in a line for each row.

    The line goes to a `logger`, or the one of that name, at the level INFO; to `out/filename`; or
    to both. With neither it goes to the logger `stoker.log`, or to stderr if that has no handler::

        epoch=1 iteration=45 loss=0.2500 elapsed_time=1.3
    """

    _shows = (Text, Vector)

    def __init__(
        self,
        logger: Logger | str | None = None,
        filename: str | os.PathLike[str] | None = None,
        *,
        keys: KeysLike = None,
    ) -> None:
        super().__init__(keys)
        if isinstance(logger, str) and not logger.endswith((".log", ".txt")):
            logger = logging.getLogger(logger)
        self._is_default = logger is None and filename is None
        if self._is_default:
            logger = logging.getLogger("stoker.log")
            logger.setLevel(logger.level or logging.INFO)
        if logger is not None and not callable(getattr(logger, "info", None)):
            raise TypeError(
                f"logger= is {describe(logger)}, not a logger. For a file write "
                'Message(filename="train.log"), and to pick what is said Message(keys=["loss"]).'
            )
        self._logger: Any = logger
        self._wording = _Wording(self._keys)
        self._file = None
        if filename is not None:
            self._name = file_name(self, "filename", filename)
            self._file = _Lines(self._name, self._keys)

    def __call__(self, row: Row) -> None:
        if self._is_default and not self._logger.hasHandlers():
            tqdm.write(self._wording.line(row), file=sys.stderr, nolock=True)
        elif self._logger is not None:
            self._logger.info(self._wording.line(row))
        if self._file is not None:
            self._file(row)

    def _take(self, row: Row) -> None:
        if self._file is not None and self._logger is None:
            self._file._take(row)
        else:
            self(row)

    def _attach(self, engine: Engine) -> None:
        if self._file is not None:
            self._file._attach(engine, owner=self)

    def _start(self, rows: list[Row], owns_files: bool) -> None:
        if self._file is not None:
            self._file._start(rows, owns_files)
        logger = self._logger
        is_given = isinstance(logger, Logger) and not self._is_default
        if is_given and not (logger.isEnabledFor(logging.INFO) and logger.hasHandlers()):
            warn(
                f"the logger {logger.name!r} shows nothing at the level INFO, at which Message "
                "writes. Call logging.basicConfig(level=logging.INFO) before the run."
            )

    def _save(self) -> None:
        self._flush()

    def _flush(self) -> None:
        if self._file is not None:
            self._file._flush()


class _Wording:
    def __init__(self, keys: Keys) -> None:
        self._keys = keys
        self._last_keys: tuple[str, ...] = ()
        self._labels: list[tuple[str, str]] = []

    def line(self, row: Mapping[str, Any]) -> str:
        if (keys := tuple(row)) != self._last_keys:
            picked = shown_keys(row, self._keys)
            self._last_keys, self._labels = keys, [(key, f"{printable(key)}=") for key in picked]
        parts = []
        for key, label in self._labels:
            value = row[key]
            if not isinstance(value, Media):
                parts.append(label + cell_text(key, value))
            elif isinstance(value, Text | Vector):
                parts.append(label + _spelled(value))
        return " ".join(parts)


class _Lines(Recorder):
    """A file whose nth line is the nth row."""

    _shows = Message._shows

    def __init__(self, name: str, keys: Keys) -> None:
        super().__init__(name, keys.patterns)
        self._wording = _Wording(keys)

    def _encode(self, value: Text | Vector) -> str:
        return _spelled(value)

    def _rewind(self, count: int) -> int:
        self._folder.keep(self._name)
        with open(self._folder.path(self._name), "a+b") as file:
            file.seek(0)
            sizes = [len(line) for line in itertools.islice(file, count) if line.endswith(b"\n")]
            file.truncate(sum(sizes))
        return len(sizes)

    def _append(self, first: int, media: dict[str, Any]) -> None:
        rows = [*self._rows[first:-1], self._rows[-1] | media]
        with open(self._folder.path(self._name), "ab") as file:
            file.write(utf8("\n".join(map(self._wording.line, rows)) + "\n"))


def _spelled(value: Text | Vector) -> str:
    if isinstance(value, Text):
        return repr(value.value)
    numbers = value._array()
    shown = [number_text(number) for number in numbers[:_MOST_NUMBERS].tolist()]
    more = [f"and {len(numbers) - len(shown)} more"] if len(numbers) > len(shown) else []
    return f"[{', '.join(shown + more)}]"
