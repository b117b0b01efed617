"""Files of the run's folder that belong to a checkpoint, such as the best model."""

import functools
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from stoker.engine import Engine
from stoker.messages import warn
from stoker.storage import disk, manifest
from stoker.storage.blocks import Block, read_block
from stoker.storage.choosing import Found
from stoker.storage.folder import RunFolder
from stoker.storage.retries import retry

_HELD = ".held"
_LEAST_CHUNK, _MOST_CHUNKS = 2**18, 1024


def owned_by_extensions(engine: Engine) -> dict[str, Path]:
    """Those that exist, by their names in the run's folder."""
    names = (name for extension in engine.extensions for name in extension.owned_files)
    paths = map(engine.files.path, names) if engine.files.is_writer else ()
    files = (file for path in paths for file in files_under(path))
    return {file.relative_to(engine.files.root).as_posix(): file for file in files}


def files_under(path: Path) -> list[Path]:
    """The file itself, or those in the folder."""
    if disk.is_folder(path):
        return [file for name in sorted(disk.names_in(path)) for file in files_under(path / name)]
    return [path] if disk.is_file(path) else []


def discard(files: RunFolder, path: Path) -> None:
    """Delete a file or folder. What another run has left in it is set aside instead."""
    for file in files_under(path):
        files.write_with(file, lambda file: None, sync=False)  # It knows whose the file is.
    disk.remove(path)


def hold(files: Mapping[str, Path], folder: Path) -> dict[str, Path]:
    """Second names for them, which keep today's contents while a background save reads them."""
    disk.remove(folder / _HELD)
    held = {name: folder / _HELD / str(number) for number, name in enumerate(files)}
    for name, path in held.items():
        disk.make_folder(path.parent)
        try:
            os.link(files[name], path)
        except OSError:  # Some file systems have no links.
            retry(functools.partial(shutil.copyfile, files[name], path), path)
    return held


def release(folder: Path) -> None:
    with suppress(OSError):
        disk.remove(folder / _HELD)


def as_blocks(files: Mapping[str, Path]) -> tuple[dict[str, Any], list[Block]]:
    """Their entries for the manifest, and their contents in chunks, which may not all change."""
    entries, blocks = {}, []
    for name, path in files.items():
        entry = manifest.entry_for(path)
        size = max(_LEAST_CHUNK, 1 << (entry["bytes"] // _MOST_CHUNKS).bit_length())
        offsets = range(0, entry["bytes"], size)
        chunks = [Block.of(functools.partial(read_block, path, at, size)) for at in offsets]
        entries[name] = entry | {"chunks": [chunk.checksum for chunk in chunks]}
        blocks += chunks
    return entries, blocks


def restore(
    engine: Engine, found: Found, entries: Mapping[str, Any], names: Mapping[str, str], keeps: bool
) -> None:
    """Make them as they were at the save. With `keeps`, what is there now is set aside.

    `names` has the present name of each saved file or folder.
    """
    inside = {
        name: names[old] + name.removeprefix(old)
        for old in names
        for name in entries
        if name.startswith(f"{old}/")
    }
    for old, new in () if keeps else names.items():
        if any(name.startswith(f"{old}/") for name in inside):
            saved = set(map(engine.files.path, inside.values()))
            for file in set(files_under(engine.files.path(new))) - saved:
                discard(engine.files, file)
    names = {**names, **inside}
    for name, entry in entries.items():
        if name not in names or _is_whole(engine.files.path(names[name]), entry):
            continue
        if (places := _places(found, entry)) is None:
            warn(
                f"the copy of {name} in {found.shown} is damaged, so {names[name]} is not as it "
                "was at this checkpoint."
            )
            continue
        if keeps:
            engine.files.disown(names[name])
        engine.files.write_with(names[name], functools.partial(_copy, places))


def _places(found: Found, entry: Mapping[str, Any]) -> list[tuple[Path, int, int]] | None:
    """The file, offset and size of each chunk. None if one is damaged."""
    if "path" in entry:  # Format 1 has a copy of the file.
        if manifest.is_inside(entry["path"]):
            found.store.fetch(found.name, {entry["path"]: entry})
        path, size = found.path / entry["path"], _LEAST_CHUNK
        places = [(path, offset, size) for offset in range(0, entry["bytes"], size)]
        return places if _is_whole(path, entry) else None
    files = manifest.files_of(found.manifest, manifest.RUN_FILES)
    damaged = found.store.damages(found.name, files)
    whole = {
        checksum: (found.store.locate(found.name, file), offset, size)
        for file in files.keys() - damaged
        for checksum, (offset, size) in files[file]["blocks"].items()
    }
    chunks = entry["chunks"]
    return [whole[chunk] for chunk in chunks] if whole.keys() >= set(chunks) else None


def _copy(places: list[tuple[Path, int, int]], file: BinaryIO) -> None:
    for place in places:
        file.write(read_block(*place))


def _is_whole(path: Path, entry: Mapping[str, Any]) -> bool:
    with suppress(manifest.Damaged):
        manifest.check_file(path, entry)
        return True
    return False
