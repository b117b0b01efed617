"""The files or folders of the best models, named by their rank, epoch or iteration."""

import functools
import glob
import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoker.checkpointing.run_files import discard, files_under
from stoker.storage import disk
from stoker.storage.folder import RunFolder
from stoker.storage.retries import retry

Check = Mapping[str, Any]
"""The `number`, `value`, `format`, `epoch` and `iteration` of a monitor's check."""
Contents = dict[str, Tensor]
"""The bytes of each file, by its path inside the folder, or under "." for a single file."""

_COUNTER = re.compile(r"\{(epoch|iteration)\}")


class BestFiles:
    """Lists of checks are best first. Only the rank that writes calls the methods with `files`."""

    def __init__(self, template: str, keep: int, are_folders: bool) -> None:
        self._template, self._keep = template, keep
        self._suffix = "" if are_folders else PurePath(template).suffix

    def names(self, checks: Sequence[Check]) -> list[str]:
        """Checks that would have the same name are numbered from 2."""
        names, counts = [], Counter[str]()
        for check in checks:
            name = self._template
            for counter in check.keys() & {"epoch", "iteration"}:
                name = name.replace(f"{{{counter}}}", str(check[counter]))
            counts[name] += 1
            stem, dot, suffix = name.rpartition(".") if self._suffix else (name, "", "")
            names.append(name if counts[name] == 1 else f"{stem}-{counts[name]}{dot}{suffix}")
        return names

    def arrange(
        self,
        files: RunFolder,
        old: Sequence[Check],
        new: Sequence[Check],
        write: Callable[[Check, Path], object],
    ) -> None:
        """Go from one list to the other. `write` makes what is new, before any name changes."""
        scratch, old_paths, moves = self._scratch(files), self._paths(files, old), {}
        places = {check["number"]: path for check, path in zip(old, old_paths, strict=True)}
        try:
            for check, target in zip(new, self._paths(files, new), strict=True):
                if (source := places.pop(check["number"], None)) is None:
                    disk.remove(source := scratch / str(check["number"]))
                    disk.make_folder(source.parent)
                    write(check, source)
                if source != target and disk.exists(source):
                    moves[source] = target
            for path in set(moves.values()).difference(old_paths):
                for file in files_under(path):
                    files.set_aside(file)
                disk.remove(path)
            for number, path in places.items():
                # A file is replaced in one step. A folder first leaves its name, also in one.
                if disk.is_folder(path) or (path not in moves.values() and disk.exists(path)):
                    disk.move(path, scratch / f"dropped-{number}")
            while moves:
                source = next(each for each in moves if moves[each] not in moves)
                disk.make_folder((target := moves.pop(source)).parent)
                retry(functools.partial(os.replace, source, target), target)
                for file in files_under(target):
                    files.keep(file)
        finally:
            disk.remove(scratch)

    def take_over(self, files: RunFolder, checks: Sequence[Check]) -> None:
        """Leave only these: others are an earlier run's, or from after the checkpoint."""
        disk.remove(self._scratch(files))
        own = self._paths(files, checks)
        stem = self._template.removesuffix(self._suffix)
        texts = _COUNTER.split(stem)[::2]
        ranks = "".join(f"|-{rank}" for rank in range(2, self._keep + 1))
        exact = re.compile(
            r"\d+".join(map(re.escape, texts)) + f"({ranks}){re.escape(self._suffix)}"
        )
        pattern = re.sub(r"\*+", "*", "*".join(map(glob.escape, texts)) + "*")
        for path in retry(lambda: sorted(files.root.glob(pattern)), files.root):
            if path not in own and exact.fullmatch(path.relative_to(files.root).as_posix()):
                discard(files, path)
        for file in (file for path in own for file in files_under(path)):
            files.keep(file)

    def _paths(self, files: RunFolder, checks: Sequence[Check]) -> list[Path]:
        return list(map(files.path, self.names(checks)))

    def _scratch(self, files: RunFolder) -> Path:
        return files.root / f".{self._template.replace('/', '-')}.new"


def read_contents(path: Path) -> Contents:
    return {
        file.relative_to(path).as_posix(): torch.from_numpy(np.fromfile(file, np.uint8))
        for file in files_under(path)
    }
