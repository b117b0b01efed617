"""What `stoker show` says of a run's checkpoints. It only reads, and takes no lock."""

import time
from pathlib import Path
from typing import Any

from stoker.sinks.progress import duration_text
from stoker.storage.checkpoints import FOLDER, stored_in
from stoker.storage.manifest import MANIFEST, Damaged, check, read_manifest

_MOST_LISTED = 10
_MOST_BYTES_CHECKED = 1 << 28
_STANDINGS = {"completed": "It has finished.", "stopped": "It has finished: it stopped early."}


def checkpoints(run: Path, logged_iteration: float) -> tuple[str, list[list[str]]]:
    """Whether the run has finished, and a line of a table for each of its newest checkpoints."""
    lines, standing, stored = [], "", stored_in(run / FOLDER)
    for _, iteration, path in stored[:_MOST_LISTED]:
        name = f"{FOLDER}/{path.name}"
        try:
            manifest, size = _examined(path)
            age = duration_text(max(time.time() - (path / MANIFEST).stat().st_mtime, 0))
        except (Damaged, OSError, RuntimeError) as error:
            if path.exists():  # Or else a live run has just replaced it.
                problem = f"damaged: {error}" if isinstance(error, Damaged) else str(error)
                lines.append([name, "", str(iteration), "", problem])
            continue
        lines.append([name, str(manifest["epoch"]), str(iteration), _size_text(size), f"{age} ago"])
        if not standing:
            is_last = logged_iteration <= iteration  # A finished run may have been extended since.
            standing = (is_last and _STANDINGS.get(manifest["status"])) or (
                f"It has not finished. A restart would go on from iteration {iteration}."
            )
    if len(stored) > _MOST_LISTED:
        lines.append([f"and {len(stored) - _MOST_LISTED} older ones", "", "", "", ""])
    return standing, lines


def _examined(path: Path) -> tuple[dict[str, Any], int]:
    """A large one is judged by its sizes alone, so that the answer comes at once."""
    manifest = read_manifest(path)
    sizes = {path / name: entry["bytes"] for name, entry in manifest["files"].items()}
    total = sum(sizes.values())
    fits = all(file.is_file() and file.stat().st_size == size for file, size in sizes.items())
    if total <= _MOST_BYTES_CHECKED or not fits:
        check(path)
    return manifest, total


def _size_text(size: int) -> str:
    unit, scale = ("GB", 1e9) if size >= 1e9 else ("MB", 1e6) if size >= 1e6 else ("kB", 1e3)
    return f"{size / scale:.1f} {unit}"
