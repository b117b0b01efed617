"""The report page, in a real browser without a network."""

import json
import math
import warnings

import numpy as np
import pytest
from page_parts import BLUE, ORANGE, card, drag, ends_of, height_of, point_at, table
from playwright.sync_api import expect
from sink_parts import ODD_KEYS, job, page_data, pixels_of
from sweep_parts import report, validated, write_log

from stoker import sinks
from stoker.cli.main import main
from stoker.media import Image, Text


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

    for undo in (panel.get_by_text("Reset zoom").click, panel.locator(".u-over").dblclick):
        drag(panel, 0.2, 0.5)
        assert ends_of(panel) == pytest.approx([21, 51], abs=1)
        panel.get_by_text("Log scale").click()
        assert ends_of(panel) == pytest.approx([21, 51], abs=1)
        undo()
        assert ends_of(panel) == pytest.approx([1, 101], abs=1)


def test_the_log_scale_straightens_an_exponential(tmp_path, open_page):
    page = open_page(report_of(tmp_path, [0, *np.logspace(0, -60, 99), -1]))
    panel = card(page, "loss")
    assert height_of(panel, BLUE, 0.25) == pytest.approx(0.5, abs=0.03)
    expect(panel.locator(".note")).to_be_hidden()
    panel.get_by_text("Log scale").click()
    expect(panel.locator(".note")).to_have_text("Not drawn: 2 points at or below zero.")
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


def test_two_close_spikes_are_in_a_band_that_says_it_is_thinned(tmp_path, open_page):
    values = [0.0] * 100_000
    values[61_236], values[61_259] = 10, 7
    write_log(tmp_path, [{"loss": value} for value in values])
    path = report(tmp_path / "r.html", tmp_path)
    [curve] = page_data(path)["panels"][0]["curves"]
    spikes = [(x, high) for x, high in zip(curve["x"], curve["high"], strict=True) if high]
    assert spikes == [(pytest.approx(61_237, abs=10), 10), (pytest.approx(61_260, abs=10), 7)]
    note = card(open_page(path), "loss").locator(".note")
    expect(note).to_have_text("Thinned: the mean and the range of up to 20 rows a point.")


def test_validation_between_two_rows_is_shown_where_it_ran(tmp_path, open_page):
    validated(tmp_path, to=sinks.HTML()).run(range(47), max_epochs=4)
    for path in (tmp_path / "report.html", report(tmp_path / "r.html", tmp_path)):
        page = open_page(path)
        assert table(card(page, "loss"))[1][2] == "min 1.000 at epoch 3, iteration 141"
        point_at(card(page, "loss"), 0.75)
        assert table(card(page, "loss"))[1] == ["val/loss", "1", "iteration 141"]
        card(page, "val/picture").get_by_role("slider").fill("2")
        expect(card(page, "val/picture").locator(".moment")).to_have_text("epoch 3, iteration 141")


def test_against_epochs_each_row_of_an_epoch_has_its_own_place(tmp_path):
    validated(tmp_path).run(range(47), max_epochs=3)
    [panel] = page_data(report(tmp_path / "r.html", tmp_path, "-x", "epoch"))["panels"]
    training, validation = (curve["x"] for curve in panel["curves"])
    assert training == pytest.approx([iteration / 47 for iteration in [*range(10, 141, 10), 141]])
    assert validation == [1, 2, 3]


@pytest.mark.parametrize("first", [0, 1])
def test_a_log_without_a_record_has_its_rows_spread_over_the_epochs_too(first, tmp_path):
    write_log(tmp_path, [{"loss": 1, "epoch": first + row // 2} for row in range(5)])
    [panel] = page_data(report(tmp_path / "r.html", tmp_path, "-x", "epoch"))["panels"]
    assert panel["curves"][0]["x"] == [0.5, 1, 1.5, 2, 2.5]


@pytest.mark.parametrize(
    "keys",
    [
        ("loss/train", "loss/val"),
        ("train_loss", "val_loss"),
        ("loss", "eval_loss", "loss_test", "train_loss_step", "Train/loss"),
        ("main/loss", "validation/main/loss"),
    ],
)
def test_the_splits_of_a_quantity_share_its_panel(keys, tmp_path):
    write_log(tmp_path, [dict.fromkeys([*keys, "value_loss", "val_acc"], 1)])
    panels = page_data(report(tmp_path / "r.html", tmp_path))["panels"]
    assert {panel["name"]: [curve["key"] for curve in panel["curves"]] for panel in panels} == {
        "loss": list(keys),
        "value_loss": ["value_loss"],
        "acc": ["val_acc"],
    }


def test_the_filter_picks_curves_inside_a_panel(tmp_path, open_page):
    page = open_page(report_of(tmp_path, [{f"layer{n}/norm": n for n in range(14)}] * 2))
    swatches = "all => all.map(swatch => swatch.style.borderTopColor)"
    assert len(set(page.locator(".swatch").evaluate_all(swatches))) == 14
    assert height_of(card(page, "norm"), BLUE, 0.5, tolerance=60) < 0.1
    page.get_by_label("Filter keys").press_sequentially("layer12")
    assert [row[0] for row in table(card(page, "norm"))] == ["layer12/norm"]
    assert height_of(card(page, "norm"), BLUE, 0.5, tolerance=60) is None


def test_a_large_value_keeps_its_decimals(tmp_path, open_page):
    panel = card(open_page(report_of(tmp_path, [1234567.89] * 2)), "loss")
    assert table(panel)[0][1:] == ["1234567.89", "min 1234567.89 at iteration 1"]
    assert ends_of(panel) == [1234567.89] * 2


def test_a_finger_zooms_by_a_drag_and_by_a_pinch(tmp_path, open_page):
    page = open_page(report_of(tmp_path, range(101)), 375, has_touch=True, is_mobile=True)
    panel, session = card(page, "loss"), page.context.new_cdp_session(page)

    def touch(*fingers):
        """Each goes from one share of the chart's width to another."""
        box = panel.locator(".u-over").bounding_box()
        for step, shares in enumerate(np.linspace(*zip(*fingers, strict=True), 6)):
            points = [{"x": box["x"] + at * box["width"], "y": box["y"] + 99} for at in shares]
            event = {"type": "touchMove" if step else "touchStart", "touchPoints": points}
            session.send("Input.dispatchTouchEvent", event)
        session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

    touch((0.2, 0.6))
    assert ends_of(panel) == pytest.approx([20, 60], abs=1)
    panel.get_by_text("Reset zoom").click()  # Chromium may drop a tap straight after a swipe.
    assert ends_of(panel) == pytest.approx([0, 100], abs=1)
    touch((0.4, 0.1), (0.6, 0.9))
    assert ends_of(panel) == pytest.approx([37.5, 62.5], abs=1.5)
    assert page.evaluate("visualViewport.scale") == 1
    panel.locator(".u-over").tap()
    assert float(table(panel)[0][1]) == pytest.approx(50, abs=1)


def test_the_charts_follow_a_change_of_theme(tmp_path, open_page):
    path = report_of(tmp_path, range(5))
    page, dark = open_page(path), open_page(path, color_scheme="dark")
    expected = pixels_of(card(dark, "loss").screenshot())
    assert expected.mean() < 100 < 200 < pixels_of(card(page, "loss").screenshot()).mean()
    page.emulate_media(color_scheme="dark")
    page.evaluate("new Promise(requestAnimationFrame)")
    assert abs(pixels_of(card(page, "loss").screenshot()).astype(int) - expected).max() < 5
