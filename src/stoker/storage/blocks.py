"""Lays blocks of bytes, such as tensors, out in files that are named after what they hold."""

import errno
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import xxhash

from stoker.storage import disk
from stoker.storage.manifest import Damaged, Entry, check_file, damaged_blocks
from stoker.storage.retries import retry

_FILE_BYTES = 2**24
_ALIGNMENT = 64  # So that a tensor can be used where it is mapped.


class Changed(Exception):
    """Another thread or process has written into a block while it was being saved."""


class Block(NamedTuple):
    """Its bytes are read when they are needed, so a tensor is never held twice."""

    checksum: str
    size: int
    read: Callable[[], Any]

    @classmethod
    def of(cls, read: Callable[[], Any]) -> "Block":
        content = memoryview(read())
        return cls(xxhash.xxh3_128_hexdigest(content), content.nbytes, read)


class NewFile(NamedTuple):
    name: str
    entry: Entry
    blocks: list[Block]

    def write(self, folder: Path, sync: bool) -> None:
        """Write, sync and read back."""
        path = folder / self.name

        def attempt() -> None:
            path.unlink(missing_ok=True)  # It may be a second name of an earlier checkpoint's.
            with open(path, "wb") as file:
                for block in self.blocks:
                    file.write(bytes(-file.tell() % _ALIGNMENT))
                    file.write(block.read())
                if sync:
                    file.flush()
                    os.fsync(file.fileno())
            try:
                check_file(path, self.entry)
            except Damaged as damage:
                if any(Block.of(block.read).checksum != block.checksum for block in self.blocks):
                    raise Changed from None
                raise OSError(errno.EIO, f"{damage}, straight after it was written") from None

        retry(attempt, path)


def file_of(part: str, blocks: list[Block], suffix: str) -> NewFile:
    places, end = {}, 0
    for block in blocks:
        end += -end % _ALIGNMENT
        places[block.checksum] = [end, block.size]
        end += block.size
    name = f"{part}-{xxhash.xxh3_128_hexdigest(''.join(places).encode())}{suffix}"
    return NewFile(name, {"bytes": end, "blocks": places}, blocks)


def lay_out(
    part: str,
    blocks: Iterable[Block],
    earlier: Mapping[str, Entry],
    reuse: Callable[[str, Entry], bool],
) -> tuple[dict[str, Entry], list[NewFile]]:
    """The `earlier` files that are at least half in use still, and new files for the rest.

    Blocks that have not changed are kept apart from those that have, so their files can stay.
    """
    waiting, kept = {block.checksum: block for block in blocks}, dict[str, Entry]()
    for name, entry in earlier.items():
        used = {key: at for key, at in entry["blocks"].items() if key in waiting}
        smaller = {**entry, "blocks": used}
        if used and 2 * sum(s for _, s in used.values()) >= entry["bytes"] and reuse(name, smaller):
            kept[name] = smaller
            for key in used:
                del waiting[key]
    known = {key for entry in earlier.values() for key in entry["blocks"]}
    groups: list[list[Block]] = []
    for is_known in (True, False):
        room = 0
        for block in (block for key, block in waiting.items() if (key in known) is is_known):
            if block.size > room:
                groups.append([])
                room = _FILE_BYTES
            groups[-1].append(block)
            room -= block.size
    return kept, [file_of(part, group, ".bin") for group in groups]


def read_block(path: Path, offset: int, size: int) -> bytes:
    def read(file: BinaryIO) -> bytes:
        file.seek(offset)
        return file.read(size)

    return disk.read_with(path, read)


def repair(path: Path, entry: Entry, target: Path, spare: Mapping[str, Block]) -> bool:
    """Write a damaged file anew as `target`, if the `spare` blocks have all that it has lost."""
    lost = set(damaged_blocks(path, entry))
    if not lost <= spare.keys():
        return False

    def write(file: BinaryIO) -> None:
        if disk.is_file(path):  # Older checkpoints may need its other blocks.
            for offset in range(0, entry["bytes"], _FILE_BYTES):
                file.write(read_block(path, offset, _FILE_BYTES))
        file.truncate(entry["bytes"])
        for key in lost:
            file.seek(entry["blocks"][key][0])
            file.write(spare[key].read())

    disk.replace(target, write)
    return not damaged_blocks(target, entry)
