"""The run's folder: its files are written atomically, and never over another run's."""

import itertools
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, cast

from stoker.messages import describe
from stoker.storage import disk, patches
from stoker.storage.mirror import EARLIER, Mirror
from stoker.storage.scratch import mirror_of
from stoker.storage.tables import Table
from stoker.storage.urls import path_or_url

Name = str | os.PathLike[str]

RECORD = "run.json"

_IN_MEMORY_BYTES = 2**26


class _Draft(tempfile.SpooledTemporaryFile[bytes]):
    """What a block of the user's writes. It stays open, also if a wrapper around it is closed."""

    def close(self) -> None:
        pass


class RunFolder:
    """The run's folder, for an extension or a handler that writes files. It is `engine.files`.

    A file that is written through it appears whole or not at all, and never overwrites another
    run's. Names are relative to `engine.out`. One that leads out of it is a `ValueError`.

    >>> import tempfile
    >>> from stoker import Engine
    >>> with tempfile.TemporaryDirectory() as out:
    ...     for text in (b"first run", b"second run"):
    ...         files = Engine(lambda batch: None, out=out).files
    ...         with files.write("notes.txt") as file:
    ...             _ = file.write(text)
    ...     files.path("notes.txt").read_text(), files.path("earlier/1/notes.txt").read_text()
    ('second run', 'first run')
    """

    def __init__(self, out: Name | None) -> None:
        if not isinstance(out, str | os.PathLike | None):
            raise TypeError(f"out= is {describe(out)}, not the path of a folder, or a URL.")
        given = None if out is None else path_or_url(out)
        self.mirror: Mirror | None = None
        """Set if the run is at a URL. `out` is then a temporary folder."""
        if isinstance(given, str):
            self.mirror = mirror_of(given)
            given = self.mirror.root
        self.out = given
        self.location = str(given) if self.mirror is None else self.mirror.shown
        """The folder or the URL, as messages name it."""
        # Fixed now, so that a later change of directory does not split the run.
        self._root = None if self.out is None else Path(os.path.abspath(self.out))
        if self._root is not None and disk.is_file(self._root):
            raise NotADirectoryError(f"out= is {str(out)!r}, which is a file. Name a folder.")
        self.is_writer = True
        """True only on rank 0. Elsewhere `write` and `set_aside` touch no file."""
        self._claims: dict[Path, object] = {}
        self._ours: dict[Path, str] = {}  # In order, so that a checkpoint adds only new names.
        self._table = Table()
        self._earlier: Path | None = None
        self._found: list[str] = []  # What the folder held when this run started.
        self._kept: dict[Path, bool] | None = None  # After a resume: see `restore`.
        self.earlier_record: dict[str, Any] | None = None
        """The record of the run that had the folder before. It follows that run's files."""

    def claim(self, name: Name, owner: object) -> None:
        """Reserve a file name. Call it in an extension's `attach`, so that mistakes show early.

        Args:
            name: The file that the extension will write.
            owner: The extension.

        Raises:
            ValueError: If the engine has no folder, or the name is already claimed.
        """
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
        """The folder's absolute path. For a run at a URL, that is its local working folder."""
        if self._root is None:
            raise ValueError('the engine has no folder. Write Engine(step, out="runs/name").')
        return self._root

    def path(self, name: Name) -> Path:
        """The absolute path of this name, under `root`. The file need not exist."""
        path = Path(os.path.normpath(self.root / name))
        if self.root not in path.parents:
            raise ValueError(
                f"{os.fspath(name)!r} is not a file inside the run's folder, {self.location}. "
                "Give a name relative to it."
            )
        return path

    def keep(self, name: Name) -> None:
        """Declare that an existing file belongs to this run, so that it is not set aside.

        Call it for a file that your extension goes on with after it has loaded saved state.
        """
        if (path := self.path(name)) not in self._ours:
            self._ours[path] = self._name(path)

    def disown(self, name: Name) -> None:
        """Declare that the file there is not this run's, so that `write` sets it aside."""
        if self._ours.pop(path := self.path(name), None):
            self._table = Table()
        if self._kept is not None:
            self._kept[path] = False

    def set_aside(self, name: Name) -> None:
        """Move a file that another run left under this name into `earlier/1`, `earlier/2`, ...

        `write` does that by itself. Call it before you open the file in another way. It does
        nothing if there is no such file, or if the file is this run's own. After a resume, a
        claimed file that this run first wrote after the checkpoint is deleted instead.

        Raises:
            IsADirectoryError: If the name is that of a folder.
        """
        path = self.path(name)
        if path in self._ours or not self.is_writer or not disk.exists(path):
            return
        if disk.is_folder(path):
            raise IsADirectoryError(f"{path} is a folder. Move it, or choose another file name.")
        if self._is_stale(path) and path in (self._kept or ()):
            disk.remove(path)
            return
        if path.parent == self.root and path.name in self._found:
            self._found.remove(path.name)
        if self._earlier is None:
            numbered = (self.path(f"{EARLIER}/{number}") for number in itertools.count(1))
            self._earlier = next(folder for folder in numbered if not disk.exists(folder))
        disk.move(path, self._earlier / path.relative_to(self.root))
        if self.earlier_record is not None:
            text, self.earlier_record = json.dumps(self.earlier_record, indent=1), None
            disk.replace(self._earlier / RECORD, lambda file: file.write(text.encode()), sync=False)

    @contextmanager
    def write(self, name: Name, *, sync: bool = True) -> Iterator[BinaryIO]:
        """Open a binary file that atomically takes this name when the `with` block ends.

        No reader sees a part of it, even if the process is killed. If the block raises, the old
        file stays. Another run's file of that name is set aside first. On any rank but 0,
        what the block writes is discarded.

        Args:
            name: The file to write. Missing folders are created.
            sync: Whether to call `fsync`, so that a power cut leaves no partial file either.
        """
        path = self.path(name)
        if not self.is_writer:
            with open(os.devnull, "wb") as nowhere:
                yield nowhere
            return

        def copy(file: BinaryIO) -> None:
            draft.seek(0)
            shutil.copyfileobj(draft, file)

        disk.make_folder(path.parent)
        # The block cannot be run again after a fault, but its draft can be copied again.
        draft = _Draft(_IN_MEMORY_BYTES, dir=str(path.parent))
        try:
            yield cast(BinaryIO, draft)
            self.write_with(name, copy, sync=sync)
        finally:
            tempfile.SpooledTemporaryFile.close(draft)

    def write_with(
        self, name: Name, write: Callable[[BinaryIO], object], *, sync: bool = True
    ) -> None:
        """As `write`, with no copy. After a passing fault, it calls `write(file)` again."""
        path = self.path(name)
        if self.is_writer:
            if path not in self._ours and not self._is_stale(path):
                self.set_aside(name)
            self.keep(name)
            disk.replace(path, write, sync)

    def start(self, is_fresh: bool) -> None:
        """Create the folder. A fresh run owns none of the files that are there."""
        if self._root is not None:
            disk.make_folder(self._root)
        if is_fresh:
            self._own([])
            self._earlier = self._kept = None
            self._found = [] if self._root is None else disk.names_in(self._root)

    def is_claimed(self, name: Name | None = None) -> bool:
        """Whether an extension has claimed this name, or without one any name."""
        return bool(self._claims) if name is None else self.path(name) in self._claims

    def claimed_by(self, owner: object = None) -> list[str]:
        """The names that this extension has claimed, or without one all that are claimed."""
        return [self._name(p) for p, by in self._claims.items() if owner is None or by is owner]

    def release(self, owner: object) -> None:
        self._claims = {path: by for path, by in self._claims.items() if by is not owner}

    def state_dict(self) -> dict[str, Any]:
        ours, earlier = self._table.snapshot([*self._ours.values()]), self._earlier_runs()
        return {"ours": ours, "found": list(self._found), "earlier": earlier}

    def restore(self, saved: Mapping[str, Any], kept: Mapping[str, bool]) -> None:
        """Go on with a saved run. `kept` says of each claim whether the script had and has it."""
        patches.apply_in_copy(self.root)
        # A run that started afresh here in between has moved our files, and left its own.
        if saved["earlier"] != self._earlier_runs():
            self.start(is_fresh=True)
            return
        self._found = list(saved["found"])
        self._kept = {self.path(name): is_kept for name, is_kept in kept.items()}
        self._own([name for name in saved["ours"] if kept.get(name, True)])

    def _own(self, names: list[str]) -> None:
        self._ours, self._table = {self.path(name): name for name in names}, Table()

    def _is_stale(self, path: Path) -> bool:
        """After a resume: whether a file here is one that this run wrote after its checkpoint."""
        if self._kept is None or not self._kept.get(path, True) or disk.is_folder(path):
            return False
        return path.relative_to(self.root).parts[0] not in self._found

    def _earlier_runs(self) -> list[str]:
        return sorted(disk.names_in(self.root / EARLIER))

    def _name(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()
