"""Writes each key to a file of its own."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stoker.arguments import file_name
from stoker.media import Image, Text, Vector, kind_of
from stoker.messages import printable
from stoker.reporting.keys import KeysLike
from stoker.sinks import stack
from stoker.sinks.cells import LEADING, utf8
from stoker.sinks.columns import NUMBER, is_wanted
from stoker.sinks.file_names import Stems
from stoker.sinks.recorder import Recorder
from stoker.sinks.shelf import Shelf

INDEX = ".index.jsonl"

_SUFFIXES = {"number": ".txt", "Vector": ".npy", "Image": ".png", "Text": ".txt"}


class DataFiles(Recorder):
    """Writes a file for each of the `keys` (all by default) into `out/folder`.

    `loss.txt` has the columns epoch, iteration and value. `scores.npy` has a line for each vector.
    `sample.png` is the latest image, and `sample/` holds them all, named by iteration; text is
    kept likewise. `.index.jsonl` tells the row of each::

        LogReport(to=[DataFiles(keys=["loss", "val/reconstruction"])])
    """

    _shows = (Vector, Image, Text)

    def __init__(self, folder: str | os.PathLike[str] = "data", *, keys: KeysLike = None) -> None:
        super().__init__(file_name(self, "folder", folder), keys)
        self._stems = Stems()
        self._files: dict[tuple[str, str], str] = {}  # By kind and key.
        self._tables: dict[str, Path | None] = {}  # Those begun. None for a key that is left out.

    @property
    def _index(self) -> Shelf:
        """It names each file before that is written. The folder's other files are the user's."""
        return Shelf(self._folder.path(f"{self._name}/{INDEX}"))

    def _encode(self, value: Vector | Image | Text) -> tuple[str, Any]:
        if isinstance(value, Vector):
            return "Vector", value._array()
        return kind_of(value), value._png if isinstance(value, Image) else utf8(value.value)

    def _set_aside(self) -> None:
        for facts in self._listed():
            for name in {facts["file"], facts.get("copy", facts["file"])}:
                self._folder.set_aside(f"{self._name}/{name}")
        self._folder.set_aside(f"{self._name}/{INDEX}")

    def _rewind(self, count: int) -> int:
        self._stems, self._files, self._tables = Stems(), {}, {}
        kept: dict[str, dict[str, Any]] = {}  # The last entry of each file, with totals.
        dropped = set()
        for facts in self._listed():
            if facts["row"] < count:
                before = kept.get(facts["file"], {})
                length = max(facts.get("length", 0), before.get("length", 0))
                kept[facts["file"]] = facts | {
                    "count": before.get("count", 0) + 1,
                    "length": length,
                }
            else:
                dropped |= {facts["file"], facts.get("copy", facts["file"])}
        for name in dropped - kept.keys():
            self._remove(name)
        for name, facts in kept.items():
            self._restore(name, facts)
        self._index.rewind(count)
        self._folder.keep(f"{self._name}/{INDEX}")
        return 0

    def _restore(self, name: str, facts: dict[str, Any]) -> None:
        self._files[facts["kind"], facts["key"]] = name
        self._stems.take(name.rpartition(".")[0])
        self._folder.keep(f"{self._name}/{name}")
        if facts["kind"] == "number":
            self._remove(name)  # It is written again from the rows.
        elif facts["kind"] == "Vector":
            stack.cut(self._folder, f"{self._name}/{name}", facts["count"], facts["length"])
        elif (copy := self._path(facts["copy"])).exists():
            self._write(name, copy.read_bytes())

    def _append(self, first: int, media: dict[str, Any]) -> None:
        self._index.path.parent.mkdir(parents=True, exist_ok=True)
        lines: dict[str, list[str]] = defaultdict(list)
        tables = self._tables
        for number, row in enumerate(self._rows[first:], first):
            moment = f"{row.get('epoch', 'nan')} {row.get('iteration', 'nan')} "
            for key, value in row.items():
                if isinstance(value, NUMBER):
                    if key not in tables:
                        self._begin_table(key, number)
                    if tables[key] is not None:
                        lines[key].append(f"{moment}{+value}\n")
        for key, table in tables.items():
            if table is not None and key in lines:
                with open(table, "ab") as file:
                    file.write("".join(lines[key]).encode())
        for key, (kind, content) in media.items():
            self._add_media(kind, key, content)

    def _begin_table(self, key: str, number: int) -> None:
        self._tables[key] = None
        if is_wanted(key, self._keys):
            is_listed = ("number", key) in self._files
            name = self._file_of("number", key)
            if not is_listed:
                self._index.add(number, self._rows[number], key=key, kind="number", file=name)
            self._write(name, utf8(f"# {' '.join(LEADING)} {printable(key)}\n"))
            self._tables[key] = self._path(name)

    def _add_media(self, kind: str, key: str, content: Any) -> None:
        number, row, name = len(self._rows) - 1, self._rows[-1], self._file_of(kind, key)
        if kind == "Vector":
            self._index.add(number, row, key=key, kind=kind, file=name, length=len(content))
            stack.push(self._folder, f"{self._name}/{name}", content)
            return
        stem, suffix = os.path.splitext(name)
        iteration = row["iteration"] if isinstance(row.get("iteration"), int) else number
        copy = f"{stem}/{iteration:08d}{suffix}"
        while self._path(copy).exists():  # A second row at this iteration.
            copy = f"{copy.removesuffix(suffix)}_{number}{suffix}"
        self._index.add(number, row, key=key, kind=kind, file=name, copy=copy)
        self._path(copy).parent.mkdir(parents=True, exist_ok=True)
        # Past the run's folder, which would remember each name, and so would each checkpoint.
        self._path(copy).write_bytes(content)
        self._write(name, content)

    def _file_of(self, kind: str, key: str) -> str:
        if (kind, key) not in self._files:
            name = self._stems.new(key) + _SUFFIXES[kind]
            self._folder.set_aside(f"{self._name}/{name}")  # Before the index calls it ours.
            self._files[kind, key] = name
        return self._files[kind, key]

    def _listed(self) -> Iterator[dict[str, Any]]:
        return (entry.facts for entry in self._index.entries() if "file" in entry.facts)

    def _path(self, name: str) -> Path:
        return self._folder.path(f"{self._name}/{name}")

    def _write(self, name: str, content: bytes) -> None:
        self._path(name).parent.mkdir(parents=True, exist_ok=True)
        with self._folder.write(f"{self._name}/{name}", sync=False) as file:
            file.write(content)

    def _remove(self, name: str) -> None:
        self._path(name).unlink(missing_ok=True)
