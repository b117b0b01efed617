"""Reads a log that is a table, as a program writes it or as a spreadsheet saves it again."""

import csv
import io
import json
import re
from collections import Counter
from contextlib import suppress
from itertools import islice, pairwise
from typing import Any

from stoker.log.rows import Row
from stoker.messages import describe

COUNTER_KEYS = frozenset(["epoch", "iteration", "step", "global_step"])

_DELIMITERS = ",;\t|"
_HEADER_LINES = 20  # A title may stand above the header.
_SPACES = " \xa0\u202f\u2019'"
_MISSING = frozenset(["", "NA", "N/A", "n/a", "#N/A"])  # Keras writes NA.
_BOOLEANS = {"true": True, "false": False}
_ESCAPED_FORMULA = re.compile(r"'\s*[-+=@]")
_DAMAGED_NUMBER = re.compile(r"[-+\u2212(]?[.,]?\d|#|.*\d[.,]\d")


class _Notation:
    """A way to write numbers, by its decimal mark and its thousands separator."""

    def __init__(self, decimal: str, thousands: str) -> None:
        whole = rf"\d+|[1-9]\d{{0,2}}(?:[{thousands}{_SPACES}]\d{{3}})+"
        finite = rf"(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:e[-+]?\d+)?"
        number = rf"[-+\u2212]?(?:{finite}|nan|inf|infinity)"
        self.fits = re.compile(number, re.ASCII | re.IGNORECASE).fullmatch
        marks = {decimal: ".", "\u2212": "-"} | dict.fromkeys(thousands + _SPACES)
        self._to_python = str.maketrans(marks)

    def number(self, cell: str) -> float:
        cell = cell.translate(self._to_python)
        return int(cell) if cell.lstrip("+-").isdigit() else float(cell)


_POINT, _COMMA = _Notation(".", ","), _Notation(",", ".")

_Column = dict[str, int]
"""Each distinct cell, with the first line that has it."""


def find_delimiter(text: str) -> str | None:
    """The one that gives a header with a counter. None if the text is no table of a log."""
    start, widths = text[: 2**20].lstrip(), {}
    for delimiter in _DELIMITERS:
        with suppress(csv.Error):
            lines = islice(csv.reader(io.StringIO(start), delimiter=delimiter), _HEADER_LINES)
            widths[delimiter] = len(next(filter(_is_header, lines), ()))
    return max(widths, key=widths.__getitem__) if any(widths.values()) else None


def csv_rows(text: str, delimiter: str, filename: str) -> list[Row]:
    """An empty cell leaves its key out of the row."""
    names, lines = _table(text, delimiter)
    columns: list[_Column] = [{} for _ in names]
    for number, cells in lines.items():
        cells += [""] * (len(names) - len(cells))
        for column, cell in zip(columns, cells, strict=False):
            if cell not in column and cell.strip() not in _MISSING:
                column[cell] = number
    used = [(name, index) for index, name in enumerate(names) if columns[index]]
    for name, count in Counter(name for name, _ in used).items():
        if count > 1:
            raise ValueError(f"{count} columns are called {describe(name)}. Give each a name.")
    notation = _notation(
        [columns[i] for name, i in used if _has_numbers(name, columns[i])], delimiter
    )
    values = [(name, i, _values(name, columns[i], notation)) for name, i in used]
    rows = [
        {name: known[cells[i]] for name, i, known in values if cells[i] in known}
        for cells in lines.values()
    ]
    return _count_from_one(filename, names, rows)


def _is_header(cells: list[str]) -> bool:
    return any(cell.strip().lower() in COUNTER_KEYS for cell in cells)


def _table(text: str, delimiter: str) -> tuple[list[str], dict[int, list[str]]]:
    """The header's names, and the cells below it by line number."""
    reader, lines = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True), {}
    try:
        header = next(filter(_is_header, reader))
        for cells in reader:
            if "".join(cells[len(header) :]).strip():
                raise ValueError(
                    f"line {reader.line_num} has {len(cells)} cells, but the header has "
                    f"{len(header)}. If its numbers have decimal commas, save it with semicolons."
                )
            if "".join(cells).strip() and cells != header:
                lines[reader.line_num] = cells
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num} is not CSV: {error}.") from None
    short = [number for number, cells in lines.items() if len(cells) < len(header)]
    if short == [reader.line_num] and not text.endswith("\n"):  # It is still being written.
        del lines[reader.line_num]
    names = (name.strip() for name in header)
    return [name.lower() if name.lower() in COUNTER_KEYS else _text(name) for name in names], lines


def _has_numbers(name: str, column: _Column) -> bool:
    """Whether most cells are numbers. If so, one that only looks like a number is an error."""
    others = [c for c in column if not (_POINT.fits(c.strip()) or _COMMA.fits(c.strip()))]
    has_numbers = 2 * len(others) <= len(column)
    for cell in others:
        if name in COUNTER_KEYS or (has_numbers and _DAMAGED_NUMBER.match(cell.strip())):
            raise ValueError(
                f"line {column[cell]} has {describe(cell)} under {describe(name)}, which is not a "
                "number. Correct that cell, or empty it."
            )
    return has_numbers


def _notation(columns: list[_Column], delimiter: str) -> _Notation:
    """The decimal mark is that of the numbers that can be read in only one way."""
    proofs: dict[_Notation, str] = {}
    unclear = None
    for cell, line in (each for column in columns for each in column.items()):
        is_point, is_comma = (n.fits(cell.strip()) for n in (_POINT, _COMMA))
        if is_point and is_comma:
            if "," in cell or ("." in cell and delimiter != ","):
                unclear = unclear or f"{describe(cell)} in line {line}"
        elif (is_point or is_comma) and (only := _POINT if is_point else _COMMA) not in proofs:
            proofs[only] = f"{describe(cell)} in line {line}"
    if len(proofs) == 2:
        raise ValueError(
            f"it mixes decimal points, as in {proofs[_POINT]}, with decimal commas, as in "
            f"{proofs[_COMMA]}. Read the original file, or save it with one decimal mark."
        )
    if unclear and not proofs:
        raise ValueError(
            f"{unclear} may have a decimal mark or a thousands separator, and no other number "
            "tells which. Save it with commas between the cells, and with decimal points."
        )
    return next(iter(proofs), _POINT)


def _values(name: str, column: _Column, notation: _Notation) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for cell in column:
        if notation.fits(word := cell.strip()):
            number = notation.number(word)
            values[cell] = int(number) if name in COUNTER_KEYS and number % 1 == 0 else number
        else:
            values[cell] = _BOOLEANS.get(word.lower(), _text(cell))
            with suppress(json.JSONDecodeError):
                values[cell] = json.loads(word) if word[0] in "[{" else values[cell]
    return values


def _text(cell: str) -> str:
    """Without the apostrophe that keeps a spreadsheet from running it."""
    return cell[1:] if _ESCAPED_FORMULA.match(cell) else cell


def _count_from_one(filename: str, names: list[str], rows: list[Row]) -> list[Row]:
    """Give the rows Stoker's counters. Lightning and Keras count from 0.

    The file of a resumed run does not begin there, so they are also told by their sorted columns,
    with Lightning's name for the file, or with Keras's row for each epoch.
    """
    if "iteration" in names:
        return rows
    step = next((name for name in ("step", "global_step") if name in names), None)
    epochs = [row["epoch"] for row in rows if "epoch" in row]
    if step is None:
        is_each_epoch = all(later == epoch + 1 for epoch, later in pairwise(epochs))
        is_sorted = "loss" in names and names[1:] == sorted(names[1:])
        is_theirs = is_sorted and is_each_epoch and epochs[:1] != [1]
    else:
        is_theirs = step == "step" and "metrics" in filename and names == sorted(names)
    offset = 1 if epochs[:1] == [0] or is_theirs else 0
    for row in rows:
        if "epoch" in row:
            row["epoch"] += offset
        if step in row:
            row["iteration"] = row.pop(step) + offset
    return rows
