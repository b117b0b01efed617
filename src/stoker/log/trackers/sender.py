"""Hands rows to the process of a tracker from a thread, so that the loop never waits."""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from stoker.log.rows import Row, seconds_of, step_of
from stoker.log.trackers.process import TrackerError, TrackerProcess
from stoker.log.trackers.tracker import Point

MEDIA_BYTES = 2**26
_BATCH_NUMBERS, _BATCH_BYTES = 1000, 2**22
_PAUSE, _LONGEST_PAUSE = 0.5, 10.0
_TRIES = 2  # A first failure may be no more than a stale connection, or a race with another run.


@dataclass(eq=False)
class Feed:
    """The rows of one sink that wait. They are the log's own, and so take no more memory."""

    rows: deque[Row]
    numbers_of: Callable[[Row], dict[str, float]]
    taken: int = 0

    def __post_init__(self) -> None:
        # The time of day at which `elapsed_time` was 0, had the run never stopped.
        self._origin = time.time() - (seconds_of(self.rows[-1]) if self.rows else 0)

    def next_step(self) -> int:
        return step_of(self.rows[0], self.taken)

    def take(self, now: float) -> Point:
        step, row = self.next_step(), self.rows.popleft()
        self.taken += 1
        made_at = self._origin + seconds if (seconds := seconds_of(row)) else now
        return Point(step, min(made_at, now), self.numbers_of(row), {})


class Sender:
    """Serves one run on a tracker, for all sinks that send to it.

    `start` is the name of a `Tracker` and its settings. If `media_can_wait`, numbers overtake them.
    """

    def __init__(
        self,
        start: tuple[object, ...],
        environment: Mapping[str, str],
        media_can_wait: bool,
        longest_wait: float,
    ) -> None:
        self.feeds: list[Feed] = []
        self.trouble: str | None = None  # Why the tracker has fallen behind, once it has.
        self.warnings: deque[str] = deque()
        self._start, self._launch = start, (environment, os.getcwd(), self._hear)
        self._media_can_wait, self._longest_wait = media_can_wait, longest_wait
        self._media: deque[tuple[Point, int]] = deque()
        self._batch: list[Point] = []
        self._media_bytes = self._failures = 0
        self._waited, self._heard_at = 0.0, math.inf  # The latter, only while an answer is due.
        self._status: str | None = None
        self._failure = ""
        self._lock, self._woken = threading.Lock(), threading.Event()
        self._is_abandoned = self._is_awaited = False
        # Not in the thread: a loader's worker that is forked meanwhile would hold the pipes open.
        self._process = TrackerProcess(*self._launch)
        self._thread = threading.Thread(target=self._work, name="stoker-tracker", daemon=True)
        self._thread.start()

    def add(self, feed: Feed, row: Row) -> None:
        feed.rows.append(row)
        self._waited = 0.0
        if time.monotonic() - self._heard_at > self._longest_wait:
            self.trouble = "it does not answer"

    def add_with_media(self, feed: Feed, row: Row, media: Point, size: int) -> None:
        with self._lock:
            self.add(feed, row)
            self._media.append((media, size))
            self._media_bytes += size
            while self._media_bytes > MEDIA_BYTES and len(self._media) > 1:
                self._media_bytes -= self._media.popleft()[1]
                self.trouble = self.trouble or "media come faster than it takes them"

    def is_behind(self) -> bool:
        with self._lock:
            return bool(self._batch or self._media or any(feed.rows for feed in self.feeds))

    def flush(self) -> None:
        self._wait_while(self.is_behind)

    def finish(self, status: str) -> str | None:
        """Send the rest, and end the process. Returns the reason if the tracker lacks something."""
        try:
            self._status = status
            return self._wait_while(self._thread.is_alive)
        finally:
            self._is_abandoned = True
            self._woken.set()
            self._process.kill()
            self._thread.join(1)

    def _wait_while(self, is_unfinished: Callable[[], bool]) -> str | None:
        """The waits after a row share `longest_wait`. A third of it without an answer ends one."""
        began, failures, limit = time.monotonic(), self._failures, self._longest_wait
        self._is_awaited = True
        self._woken.set()
        try:
            while is_unfinished():
                now = time.monotonic()
                if self._failures >= failures + _TRIES:
                    return self._failure
                if now - self._heard_at > limit / 3 and now - began > limit / 30:
                    return "it does not answer"
                if now - began + self._waited > limit:
                    return self._failure or f"it has taken more than {limit:g} s"
                failures = min(failures, self._failures)
                time.sleep(0.01)
            return None
        finally:
            self._is_awaited = False
            self._waited += time.monotonic() - began

    def _hear(self, warning: str | None) -> None:
        if warning is not None:
            self.warnings.append(warning)
        if self._heard_at != math.inf:
            self._heard_at = time.monotonic()

    def _work(self) -> None:
        is_started = has_more = False
        while not self._is_abandoned:
            self._woken.clear()
            try:
                if not self._process.is_alive():
                    self._process.close()
                    self._process, is_started = TrackerProcess(*self._launch), False
                if not is_started:
                    self._process.request("start", *self._start)
                    is_started = True
                    self._send()  # The run and its config show before the first row.
                if self._status is not None and not self.is_behind():
                    self._process.request("finish", self._status)
                    break
                has_more = self._take_batch()
                if self._batch:
                    self._send()
                    self._failures, self._failure = 0, ""
            except (TrackerError, OSError) as error:
                self._failure, has_more = str(error), False
                self._failures += 1
                self.trouble = self._failure if self._failures >= _TRIES else self.trouble
            if self._is_awaited:
                time.sleep(_PAUSE / 2 if self._failures else 0.001)
            elif not has_more:
                self._woken.wait(min(_PAUSE * 2 ** min(self._failures, 8), _LONGEST_PAUSE))
        if self._is_abandoned:
            self._process.kill()
        self._process.close()

    def _send(self) -> None:
        try:
            self._heard_at = time.monotonic()
            self._process.request("send", self._batch)
            self._batch = []
        finally:
            self._heard_at = math.inf

    def _take_batch(self) -> bool:
        """Unless the last one has yet to arrive. Returns whether it has left rows waiting."""
        with self._lock:
            if self._batch:
                return True
            batch, media, numbers, size, now = self._batch, self._media, 0, 0, time.time()
            while feeds := [feed for feed in self.feeds if feed.rows]:
                feed = min(feeds, key=Feed.next_step) if feeds[1:] else feeds[0]
                if batch and (numbers + len(feed.rows[0]) > _BATCH_NUMBERS or size > _BATCH_BYTES):
                    break
                batch.append(point := feed.take(now))
                numbers += len(point.numbers) or 1
                while not self._media_can_wait and media and media[0][0].step <= point.step:
                    point.media.update(media[0][0].media)
                    size += media.popleft()[1]
            if media and (self._media_can_wait or not feeds):
                batch.append(media[0][0])
                size += media.popleft()[1]
            self._media_bytes -= size
            return bool(feeds or media)
