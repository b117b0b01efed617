"""Chooses the checkpoint that a run goes on from: its own newest, or its parent's."""

from contextlib import ExitStack, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from stoker.checkpointing import tensors
from stoker.checkpointing.objects import SavedObjects
from stoker.checkpointing.ranks import run_on_rank_0
from stoker.distributed.coordinator import Coordinator
from stoker.distributed.fsdp import to_local
from stoker.engine import Engine
from stoker.messages import warn
from stoker.storage import blocks, disk, patches
from stoker.storage.blocks import Block
from stoker.storage.checkpoints import FOLDER, Checkpoints
from stoker.storage.choosing import Found, before_ending, check_all, newest_whole
from stoker.storage.config import with_added, without_passwords
from stoker.storage.folder import RECORD
from stoker.storage.manifest import RUN_FILES, Damaged, Manifest, part_of, share_of
from stoker.storage.opening import Opened, find_checkpoint, opened
from stoker.storage.record import read_record
from stoker.storage.tables import rows_of_log_file, to_lines


class Source(NamedTuple):
    newest: Found
    before_ending: Found
    """From before COMPLETED's handlers, if they changed the objects. Otherwise the newest."""
    record: dict[str, Any] | None  # That of the run which saved it, if it kept one.
    parent: dict[str, Any] | None  # Set if it is another run's.


class _Repairer:
    """Mends a file that several checkpoints share, from the script's own tensors or the log.

    Whatever has the recorded checksum will do. Frozen weights and earlier rows usually have.
    """

    def __init__(self, engine: Engine, objects: SavedObjects) -> None:
        self._engine, self._objects = engine, objects

    def __call__(self, found: Found, file: str) -> bool:
        if file.endswith(".bin"):
            spare, origin = self._tensors, "script's own tensors"
        elif file.endswith(".jsonl"):
            spare, origin = self._rows(found), "log"
        else:
            return False
        entry = found.manifest["files"][file]
        with suppress(OSError):
            if blocks.repair(found.store.locate(found.name, file), entry, found.path / file, spare):
                found.store.repaired(found.name, file)
                warn(f"{file} in {found.shown} was damaged, and is repaired from the {origin}.")
                return True
        return False

    @cached_property
    def _tensors(self) -> dict[str, Block]:
        buffers = (each for module in self._objects.modules() for each in module.buffers())
        own: list[Any] = [*self._objects.parameters().values(), *buffers]
        local = list(map(to_local, own))
        return {block.checksum: block for each in local for block in tensors.take_out(each)[1]}

    def _rows(self, found: Found) -> dict[str, Block]:
        spare = {}
        patches.apply_in_copy(self._engine.files.root)
        for name, log in found.manifest["logs"].items():
            with suppress(OSError, ValueError):
                rows = rows_of_log_file(disk.read(self._engine.files.path(name)))
                for start, end in zip([0, *log["ends"]], log["ends"], strict=False):
                    block = Block.of(to_lines(rows[start:end]).__bytes__)
                    spare[block.checksum] = block
        return spare


def own_source(engine: Engine, store: Checkpoints, objects: SavedObjects) -> Source:
    """Each rank checks its own files, and all come to the same choice."""
    coordinator = engine.ranks.coordinator
    list_all = partial(run_on_rank_0, coordinator, "the checkpoints", store.stored)
    check = partial(_check_together, coordinator, _Repairer(engine, objects))
    found = newest_whole(store, list_all, check)
    if found is None:
        problem = f"the checkpoints in {store.shown} were deleted as the run started"
        raise RuntimeError(f"{problem}. Put them back, or run again to start afresh.")
    has_ended = found.manifest["status"] != "running"
    before = before_ending(found, list_all(), check) if has_ended else found
    record = coordinator.gather("the run's record", _record_of(found, engine.files.root))[0]
    return Source(found, before, record, None)


def parent_source(engine: Engine, start_from: str | Path, stack: ExitStack) -> Source:
    """What is fetched from a URL stays until the `stack` is closed."""
    place = stack.enter_context(opened(start_from, follows_mirror=True))
    store: Checkpoints | None = None  # Rank 0's, which knows what it has fetched.

    def choose() -> tuple[Any, ...]:
        nonlocal store
        found = find_checkpoint(place, "start_from=", check_all)
        store = found.store
        # The ranks have temporary folders of their own.
        steps = len(store.folder.absolute().parts) - len(place.path.absolute().parts)
        run = _folder_of(place, steps).parent()
        if run.remote is not None:
            with suppress(FileNotFoundError, PermissionError):  # The manifest has a record too.
                run.remote.download(RECORD, run.path / RECORD)
        before = before_ending(found, store.stored(), check_all)
        return found[1:], before[1:], steps, _record_of(found, run.path)

    chosen = run_on_rank_0(engine.ranks.coordinator, "the parent's checkpoint", choose)
    newest, before, steps, record = chosen
    store = store or _folder_of(place, steps).as_checkpoints()
    parent = {
        "id": record and record["id"],
        "path": without_passwords(str(start_from)),
        "checkpoint": newest[0],
        "iteration": newest[1]["iteration"],
    }
    return Source(Found(store, *newest), Found(store, *before), record, parent)


def _folder_of(place: Opened, steps: int) -> Opened:
    """The folder of checkpoints, which is in a run's, or is the place itself, or is around it."""
    return place.child(FOLDER) if steps > 0 else place.parent() if steps < 0 else place


def _check_together(
    coordinator: Coordinator, repair: _Repairer, store: Checkpoints, name: str
) -> Manifest:
    def read() -> Manifest | str:
        try:
            return store.manifest(name)
        except Damaged as damage:
            return str(damage)

    manifest = run_on_rank_0(coordinator, "a checkpoint's manifest", read)
    if isinstance(manifest, str):
        raise Damaged(manifest)

    def check() -> list[str]:
        share = share_of(manifest, coordinator.rank, coordinator.size)
        damages = store.damages(name, {file: manifest["files"][file] for file in share})
        return [
            problem
            for file, problem in damages.items()
            if part_of(manifest, file) != RUN_FILES  # The run can go on without them.
            and not repair(Found(store, name, manifest, []), file)
        ]

    for problems in coordinator.run_on_all("a checkpoint's files", check):
        if problems:
            raise Damaged(problems[0])
    return manifest


def _record_of(found: Found, run: Path) -> dict[str, Any] | None:
    """`run.json` knows of later starts, and of keys that were added to the config since."""
    record: dict[str, Any] | None = found.manifest.get("run")
    latest = read_record(run)
    if record is None:  # Such a checkpoint was there before any record that resumed it.
        was_resumed = latest and latest["starts"] and latest["starts"][0]["iteration"]
        return latest if was_resumed else None
    if latest is None or latest["id"] != record["id"]:
        return record
    config = with_added(record["config"] or {}, latest["config"] or {})
    has_config = record["config"] is not None or latest["config"] is not None
    return record | {
        "config": config if has_config else None,
        "starts": max(latest["starts"], record["starts"], key=len),
        "saved_by": record["starts"][-1:],  # The start whose config this is.
    }
