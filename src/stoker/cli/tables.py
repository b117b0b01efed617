"""Lays out text in columns for a terminal."""

from collections.abc import Sequence

from stoker.log.formatting import display_width, shortened
from stoker.messages import printable

_GAP = "  "


def aligned(lines: Sequence[Sequence[str]]) -> list[str]:
    cells = [list(map(printable, line)) for line in lines]
    widths = [max(map(display_width, column)) for column in zip(*cells, strict=True)]
    return [_GAP.join(map(_padded, line, widths)).rstrip() for line in cells]


def wrapped(columns: Sequence[Sequence[str]], needed: int, width: int) -> list[list[str]]:
    """Tables that fit the width. Each begins with the first two columns, which name the line.

    Columns after the `needed` ones are left out if they would take another table.
    """
    rank, name, *others = columns
    first = [list(rank), [shortened(cell, width // 2) for cell in name]]
    room = width - _total(first) - len(_GAP)
    tables = [first.copy()]
    for index, column in enumerate(others, 2):
        cells = [shortened(cell, room) for cell in column]
        if _total([*tables[-1], cells]) <= width:
            tables[-1].append(cells)
        elif index < needed:
            tables.append([*first, cells])
    return [aligned(list(zip(*table, strict=True))) for table in tables]


def _total(columns: list[list[str]]) -> int:
    return sum(max(map(display_width, column)) + len(_GAP) for column in columns) - len(_GAP)


def _padded(cell: str, width: int) -> str:
    return cell + " " * (width - display_width(cell))
