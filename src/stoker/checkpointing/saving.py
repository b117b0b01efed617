"""Adds a checkpoint, whole or not at all. It writes only what the one before does not have."""

import errno
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from stoker.checkpointing import run_files, tensors
from stoker.checkpointing.serialization import TABLE, copied, map_instances
from stoker.distributed.coordinator import Coordinator
from stoker.storage import blocks
from stoker.storage.blocks import Block, NewFile
from stoker.storage.checkpoints import Checkpoints, stored_as
from stoker.storage.choosing import Found, Pruner
from stoker.storage.manifest import FORMAT, OBJECTS, RUN_FILES, Entry, files_of
from stoker.storage.tables import Rows


class Contents(NamedTuple):
    """One rank's share of a checkpoint."""

    summary: dict[str, Any]
    parts: dict[str, Any]
    run_files: Mapping[str, Path] = {}


class Saver:
    """Each rank has one for each call of `run`. `push` sends the run's other files, if it must."""

    def __init__(
        self, store: Checkpoints, keep: int | None, push: Callable[[], object] | None = None
    ) -> None:
        self.store, self._push, self._pruner = store, push, Pruner(store, keep)
        self.previous: Found | None = None
        """The checkpoint whose files the next may share."""
        self._serial: int | None = None
        self._has_cleared_up = False

    def next_name(self, iteration: int) -> str:
        """Only rank 0's counts."""
        self._serial = (self.store.last_serial() if self._serial is None else self._serial) + 1
        return f"{self._serial:06}-iteration-{iteration}"

    def add(self, name: str, contents: Contents, coordinator: Coordinator) -> None:
        """The manifest comes last, once all ranks have written, synced and checked their files."""
        store, is_first = self.store, coordinator.rank == 0

        def begin() -> None:
            if is_first and not self._has_cleared_up:
                store.clear_up()
                self._has_cleared_up = True
            if is_first:
                store.begin(name)

        def write() -> dict[str, Any]:
            store.enter(name)
            try:
                written = self._write(name, contents)
            except blocks.Changed:
                written = self._write(name, contents._replace(parts=copied(contents.parts)))
            if self._push is not None:
                self._push()
            return written

        def commit() -> None:
            if is_first:
                store.commit(name, manifest)
                is_whole.append(True)

        is_whole: list[bool] = []
        try:
            coordinator.run_on_all("a checkpoint's folder", begin)
            shares = coordinator.run_on_all("a checkpoint's files", write)
            files = {file: entry for share in shares for file, entry in share["files"].items()}
            manifest = {"format": FORMAT, **contents.summary, **shares[0], "files": files}
            coordinator.run_on_all("a checkpoint's manifest", commit)
        except OSError as error:
            raise self._explained(error, name) from error
        finally:
            if is_first and not is_whole:
                store.discard(name)
        self.previous = Found(store, name, manifest, [])
        store.leave(name, manifest)

    def prune(self) -> None:
        """On rank 0, after `add`."""
        if self.previous is not None and (stored := stored_as(self.previous.name)):
            self._pruner.add(stored, self.previous.manifest)

    def _write(self, name: str, contents: Contents) -> dict[str, Any]:
        """Returns what the manifest says of this rank's files."""
        kept: dict[str, Entry] = {}
        new: dict[str, NewFile] = {}
        logs: dict[str, Any] = {}
        in_objects: set[str] = set()  # Rank 0's other parts need no copy of these blocks.
        previous = self.previous if self.previous and self.previous.manifest["format"] > 1 else None

        def reuse(file: str, entry: Entry) -> bool:
            if previous is None or file not in previous.manifest["files"]:
                return False
            return self.store.reuse(previous.name, name, file, entry)

        def add_file(file: NewFile) -> str:
            if file.name not in kept and reuse(file.name, file.entry):
                kept[file.name] = file.entry
            elif file.name not in kept:
                new[file.name] = file
            return file.name

        def add_blocks(part: str, found: list[Block]) -> None:
            files = files_of(previous.manifest, part).items() if previous else ()
            earlier = {file: entry for file, entry in files if file.endswith(".bin")}
            shared, fresh = blocks.lay_out(part, found, earlier, reuse)
            kept.update(shared)
            new.update((file.name, file) for file in fresh)

        def add_rows(part: str, rows: Rows) -> tuple[Any, ...]:
            found = (Block(s.checksum, len(s.content), s.content.__bytes__) for s in rows.segments)
            files = [add_file(blocks.file_of(part, [block], ".jsonl")) for block in found]
            if rows.log_name is not None:
                logs[rows.log_name] = {"files": files, "ends": rows.ends, "tail": rows.tail}
            return (TABLE, files, rows.tail)

        def add_part(part: str, state: dict[str, Any]) -> None:
            state = map_instances(state, Rows, lambda rows: add_rows(part, rows))
            state, found = tensors.take_out(state)
            add_blocks(part, [block for block in found if block.checksum not in in_objects])
            in_objects.update(block.checksum for block in found if part == OBJECTS)
            content = tensors.to_bytes({"format": FORMAT, **state})
            add_file(blocks.file_of(part, [Block.of(lambda: content)], ".pt"))

        for part, state in contents.parts.items():
            add_part(part, state)
        entries, found = run_files.as_blocks(contents.run_files)
        add_blocks(RUN_FILES, found)
        self.store.add(name, new.values(), kept)
        files = kept | {file.name: file.entry for file in new.values()}
        return {"files": files, "run_files": entries, "logs": logs}

    def _explained(self, error: OSError, name: str) -> OSError:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        cause = f"the disk is full ({error.strerror})" if is_full else error.strerror or str(error)
        where = f", at {error.filename}" if error.filename else ""
        return OSError(
            error.errno or errno.EIO,
            f"could not save {self.store.shown}/{name}: {cause.rstrip('.')}{where}. Earlier "
            "checkpoints are intact."
            + (" Free some space, and run again to go on from the last." if is_full else ""),
        )
