"""Files of the run's folder that belong to a checkpoint, such as the best model."""

import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from stoker.engine import Engine
from stoker.messages import warn
from stoker.storage import manifest

FOLDER = "files"
_HELD = ".held"


def owned_by_extensions(engine: Engine) -> dict[str, Path]:
    """Those that exist, by their names in the run's folder."""
    names = (name for extension in engine.extensions for name in extension.owned_files)
    paths = map(engine.files.path, names) if engine.files.is_writer else ()
    return {p.relative_to(engine.files.root).as_posix(): p for p in paths if p.is_file()}


def hold(files: Mapping[str, Path], folder: Path) -> dict[str, Path]:
    """Second names for them, which keep today's contents while a background save reads them."""
    release(folder)
    held = {name: folder / _HELD / str(number) for number, name in enumerate(files)}
    for name, path in held.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        _link_or_copy(files[name], path)
    return held


def release(folder: Path) -> None:
    shutil.rmtree(folder / _HELD, ignore_errors=True)


class RunFiles:
    """Copies them into checkpoints. One that has not changed is linked to the last copy."""

    def __init__(self) -> None:
        self._latest: dict[str, tuple[Path, dict[str, Any]]] = {}

    def add(self, files: Mapping[str, Path], partial: Path, final: Path) -> dict[str, Any]:
        """Returns their entries for the manifest."""
        entries = {}
        for number, (name, source) in enumerate(files.items()):
            inside = f"{FOLDER}/{number}-{Path(name).name}"
            target, entry = partial / inside, manifest.entry_for(source)
            target.parent.mkdir(exist_ok=True)
            earlier, its_entry = self._latest.get(name, (source, None))
            if entry == its_entry and _is_whole(earlier, entry):
                _link_or_copy(earlier, target)
            else:  # Never a link to the run's own file, which a user may write into.
                shutil.copyfile(source, target)
            with open(target, "rb+") as file:
                os.fsync(file.fileno())
            manifest.sync_folder(target.parent)
            self._latest[name] = final / inside, entry
            entries[name] = entry | {"path": inside}
        return entries


def restore(
    engine: Engine,
    checkpoint: Path,
    entries: Mapping[str, Any],
    names: Mapping[str, str],
    keeps: bool,
) -> None:
    """Make them as they were at the save. With `keeps`, what is there now is set aside."""
    for name, entry in entries.items():
        if name not in names or _is_whole(engine.files.path(names[name]), entry):
            continue
        if not _is_whole(source := checkpoint / entry["path"], entry):
            warn(f"{source} is damaged, so {names[name]} is not as it was at this checkpoint.")
            continue
        if keeps:
            engine.files.disown(names[name])
        with open(source, "rb") as saved, engine.files.write(names[name]) as file:
            shutil.copyfileobj(saved, file)


def _is_whole(path: Path, entry: Mapping[str, Any]) -> bool:
    with suppress(manifest.Damaged, IsADirectoryError):
        manifest.check_file(path, entry)
        return True
    return False


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # Some file systems have no links.
        shutil.copyfile(source, target)
