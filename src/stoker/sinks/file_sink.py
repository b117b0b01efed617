"""The base classes of the sinks that keep files in step with the log."""

import time
from pathlib import Path
from typing import Any

from stoker.log.rows import Row
from stoker.log.sink import Run, Sink, split_media
from stoker.plotting.columns import Columns
from stoker.reporting.keys import Keys, KeysLike
from stoker.storage import disk
from stoker.storage.budget import TimeBudget
from stoker.storage.retries import retry

_MIN_PAUSE, _MAX_PAUSE, _PAUSE_PER_SECOND = 0.5, 5.0, 50
_BURST_SECONDS = 4.0


class FileSink(Sink):
    """Writes a row at once if rows come slowly or it has media, and otherwise in batches.

    A subclass defines `_append`, and `_truncate`. The latter serves a resume, an extended run that
    takes its last row back, and the recovery from a write that failed half way.
    """

    media_types: tuple[type, ...] = ()
    lightweight = True

    def __init__(self, name: str, keys: KeysLike) -> None:
        self.output_name, self._keys = name, Keys(keys)
        self.key_patterns = self._keys.patterns or ["*"]
        self._was_opened, self._next_write, self._has_failed = False, 0.0, False

    def open(self, run: Run, rows: list[Row]) -> None:
        self._log, self._rows = rows, list(rows)
        self._folder, self._was_opened = run.files, True
        self._path = run.files.path(self.output_name)
        self._owns_files = self.output_name in run.own_outputs
        self._written: int | None = None  # How many rows the files hold, if that is known.
        self._write_pending({})

    def __call__(self, row: Row) -> None:
        if not self._was_opened:
            raise ValueError(
                f"this {type(self).__name__} has no run to write into. Give it to LogReport(to=...)"
                " itself, not inside a function."
            )
        if self._log and row is self._log[-1]:  # The log's own row has no media to take out.
            self._rows.append(row)
            if time.perf_counter() >= self._next_write:
                self._update({})
            return
        plain, media, failure = split_media(row, self.media_types, self._keys, self._encode)
        self._rows.append(plain)
        if media or time.perf_counter() >= self._next_write:
            self._update(media)
        if failure is not None:
            raise failure

    def flush(self) -> None:
        self._write_pending({})

    def state_dict(self) -> dict[str, Any]:
        """It has no state, but its files are complete at each checkpoint."""
        self._write_pending({})
        return {}

    def _update(self, media: dict[str, Any]) -> None:
        """Called in the middle of the run, whenever a write is due."""
        self._write_pending(media)

    def _encode(self, value: Any) -> Any:
        """Convert one of the `media_types` to the form that `_append` takes."""
        raise NotImplementedError

    def _set_aside(self) -> None:
        """Move another run's files out of the way."""
        self._folder.set_aside(self.output_name)

    def _truncate(self, count: int) -> int:
        """Keep at most the first `count` rows in the files. Returns how many they now hold.

        By default that is none, and the next `_append` replaces the file.
        """
        self._folder.keep(self.output_name)
        if not count:
            self._path.unlink(missing_ok=True)
        return 0

    def _append(self, first: int, media: dict[str, Any]) -> None:
        """Write the rows from index `first` on. The encoded `media` belong to the last one."""
        raise NotImplementedError

    def _replace(self, name: str | Path, content: bytes) -> None:
        self._folder.write_with(name, lambda file: file.write(content), sync=False)

    def _write_pending(self, media: dict[str, Any]) -> None:
        if not self._was_opened or self._written == len(self._rows):
            return
        began = time.perf_counter()
        # A fault that has lasted once does not hold the run up again.
        seconds, self._has_failed = 0.0 if self._has_failed else None, True
        try:
            retry(lambda: self._attempt(media), self._path, seconds)
            self._has_failed = False
        finally:
            # The pause grows with the cost of a write. Idle time pays for a short burst of writes.
            now = time.perf_counter()
            pause = min(max(_MIN_PAUSE, _PAUSE_PER_SECOND * (now - began)), _MAX_PAUSE)
            self._next_write = max(min(self._next_write, now), now - _BURST_SECONDS) + pause

    def _attempt(self, media: dict[str, Any]) -> None:
        written, self._written = self._written, None
        if not self._owns_files:
            self._set_aside()
            self._owns_files = True
        if written is None:
            disk.make_folder(self._path.parent)
            written = self._truncate(len(self._rows) - bool(media))
        if written < len(self._rows):
            self._append(written, media)
        self._written = len(self._rows)


class ChartSink(FileSink):
    """Redraws the whole log when a run starts and ends, and between for at most 1% of its time."""

    def __init__(self, name: str, keys: KeysLike, allowance: float = 0.0) -> None:
        super().__init__(name, keys)
        self._is_stale, self._budget = False, TimeBudget(share=0.01, allowance=allowance)

    def open(self, run: Run, rows: list[Row]) -> None:
        self._is_stale = False
        super().open(run, rows)
        self._redraw()  # The file may show rows that have been taken back.

    def flush(self) -> None:
        super().flush()
        self._redraw()

    def _update(self, media: dict[str, Any]) -> None:
        super()._update(media)
        if not self._budget.spent:
            with self._budget:
                self._redraw()

    def _truncate(self, count: int) -> int:
        self._columns = Columns()
        return super()._truncate(count)

    def _append(self, first: int, media: dict[str, Any]) -> None:
        self._columns.extend(self._rows[first:])
        self._is_stale = True

    def _redraw(self) -> None:
        if self._is_stale:
            self._is_stale = False
            if (content := retry(self._render, self._path)) is not None:
                self._replace(self.output_name, content)

    def _render(self) -> bytes | None:
        """The file's contents, or None if there is nothing to draw."""
        raise NotImplementedError
