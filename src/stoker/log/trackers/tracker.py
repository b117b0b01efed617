"""What the process of a tracker is given, and what its client must do with that."""

import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple


class Point(NamedTuple):
    """The part of a row that is sent. Each of its media is a kind, such as "Image", and data."""

    step: int
    time: float
    numbers: dict[str, float]
    media: dict[str, tuple[str, Any]]


@dataclass
class Tracker:
    """One run on a tracker."""

    run_id: str
    name: str | None
    config: dict[str, Any]
    options: dict[str, Any]
    tell: Callable[[str | None], None]
    """Sends a warning to the user. None only shows that the server is answering."""

    def __post_init__(self) -> None:
        """Set up the client, without a request."""

    def connect(self) -> None:
        """Find or create the run, and learn which steps it has. Called again after a failure."""
        raise NotImplementedError

    def send(self, points: list[Point]) -> None:
        """Leave out what the run had at `connect`. If this raises, the points come again."""
        raise NotImplementedError

    def finish(self, status: str) -> None:
        raise NotImplementedError


def renamed(key: str, refused: str = r"\W") -> str:
    """A name for a key that a tracker refuses. Its checksum keeps it apart from any other key's.

    >>> renamed("val/acc@1")
    'val/acc_1_a5eaa3'
    """
    parts = (re.sub(f"(?:{refused})+", "_", part).strip("_") for part in key[:50].split("/"))
    checksum = zlib.crc32(key.encode(errors="surrogatepass")) >> 8
    return f"{'/'.join(filter(None, parts)) or 'key'}_{checksum:06x}"
