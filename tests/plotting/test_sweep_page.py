"""The page of several runs, in a real browser."""

import json

import numpy as np
import pytest
from page_parts import BLUE, GREEN, ORANGE, card, height_of, point_at, ranking, run_button, table
from playwright.sync_api import expect
from sink_parts import ODD_KEYS, page_data
from sweep_parts import report, train, write_log

from stoker import Engine
from stoker.extensions import Checkpoint, LogReport

RATES = [0.6, 0.01, 0.1, 0.002]
LEVELS = {
    f"lr{lr}/seed{seed}": (lr, seed, 1 + seed + 3 * place)
    for place, lr in enumerate(RATES)
    for seed in range(3)
}
NAMES = list(LEVELS)  # Best first. Each has a level curve, but the last diverges.


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    runs = tmp_path_factory.mktemp("runs")
    for name, (lr, seed, level) in LEVELS.items():
        losses = [level] * 5 if level < 12 else [12, 12, 1e8, 1e16, 1e32]
        config = {"optim": {"lr": lr}, "seed": seed, "batch": 8, "out": str(runs / name)}
        train(runs / name, [{"val/loss": loss, "score": level} for loss in losses], config)
    return report(runs / "page.html", runs, "--minimize", "val/loss", "--maximize", "score")


def test_it_opens_ranked_with_what_differs_and_readable_despite_a_diverged_run(sweep, open_page):
    page = open_page(sweep)
    assert page.locator("#ranking th").all_text_contents() == [
        *("#", "run", "status", "min val/loss", "at epoch", "iteration", "optim.lr", "seed"),
        *("last val/loss", "max score", "progress"),
    ]
    assert ranking(page, "#", "run", "status", "optim.lr", "seed") == [
        [str(level), name, "finished", str(lr), str(seed)]
        for name, (lr, seed, level) in LEVELS.items()
    ]
    swatches = "all => all.map(swatch => swatch.style.borderTopColor)"
    assert len(set(page.locator("#ranking .swatch").evaluate_all(swatches))) == 12
    panel = card(page, "loss")
    # The axis spans 1 to 12, with a twentieth of that on either side.
    heights = [height_of(panel, colour, 0.9, tolerance=70) for colour in (ORANGE, GREEN)]
    assert heights == pytest.approx([(level - 0.45) / 12.1 for level in (2, 3)], abs=0.015)
    expect(panel.locator(".note")).to_have_text(f"Off the scale: {NAMES[-1]}.")
    panel.get_by_text("Full range").click()
    assert height_of(panel, ORANGE, 0.9, tolerance=70) is None  # Under the best run's line.


def test_pointing_marks_a_run_and_one_click_shows_it_alone(sweep, open_page):
    page = open_page(sweep)
    panel = card(page, "loss")
    run_button(page, NAMES[2]).hover()
    assert table(panel)[0][0] == f"{NAMES[2]}: val/loss"
    assert height_of(panel, GREEN, 0.6, tolerance=70) == pytest.approx(0.21, abs=0.02)
    assert height_of(panel, ORANGE, 0.6, tolerance=70) is None
    point_at(panel, 0.6, height=(5 - 0.45) / 12.1)
    expect(page.locator("#ranking .marked .run")).to_have_text(NAMES[4])

    run_button(page, NAMES[-1]).click()
    assert table(panel) == [[f"{NAMES[-1]}: val/loss", "1.000e+32", "min 12.00 at iteration 1"]]
    expect(panel.locator(".note")).to_be_hidden()
    page.get_by_label(f"Compare {NAMES[0]}").check()
    run_button(page, NAMES[1]).click(modifiers=["ControlOrMeta"])
    expect(page.locator("#count")).to_have_text("3 of 12 runs")
    assert height_of(panel, GREEN, 0.6, tolerance=70) is None
    page.get_by_text("Show all").click()
    assert len(table(panel)) == 12


def test_the_table_sorts_and_filters_and_the_curves_follow(sweep, open_page):
    page = open_page(sweep)
    for expected in (sorted(RATES), sorted(RATES, reverse=True)):
        page.get_by_role("button", name="optim.lr").click()
        assert ranking(page, "optim.lr")[::3] == list(map(str, expected))
    page.get_by_role("button", name="max score").click()
    assert ranking(page, "run") == NAMES[::-1]
    page.get_by_role("button", name="#").click()
    for words, expected in {
        "SEED1": NAMES[1::3],
        "optim.lr<0.1 seed=2": [NAMES[5], NAMES[11]],
        "val/loss<=2": NAMES[:2],
        "failed": [],
    }.items():
        page.get_by_label("Filter runs").fill(words)
        assert ranking(page, "run") == expected
        assert [row[0] for row in table(card(page, "loss"))] == [f"{n}: val/loss" for n in expected]


def test_the_keyboard_reaches_a_run_and_its_details(sweep, open_page):
    page = open_page(sweep)
    page.get_by_label(f"Compare {NAMES[1]}").focus()
    page.keyboard.press("Tab")
    expect(page.locator("#ranking .marked .run")).to_have_text(NAMES[1])
    for key in ("Enter", "Tab", "Enter"):
        page.keyboard.press(key)
    details = page.get_by_role("dialog")
    expect(details).to_contain_text("optim.lr0.6seed1batch8")
    page.keyboard.press("Escape")
    expect(details).to_be_hidden()
    expect(page.locator("#count")).to_have_text("1 of 12 runs")
    page.keyboard.press("Escape")
    expect(page.locator("#count")).to_have_text("12 runs")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_phone_shows_the_best_value_and_takes_a_tap(scheme, sweep, open_page):
    page = open_page(sweep, 360, has_touch=True, is_mobile=True, color_scheme=scheme)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    expect(page.get_by_role("cell", name="1.000").first).to_be_in_viewport(ratio=0.7)
    before = run_button(page, NAMES[0]).bounding_box()
    run_button(page, NAMES[0]).tap()
    assert run_button(page, NAMES[0]).bounding_box() == before
    assert height_of(card(page, "loss"), BLUE, 0.6) == pytest.approx(0.5, abs=0.03)
    assert len(table(card(page, "loss"))) == 1


def test_details_give_the_starts_and_the_parent_and_all_stays_text(tmp_path, open_page):
    def run(name, epochs, config, **options):
        trainer = Engine(float, out=tmp_path / name, config=config)
        trainer.extend(LogReport(), Checkpoint({}, **options))
        trainer.run([1], max_epochs=epochs)

    odd = [key for key in ODD_KEYS if key.isprintable() and key]
    name = "<img src=x onerror=alert(1)>"
    run("first", 1, {"__proto__": 1})
    for epochs in (2, 3):
        run(name, epochs, {key: key for key in odd}, start_from=tmp_path / "first")
    page = open_page(report(tmp_path / "r.html", tmp_path))
    assert ranking(page, "run", *odd)[0] == [name, *odd]
    page.get_by_label(f"Details of {name}").click()
    assert page.locator("h4").all_text_contents() == ["Config", "Parent", "Start 1", "Start 2"]
    parent = json.loads((tmp_path / "first/run.json").read_text())["id"]
    assert {*odd, parent} <= set(page.locator("dd").all_text_contents())
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 1300


def test_of_200_runs_the_first_ten_stand_out_and_each_can_be_reached(tmp_path, open_page):
    for number in range(200):
        write_log(tmp_path / f"run{number}", [{"loss": 300 - number}] * 3)
    page = open_page(report(tmp_path / "r.html", tmp_path))
    panel = card(page, "loss")
    assert [row[0] for row in table(panel)] == [f"run{199 - n}: loss" for n in range(10)]
    assert height_of(panel, BLUE, 0.6, tolerance=70) < 0.1
    page.locator("#ranking").hover()
    page.mouse.wheel(0, 10_000)
    run_button(page, "run0").click()
    assert ranking(page, "#")[-1] == "200"
    assert [row[:2] for row in table(panel)] == [["run0: loss", "300.0"]]


@pytest.mark.parametrize(
    ("key", "curves", "limits"),
    [
        ("loss", [[2, 1], [2, 0.5], [2, 1e32]], [0.5, 2]),
        ("loss", [[2, 1], [1e30, 1e32]], [1, 2]),
        ("loss", [[2, 1], [2, 0.5], *[[2, 300]] * 3], [0.5, 2]),
        ("loss", [[2, 1], [2, 0.5], [2, 5]], None),
        ("reward", [[0, 1], [0, 2], [0, 500]], None),
        ("reward", [[0, 1], [0, 2], [0, -500]], [0, 2]),
        ("reward", [[0, 0.01], [0, 0.01], [-1, 500]], None),
        ("loss", [[2, 1], [2, 0.5], [2, -1e32]], [0.5, 2]),
        ("accuracy", [[0.1, 0.1], [0.1, 0.101], [0.1, 0.99]], None),
        ("lr", [[0.001] * 2, [0.01] * 2, [0.6] * 2], None),
        ("grad_norm", [[1, 2], [1, 3], [1, 1e20]], [1, 3]),
        ("grad_norm", [[1, 2], [1, 1e20]], [1, 2]),
        ("loss", [[0, 0], [0, 0], [1, 2]], None),
    ],
)
def test_only_runs_that_diverge_go_off_the_scale(key, curves, limits, tmp_path):
    for number, values in enumerate(curves):
        write_log(tmp_path / str(number), [{key: value} for value in values])
    assert page_data(report(tmp_path / "r.html", tmp_path))["panels"][0]["limits"] == limits


def test_a_picture_of_the_sweep_is_readable_too(sweep, tmp_path, monkeypatch):
    figures = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda f, *_, **__: figures.append(f))
    report(tmp_path / "sweep.png", sweep.parent, "--keys", "val/loss")
    [axes] = figures[0].axes
    np.testing.assert_allclose(axes.get_ylim(), [0.45, 12.55])
    named = [text.get_text() for text in axes.get_legend().get_texts()]
    assert named == [f"{name}: val/loss" for name in NAMES[:10]]
    colours = [line.get_color() for line in axes.lines]
    assert len(set(colours[:10])) == 10 and not set(colours[:10]) & set(colours[10:])
