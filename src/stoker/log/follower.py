"""Follows a log that grows, and reads only what it has gained."""

import json
import os
from contextlib import suppress

from stoker.log.reader import rows_of
from stoker.log.rows import Row, encode, parse_non_finite
from stoker.storage import disk
from stoker.storage.opening import Opened


class LogFollower:
    """It remembers the last row and where it ends. If that is still there, the log has only grown.

    A log that another program has laid out in its own way is read whole whenever it changes.
    """

    def __init__(self, file: Opened) -> None:
        self.file = file
        self._signature: disk.Signature | None = None
        self._last, self._end = b"", 0

    def read(self) -> tuple[list[Row], bool]:
        """The rows since the last call, and whether they replace all earlier ones."""
        signature = disk.signature(os.stat(self.file.path))
        if signature == self._signature:
            return [], False
        rows = self._new_rows() if self._last else None
        is_whole = rows is None
        if rows is None:
            self._signature, self._last = signature, b""  # So a damaged log is not tried again.
            rows = rows_of(self.file)
        if rows:
            self._find(rows[-1], signature[0] if is_whole else self._end)
        self._signature = signature
        return rows, is_whole

    def _new_rows(self) -> list[Row] | None:
        """None if the earlier rows have changed, as after a resume."""
        start = self._end - len(self._last)
        content = self._bytes(start)
        if not content.startswith(self._last):
            return None
        content = content[len(self._last) :].lstrip()
        if not content.startswith((b",", b"]")):  # JSON Lines, of which the last may be torn.
            content = b"".join(b"," + line for line in content.split(b"\n")[:-1]) + b"]"
        with suppress(ValueError, RecursionError):
            rows = parse_non_finite(json.loads(b"[0" + content)[1:])
            return rows if all(isinstance(row, dict) for row in rows) else None
        return None

    def _find(self, row: Row, near: int) -> None:
        self._last = b""
        with suppress(TypeError, ValueError):  # A YAML log may hold what JSON cannot.
            text = encode(row)
            start = max(near - len(text) - 16, 0)
            if (offset := self._bytes(start).rfind(text)) >= 0:
                self._last, self._end = text, start + offset + len(text)

    def _bytes(self, start: int) -> bytes:
        with open(self.file.path, "rb", buffering=0) as file:
            file.seek(start)
            return file.readall()
