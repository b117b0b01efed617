"""The base of the sinks that keep files in step with the log."""

import time
from typing import Any

from stoker.engine.engine import Engine
from stoker.extensions.outlets import Sink
from stoker.extensions.rows import Row
from stoker.media import Media
from stoker.reporting.keys import KeysLike
from stoker.storage.folder import RunFolder

_LEAST_PAUSE, _MOST_PAUSE, _PAUSE_PER_SECOND = 0.5, 5.0, 50
_BURST_SECONDS = 4.0


class Recorder(Sink):
    """Writes a row at once if rows come slowly or it has media, and otherwise in batches.

    A subclass says how to append rows to its files, and how to cut those back to so many rows.
    That serves a resume, a run that takes its last row back, and a write that failed half way.
    """

    _name: str

    def __init__(self, name: str, keys: KeysLike) -> None:
        super().__init__(keys)
        self._name = name
        self._folder = RunFolder(None)
        self._rows: list[Row] = []
        self._written: int | None = None  # How many of them the files hold, if that is known.
        self._owns_files = self._is_attached = False
        self._due = 0.0

    def __call__(self, row: Row) -> None:
        if not self._is_attached:
            raise ValueError(
                f"this {type(self).__name__} has no run to write into. Give it to LogReport(to=...)"
                " itself, not inside a function."
            )
        self._rows.append({key: v for key, v in row.items() if not isinstance(v, Media)})
        media, failure = {}, None
        for key, value in row.items():
            if isinstance(value, self._shows) and key in self._keys:
                try:
                    media[key] = self._encode(value)
                except Exception as error:  # The rest of the row is still written.
                    failure = ValueError(f"{key!r} cannot be shown: {error}")
        if media or time.perf_counter() >= self._due:
            self._update(media)
        if failure is not None:
            raise failure

    def _take(self, row: Row) -> None:
        self._rows.append(row)
        if time.perf_counter() >= self._due:
            self._update({})

    def _update(self, media: dict[str, Any]) -> None:
        """It is time to write, in the middle of the run."""
        self._catch_up(media)

    def _encode(self, value: Any) -> Any:
        """A wrapper of a kind that the sink shows, in the form that `_append` wants."""
        return value

    def _set_aside(self) -> None:
        """Move another run's files out of the way."""
        self._folder.set_aside(self._name)

    def _rewind(self, count: int) -> int:
        """Drop all but the first `count` rows from the files. Returns how many they now hold."""
        raise NotImplementedError

    def _append(self, first: int, media: dict[str, Any]) -> None:
        """Write the rows from number `first` on. The encoded `media` belong to the last one."""
        raise NotImplementedError

    def _attach(self, engine: Engine, owner: Sink | None = None) -> None:
        engine.files.claim(self._name, owner or self)
        self._folder, self._is_attached = engine.files, True

    def _start(self, rows: list[Row], owns_files: bool) -> None:
        self._rows, self._written, self._owns_files = list(rows), None, owns_files
        self._catch_up({})

    def _save(self) -> None:
        self._catch_up({})

    def _flush(self) -> None:
        self._catch_up({})

    def _catch_up(self, media: dict[str, Any]) -> None:
        if self._written == len(self._rows):
            return
        began = time.perf_counter()
        written, self._written = self._written, None
        try:
            if not self._owns_files:
                self._set_aside()
                self._owns_files = True
            if written is None:
                self._folder.path(self._name).parent.mkdir(parents=True, exist_ok=True)
                written = self._rewind(len(self._rows) - bool(media))
            if written < len(self._rows):
                self._append(written, media)
            self._written = len(self._rows)
        finally:
            now = time.perf_counter()
            pause = min(max(_LEAST_PAUSE, _PAUSE_PER_SECOND * (now - began)), _MOST_PAUSE)
            self._due = max(min(self._due, now), now - _BURST_SECONDS) + pause
