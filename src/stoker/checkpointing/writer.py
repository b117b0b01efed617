"""Adds checkpoints, each whole or not at all, in the loop's thread or beside it."""

import errno
import threading
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stoker.checkpointing import run_files, tensors
from stoker.checkpointing.ranks import run_on_rank_0
from stoker.checkpointing.serialization import TABLE, copied, like, map_instances, map_tensors
from stoker.distributed.coordinator import Coordinator
from stoker.storage import blocks
from stoker.storage.blocks import Block, Changed, NewFile
from stoker.storage.checkpoints import Checkpoints, stored_as
from stoker.storage.choosing import Found, Pruner
from stoker.storage.manifest import FORMAT, OBJECTS, RUN_FILES, Entry, files_of
from stoker.storage.tables import Rows


class Contents(NamedTuple):
    """One rank's share of a checkpoint."""

    summary: dict[str, Any]
    parts: dict[str, Any]
    run_files: Mapping[str, Path] = {}


class Writer:
    """Each rank has one for each call of `run`. `push` sends the run's other files, if it must.

    It does one write at a time. `wait` raises what went wrong with one in the background.
    """

    def __init__(
        self, store: Checkpoints, keep: int | None, push: Callable[[], object] | None = None
    ) -> None:
        self._store, self._push, self._pruner = store, push, Pruner(store, keep)
        self._buffers = _Buffers()
        self._thread: threading.Thread | None = None
        self._serial: int | None = None
        self.error: BaseException | None = None
        self.previous: Found | None = None  # The checkpoint whose files the next may share.
        self.committed: list[Path] = []  # Checkpoints that are whole. The caller takes them out.
        self.last_whole: str | None = None

    def write(
        self, contents: Contents, coordinator: Coordinator, on_end: Callable[[], object] | None
    ) -> str:
        """Returns the checkpoint's name. With `on_end` to call then, a thread writes a copy."""

        def next_name() -> str:
            self._serial = (self._serial or self._store.last_serial()) + 1
            return f"{self._serial:06}-iteration-{contents.summary['iteration']}"

        self.wait()
        name = run_on_rank_0(coordinator, "a checkpoint's name", next_name)
        if on_end is None:
            self.add(name, contents, coordinator)
            return name
        held = run_files.hold(contents.run_files, self._store.folder) if contents.run_files else {}
        summary, parts = self._buffers.copy([contents.summary, contents.parts])
        for_thread = coordinator.for_thread()

        def work() -> None:
            try:
                self.add(name, Contents(summary, parts, held), for_thread)
            except BaseException as error:
                self.error = error
            if held:
                run_files.release(self._store.folder)
            on_end()

        self._thread = threading.Thread(target=work, name="stoker-checkpoint")
        self._thread.start()
        return name

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
        error, self.error, self._thread = self.error, None, None
        if error is not None:
            raise error

    def close(self, abandon: bool) -> None:
        """Wait for the write or give it up, and free the buffers."""
        self._buffers = _Buffers()
        if abandon and self._thread is not None:
            self._store.abandoned.set()
            self._thread.join()
            self.error = None
        self.wait()

    def add(self, name: str, contents: Contents, coordinator: Coordinator) -> None:
        """The manifest comes last, once all ranks have written, synced and checked their files."""
        store, is_whole = self._store, False

        def begin() -> None:
            if self.last_whole is None:
                store.clear_up()
            store.begin(name)

        def write() -> dict[str, Any]:
            store.enter(name)
            try:
                written = _write_files(store, name, contents, self.previous)
            except Changed:
                copy = contents._replace(parts=copied(contents.parts))
                written = _write_files(store, name, copy, self.previous)
            if self._push is not None:
                self._push()
            return written

        def commit() -> None:
            nonlocal is_whole
            store.commit(name, manifest)
            is_whole = True

        try:
            run_on_rank_0(coordinator, "a checkpoint's folder", begin)
            shares = coordinator.run_on_all("a checkpoint's files", write)
            files = {file: entry for share in shares for file, entry in share["files"].items()}
            manifest = {"format": FORMAT, **contents.summary, **shares[0], "files": files}
            run_on_rank_0(coordinator, "a checkpoint's manifest", commit)
        except OSError as error:
            raise _explained(error, f"{store.shown}/{name}") from error
        finally:
            if coordinator.rank == 0 and not is_whole:
                store.discard(name)
        self.previous, self.last_whole = Found(store, name, manifest, []), name
        store.leave(name, manifest)
        self.committed.append(store.folder / name)
        if coordinator.rank == 0 and (stored := stored_as(name)):
            self._pruner.add(stored, manifest)


def _write_files(
    store: Checkpoints, name: str, contents: Contents, previous: Found | None
) -> dict[str, Any]:
    """This rank's, unless the `previous` has them. Returns what the manifest says of them."""
    kept: dict[str, Entry] = {}
    new: dict[str, NewFile] = {}
    logs: dict[str, Any] = {}
    in_objects: set[str] = set()  # Rank 0's other parts need no copy of these blocks.
    previous = previous if previous and previous.manifest["format"] > 1 else None

    def reuse(file: str, entry: Entry) -> bool:
        if previous is None or file not in previous.manifest["files"]:
            return False
        return store.reuse(previous.name, name, file, entry)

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

    for part, state in contents.parts.items():
        state, found = tensors.take_out(map_instances(state, Rows, partial(add_rows, part)))
        add_blocks(part, [block for block in found if block.checksum not in in_objects])
        in_objects.update(block.checksum for block in found if part == OBJECTS)
        content = tensors.to_bytes({"format": FORMAT, **state})
        add_file(blocks.file_of(part, [Block.of(content.toreadonly)], ".pt"))
    entries, found = run_files.as_blocks(contents.run_files)
    add_blocks(RUN_FILES, found)
    store.add(name, new.values(), kept)
    files = kept | {file.name: file.entry for file in new.values()}
    return {"files": files, "run_files": entries, "logs": logs}


def _explained(error: OSError, path: str) -> OSError:
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    cause = f"the disk is full ({error.strerror})" if is_full else error.strerror or str(error)
    where = f", at {error.filename}" if error.filename else ""
    fix = " Free some space, and run again to go on from the last." if is_full else ""
    return OSError(
        error.errno or errno.EIO,
        f"could not save {path}: {cause.rstrip('.')}{where}. Earlier checkpoints are intact.{fix}",
    )


class _Buffers:
    """Host memory for a copy of the state. Reused, since fresh pages cost more than the copy."""

    def __init__(self) -> None:
        self._used: dict[Any, list[Tensor]] = {}

    def copy(self, state: Any) -> Any:
        spare, self._used = self._used, {}
        copies: dict[Any, Tensor] = {}

        def copy_one(original: Tensor) -> Tensor:
            tensor = original.detach()
            if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_quantized:
                return like(original, tensor.to("cpu", copy=True))
            form = (tensor.dtype, tensor.shape, tensor.stride(), tensor.device)
            identity = (tensor.data_ptr(), tensor.is_conj(), tensor.is_neg(), form)
            if identity not in copies:  # Tied weights stay one tensor.
                if spare.get(form):
                    buffer = spare[form].pop()
                else:
                    buffer = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
                self._used.setdefault(form, []).append(buffer)
                copies[identity] = buffer.copy_(tensor, non_blocking=tensor.is_cuda)
            return like(original, copies[identity])

        with torch.inference_mode(False):
            result = map_tensors(state, copy_one)
        for device in {device for *_, device in self._used if device.type == "cuda"}:
            torch.cuda.synchronize(device)
        return result
