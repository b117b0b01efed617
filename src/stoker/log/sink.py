"""The interface between a log and the places that its rows are sent to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from stoker.log.rows import Row
from stoker.messages import warn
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
    """The base class of sinks. Only `__call__` is required, and `super().__init__()` is not.

    >>> class Losses(Sink):
    ...     def open(self, run, rows):
    ...         self.losses = [row["loss"] for row in rows]
    ...
    ...     def __call__(self, row):
    ...         self.losses.append(row["loss"])

    `media_types` and `lightweight` describe one `__call__`. If a subclass overrides that method,
    the log goes by their defaults unless the subclass declares them again.
    """

    output_name: str = ""
    """The file or folder that it writes in the run's folder, if any. `engine.extend` claims it."""
    key_patterns: Sequence[str] = ("*",)
    """Names or glob patterns of the keys that it reads. One that no row has gets a warning."""
    media_types: tuple[type, ...] | None = None
    """The media that it shows, among those keys. None means all media, under any key."""
    lightweight: bool = False
    """Whether it only reads rows and limits its own time. It then gets the log's own, untimed."""
    is_remote: bool = False
    """Whether it sends rows out of the run's folder, as to a server. `stoker verify` drops it."""
    state_key: str = "sink"
    """The name that its state is saved under. Sinks that share one are told apart by order."""

    def open(self, run: Run, rows: list[Row]) -> None:
        """Start or resume a run. `rows` is the log so far: drop any later ones that you hold."""

    def __call__(self, row: Row) -> None:
        """Take a new row, with the latest media of its window."""
        raise NotImplementedError("a sink must define __call__(self, row)")

    def flush(self) -> None:
        """Write what is buffered. Called when the run pauses or ends."""

    def close(self) -> None:
        """Release what `open` acquired. Called once for each `open`, however the run ends."""

    def is_behind(self, run: Run) -> bool:
        """Asked when a finished run is started again. True has it opened and closed once more."""
        return False

    def state_dict(self) -> dict[str, Any]:
        """What `rows` cannot bring back, as plain data. Called whenever the log is saved."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned. Called before `open`."""


class SinkWarnings:
    """The warnings about one sink in one run. Only the first on each topic is given."""

    def __init__(self, name: str) -> None:
        self._name, self.topics = name, set[object]()

    def give(self, topic: object, problem: str) -> None:
        if topic not in self.topics:
            self.topics.add(topic)
            warn(f"the sink {self._name} {problem}")


def require_package(sink: Sink, package: str) -> None:
    spec = find_spec(package)
    if spec is None or spec.origin is None:  # A folder of runs of that name is no package.
        problem = f"the {type(sink).__name__} sink needs the package {package}"
        raise ModuleNotFoundError(f"{problem}: pip install {package}", name=package)
