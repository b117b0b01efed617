"""The run's folder: who writes which file, whole, and never over another run's."""

import itertools
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from stoker.messages import describe

Name = str | os.PathLike[str]


class RunFolder:
    """`engine.files`. Names are relative to `engine.out`, and cannot leave it."""

    def __init__(self, out: Name | None) -> None:
        if not isinstance(out, str | os.PathLike | None):
            raise TypeError(f"out= is {describe(out)}, not the path of a folder.")
        self._out = None if out is None else Path(out).expanduser()
        # Fixed now, so that a later change of directory does not split the run.
        self._root = None if self._out is None else Path(os.path.abspath(self._out))
        if self._root is not None and self._root.is_file():
            raise NotADirectoryError(f"out= is {str(out)!r}, which is a file. Name a folder.")
        self.is_writer = True
        """False on all ranks but the first, where `write` and `set_aside` touch no file."""
        self._claims: dict[Path, object] = {}
        self._ours: set[Path] = set()
        self._earlier: Path | None = None
        self._found: list[str] = []  # What the folder held when this run started.
        self._changed: set[Path] | None = None  # After a resume: new and lost extensions' claims.
        self._stale: set[Path] = set()  # After a resume: if there, they are from a lost stretch.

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
                f"{os.fspath(name)!r} is not a file inside the run's folder, {self._out}. Give a "
                "name relative to it."
            )
        return path

    def keep(self, name: Name) -> None:
        """Declare that a file that is there belongs to this run, as after loading saved state."""
        self._ours.add(self.path(name))

    def set_aside(self, name: Name) -> None:
        """Move a file that another run left into `earlier/1`, `earlier/2`, ...

        After a resume, a claimed one that this run wrote after the checkpoint is deleted.
        """
        path = self.path(name)
        if path in self._ours or not self.is_writer or not os.path.lexists(path):
            return
        if path.is_dir():
            raise IsADirectoryError(f"{path} is a folder, so no file can take that name.")
        if path in self._stale:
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
            if not self._is_written_again(path):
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

    def _is_written_again(self, path: Path) -> bool:
        """After a resume, a handler redoes what it wrote since the checkpoint, claimed or not."""
        if self._changed is None or path in self._changed or path.is_dir():
            return False
        return path.relative_to(self.root).parts[0] not in self._found

    def _begin(self, from_scratch: bool) -> None:
        if self._root is not None:
            self._root.mkdir(parents=True, exist_ok=True)
        if from_scratch:
            self._ours.clear()
            self._earlier, self._changed, self._stale = None, None, set()
            self._found = [] if self._root is None else os.listdir(self._root)

    def _progress(self) -> dict[str, Any]:
        ours = sorted(path.relative_to(self.root).as_posix() for path in list(self._ours))
        return {"ours": ours, "found": list(self._found), "earlier": self._earlier_runs()}

    def _take_up(self, progress: Mapping[str, Any], kept: set[str], changed: set[str]) -> None:
        """`kept` are the claims of extensions that go on, and `changed` those of the others."""
        # A run that started from scratch here in between has moved our files, and left its own.
        if progress["earlier"] != self._earlier_runs():
            self._begin(from_scratch=True)
            return
        self._found, self._changed = list(progress["found"]), set(map(self.path, changed))
        self._ours = {self.path(name) for name in progress["ours"] if name not in changed}
        self._stale = {self.path(n) for n in kept if n.partition("/")[0] not in self._found}

    def _earlier_runs(self) -> list[str]:
        return sorted(path.name for path in self.root.glob("earlier/*"))

    def _release(self, owner: object) -> None:
        self._claims = {path: by for path, by in self._claims.items() if by is not owner}
