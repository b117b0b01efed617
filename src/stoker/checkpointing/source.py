"""Chooses the checkpoint that a run goes on from: its own newest, or its parent's."""

import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from stoker.engine import Engine
from stoker.storage import checkpoints
from stoker.storage.checkpoints import Found
from stoker.storage.config import with_added, without_passwords
from stoker.storage.manifest import MANIFEST
from stoker.storage.record import read_record


class Source(NamedTuple):
    newest: Found
    before_ending: Found
    """From before COMPLETED's handlers, if they changed the objects. Otherwise the newest."""
    record: dict[str, Any] | None  # That of the run which saved it, if it kept one.
    parent: dict[str, Any] | None  # Set if it is another run's.


def own_source(engine: Engine) -> Source:
    folder = engine.files.path(checkpoints.FOLDER)

    def choose() -> Source | None:
        if engine.ranks.coordinator.rank:
            return None
        found = checkpoints.newest_whole(folder)
        assert found is not None
        return Source(found, checkpoints.before_ending(found), _record_of(found), None)

    source = engine.ranks.coordinator.run_on_all("the newest checkpoint", choose)[0]
    assert source is not None
    # The ranks may know the folder by different paths.
    newest, before = (f._replace(path=folder / f.path.name) for f in source[:2])
    return source._replace(newest=newest, before_ending=before)


def parent_source(engine: Engine, start_from: str | Path, stack: ExitStack) -> Source:
    """A checkpoint at a URL is fetched into the run's folder, until the `stack` is closed."""

    def choose() -> Source | None:
        if engine.ranks.coordinator.rank:
            return None
        is_url = isinstance(start_from, str)
        folder = Path(start_from)
        if is_url:
            folder = Path(
                stack.enter_context(tempfile.TemporaryDirectory("", ".parent-", engine.files.root))
            )
            _fetch(str(start_from), folder)
        found = checkpoints.open_any(folder, "start_from=", without_passwords(str(start_from)))
        record = _record_of(found)
        parent = {
            "id": record and record["id"],
            "path": without_passwords(str(start_from)),
            "checkpoint": found.path.name,
            "iteration": found.manifest["iteration"],
        }
        return Source(found, checkpoints.before_ending(found), record, parent)

    source = engine.ranks.coordinator.run_on_all("the parent's checkpoint", choose)[0]
    assert source is not None
    return source


def _record_of(found: Found) -> dict[str, Any] | None:
    """`run.json` knows of later starts, and of keys that were added to the config since."""
    record: dict[str, Any] | None = found.manifest.get("run")
    latest = read_record(found.path.parent.parent)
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


def _fetch(url: str, folder: Path) -> None:
    """The checkpoint at the URL, or those of the last iteration that the run there has saved."""
    import fsspec

    system, root = fsspec.core.url_to_fs(url)
    root = root.rstrip("/")
    manifests = [path] if system.exists(path := f"{root}/{MANIFEST}") else []
    for inside in (f"{root}/{checkpoints.FOLDER}", root):
        manifests = manifests or sorted(system.glob(f"{inside}/[0-9]*-iteration-*/{MANIFEST}"))
    sources = [os.path.dirname(manifest) for manifest in manifests]
    for source in sources[-2:]:
        if source.rpartition("-")[2] == sources[-1].rpartition("-")[2]:
            system.get(source, str(folder / os.path.basename(source)), recursive=True)
