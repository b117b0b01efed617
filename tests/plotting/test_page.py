"""The report page, in a real browser without a network."""

import json
import math
import warnings

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from requirements import require
from sink_parts import ODD_KEYS, job, page_data, pixels_of

from stoker import sinks
from stoker.cli.main import main
from stoker.media import Image, Text

BLUE, ORANGE = (31, 119, 180), (255, 127, 14)


@pytest.fixture(scope="module")
def browser():
    path = require("chromium")
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def open_page(browser):
    """Any error, dialog or request for another file fails the test."""
    context, trouble = browser.new_context(offline=True), []

    def opened(path, width=1300):
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 900})
        for event in ("pageerror", "console", "dialog"):
            page.on(event, lambda what: trouble.append(what))
        page.on("request", lambda r: r.url == path.as_uri() or trouble.append(r.url))
        page.goto(path.as_uri())
        return page

    yield opened
    context.close()
    assert trouble == []


def card(page, title):
    return page.locator(".card", has=page.get_by_role("heading", name=title, exact=True))


def table(panel):
    return [row.locator("td").all_text_contents() for row in panel.locator("tbody tr").all()]


def point_at(panel, share):
    area = panel.locator(".u-over")
    box = area.bounding_box()
    area.hover(position={"x": 1 + share * (box["width"] - 3), "y": box["height"] / 2})


def height_of(panel, colour, share):
    """How high the line of this colour is drawn there, from 0 at the bottom to 1 at the top."""
    pixels = pixels_of(panel.locator(".u-over").screenshot())[..., :3].astype(int)
    at = round(share * (pixels.shape[1] - 1))
    near = abs(pixels[:, max(at - 2, 0) : at + 3] - colour).sum(2) < 110
    return 1 - np.nonzero(near)[0].min() / len(pixels) if near.any() else None


def report_of(tmp_path, values, **options):
    sink = sinks.HTML(**options)
    job(tmp_path, sink, lambda batch: batch, every=1)[0].run(values)
    return tmp_path / "report.html"


def test_a_panel_per_quantity_gives_last_best_and_hovered_values(tmp_path, open_page):
    rows = [
        {"loss": loss, "val/loss": loss + 1, "val/accuracy": 1 / loss, "x": loss, "score": loss}
        for loss in (4, 2, 1.25, 5, math.nan)
    ]
    page = open_page(report_of(tmp_path, rows, maximize="score", title="Digits"))
    assert page.title() == "Digits"
    assert page.locator("h2").all_text_contents() == ["loss", "accuracy", "x", "score"]
    assert "iteration 5, 5 rows" in page.locator("#runs").text_content()
    summary = [
        ["loss", "nan", "min 1.250 at iteration 3, 1 not finite"],
        ["val/loss", "nan", "min 2.250 at iteration 3, 1 not finite"],
    ]
    assert table(card(page, "loss")) == summary
    assert table(card(page, "accuracy"))[0][2].startswith("max 0.8000 at iteration 3")
    assert table(card(page, "score"))[0][2].startswith("max 5.000 at iteration 4")
    assert table(card(page, "x"))[0][2].startswith("min 1.250 at iteration 3, max 5.000")

    point_at(card(page, "loss"), 0.27)
    assert table(card(page, "loss")) == [
        ["loss", "2", "iteration 2"],
        ["val/loss", "3", "iteration 2"],
    ]
    page.locator("h1").hover()
    expect(card(page, "loss").locator("td.last").first).to_have_text("nan")
    page.fill("#filter", "VAL/")
    assert page.locator("h2:visible").all_text_contents() == ["loss", "accuracy"]


def test_a_drag_zooms_and_the_zoom_outlasts_a_change_of_scale(tmp_path, open_page):
    page = open_page(report_of(tmp_path, range(1, 102)))
    panel = card(page, "loss")

    def ends():
        found = []
        for share in (0, 1):
            point_at(panel, share)
            found.append(int(table(panel)[0][1]))
        return found

    for undo in (panel.get_by_text("Reset zoom").click, panel.locator(".u-over").dblclick):
        point_at(panel, 0.2)
        page.mouse.down()
        point_at(panel, 0.3)
        point_at(panel, 0.5)
        page.mouse.up()
        assert ends() == pytest.approx([21, 51], abs=1)
        panel.get_by_text("Log scale").click()
        assert ends() == pytest.approx([21, 51], abs=1)
        undo()
        assert ends() == pytest.approx([1, 101], abs=1)


def test_the_log_scale_straightens_an_exponential(tmp_path, open_page):
    page = open_page(report_of(tmp_path, [0, *np.logspace(0, -60, 99), -1]))
    panel = card(page, "loss")
    assert height_of(panel, BLUE, 0.25) == pytest.approx(0.5, abs=0.03)
    panel.get_by_text("Log scale").click()
    heights = [height_of(panel, BLUE, share) for share in (0.25, 0.5, 0.75)]
    assert heights == pytest.approx([0.73, 0.5, 0.27], abs=0.03)


def test_smoothing_is_a_moving_average_and_a_key_can_be_hidden(tmp_path, open_page):
    values = [float(i % 2) for i in range(21)]
    page = open_page(report_of(tmp_path, [{"loss": v, "val/loss": 2} for v in values]))
    panel = card(page, "loss")
    page.fill("#smoothing", "1")
    point_at(panel, 0.5)
    expected = np.average(values[:11], weights=0.9 ** np.arange(11)[::-1])
    assert table(panel)[0] == ["loss", "0", f"iteration 11, smoothed {expected:.4}"]
    assert height_of(panel, ORANGE, 0.3) > 0.9
    panel.get_by_role("button", name="val/loss").click()
    assert height_of(panel, ORANGE, 0.3) is None


def test_a_long_report_shows_a_lone_spike_and_smooths_to_the_true_mean(tmp_path, open_page):
    # Its mean is 0.1, while the extremes that thinning keeps would average 0.5.
    values = [float(i % 10 == 0) for i in range(100_000)]
    values[25_000] = 10
    rows = [{"loss": value, "iteration": i} for i, value in enumerate(values)]
    (tmp_path / "log").write_text(json.dumps(rows))
    assert main(["report", str(tmp_path), "-o", str(tmp_path / "r.html")]) == 0
    assert (tmp_path / "r.html").stat().st_size < 400_000

    page = open_page(tmp_path / "r.html")
    panel = card(page, "loss")
    assert height_of(panel, BLUE, 0.25) > 0.9
    assert height_of(panel, BLUE, 0.75) < 0.2
    page.fill("#smoothing", "3")
    point_at(panel, 0.75)
    assert float(table(panel)[0][2].split()[-1]) == pytest.approx(0.1, abs=0.005)


def test_media_have_a_slider(tmp_path, open_page):
    job(tmp_path, sinks.HTML())[0].run(range(12))
    page = open_page(tmp_path / "report.html")
    for step, level, moment in [(None, 10, "iteration 12"), ("1", 4, "iteration 6")]:
        for title in ("picture", "sample", "scores") if step else ():
            card(page, title).get_by_role("slider").fill(step)
        picture = card(page, "picture")
        expect(picture.locator(".moment")).to_have_text(f"epoch 1, {moment}")
        expect(picture.locator("img")).to_have_js_property("naturalWidth", 5)
        shot = pixels_of(picture.locator("img").screenshot())
        assert shot[len(shot) // 2, shot.shape[1] // 2, 0] == level
        expect(card(page, "sample").locator("pre")).to_have_text(f"text {level}")
        point_at(card(page, "scores"), 0.1)
        expect(card(page, "scores").locator(".moment").first).to_have_text(f"0: {level} at")
    assert height_of(card(page, "spread"), BLUE, 0.015) > 0.9


def test_many_large_pictures_are_spread_over_a_page_of_bounded_size(tmp_path, open_page):
    noise = np.random.default_rng(0).integers(0, 256, (100, 150, 3), np.uint8)
    huge = np.random.default_rng(0).integers(0, 256, (1200, 1200, 3), np.uint8)
    rows = [{"small": Image(noise)} for _ in range(120)]
    rows[0]["huge"] = Image(huge)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*is slow")  # Beside a step that does nothing.
        path = report_of(tmp_path, rows)
    assert path.stat().st_size < 4_200_000
    frames = page_data(path)["slides"][0]["frames"]
    steps = [int(frame["at"].split()[-1]) for frame in frames]
    assert (steps[0], steps[-1]) == (1, 120)
    assert max(np.diff(steps)) <= 6
    np.testing.assert_array_equal(pixels_of(frames[-1]["content"]), noise)
    page = open_page(path)
    expect(card(page, "small")).to_contain_text(f"{len(frames)} of 120")
    expect(card(page, "huge").locator("img")).to_have_js_property("naturalWidth", 1024)


@pytest.mark.parametrize("width", [1300, 340])
def test_odd_keys_and_numbers_stay_text_and_inside_the_screen(width, tmp_path, open_page):
    odd = [1e308, -1e308, 5e-324, math.nan, 0, 1 + 1e-15]
    rows = [
        {key: value if index % 2 else odd[index % 6] for index, key in enumerate(ODD_KEYS)}
        | {"text": Text(ODD_KEYS[0] + ODD_KEYS[-1])}
        for value in odd
    ]
    page = open_page(report_of(tmp_path, rows, title=ODD_KEYS[0]), width)
    for button in page.get_by_text("Log scale").all():
        button.click()
    assert page.locator("h1").text_content() == ODD_KEYS[0]
    labels = page.eval_on_selector_all(
        ".key", "keys => JSON.stringify(keys.map(k => k.textContent))"
    )
    assert sorted(json.loads(labels)) == sorted(ODD_KEYS)
    card(page, "text").scroll_into_view_if_needed()
    expect(page.locator("pre")).to_have_text(ODD_KEYS[0] + ODD_KEYS[-1])
    assert page.locator("canvas").count() == page.locator("table").count()
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_several_runs_share_the_axes(tmp_path, open_page):
    for name, values in {"high": [3] * 4, "low": [1, 1]}.items():
        job(tmp_path / name, (), lambda batch: batch, every=1)[0].run(values)
    path = tmp_path / "both.html"
    assert main(["report", str(tmp_path / "high"), str(tmp_path / "low"), "-o", str(path)]) == 0
    panel = card(open_page(path), "loss")
    assert [row[:2] for row in table(panel)] == [["high: loss", "3.000"], ["low: loss", "1.000"]]
    assert height_of(panel, BLUE, 0.8) > 0.9 > 0.1 > height_of(panel, ORANGE, 0.2)
    assert height_of(panel, ORANGE, 0.8) is None
