"""Lays out text in columns for a terminal."""

import unicodedata
from collections.abc import Sequence

from stoker.messages import printable

_GAP = "  "


def aligned(lines: Sequence[Sequence[str]]) -> list[str]:
    cells = [list(map(printable, line)) for line in lines]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    return [
        _GAP.join(c + " " * (w - _width(c)) for c, w in zip(line, widths, strict=True)).rstrip()
        for line in cells
    ]


def wrapped(columns: Sequence[Sequence[str]], needed: int, width: int) -> list[list[str]]:
    """Tables that fit the width. Each begins with the first two columns, which name the line.

    Columns after the `needed` ones are left out if they would take another table.
    """
    rank, name, *others = columns
    first = [list(rank), [_shortened(cell, width // 2) for cell in name]]
    room = width - _total(first) - len(_GAP)
    tables = [first.copy()]
    for index, column in enumerate(others, 2):
        cells = [_shortened(cell, room) for cell in column]
        if _total([*tables[-1], cells]) <= width:
            tables[-1].append(cells)
        elif index < needed:
            tables.append([*first, cells])
    return [aligned(list(zip(*table, strict=True))) for table in tables]


def _total(columns: list[list[str]]) -> int:
    return sum(max(map(_width, column)) + len(_GAP) for column in columns) - len(_GAP)


def _shortened(text: str, width: int) -> str:
    """Cut in the middle, since names and paths differ at both ends."""
    shown = text = printable(text)
    for kept in range((width - 1) // 2, 0, -1):
        if _width(shown) > width:
            shown = f"{text[:kept]}…{text[-kept:]}"
    return shown


def _width(text: str) -> int:
    return len(text) + sum(unicodedata.east_asian_width(letter) in "FW" for letter in text)
