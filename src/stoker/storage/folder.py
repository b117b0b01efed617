"""The run's folder: its files are written atomically, and never over another run's."""

import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from stoker.messages import describe

Name = str | os.PathLike[str]

RECORD = "run.json"


def local_path(name: Name) -> Path:
    """A path that the user gave, with `~` expanded. A URL is refused."""
    text = os.fspath(name)
    if "://" in text or re.match(r"[A-Za-z][A-Za-z0-9+.-]+:[/\\]", text):  # `Path` drops a slash.
        raise ValueError(
            f"{text!r} is a URL, but Stoker keeps runs only in local folders. Name a folder, and "
            "mount or sync it. For a folder of that very name, put ./ in front and use one slash."
        )
    return Path(text).expanduser()


class RunFolder:
    """`engine.files`. Names are relative to `engine.out`, and cannot leave it."""

    def __init__(self, out: Name | None) -> None:
        if not isinstance(out, str | os.PathLike | None):
            raise TypeError(f"out= is {describe(out)}, not the path of a folder.")
        self.out = None if out is None else local_path(out)
        # Fixed now, so that a later change of directory does not split the run.
        self._root = None if self.out is None else Path(os.path.abspath(self.out))
        if self._root is not None and self._root.is_file():
            raise NotADirectoryError(f"out= is {str(out)!r}, which is a file. Name a folder.")
        self.is_writer = True
        """False on all ranks but the first, where `write` and `set_aside` touch no file."""
        self._claims: dict[Path, object] = {}
        self._ours: set[Path] = set()
        self._earlier: Path | None = None
        self._found: list[str] = []  # What the folder held when this run started.
        self._kept: dict[Path, bool] | None = None  # After a resume: see `restore`.
        self.earlier_record: dict[str, Any] | None = None
        """The record of the run that had the folder before. It follows that run's files."""

    def claim(self, name: Name, owner: object) -> None:
        """Reserve a name for an extension, in its `attach`, so that mistakes show there."""
        label = type(owner).__name__
        if self._root is None:
            raise ValueError(
                f"{label} writes {os.fspath(name)!r} into the run's folder, but the engine has "
                'none. Give it one: Engine(step, out="runs/name").'
            )
        path = self.path(name)
        if path in self._claims:
            raise ValueError(
                f"{label} and another {type(self._claims[path]).__name__} would both write "
                f"{os.fspath(name)!r}. Give one of them another file name."
            )
        self._claims[path] = owner

    @property
    def root(self) -> Path:
        """The folder as an absolute path."""
        if self._root is None:
            raise ValueError('the engine has no folder. Write Engine(step, out="runs/name").')
        return self._root

    def path(self, name: Name) -> Path:
        path = Path(os.path.normpath(self.root / name))
        if self.root not in path.parents:
            raise ValueError(
                f"{os.fspath(name)!r} is not a file inside the run's folder, {self.out}. Give a "
                "name relative to it."
            )
        return path

    def keep(self, name: Name) -> None:
        """Declare that a file that is there belongs to this run, as after loading saved state."""
        self._ours.add(self.path(name))

    def disown(self, name: Name) -> None:
        """Declare that the file there is not this run's, so that `write` sets it aside."""
        self._ours.discard(path := self.path(name))
        if self._kept is not None:
            self._kept[path] = False

    def set_aside(self, name: Name) -> None:
        """Move a file that another run left into `earlier/1`, `earlier/2`, ...

        After a resume, a claimed one that this run wrote after the checkpoint is deleted.
        """
        path = self.path(name)
        if path in self._ours or not self.is_writer or not os.path.lexists(path):
            return
        if path.is_dir():
            raise IsADirectoryError(f"{path} is a folder, so no file can take that name.")
        if self._is_stale(path) and path in (self._kept or ()):
            path.unlink()
            return
        if path.parent == self.root and path.name in self._found:
            self._found.remove(path.name)
        if self._earlier is None:
            numbered = (self.path(f"earlier/{number}") for number in itertools.count(1))
            self._earlier = next(folder for folder in numbered if not folder.exists())
        target = self._earlier / path.relative_to(self.root)
        target.parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)
        if self.earlier_record is not None:
            record, self.earlier_record = self.earlier_record, None
            (self._earlier / RECORD).write_text(json.dumps(record, indent=1), encoding="utf-8")

    @contextmanager
    def write(self, name: Name, *, sync: bool = True) -> Iterator[BinaryIO]:
        """Open a file that takes this name when the block ends, so that no reader sees a part.

        That holds if the process is killed. `sync` makes it hold through a power cut as well.
        """
        path = self.path(name)
        if not self.is_writer:
            with open(os.devnull, "wb") as nowhere:
                yield nowhere
            return
        if path not in self._ours:
            if not self._is_stale(path):
                self.set_aside(name)
            self._ours.add(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        # A fixed name, so that the next write clears up after one that was killed.
        partial = path.with_name(f".{path.name}.partial")
        try:
            with open(partial, "wb") as file:
                yield file
                if sync:
                    file.flush()
                    os.fsync(file.fileno())
            os.replace(partial, path)
        except BaseException:
            partial.unlink(missing_ok=True)
            raise

    def start(self, is_fresh: bool) -> None:
        """Create the folder. A fresh run owns none of the files that are there."""
        if self._root is not None:
            self._root.mkdir(parents=True, exist_ok=True)
        if is_fresh:
            self._ours.clear()
            self._earlier = self._kept = None
            self._found = [] if self._root is None else os.listdir(self._root)

    def is_claimed(self, name: Name | None = None) -> bool:
        """Whether an extension has claimed this name, or without one any name."""
        return bool(self._claims) if name is None else self.path(name) in self._claims

    def claimed_by(self, owner: object) -> list[str]:
        return [self._name(path) for path, by in self._claims.items() if by is owner]

    def release(self, owner: object) -> None:
        self._claims = {path: by for path, by in self._claims.items() if by is not owner}

    def state_dict(self) -> dict[str, Any]:
        ours = sorted(map(self._name, list(self._ours)))
        return {"ours": ours, "found": list(self._found), "earlier": self._earlier_runs()}

    def restore(self, saved: Mapping[str, Any], kept: Mapping[str, bool]) -> None:
        """Go on with a saved run. `kept` says of each claim whether the script had and has it."""
        # A run that started afresh here in between has moved our files, and left its own.
        if saved["earlier"] != self._earlier_runs():
            self.start(is_fresh=True)
            return
        self._found = list(saved["found"])
        self._kept = {self.path(name): is_kept for name, is_kept in kept.items()}
        self._ours = {self.path(name) for name in saved["ours"] if kept.get(name, True)}

    def _is_stale(self, path: Path) -> bool:
        """After a resume: whether a file here is one that this run wrote after its checkpoint."""
        if self._kept is None or not self._kept.get(path, True) or path.is_dir():
            return False
        return path.relative_to(self.root).parts[0] not in self._found

    def _earlier_runs(self) -> list[str]:
        return sorted(path.name for path in self.root.glob("earlier/*"))

    def _name(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()
