"""A list that only grows, such as a log, cut into segments that a checkpoint writes once."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import xxhash

_LEAST_BYTES = 2**13
_BYTES_PER_FILE = 128  # What a file costs each save that keeps it, in the manifest.
_QUOTED = re.compile(rb'"(NaN|-?Infinity)"(?!:)')
_ATOMS = frozenset([int, float, bool, str, type(None)])


@dataclass(frozen=True)
class Segment:
    checksum: str
    content: bytes = field(repr=False, compare=False)  # JSON Lines.

    @classmethod
    def of(cls, content: bytes) -> "Segment":
        return cls(xxhash.xxh3_128_hexdigest(content), content)


@dataclass(frozen=True)
class Rows:
    """The list at one moment. `log_name` is the file of the run's folder that shows it, if any."""

    segments: tuple[Segment, ...]
    tail: str
    ends: tuple[int, ...] = field(default=(), compare=False)
    log_name: str | None = field(default=None, compare=False)

    def tolist(self) -> list[Any]:
        return from_lines(b"".join([*(each.content for each in self.segments), self.tail.encode()]))


class Table:
    """Remembers which rows are in segments. The last never is, since a handler may yet edit it."""

    def __init__(self) -> None:
        self._segments: list[Segment] = []
        self.ends: list[int] = []
        """The number of rows up to the end of each segment."""
        self._last_rows: list[Any] = []

    def restore(self, rows: Sequence[Any], ends: Iterable[int]) -> None:
        """Cut the rows as they were cut before, so that the segments' files can stay."""
        self._keep(0)
        for end in ends:
            if self._end < end <= len(rows):
                self._add(to_lines(rows[self._end : end]), rows, end)

    def snapshot(self, rows: Sequence[Any], log_name: str | None = None) -> Rows | None:
        """None if JSON would not bring the rows back as they are."""
        for index, (end, last) in enumerate(zip(self.ends, self._last_rows, strict=True)):
            if end > len(rows) or rows[end - 1] is not last:  # They were taken back.
                self._keep(index)
                break
        if not _is_json(list(rows[self._end :])):
            return None
        tail = to_lines(rows[self._end : -1])
        if len(tail) >= _LEAST_BYTES:
            self._add(tail, rows, len(rows) - 1)
            self._merge(rows)
            tail = b""
        tail += to_lines(rows[max(self._end, len(rows) - 1) :])
        return Rows(tuple(self._segments), tail.decode(), tuple(self.ends), log_name)

    @property
    def _end(self) -> int:
        return self.ends[-1] if self.ends else 0

    def _add(self, content: bytes, rows: Sequence[Any], end: int) -> None:
        self._segments.append(Segment.of(content))
        self.ends.append(end)
        self._last_rows.append(rows[end - 1])

    def _keep(self, count: int) -> None:
        del self._segments[count:], self.ends[count:], self._last_rows[count:]

    def _merge(self, rows: Sequence[Any]) -> None:
        """Join the last segments once listing them has cost as much as writing them again."""
        size, most, end = 0, 0, self._end
        for count, segment in enumerate(reversed(self._segments), 1):
            size += len(segment.content)
            most = count if count**2 * _BYTES_PER_FILE >= size else most
        if most:
            content = b"".join(segment.content for segment in self._segments[-most:])
            self._keep(len(self._segments) - most)
            self._add(content, rows, end)


def to_lines(rows: Iterable[Any]) -> bytes:
    return "".join([f"{json.dumps(row)}\n" for row in rows]).encode()


def from_lines(content: bytes) -> list[Any]:
    rows: list[Any] = json.loads(b"[%b]" % content.rstrip().replace(b"\n", b","))
    return rows


def _is_json(values: list[Any]) -> bool:
    """It goes down level by level, which leaves the loop over the values to C."""
    if _ATOMS.issuperset(map(type, values)):
        return True
    dicts = [value for value in values if type(value) is dict]
    lists = [value for value in values if type(value) is list]
    others = set(map(type, values)) - _ATOMS - {dict, list}
    return (
        not others
        and {str}.issuperset(map(type, chain.from_iterable(dicts)))
        and _is_json([*chain.from_iterable(map(dict.values, dicts)), *chain.from_iterable(lists)])
    )


def rows_of_log_file(content: bytes) -> list[Any]:
    """The whole rows of a log that Stoker has written, which has one on each line."""
    lines = (line.removesuffix(b",") for line in content.split(b"\n")[:-1] if line[:1] == b"{")
    return from_lines(_QUOTED.sub(rb"\1", b"\n".join(lines)))
