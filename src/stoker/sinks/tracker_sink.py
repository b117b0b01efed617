"""The base class of the sinks that send the log to an experiment tracker."""

import atexit
import os
import re
import time
from collections import deque
from functools import cache, partial
from pathlib import Path
from typing import Any

from stoker.log.formatting import utf8
from stoker.log.rows import NUMBER_TYPES, Row, as_float, step_of
from stoker.log.sink import Run, Sink, SinkWarnings, require_package, split_media
from stoker.log.trackers.sender import MEDIA_BYTES, Feed, Sender
from stoker.log.trackers.tracker import Point
from stoker.media import Histogram, Image, Text, Vector
from stoker.messages import printable, say
from stoker.plotting.columns import is_wanted
from stoker.reporting.keys import Keys, KeysLike
from stoker.storage import disk
from stoker.storage.config import without_passwords

_WAIT_VARIABLE, _WAIT_SECONDS = "STOKER_TRACKER_SECONDS", "30"
_BYTES_AROUND_MEDIA = 2**11  # What Python needs besides the data.
_NUMBERS = frozenset(NUMBER_TYPES)

_senders: dict[str, tuple[Sender, set["TrackerSink"]]] = {}
"""By destination. Two logs of one run share a sender, or each would create the remote run."""


class TrackerSink(Sink):
    """A subclass names its client's package and its `Tracker`, and defines `_destination`."""

    media_types = (Image, Vector, Histogram, Text)
    lightweight = is_remote = True
    _package: str
    _tracker: str
    _media_can_wait = False

    def __init__(self, keys: KeysLike) -> None:
        self._keys = Keys(keys)
        self.key_patterns = self._keys.patterns or ["*"]
        self._sender: Sender | None = None
        require_package(self, self._package)
        _longest_wait()

    def open(self, run: Run, rows: list[Row]) -> None:
        name, options, environment = self._destination(run)
        start = (self._tracker, run.id, name and utf8(name).decode(), run.config or {})
        self._key = repr((start, options))
        if self._key not in _senders:
            start_with_options = (*start, options | {"has_rows": bool(rows)})
            sender = Sender(start_with_options, environment, self._media_can_wait, _longest_wait())
            _senders[self._key] = sender, set()
        self._sender, sinks = _senders[self._key]
        sinks.add(self)
        self._run, self._count, self._warnings = run, len(rows), SinkWarnings(type(self).__name__)
        self._is_wanted = cache(partial(is_wanted, keys=self._keys))
        self._feed = Feed(deque(rows), self._numbers_of)
        self._sender.feeds.append(self._feed)
        atexit.register(self.close)  # A paused run may never go on.
        self._mark_unsent(True)

    def __call__(self, row: Row) -> None:
        if (sender := self._sender) is None:
            return
        self._count += 1
        if _NUMBERS.issuperset(map(type, row.values())):
            sender.add(self._feed, row)
        else:
            self._add_mixed(sender, row)
        if sender.warnings:
            self._warn_of_refusals(sender)
        if sender.trouble is not None and "behind" not in self._warnings.topics:
            self._warnings.give(
                "behind",
                f"cannot keep its tracker up to date: {_short(sender.trouble)}. The run goes on, "
                f"and the tracker gets all numbers and the latest {MEDIA_BYTES >> 20} MiB of media "
                "once it can take them.",
            )

    def flush(self) -> None:
        if self._sender is not None:
            self._sender.flush()

    def close(self) -> None:
        sender, self._sender = self._sender, None
        if sender is None:
            return
        atexit.unregister(self.close)
        (sinks := _senders[self._key][1]).remove(self)
        if sinks:
            return
        del _senders[self._key]
        reason = sender.finish(self._run.status)
        self._mark_unsent(reason is not None)  # Another sink may have taken the mark away.
        self._warn_of_refusals(sender)
        if reason is not None:
            problem = (
                f"has given up on its tracker, which may lack rows: {_short(reason)}. With a "
                f"Checkpoint, run the script again to send them. {_WAIT_VARIABLE} sets the wait."
            )
            if "behind" in self._warnings.topics:
                say(f"The sink {type(self).__name__} {problem}")
            self._warnings.give("behind", problem)

    def is_behind(self, run: Run) -> bool:
        return (marker := self._marker(run)) is not None and disk.exists(marker)

    def _marker(self, run: Run) -> Path | None:
        """A file that exists until the tracker has every row, and so outlasts a kill."""
        return None if run.out is None else run.files.root / f".unsent-{type(self).__name__}"

    def _mark_unsent(self, is_unsent: bool) -> None:
        if (marker := self._marker(self._run)) and is_unsent:
            disk.replace(marker, lambda file: None, sync=False)
        elif marker:
            disk.remove(marker)

    def _destination(self, run: Run) -> tuple[str | None, dict[str, Any], dict[str, str]]:
        """The remote run's name, the `Tracker`'s options, and the environment of its process."""
        raise NotImplementedError

    def _add_mixed(self, sender: Sender, row: Row) -> None:
        plain, media, failure = split_media(row, self.media_types, self._keys, _encode)
        if media:
            point = Point(step_of(row, self._count - 1), time.time(), {}, media)
            sizes = (getattr(data, "nbytes", len(data)) for _, data in media.values())
            size = sum(sizes) + _BYTES_AROUND_MEDIA * len(media)
            sender.add_with_media(self._feed, plain, point, size)
        else:
            sender.add(self._feed, row if len(plain) == len(row) else plain)
        if failure is not None:
            raise failure

    def _numbers_of(self, row: Row) -> dict[str, float]:
        """Called in the sender's thread, while a handler may still edit the row."""
        return {
            key: value if type(value) is float else as_float(value)
            for key, value in row.copy().items()
            if isinstance(value, NUMBER_TYPES) and self._is_wanted(str(key))
        }

    def _warn_of_refusals(self, sender: Sender) -> None:
        while sender.warnings:
            problem = _short(sender.warnings.popleft())
            self._warnings.give("refused", f"{problem}. The rest is sent.")


def _longest_wait() -> float:
    seconds = os.environ.get(_WAIT_VARIABLE) or _WAIT_SECONDS
    if not re.fullmatch(r"\d+\.?\d*", seconds):
        raise ValueError(f"{_WAIT_VARIABLE} is {seconds!r}, not a number of seconds such as 60.")
    return float(seconds)


def _encode(value: Image | Vector | Histogram | Text) -> tuple[str, Any]:
    """Its kind, and a copy on the CPU that can be read without torch."""
    if isinstance(value, Image):
        pixels = value.pixels()
        return "Image", (pixels[..., 0] if pixels.shape[2] == 1 else pixels).copy()
    if isinstance(value, Histogram):
        return "Histogram", [each.tolist() for each in value.bins()]
    if isinstance(value, Text):
        return "Text", utf8(value.value).decode()
    return "Vector", value.numpy().copy()


def _short(reason: str) -> str:
    text = printable(without_passwords(" ".join(reason.split()))).rstrip(".")
    return text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"
