"""An append-only file of a run's media, which the log itself does not hold."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from stoker.log.formatting import POSITION_KEYS
from stoker.log.rows import Row, encode
from stoker.storage import disk

DATA_INDEX = ".index.jsonl"
"""The media log of `DataFiles`, whose entries name files and have no payload."""

_MAX_LINE = 1 << 20


def page_media_name(page: str) -> str:
    """The name of the media log that `HTML` keeps beside its page."""
    path = PurePosixPath(page)
    return path.with_name(f".{path.name}.media").as_posix()


def output_of(media_log: Path) -> Path:
    """The page, or the folder of `DataFiles`, that a media log belongs to."""
    is_index = media_log.name == DATA_INDEX
    return media_log.parent if is_index else media_log.with_name(media_log.stem[1:])


class Entry(NamedTuple):
    metadata: dict[str, Any]
    """`row`, its `epoch` and `iteration`, `key`, `kind`, and the `file` or the payload's `size`."""
    end: int  # The offset in the file at which the entry ends.


@dataclass
class MediaLog:
    """Each entry is a line of JSON and then its payload. Without payloads the file is JSON Lines.

    Nothing of it is kept in memory. A kill can tear only the last entry, which is skipped.
    """

    path: Path

    def add(self, number: int, row: Row, payload: bytes = b"", **metadata: object) -> None:
        position = {key: row[key] for key in POSITION_KEYS if key in row}
        metadata = {"row": number, **position, **metadata}
        if payload:
            metadata["size"] = len(payload)
        with open(self.path, "ab") as file:
            file.write(encode(metadata) + b"\n" + payload)

    def entries(self) -> Iterator[Entry]:
        if not disk.is_file(self.path):
            return
        with open(self.path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            while (line := file.readline(_MAX_LINE)).endswith(b"\n"):
                metadata = _parse_metadata(line)
                if metadata is None or (end := file.tell() + metadata.get("size", 0)) > size:
                    return
                yield Entry(metadata, end)
                file.seek(end)

    def payload(self, entry: Entry) -> bytes:
        size = entry.metadata.get("size", 0)
        with open(self.path, "rb") as file:
            file.seek(entry.end - size)
            return file.read(size)

    def truncate(self, count: int) -> None:
        """Keep only the entries of the first `count` rows."""
        end = 0
        for entry in self.entries():
            if entry.metadata["row"] >= count:
                break
            end = entry.end
        if end:
            os.truncate(self.path, end)
        else:
            self.path.unlink(missing_ok=True)


def _parse_metadata(line: bytes) -> dict[str, Any] | None:
    with suppress(ValueError):
        match json.loads(line):
            case {"row": int(), "key": str(), "kind": str()} as metadata:
                size = metadata.get("size", 0)
                return dict(metadata) if isinstance(size, int) and size >= 0 else None
    return None
