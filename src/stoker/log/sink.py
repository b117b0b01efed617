"""The interface between a log and the places that its rows are sent to."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from stoker.log.rows import Row
from stoker.media import Media
from stoker.messages import warn
from stoker.reporting.keys import Keys
from stoker.storage.folder import RunFolder
from stoker.storage.record import RunRecord, RunStatus


@dataclass(frozen=True)
class Run:
    """What `Sink.open` is told about the run. `name` is the name of its folder, `out`."""

    id: str | None
    name: str | None
    config: dict[str, Any] | None
    out: Path | None
    files: RunFolder
    """`engine.files`, which writes atomically and moves another run's files aside."""
    own_outputs: frozenset[str]
    """The `output_name`s that this run wrote before. A file of any other name is not this run's."""
    _record: RunRecord = field(default_factory=RunRecord, repr=False, compare=False)

    @property
    def status(self) -> RunStatus:
        """As in `run.json`. In `Sink.close` it tells how the run has ended."""
        return self._record.status


class Sink:
    """The base class of sinks that hold a file or a connection, or that drop rows after a resume.

    Only `__call__` is required, and `super().__init__()` is not. The attributes may be set on the
    class or in `__init__`. On several ranks, only the first opens its sinks and sends them rows.

    A subclass that overrides `__call__` does not inherit `media_types` and `lightweight`. So a
    subclass of a built-in sink gets a copy of every row, with all media, unless it sets them again.

    >>> class Losses(Sink):
    ...     def open(self, run, rows):
    ...         self.losses = [row["loss"] for row in rows]
    ...
    ...     def __call__(self, row):
    ...         self.losses.append(row["loss"])
    """

    output_name: str = ""
    """The file or folder that the sink writes in the run's folder, if any.

    `engine.extend` raises if the engine has no folder, or if the name is taken.
    """
    key_patterns: Sequence[str] = ("*",)
    """Names or glob patterns of the keys that the sink reads.

    One that no row matches gets a warning. Rows are not filtered by them.
    """
    media_types: tuple[type, ...] | None = None
    """The media that the sink shows among those keys, such as `(Image,)`.

    `None` means all media, under any key. A checkpoint saves only media that some sink shows.
    """
    lightweight: bool = False
    """True promises that the sink never changes a row, and limits its own time.

    `open` then gets the log's own list, and `__call__` the log's own row, and is not timed. A row
    with media that the sink shows is still a copy, and that call is timed.
    """
    is_remote: bool = False
    """Whether the sink sends rows out of the run's folder. `stoker verify` drops such a sink."""
    state_key: str = "sink"
    """The name that the sink's state is saved under.

    Sinks with state that share a key are told apart by their order. If their number changes, they
    start without their state, with a warning.
    """

    def open(self, run: Run, rows: list[Row]) -> None:
        """Called when a run starts, resumes or is extended. Drop what you hold beyond `rows`.

        `run` has these attributes:

        - `out` is `engine.out`, and `name` its last part. Both are `None` without a folder.
        - `id` and `config` are as in `run.json`. A resume keeps the `id`, and a branch has its own.
        - `status` is as in `run.json`. In `close` it tells how the run has ended.
        - `files` is `engine.files`, which writes atomically and moves another run's files aside.
        - `own_outputs` has the `output_name`s that this run has written before. If yours is not
          among them, a file of that name is another run's.

        Args:
            run: The run that the rows belong to.
            rows: The log so far, without media. It is empty for a fresh run.
        """

    def __call__(self, row: Row) -> None:
        """Called with each new row, which also holds the latest media of its window."""
        raise NotImplementedError("a sink must define __call__(self, row)")

    def flush(self) -> None:
        """Write what is buffered. Called at a pause, after the last row, and before `close`."""

    def close(self) -> None:
        """Release what `open` acquired. Called once for each `open`, however the run ends."""

    def is_behind(self, run: Run) -> bool:
        """Called when a finished run is started again.

        Return true if the sink lacks rows. It is then opened with all of them, and closed.
        """
        return False

    def state_dict(self) -> dict[str, Any]:
        """Return what `rows` cannot bring back, as tensors, numbers, strings, lists and dicts.

        Called whenever the log is saved, as at each checkpoint, and before the last row of a run,
        which an extended run would remove.
        """
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Called before `open`, perhaps more than once, if the run resumes or is extended."""


class SinkWarnings:
    """The warnings about one sink in one run. Only the first on each topic is given."""

    def __init__(self, name: str) -> None:
        self._name, self.topics = name, set[object]()

    def give(self, topic: object, problem: str) -> None:
        if topic not in self.topics:
            self.topics.add(topic)
            warn(f"the sink {self._name} {problem}")


def split_media(
    row: Row, types: tuple[type, ...], keys: Keys, encode: Callable[[Any], Any]
) -> tuple[Row, dict[str, Any], Exception | None]:
    """The row without media, those that a sink shows in encoded form, and any failure to encode.

    The sink raises that last, so that it costs no other key.
    """
    plain, media, failure = {}, {}, None
    for key, value in row.items():
        if not isinstance(value, Media):
            plain[key] = value
        elif isinstance(value, types) and key in keys:
            try:
                media[key] = encode(value)
            except Exception as error:
                failure = ValueError(f"{key!r} cannot be shown: {error}")
    return plain, media, failure


def require_package(sink: Sink, package: str) -> None:
    spec = find_spec(package)
    if spec is None or spec.origin is None:  # A folder of runs of that name is no package.
        problem = f"the {type(sink).__name__} sink needs the package {package}"
        raise ModuleNotFoundError(f"{problem}: pip install {package}", name=package)
