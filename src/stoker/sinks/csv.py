"""Writes the log as one table."""

import csv
import io
import json
import os
from collections.abc import Iterable
from itertools import chain
from typing import Any

from stoker.arguments import file_name
from stoker.log.formatting import shown_keys, utf8
from stoker.reporting.keys import KeysLike
from stoker.sinks.file_sink import FileSink
from stoker.storage import disk

_STARTS_A_FORMULA = ("=", "+", "-", "@")


class CSV(FileSink):
    """Writes the log as one table in UTF-8, with `epoch` and `iteration` first, and no media.

    Numbers are written in full. A key that first appears late gets its column, with empty cells
    above. Text that begins with `=`, `+`, `-` or `@` gets an apostrophe in front, so that a
    spreadsheet does not run it as a formula.

    >>> from stoker.extensions import LogReport
    >>> log = LogReport(to=[CSV("validation.csv", keys="val/*")])

    Args:
        filename: A file in the run's folder.
        keys: Names or glob patterns of the keys to write. By default all.
    """

    def __init__(
        self, filename: str | os.PathLike[str] = "log.csv", *, keys: KeysLike = None
    ) -> None:
        super().__init__(file_name(self, "filename", filename), keys)

    def _append(self, first: int, media: dict[str, Any]) -> None:
        if not first:
            self._columns: dict[str, None] = {}
        width, keys = len(self._columns), dict.fromkeys(chain.from_iterable(self._rows[first:]))
        self._columns |= dict.fromkeys(shown_keys(keys, self._keys))
        if first and len(self._columns) == width and disk.is_file(self._path):
            with open(self._path, "ab") as file:
                file.write(self._lines(first))
        else:
            self._replace(self.output_name, _encoded([map(_cell, self._columns)]) + self._lines(0))

    def _lines(self, first: int) -> bytes:
        return _encoded(
            [v if type(v := row.get(key)) in (float, int) else _cell(v) for key in self._columns]
            for row in self._rows[first:]
        )


def _encoded(lines: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(lines)
    return utf8(text.getvalue())


def _cell(value: object) -> object:
    if isinstance(value, str):
        return f"'{value}" if value.lstrip().startswith(_STARTS_A_FORMULA) else value
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value
