"""Reads the parts of a checkpoint, in any format."""

import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from stoker.checkpointing import legacy_shards, sharded, tensors
from stoker.checkpointing.serialization import TABLE, map_tagged
from stoker.storage import disk
from stoker.storage.choosing import Found
from stoker.storage.manifest import OBJECTS, SHARDS, Entry, files_of
from stoker.storage.tables import Rows, Segment


def read_part(found: Found, part: str, is_mapped: bool = False) -> dict[str, Any]:
    """Copy whatever is kept of a mapped part, since its files are deleted later."""
    found.store.fetch(found.name, files_of(found.manifest, part))
    content, resolve = _open(found, part, is_mapped)
    return resolve(content) if found.manifest["format"] > 1 else content


def with_shards(state: Any, found: Found, parameters: Mapping[str, Tensor], rank: int = 0) -> Any:
    """The state with its sharded tensors. The rank's own part most likely has all it needs."""
    files = found.manifest["files"]
    names = [name for name in files if name.startswith((SHARDS, legacy_shards.FOLDER))]
    if not names:
        return state
    state, empty = sharded.make_empty(state, parameters)

    def each_rank() -> Iterator[tuple[Any, Callable[[Any], Any]]]:
        for number in sorted(range(found.manifest["ranks"]), key=lambda other: other != rank):
            if files_of(found.manifest, part := f"{SHARDS}-{number}"):
                content, resolve = _open(found, part, is_mapped=True)
                yield content[SHARDS], resolve

    if empty and found.manifest["format"] == 1:
        found.store.fetch(found.name, {name: files[name] for name in names})
        legacy_shards.load(found.path, empty)
    elif empty:
        sharded.fill(empty, each_rank())
    return state


def _open(found: Found, part: str, is_mapped: bool) -> tuple[dict[str, Any], Callable[[Any], Any]]:
    """A part with its placeholders, and a function that replaces those in any piece of it."""
    own = files_of(found.manifest, part)
    files: dict[str, Entry] = files_of(found.manifest, OBJECTS) | own
    holders = {key: name for name, entry in files.items() for key in entry.get("blocks", ())}

    @functools.cache
    def path_of(name: str) -> Path:
        found.store.fetch(found.name, {name: files[name]})
        return found.store.locate(found.name, name)

    def find(checksum: str) -> tensors.Place:
        offset, size = files[holders[checksum]]["blocks"][checksum]
        return path_of(holders[checksum]), offset, size

    def rows(names: list[str], tail: str) -> Rows:
        return Rows(tuple(Segment.of(disk.read(path_of(name))) for name in names), tail)

    def resolve(state: Any) -> Any:
        return tensors.put_back(map_tagged(state, TABLE, rows), find, is_mapped)

    path = path_of(next(name for name in own if name.endswith(".pt")))
    return tensors.load(path, path, is_mapped), resolve
