"""A checkpoint's manifest, which lists the size and checksum of each of its files."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash

FORMAT = 1
MANIFEST = "manifest.json"

_CHUNK = 2**18


class Damaged(Exception):
    """A checkpoint is not as it was written."""


def entry_for(path: Path) -> dict[str, Any]:
    """The manifest's entry for a file as it is on the disk."""
    digest, chunk, size = xxhash.xxh3_64(), memoryview(bytearray(_CHUNK)), 0
    with open(path, "rb", buffering=0) as file:
        while count := file.readinto(chunk):
            digest.update(chunk[:count])
            size += count
    return {"bytes": size, "xxh3_64": digest.hexdigest()}


def write_manifest(folder: Path, summary: Mapping[str, Any], files: Mapping[str, Any]) -> None:
    manifest = {"format": FORMAT, **summary, "files": files}
    with open(folder / MANIFEST, "w", encoding="utf-8") as file:
        json.dump({**manifest, "xxh3_64": _checksum(manifest)}, file, indent=1)
        file.flush()
        os.fsync(file.fileno())
    sync_folder(folder)


def sync_folder(folder: Path) -> None:
    """Make the names in it outlast a power cut. Windows cannot open a folder, and need not."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
        is_newer = manifest["format"] > FORMAT
    except FileNotFoundError:
        raise Damaged(f"{MANIFEST} is missing") from None
    except (ValueError, KeyError, TypeError):
        raise Damaged(f"{MANIFEST} cannot be read") from None
    if is_newer:
        raise RuntimeError(
            f"{folder} has checkpoint format {manifest['format']}, but this Stoker reads only up "
            f"to format {FORMAT}. Upgrade Stoker."
        )
    if manifest.pop("xxh3_64", None) != _checksum(manifest):
        raise Damaged(f"{MANIFEST} does not match its checksum")
    return manifest


def check(folder: Path) -> dict[str, Any]:
    """Verify every file against the manifest, since torch checks nothing. Returns the manifest."""
    manifest = read_manifest(folder)
    for name, entry in manifest["files"].items():
        check_file(folder / name, entry)
    return manifest


def check_file(path: Path, entry: Mapping[str, Any]) -> None:
    try:
        found = entry_for(path)
    except FileNotFoundError:
        raise Damaged(f"{path.name} is missing") from None
    if found["bytes"] != entry["bytes"]:
        raise Damaged(f"{path.name} has {found['bytes']:,} bytes, not {entry['bytes']:,}")
    if found["xxh3_64"] != entry["xxh3_64"]:
        raise Damaged(f"{path.name} does not match its checksum")


def _checksum(manifest: Mapping[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(manifest, sort_keys=True).encode())
