"""A checkpoint's manifest, which lists its files, and the checksums of what is in them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from stoker.storage import disk
from stoker.storage.retries import retry

FORMAT = 2
MANIFEST = "manifest.json"
OBJECTS, RUN_FILES, SHARDS = "objects", "files", "shards"
"""Parts of a checkpoint. Each rank has a part of shards, and one from `rank_part`."""

Manifest = dict[str, Any]
Entry = Mapping[str, Any]

_CHUNK = 2**18


class Damaged(Exception):
    """A checkpoint is not as it was written."""


def rank_part(rank: int) -> str:
    return f"rank-{rank}"


def part_of(manifest: Manifest, name: str) -> str:
    """The part that a file belongs to."""
    return name.removesuffix(".pt") if manifest["format"] == 1 else name.rpartition("-")[0]


def files_of(manifest: Manifest, part: str) -> dict[str, Entry]:
    return {name: e for name, e in manifest["files"].items() if part_of(manifest, name) == part}


def share_of(manifest: Manifest, rank: int, size: int) -> list[str]:
    """The files that one of so many ranks checks: its own, and those of ranks that are gone."""
    numbers = {name: part_of(manifest, name).rpartition("-")[2] for name in manifest["files"]}
    return [name for name, n in numbers.items() if (int(n) if n.isdigit() else 0) % size == rank]


def encode(manifest: Manifest) -> bytes:
    return json.dumps({**manifest, "xxh3_64": _checksum(manifest)}).encode()


def parse(content: bytes, shown: str) -> Manifest:
    try:
        manifest: Manifest = json.loads(content)
        is_newer = manifest["format"] > FORMAT
    except (ValueError, KeyError, TypeError):
        raise Damaged(f"{MANIFEST} cannot be read") from None
    checksum = manifest.pop("xxh3_64", None)
    is_whole = checksum == _checksum(manifest)
    # One flipped bit makes a 3 of a 2.
    if is_newer and checksum != _checksum(manifest | {"format": FORMAT}):
        raise RuntimeError(
            f"{shown} has checkpoint format {manifest['format']}, but this Stoker reads only up "
            f"to format {FORMAT}. Upgrade Stoker."
        )
    if not is_whole:
        raise Damaged(f"{MANIFEST} does not match its checksum")
    if not all(map(is_inside, manifest["files"])):
        raise Damaged(f"{MANIFEST} lists a file outside its folder")
    return manifest


def is_inside(name: str) -> bool:
    """Whether a name that somebody else has written stays inside the folder that it is put in."""
    path = Path(name)
    return bool(path.name) and not path.anchor and ".." not in path.parts


def entry_for(path: Path) -> dict[str, Any]:
    """The size and checksum of a whole file."""

    def read(file: BinaryIO) -> dict[str, Any]:
        size = file.seek(0, 2)
        return {"bytes": size, "xxh3_64": _digest(xxhash.xxh3_64(), file, 0, size)}

    return disk.read_with(path, read)


def check_file(path: Path, entry: Entry) -> None:
    """Verify a file, since torch checks nothing."""
    name = path.name
    try:
        size = retry(path.stat, path).st_size
        if size != entry["bytes"]:
            raise Damaged(f"{name} has {size:,} bytes, not {entry['bytes']:,}")
        if "blocks" in entry:
            is_whole = not damaged_blocks(path, entry)
        else:
            is_whole = entry_for(path)["xxh3_64"] == entry["xxh3_64"]
    except (FileNotFoundError, IsADirectoryError):
        raise Damaged(f"{name} is missing") from None
    if not is_whole:
        raise Damaged(f"{name} does not match its checksum")


def damaged_blocks(path: Path, entry: Entry) -> list[str]:
    def check(file: BinaryIO) -> list[str]:
        blocks = entry["blocks"].items()
        return [key for key, at in blocks if _digest(xxhash.xxh3_128(), file, *at) != key]

    try:
        return disk.read_with(path, check)
    except FileNotFoundError:
        return list(entry["blocks"])


def _digest(digest: Any, file: BinaryIO, offset: int, size: int) -> str:
    chunk = memoryview(bytearray(min(_CHUNK, size)))
    file.seek(offset)
    while size and (count := file.readinto(chunk[:size])):  # type: ignore[attr-defined]
        digest.update(chunk[:count])
        size -= count
    return str(digest.hexdigest())


def _checksum(manifest: Manifest) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(manifest, sort_keys=True).encode())
