"""Reads the report page as its user does: by its text, and by its pixels."""

import numpy as np
from playwright.sync_api import expect
from sink_parts import pixels_of

BLUE, ORANGE, GREEN = (31, 119, 180), (255, 127, 14), (44, 160, 44)

expect.set_options(timeout=20_000)


def card(page, title):
    return page.locator(".card", has=page.get_by_role("heading", name=title, exact=True))


def table(part):
    cells = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    return part.locator("tbody tr").evaluate_all(cells)


def ranking(page, *columns):
    """These columns of the table of runs."""
    names = page.locator("#ranking th").all_text_contents()
    lines = [
        [row[names.index(name)] for name in columns] for row in table(page.locator("#ranking"))
    ]
    return lines if len(columns) > 1 else [line[0] for line in lines]


def run_button(page, name):
    return page.locator("#ranking").get_by_role("button", name=name, exact=True)


def point_at(panel, share, height=0.5):
    area = panel.locator(".u-over")
    box = area.bounding_box()
    area.hover(position={"x": 1 + share * (box["width"] - 3), "y": (1 - height) * box["height"]})


def drag(panel, start, end):
    point_at(panel, start)
    panel.page.mouse.down()
    point_at(panel, (start + end) / 2)
    point_at(panel, end)
    panel.page.mouse.up()


def ends_of(panel):
    """The values of the first curve at both edges of the chart."""
    found = []
    for share in (0, 1):
        point_at(panel, share)
        found.append(float(table(panel)[0][1]))
    return found


def height_of(panel, colour, share, tolerance=110):
    """How high the line of this colour is drawn there, from 0 at the bottom to 1 at the top."""
    pixels = pixels_of(panel.locator(".u-over").screenshot())[..., :3].astype(int)
    at = round(share * (pixels.shape[1] - 1))
    near = abs(pixels[:, max(at - 2, 0) : at + 3] - colour).sum(2) < tolerance
    return 1 - np.nonzero(near)[0].min() / len(pixels) if near.any() else None
