"""Keeps an interactive page of the run."""

import os
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from typing import Any

from stoker.arguments import check_texts, file_name
from stoker.log.formatting import utf8
from stoker.log.media_log import MediaLog, page_media_name
from stoker.log.rows import Row, encode
from stoker.log.sink import Run
from stoker.media import Histogram, Image, Text, Vector, kind_of
from stoker.plotting.goals import Goals
from stoker.plotting.page.document import FORMATS, render_page
from stoker.plotting.page.slides import slides
from stoker.reporting.keys import KeysLike
from stoker.sinks.bars import bars
from stoker.sinks.file_sink import ChartSink
from stoker.storage.record import read_record


class HTML(ChartSink):
    """Writes one interactive page with the curves and all media, which opens offline.

    It is the page of `stoker report`, without the table of runs and the run's starts. While it is
    open it takes in new rows, and says whether the run is still going. The sink redraws it for at
    most 1% of the run's time, and when the run ends.

    Every step of the media is kept beside the page, in `.report.html.media`, for redrawing and
    resuming. The page opens without that file.

    >>> from stoker.extensions import LogReport
    >>> log = LogReport(to=[HTML(title="Digits", maximize="val/score")])

    Args:
        filename: A file in the run's folder, which ends in `.html`.
        keys: Names or glob patterns of the keys to show. By default all.
        x: The key on the x axis. By default it is `epoch` if there is a row per epoch, and
            otherwise `iteration`.
        title: By default the name of the run's folder.
        minimize: Keys whose lowest value is the best. Names such as `loss` and `error` need not
            be given.
        maximize: Keys whose highest value is the best. Names such as `accuracy` need not be given.
    """

    media_types = (Image, Vector, Histogram, Text)

    def __init__(
        self,
        filename: str | os.PathLike[str] = "report.html",
        *,
        keys: KeysLike = None,
        x: str | None = None,
        title: str | None = None,
        minimize: KeysLike = None,
        maximize: KeysLike = None,
    ) -> None:
        super().__init__(file_name(self, "filename", filename, FORMATS), keys, allowance=0.1)
        check_texts(x=x, title=title)
        self._x, self._title, self._goals = x, title, Goals(minimize, maximize)
        self.key_patterns = [*self.key_patterns, *self._goals.patterns]

    def open(self, run: Run, rows: list[Row]) -> None:
        self._run, self._has_ended = run, False
        super().open(run, rows)

    def close(self) -> None:
        """Draw once more, now that the record says how the run has ended."""
        if self._was_opened and self._written:
            self._has_ended = self._is_stale = True
            self._redraw()

    @property
    def _media_log(self) -> MediaLog:
        return MediaLog(self._folder.path(page_media_name(self.output_name)))

    def _encode(self, value: Image | Text | Vector | Histogram) -> tuple[str, bytes]:
        if isinstance(value, Image | Text):
            return kind_of(value), value.png() if isinstance(value, Image) else utf8(value.value)
        x, y = bars(value)
        return kind_of(value), encode({"x": x.tolist(), "y": y.tolist()})

    def _set_aside(self) -> None:
        super()._set_aside()
        self._folder.set_aside(self._media_log.path)

    def _truncate(self, count: int) -> int:
        self._media_log.truncate(count)
        return super()._truncate(count)

    def _append(self, first: int, media: dict[str, Any]) -> None:
        for key, (kind, payload) in media.items():
            self._media_log.add(len(self._rows) - 1, self._rows[-1], payload, key=key, kind=kind)
        super()._append(first, media)

    def _render(self) -> bytes:
        title = self._folder.root.name if self._title is None else self._title
        self._columns.record, logs = self._record(), [self._columns]
        media = list(slides([[self._media_log]], self._keys))
        return render_page(logs, media, title, self._x, self._keys, self._goals, is_live=True)

    def _record(self) -> dict[str, Any]:
        """Without the starts, so that a resumed run ends with the page of an unbroken one."""
        record = read_record(self._folder.root) or {}
        record = record if record.get("id") == self._run.id else {}
        status = record.get("status", "running")
        if self._has_ended and status == "running":
            status = "suspended" if record else "unknown"
        # Only rows make it draw, so the run is silent once the next is long overdue.
        times = self._columns.keys.get("elapsed_time", ((), ()))[1]
        waits = (b - a for a, b in pairwise([0, *times[-1000:]][-1000:]))
        longest = max((wait for wait in waits if 0 < wait < 1e8), default=0)
        alive_at = (datetime.now(UTC) + timedelta(seconds=2 * longest)).isoformat()
        own = {"config": self._run.config, "status": status, "alive_at": alive_at, "starts": []}
        return record | own
