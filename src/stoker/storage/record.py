"""What identifies a run and how it began, and `run.json`, which shows that to other programs."""

import functools
import json
import platform
import subprocess
import sys
import threading
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from stoker.messages import say
from stoker.storage import disk
from stoker.storage.config import Config, without_passwords
from stoker.storage.folder import RECORD, RunFolder

FORMAT = 1
HEARTBEAT_SECONDS = 60.0

Start = Literal["fresh", "continued", "resumed", "branched"]
"""From iteration 0; from the counters in memory; from its own checkpoint; from another run's."""
RunStatus = Literal["running", "finished", "stopped", "suspended", "failed"]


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
    status: RunStatus = "running"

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
        }
        self.starts = [*self.starts, start]

    def state_dict(self) -> dict[str, Any]:
        return {"id": self.id, "config": self.config, "parent": self.parent, "starts": self.starts}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Become the saved run. A config that the script gives replaces the saved one."""
        self.id, self.parent, self.starts = saved["id"], saved["parent"], saved["starts"]
        self.config = saved["config"] if self.config is None else self.config


def read_record(folder: Path) -> dict[str, Any] | None:
    """None unless the folder has a whole record that Stoker wrote."""
    try:
        record = json.loads(disk.read(folder / RECORD))
    except (OSError, ValueError):
        return None
    keys = {"format", "id", "config", "parent", "status", "starts"}
    return record if isinstance(record, dict) and record.keys() >= keys else None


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
        say(f"Could not write {path}: {error.strerror or error}.")


@contextmanager
def recording(folder: RunFolder, record: RunRecord) -> Iterator[None]:
    """Keep `run.json` up to date. The block sets the final status, unless an error ends it."""
    has_ended = threading.Event()

    def show_life() -> None:
        while not has_ended.wait(HEARTBEAT_SECONDS):
            write_record(folder, record)
            if folder.mirror is not None:
                with suppress(OSError, RuntimeError):  # The next save, or the run's end, raises it.
                    folder.mirror.push()

    record.status = "running"
    write_record(folder, record)
    # A thread, so that no iteration has to look at a clock.
    thread = threading.Thread(target=show_life, name="stoker-record", daemon=True)
    thread.start()
    try:
        yield
    except Exception:
        record.status = "failed"
        raise
    finally:
        has_ended.set()
        thread.join()
        record.status = "suspended" if record.status == "running" else record.status
        write_record(folder, record)


def _is_users_own(path: Path) -> bool:
    """Other tools write a file of this name too. An empty one is what a power cut leaves."""
    has_content = disk.is_folder(path) or (disk.is_file(path) and disk.read(path).strip(b"\0 \r\n"))
    return bool(has_content) and read_record(path.parent) is None


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@functools.cache
def _software() -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    versions |= {n: str(sys.modules[n].__version__) for n in ("torch", "numpy") if n in sys.modules}
    with suppress(metadata.PackageNotFoundError):
        versions["stoker"] = metadata.version("stoker")
    script = Path(sys.argv[0] if sys.argv else "").absolute()
    commit = None
    with suppress(OSError, subprocess.SubprocessError):
        command = [
            "git",
            "-C",
            str(script.parent if script.is_file() else "."),
            "rev-parse",
            "HEAD",
        ]
        commit = subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True, timeout=5)
    return {"git_commit": commit and commit.strip(), "versions": versions}
