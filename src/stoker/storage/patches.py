"""The changes to files that grow, so that a bucket need not be sent all of them again."""

import io
import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

import xxhash

from stoker.storage import disk
from stoker.storage.manifest import is_inside

FOLDER = ".patches"
LEAST_BYTES = 2**14
"""A smaller file is always sent whole."""

_CHUNK, _MOST_CHUNKS = 2**12, 2**14


class Version(NamedTuple):
    """What a file held."""

    checksum: str
    size: int
    chunks: list[int]  # The checksum of each.


class Patch(NamedTuple):
    name: str
    before: str  # The checksum of the file that it applies to.
    size: int
    chunks: dict[int, bytes]  # By their offsets.


def compare(path: Path, old: Version | None) -> tuple[Version, dict[int, bytes] | None]:
    """The file as it is, and the chunks that differ from `old` if they are few enough to send."""

    def read(file: BinaryIO) -> tuple[Version, dict[int, bytes] | None]:
        digest, sums, changed, size = xxhash.xxh3_128(), list[int](), dict[int, bytes](), 0
        while chunk := file.read(_CHUNK):
            digest.update(chunk)
            sums.append(xxhash.xxh3_64_intdigest(chunk))
            is_new = old is not None and old.chunks[len(sums) - 1 : len(sums)] != sums[-1:]
            if is_new and len(changed) <= _MOST_CHUNKS:
                changed[size] = chunk
            size += len(chunk)
            if len(chunk) < _CHUNK:  # What is appended from now on is for the next time.
                break
        are_few = len(changed) <= min(_MOST_CHUNKS, len(sums) / 2)
        return Version(digest.hexdigest(), size, sums), changed if are_few else None

    return disk.read_with(path, read)


def version_of(path: Path) -> Version:
    return compare(path, None)[0]


def encode(patches: list[Patch]) -> bytes:
    """A line of JSON, and then the chunks."""
    index = [[*patch[:3], {at: len(c) for at, c in patch.chunks.items()}] for patch in patches]
    chunks = (chunk for patch in patches for chunk in patch.chunks.values())
    return b"".join([json.dumps(index).encode(), b"\n", *chunks])


def apply(root: Path, bundles: Mapping[str, bytes]) -> set[str]:
    """Bring the files up to date. Returns the names of all that have patches.

    A start sends a file whole before it patches it, so only the last start's patches count.
    """
    chains: dict[str, tuple[str, list[Patch]]] = {}
    for bundle in sorted(bundles):
        start = bundle.partition("-")[0]
        for patch in _decode(bundles[bundle]):
            if chains.get(patch.name, (None,))[0] != start:
                chains[patch.name] = start, []
            chains[patch.name][1].append(patch)
    for name, (_, chain) in chains.items():
        if is_inside(name) and disk.is_file(path := root / name):
            firsts = {patch.before: number for number, patch in enumerate(chain)}
            first = firsts.get(version_of(path).checksum)
            if first is not None:  # Or else it has been sent whole since.
                _patch(path, chain[first:])
    return set(chains)


def apply_in_copy(root: Path) -> None:
    """For a run that was downloaded from a bucket before it ended."""
    if names := disk.names_in(root / FOLDER):
        apply(root, {name: disk.read(root / FOLDER / name) for name in names})
        disk.remove(root / FOLDER)


def _patch(path: Path, chain: list[Patch]) -> None:
    def write(file: BinaryIO) -> None:
        with open(path, "rb") as old:
            shutil.copyfileobj(old, file)
        for patch in chain:
            for offset, chunk in patch.chunks.items():
                file.seek(offset)
                file.write(chunk)
            file.truncate(patch.size)

    disk.replace(path, write, sync=False)


def _decode(content: bytes) -> Iterator[Patch]:
    file = io.BytesIO(content)
    for name, before, size, lengths in json.loads(file.readline()):
        yield Patch(name, before, size, {int(at): file.read(n) for at, n in lengths.items()})
