"""Keeps the log's file in step with its rows, at a cost that is linear in their number."""

import os
import re
from pathlib import Path, PurePath
from string import Formatter

from stoker.log.rows import Row, encode
from stoker.messages import describe, suggestion
from stoker.storage import disk
from stoker.storage.blocks import read_block
from stoker.storage.budget import TimeBudget
from stoker.storage.folder import RunFolder
from stoker.storage.retries import retry

_SMALL_BYTES = 2**15
_BYTES_PER_SECOND = 2**20  # Of the run, that rewriting the file may take.
_NUMBER = r" *[-+]?(?:\d[\d,_]*(?:\.\d+)?(?:e[-+]\d+)?|nan|inf) *"


class LogName:
    """The name of the log's file, which is a `str.format` template over the row."""

    def __init__(self, template: str | os.PathLike[str]) -> None:
        advice = 'Write a file name, with keys of the row in braces if you like: "log_{epoch}".'
        if not isinstance(template, str | os.PathLike):
            raise TypeError(f"log_name= is {describe(template)}. {advice} None writes no file.")
        self.template = PurePath(template).as_posix()
        try:
            pieces = list(Formatter().parse(self.template))
            counters = {"epoch": 1, "iteration": 1, "elapsed_time": 1.0}
            for _, field, spec, _ in pieces:
                if field is not None and (not field or field.isdigit()):
                    raise ValueError("a field has no name")
                if field in counters:
                    format(counters[field], spec or "")
        except ValueError as error:
            raise ValueError(f"log_name= is {self.template!r}: {error}. {advice}") from None
        self._pattern = re.compile(
            "".join(re.escape(text) + (_NUMBER if field else "") for text, field, _, _ in pieces)
        )
        self._glob = "*/" * sum(text.count("/") for text, _, _, _ in pieces) + "*"
        self.fixed = None if any(field for _, field, _, _ in pieces) else self.template.format()

    def of(self, row: Row, previous: str | None) -> str:
        """The name for a row. If the row lacks a key of the template, it is the `previous` name."""
        if self.fixed is not None:
            return self.fixed
        try:
            return self.template.format_map(row)
        except KeyError as error:
            if previous is not None:
                return previous
            problem = f"log_name= is {self.template!r}, but the row has no {error}."
            known = f"It has {list(row)}.{suggestion(error.args[0], row)}"
            raise ValueError(f"{problem} {known}") from None

    def found_in(self, folder: Path) -> list[str]:
        """The files in the folder whose names fit the template."""
        if self.fixed is not None:
            return [self.fixed]
        names = (path.relative_to(folder).as_posix() for path in folder.glob(self._glob))
        return [n for n in names if self._pattern.fullmatch(n) and disk.is_file(folder / n)]


class LogFile:
    """A JSON array, which is replaced whole so that it is never torn, or JSON Lines, which grow.

    As in Chainer, each name that the template gives holds all the rows up to its last one.
    """

    def __init__(self, folder: RunFolder, name: LogName) -> None:
        self._folder, self._names = folder, name
        self._as_lines = name.template.endswith(".jsonl")
        self._separator = b"\n" if self._as_lines else b",\n"
        self.name: str | None = None
        self._body = bytearray()  # The rows, encoded once, with separators between them.
        self._written: int | None = None  # How much of it the current file holds, if known.
        self._synced = True
        self._budget = TimeBudget(share=0.01, allowance=0.005)

    def start(self, rows: list[Row], dropped: list[Row]) -> bool:
        """Make the log's files hold only `rows`. `dropped` are rows that this run took back.

        Returns whether another run's log was found under this one's name.
        """
        folder = self._folder
        names: list[str] = []
        for row in rows + dropped:
            names.append(self._names.of(row, names[-1] if names else None))
        kept = set(names[: len(rows)])
        first_row, is_foreign = (rows or dropped)[:1], False
        for name in {*names, *retry(lambda: self._names.found_in(folder.root), folder.root)}:
            if not first_row or not self._begins_with(name, *first_row):
                is_foreign |= name in names[:1] and disk.exists(folder.path(name))
                folder.set_aside(name)
            elif name in kept:
                folder.keep(name)
            else:
                disk.remove(folder.path(name))

        self.name = names[len(rows) - 1] if rows else self._names.fixed
        self._body = bytearray(self._separator.join(map(encode, rows)))
        self._written = None
        self.flush(sync=False)
        return is_foreign

    def append(self, row: Row) -> None:
        name = self._names.of(row, self.name)
        if name != self.name:
            self.flush(sync=False)
            self.name, self._written = name, None
        if self._body:
            self._body += self._separator
        self._body += encode(row)
        if not self._budget.spent:
            with self._budget:
                self.flush(sync=False)

    def flush(self, sync: bool = True) -> None:
        """Put every row in the file, and with `sync` on the disk."""
        up_to_date = self._written == len(self._body) and (self._synced or not sync)
        if (name := self.name) is not None and not up_to_date:
            retry(lambda: self._attempt(name, sync), self._folder.path(name))

    def flush_if_cheap(self) -> None:
        """At a checkpoint, which has the rows itself. A resume knows the file by its first row."""
        if self._as_lines or len(self._body) <= _SMALL_BYTES or not self._written:
            self.flush()
        elif not self._budget.spent:
            with self._budget:
                self.flush()

    def _begins_with(self, name: str, row: Row) -> bool:
        """Whether the file is this run's: no other has the same `elapsed_time` in its first row."""
        expected = (b"" if self._as_lines else b"[\n") + encode(row)
        try:
            return read_block(self._folder.path(name), 0, len(expected)) == expected
        except FileNotFoundError:
            return False

    def _attempt(self, name: str, sync: bool) -> None:
        written, self._written = self._written, None  # After a failure, start from the top.
        if self._as_lines and written:
            with open(self._folder.path(name), "ab") as file:
                if written < len(self._body):
                    file.write(self._body[written + len(self._separator) :] + b"\n")
                if sync:
                    file.flush()
                    os.fsync(file.fileno())
        else:
            end = b"\n" if self._body else b""
            pieces = (self._body, end) if self._as_lines else (b"[\n", self._body, b"\n]\n")
            self._folder.write_with(name, lambda file: file.writelines(pieces), sync=sync)
            self._budget.charge(len(self._body) / _BYTES_PER_SECOND)
        self._written, self._synced = len(self._body), sync
