"""The name of the log's file, a `str.format` template over the row."""

import os
import re
from pathlib import Path, PurePath
from string import Formatter

from stoker.extensions.rows import Row
from stoker.messages import describe

_NUMBER = r" *[-+]?(?:\d[\d,_]*(?:\.\d+)?(?:e[-+]\d+)?|nan|inf) *"


class LogName:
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
        """A row that lacks a key of the template goes where the `previous` one went."""
        if self.fixed is not None:
            return self.fixed
        try:
            return self.template.format_map(row)
        except KeyError as error:
            if previous is not None:
                return previous
            raise ValueError(
                f"log_name= is {self.template!r}, but the row has no {error}. It has {list(row)}."
            ) from None

    def found_in(self, folder: Path) -> list[str]:
        """The files there that it could have named."""
        if self.fixed is not None:
            return [self.fixed]
        names = (path.relative_to(folder).as_posix() for path in folder.glob(self._glob))
        return [n for n in names if self._pattern.fullmatch(n) and (folder / n).is_file()]
