"""Chooses the checkpoint that a run goes on from: its own newest, or its parent's."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

from stoker.distributed.coordinator import Coordinator
from stoker.engine import Engine
from stoker.storage.checkpoints import FOLDER, Checkpoints, Stored
from stoker.storage.choosing import Found, before_ending, check_all, newest_whole
from stoker.storage.config import with_added, without_passwords
from stoker.storage.folder import RECORD
from stoker.storage.manifest import RUN_FILES, Damaged, Manifest, part_of, share_of
from stoker.storage.opening import Opened, find_checkpoint, opened
from stoker.storage.record import read_record

Repair = Callable[[Found, str], bool]
"""Writes a damaged file of a checkpoint anew, if it can."""


class Source(NamedTuple):
    newest: Found
    before_ending: Found
    """From before COMPLETED's handlers, if they changed the objects. Otherwise the newest."""
    record: dict[str, Any] | None  # That of the run which saved it, if it kept one.
    parent: dict[str, Any] | None  # Set if it is another run's.


def own_source(engine: Engine, store: Checkpoints, repair: Repair) -> Source:
    """Each rank checks its own files, and all come to the same choice."""
    coordinator = engine.ranks.coordinator

    def list_all() -> list[Stored]:
        return coordinator.run_on_all(
            "the checkpoints", lambda: [] if coordinator.rank else store.stored()
        )[0]

    def check(store: Checkpoints, name: str) -> Manifest:
        return _check_together(store, name, coordinator, repair)

    found = newest_whole(store, list_all, check)
    if found is None:
        raise RuntimeError(f"the checkpoints in {store.shown} were deleted as the run started.")
    before = (
        found if found.manifest["status"] == "running" else before_ending(found, list_all(), check)
    )
    record = coordinator.gather("the run's record", _record_of(found, engine.files.root))[0]
    return Source(found, before, record, None)


def parent_source(engine: Engine, start_from: str | Path, stack: ExitStack) -> Source:
    """What is fetched from a URL stays until the `stack` is closed."""
    coordinator = engine.ranks.coordinator
    place = stack.enter_context(opened(start_from, follows_mirror=True))

    def choose() -> tuple[Any, ...] | None:
        if coordinator.rank:
            return None
        found = find_checkpoint(place, "start_from=", check_all)
        # The ranks have temporary folders of their own.
        steps = len(found.store.folder.absolute().parts) - len(place.path.absolute().parts)
        run = _folder_of(place, steps).parent()
        if run.remote is not None:
            with suppress(FileNotFoundError, PermissionError):  # The manifest has a record too.
                run.remote.download(RECORD, run.path / RECORD)
        before = before_ending(found, found.store.stored(), check_all)
        chosen.append(found.store)
        return found[1:], before[1:], steps, _record_of(found, run.path)

    chosen: list[Checkpoints] = []
    outcome = coordinator.run_on_all("the parent's checkpoint", choose)[0]
    assert outcome is not None
    newest, before, steps, record = outcome
    store = chosen[0] if chosen else _folder_of(place, steps).as_checkpoints()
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
    store: Checkpoints, name: str, coordinator: Coordinator, repair: Repair
) -> Manifest:
    def read() -> Manifest | str | None:
        try:
            return None if coordinator.rank else store.manifest(name)
        except Damaged as damage:
            return str(damage)

    manifest = coordinator.run_on_all("a checkpoint's manifest", read)[0]
    if not isinstance(manifest, dict):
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
        return (
            latest if latest and latest["starts"][:1] and latest["starts"][0]["iteration"] else None
        )
    if latest is None or latest["id"] != record["id"]:
        return record
    config = with_added(record["config"] or {}, latest["config"] or {})
    has_config = record["config"] is not None or latest["config"] is not None
    return record | {
        "config": config if has_config else None,
        "starts": max(latest["starts"], record["starts"], key=len),
        "saved_by": record["starts"][-1:],  # The start whose config this is.
    }
