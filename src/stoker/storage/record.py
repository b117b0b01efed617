"""What identifies a run and how it began, and `run.json`, which shows that to other programs."""

import bisect
import functools
import json
import math
import sys
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, get_args

from stoker.messages import say
from stoker.storage import disk
from stoker.storage.config import Config, without_passwords
from stoker.storage.folder import RECORD, RunFolder

FORMAT = 1
HEARTBEAT_SECONDS, SILENT_SECONDS = 60.0, 300.0

Start = Literal["fresh", "continued", "resumed", "branched"]
"""From iteration 0; from the counters in memory; from its own checkpoint; from another run's."""
RunStatus = Literal["running", "finished", "stopped", "suspended", "failed"]
Schedule = list[list[int]]
"""Iterations, as `[first, step, count]` for each evenly spaced stretch of them."""

_MAX_STRETCHES = 100


@dataclass(eq=False)
class RunRecord:
    """`engine.run_record`. Each start makes a new one, and a pause keeps it."""

    start: Start = "fresh"
    config: Config | None = None
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    parent: dict[str, Any] | None = None
    starts: list[dict[str, Any]] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)
    """What the script has changed for this start."""
    reported_at: dict[str, Schedule] = field(default_factory=dict)
    """When handlers reported each key. The row that holds it may be of a later iteration."""
    epoch_ends: Schedule = field(default_factory=list)
    on_change: Callable[[], object] | None = None
    _status: RunStatus = "running"
    _has_new_stretch: bool = False  # One that `run.json` does not let its readers foresee.

    @property
    def status(self) -> RunStatus:
        return self._status

    @status.setter
    def status(self, status: RunStatus) -> None:
        self._status = status
        self._write()

    def _write(self) -> None:
        self._has_new_stretch = False
        if self.on_change is not None:
            self.on_change()

    @property
    def is_restored(self) -> bool:
        """Whether this start is from a checkpoint."""
        return self.start in ("resumed", "branched")

    def restarts(self, earlier: "RunRecord | None") -> bool:
        """Whether progress that was made under the `earlier` record belongs to another run."""
        return self.start == "fresh" and earlier is not None and earlier is not self

    def add_start(self, iteration: int, limit: float | None, folder: RunFolder) -> None:
        start = {
            "time": _now(),
            "iteration": int(iteration),
            "limit": limit if isinstance(limit, int) else None,
            "out": folder.location,
            "path": folder.location if folder.mirror else str(folder.root),
            "command": [without_passwords(word) for word in sys.argv],
            **_software(),
            "changes": self.changes,
            "outputs": sorted(folder.claimed_by()),
        }
        self.starts = [*self.starts, start]

    def note_report(self, key: str, iteration: int) -> None:
        self._has_new_stretch |= _extend(self.reported_at.setdefault(key, []), iteration)

    def note_epoch_end(self, iteration: int) -> None:
        self._has_new_stretch |= _extend(self.epoch_ends, iteration)

    def note_row(self, row: Mapping[str, Any], iteration: int) -> None:
        """Write `run.json` ahead of its time, if readers need it to place a value of this row."""
        if self._has_new_stretch and self.reported_at:
            schedules = (each for key, each in self.reported_at.items() if key in row)
            if any(latest_in(each, iteration, goes_on=False) < iteration for each in schedules):
                self._write()

    def state_dict(self) -> dict[str, Any]:
        state = {"id": self.id, "config": self.config, "parent": self.parent, "starts": self.starts}
        return state | self.schedules()

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Become the saved run. A config that the script gives replaces the saved one."""
        self.id, self.parent, self.starts = saved["id"], saved["parent"], saved["starts"]
        self.config = saved["config"] if self.config is None else self.config
        self.load_schedules(saved)

    def schedules(self) -> dict[str, Any]:
        """What goes with the log's rows: to a branch, and when the last row is taken back."""
        reported_at = {key: list(each) for key, each in self.reported_at.copy().items()}
        return {"reported_at": reported_at, "epoch_ends": list(self.epoch_ends)}

    def load_schedules(self, saved: Mapping[str, Any]) -> None:
        self.reported_at = {key: list(each) for key, each in saved.get("reported_at", {}).items()}
        self.epoch_ends = list(saved.get("epoch_ends", []))
        self._write()


def latest_in(schedule: Schedule, iteration: float, goes_on: bool) -> float:
    """The last of its iterations up to this one. If it `goes_on`, its last stretch has no end."""
    if not (index := bisect.bisect(schedule, [iteration, math.inf])):
        return -math.inf
    first, step, count = schedule[index - 1]
    steps = (iteration - first) // step if step else 0
    is_open = goes_on and index == len(schedule) < _MAX_STRETCHES
    return first + step * (steps if is_open else min(steps, count - 1))


def silent_at(record: Mapping[str, Any]) -> float:
    """The time from which a run that says that it is running has been too long without a word."""
    try:
        return datetime.fromisoformat(record["alive_at"]).timestamp() + SILENT_SECONDS
    except (KeyError, TypeError, ValueError):
        return 0.0


def status_of(record: Mapping[str, Any]) -> str:
    """A `RunStatus`, "silent" or "unknown"."""
    if record.get("status") not in get_args(RunStatus):
        return "unknown"
    is_silent = record["status"] == "running" and datetime.now(UTC).timestamp() > silent_at(record)
    return "silent" if is_silent else str(record["status"])


def read_record(folder: Path) -> dict[str, Any] | None:
    """None unless the folder has a whole record that Stoker wrote."""
    try:
        record = json.loads(disk.read(folder / RECORD))
    except (OSError, ValueError, RecursionError):
        return None
    match record:
        case {"format": _, "id": _, "config": _, "parent": _, "status": _, "starts": list(starts)}:
            reported_at = record.get("reported_at", {})
            if all(isinstance(each, dict) for each in (*starts, reported_at)):
                schedules = record.get("epoch_ends", []), *reported_at.values()
                return dict(record) if all(map(_is_schedule, schedules)) else None
    return None


def write_record(folder: RunFolder, record: RunRecord) -> None:
    """A failure ends no run: each checkpoint holds the record too."""
    path = folder.path(RECORD)
    content = {"format": FORMAT, "status": record.status, "alive_at": _now()} | record.state_dict()
    try:
        if folder.is_claimed(RECORD) or _is_users_own(path):
            return
        text = json.dumps(content, indent=1) + "\n"
        disk.replace(path, lambda file: file.write(text.encode()), sync=False)
    except OSError as error:
        say(f"Could not write {path}: {error.strerror or error}. The run goes on without it.")


@contextmanager
def recording(folder: RunFolder, record: RunRecord) -> Iterator[None]:
    """Keep `run.json` up to date. The block sets the final status, unless an error ends it."""
    has_ended, lock = threading.Event(), threading.Lock()

    def write() -> None:
        with lock:
            write_record(folder, record)

    def show_life() -> None:
        while not has_ended.wait(HEARTBEAT_SECONDS):
            write()
            if folder.mirror is not None:
                with suppress(OSError, RuntimeError):  # The next save, or the run's end, raises it.
                    folder.mirror.push()

    record.on_change = write  # So that a sink that is being closed can read how the run ended.
    record.status = "running"
    # A thread, so that no iteration has to look at a clock.
    thread = threading.Thread(target=show_life, name="stoker-record", daemon=True)
    thread.start()
    try:
        yield
    except Exception:
        record.on_change, record.status = None, "failed"
        raise
    finally:
        has_ended.set()
        thread.join()
        record.on_change = None
        record.status = "suspended" if record.status == "running" else record.status
        write_record(folder, record)


def _extend(schedule: Schedule, iteration: int) -> bool:
    """Returns whether it has begun a stretch, or given one its step.

    A stretch is replaced, never changed, so a copy of the list is safe from it.
    """
    first, step, count = schedule[-1] if schedule else (-1, 0, 0)
    gap = int(iteration) - first - step * (count - 1)
    if gap > 0 and (count == 1 or gap == step):
        schedule[-1] = [first, gap, count + 1]
        return count == 1
    if is_new := gap > 0 and len(schedule) < _MAX_STRETCHES:
        schedule.append([int(iteration), 0, 1])
    return is_new


def _is_schedule(found: object) -> bool:
    return isinstance(found, list) and all(
        isinstance(each, list) and list(map(type, each)) == [int] * 3 for each in found
    )


def _is_users_own(path: Path) -> bool:
    """Other tools write a file of this name too. An empty one is what a power cut leaves."""
    has_content = disk.is_folder(path) or (disk.is_file(path) and disk.read(path).strip(b"\0 \r\n"))
    return bool(has_content) and read_record(path.parent) is None


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@functools.cache
def _software() -> dict[str, Any]:
    import platform  # Here, since they would take a tenth of the time of `stoker show`.
    import subprocess
    from importlib import metadata

    versions = {"python": platform.python_version()}
    versions |= {n: str(sys.modules[n].__version__) for n in ("torch", "numpy") if n in sys.modules}
    with suppress(metadata.PackageNotFoundError):
        versions["stoker"] = metadata.version("stoker")
    script = Path(sys.argv[0] if sys.argv else "").absolute()
    commit, folder = None, script.parent if script.is_file() else "."
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "-C", str(folder), "rev-parse", "HEAD"]
        commit = subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True, timeout=5)
    return {"git_commit": commit and commit.strip(), "versions": versions}
