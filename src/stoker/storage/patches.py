"""The changes to files that grow, so that a bucket need not be sent all of them again."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from stoker.storage import disk
from stoker.storage.manifest import is_inside
from stoker.storage.retries import retry

FOLDER = ".patches"
LEAST_BYTES = 2**14
"""A smaller file is always sent whole."""

_CHUNK, _MOST_BYTES = 2**12, 2**26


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


def compare(path: Path, name: str, old: Version | None) -> tuple[Version, Patch | None]:
    """The file as it is, and the way there from `old` if that is much smaller than the file."""
    known = old.chunks if old else None

    def attempt() -> tuple[Version, Patch | None]:
        digest, sums, changed = xxhash.xxh3_128(), list[int](), dict[int, bytes]()
        is_small, size = known is not None, 0
        with open(path, "rb") as file:
            while chunk := file.read(_CHUNK):
                digest.update(chunk)
                sums.append(xxhash.xxh3_64_intdigest(chunk))
                if known and is_small and known[len(sums) - 1 : len(sums)] != sums[-1:]:
                    changed[size] = chunk
                    is_small = len(changed) * _CHUNK <= _MOST_BYTES
                size += len(chunk)
                if len(chunk) < _CHUNK:  # What is appended from now on is for the next time.
                    break
        is_worth = old and is_small and 2 * len(changed) <= len(sums)
        patch = Patch(name, old.checksum, size, changed) if old and is_worth else None
        return Version(digest.hexdigest(), size, sums), patch

    return retry(attempt, path)


def encode(patches: list[Patch]) -> bytes:
    """A line of JSON, and then the chunks."""
    index = [[*patch[:3], {at: len(c) for at, c in patch.chunks.items()}] for patch in patches]
    chunks = (chunk for patch in patches for chunk in patch.chunks.values())
    return b"".join([json.dumps(index).encode(), b"\n", *chunks])


def name_for(start: int, number: int) -> str:
    return f"{FOLDER}/{start:06}-{number:09}"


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
            first = firsts.get(compare(path, name, None)[0].checksum)
            if first is not None:  # Or else it has been sent whole since.
                _patch(path, chain[first:])
    return set(chains)


def apply_in_copy(root: Path) -> None:
    """For a run that was downloaded from a bucket before it ended."""
    if names := disk.names_in(root / FOLDER):
        apply(root, {name: disk.read(root / FOLDER / name) for name in names})
        disk.remove(root / FOLDER)


def _patch(path: Path, chain: list[Patch]) -> None:
    def write(file: Any) -> None:
        with open(path, "rb") as old:
            while chunk := old.read(_MOST_BYTES):
                file.write(chunk)
        for patch in chain:
            for offset, chunk in patch.chunks.items():
                file.seek(offset)
                file.write(chunk)
            file.truncate(patch.size)

    disk.replace(path, write, sync=False)


def _decode(content: bytes) -> Iterator[Patch]:
    line, _, rest = content.partition(b"\n")
    end = 0
    for name, before, size, lengths in json.loads(line):
        chunks = {}
        for offset, length in lengths.items():
            chunks[int(offset)], end = rest[end : end + length], end + length
        yield Patch(name, before, size, chunks)
