import math
import xml.etree.ElementTree as ElementTree

import matplotlib
import matplotlib.figure
import matplotlib.image
import pytest
from parts import echo, files_in, sgd

from stoker import Engine, sinks
from stoker.extensions import Evaluate, LogReport, ObserveLR
from stoker.media import Vector


@pytest.fixture
def figures(monkeypatch):
    """Each figure that is saved. It is still really drawn."""
    saved, savefig = [], matplotlib.figure.Figure.savefig

    def spy(figure, *args, **kwargs):
        saved.append(figure)
        savefig(figure, *args, **kwargs)

    monkeypatch.setattr(matplotlib.figure.Figure, "savefig", spy)
    return saved


def curves(figure):
    return {
        (axes.get_xlabel(), axes.get_ylabel()): {
            label.get_text(): line.get_xydata().tolist()
            for label, line in zip(axes.get_legend().get_texts(), axes.lines, strict=True)
        }
        for axes in figure.axes
    }


def test_training_and_validation_share_a_panel(tmp_path, figures):
    trainer = Engine(lambda e, batch: {"loss": e.state.epoch, "v": Vector([1])}, out=tmp_path)
    trainer.extend(
        Evaluate(None, lambda batch: {"loss": 7, "accuracy": 0.5}, [0], trigger=(2, "epoch")),
        ObserveLR(sgd(groups=2)),
        LogReport(to=sinks.Plot(), postprocess=lambda row: row.update(note="text")),
    )
    trainer.run(range(5), max_epochs=2)

    assert curves(figures[-1]) == {
        ("epoch", "loss"): {"loss": [[1, 1], [2, 2]], "val/loss": [[2, 7]]},
        ("epoch", "lr"): {"lr/0": [[1, 1], [2, 1]], "lr/1": [[1, 1], [2, 1]]},
        ("epoch", "accuracy"): {"val/accuracy": [[2, 0.5]]},
    }
    assert matplotlib.image.imread(tmp_path / "plot.png").std() > 0.05


@pytest.mark.parametrize(
    ("trigger", "x", "axis", "points"),
    [
        ((2, "iteration"), None, "iteration", [2, 4, 6, 8]),
        ((4, "iteration"), None, "epoch", [1, 2]),
        ((1, "epoch"), "iteration", "iteration", [4, 8]),
    ],
)
def test_the_x_axis_follows_the_rows(trigger, x, axis, points, tmp_path, figures):
    trainer = echo(out=tmp_path)
    trainer.extend(LogReport(trigger=trigger, to=sinks.Plot(x=x)))
    trainer.run([1] * 4, max_epochs=2)
    assert curves(figures[-1]) == {(axis, "loss"): {"loss": [[at, 1] for at in points]}}


def test_keys_and_labels_stay_text(tmp_path):
    keys = ["$x^$", "_private", "<b>&", "[bold]"]
    trainer = Engine(lambda batch: dict.fromkeys([*keys, "other"], batch), out=tmp_path)
    plot = sinks.Plot("p.svg", keys=keys, title="$5 & $6", xlabel=r"$\bad$", ylabel="y")
    trainer.extend(LogReport(trigger=(1, "iteration"), to=plot))
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        trainer.run([1, math.nan, math.inf, 2])

    texts = {text.strip() for text in ElementTree.parse(tmp_path / "p.svg").getroot().itertext()}
    assert texts >= {*keys, "$5 & $6", r"$\bad$", "y"}
    assert "other" not in texts


def test_drawing_is_rationed_but_the_last_one_has_every_row(tmp_path, figures):
    trainer = echo(out=tmp_path)
    trainer.extend(LogReport(trigger=(1, "iteration"), to=sinks.Plot()))
    trainer.run(range(500))
    assert len(figures) < 10
    assert len(curves(figures[-1])["iteration", "loss"]["loss"]) == 500


def test_a_long_curve_is_thinned_and_keeps_its_spikes_and_gaps(tmp_path, figures):
    values = [math.sin(i) for i in range(10_000)]
    values[1234], values[7777] = 50, -50
    values[4000:4100] = [math.nan] * 50 + [9] + [math.nan] * 49
    trainer = echo(out=tmp_path)
    trainer.extend(LogReport(trigger=(1, "iteration"), to=sinks.Plot("plots/long.png")))
    trainer.run(values)

    [line] = figures[-1].axes[0].lines
    points = line.get_xydata().tolist()
    assert len(points) <= 1000
    assert all(point in points for point in ([1235, 50], [7778, -50], [10_000, values[-1]]))
    assert line.get_xydata()[line.get_markevery()].tolist() == [[4051, 9]]
    assert (tmp_path / "plots/long.png").exists()


def test_letters_that_no_font_has_are_spelled_out(tmp_path, figures):
    keys = ["потеря", "\U00016fe1", "a\nb", "x" * 300]
    trainer = Engine(lambda batch: dict.fromkeys(keys, batch), out=tmp_path)
    trainer.extend(LogReport(to=sinks.Plot()))
    trainer.run([1e308])
    russian, rare, broken, long = (axes.get_ylabel() for axes in figures[-1].axes)
    assert (russian, broken, len(long)) == ("потеря", r"a\nb", 49)
    assert rare in (r"\U00016fe1", keys[1])  # The latter where a font for Nushu is installed.


def test_an_extended_run_shows_no_row_twice_and_a_fresh_one_keeps_the_old_plot(tmp_path, figures):
    trainer = echo(out=tmp_path)
    trainer.extend(LogReport(trigger=(2, "iteration"), log_name=None, to=sinks.Plot(x="iteration")))
    trainer.run([1] * 3)
    trainer.run([1] * 3, max_epochs=2)
    assert curves(figures[-1])["iteration", "loss"]["loss"] == [[2, 1], [4, 1], [6, 1]]
    old = (tmp_path / "plot.png").read_bytes()
    trainer.run([5])
    assert files_in(tmp_path) == ["earlier/1/plot.png", "plot.png"]
    assert (tmp_path / "earlier/1/plot.png").read_bytes() == old


@pytest.mark.parametrize(
    ("plot", "problem"),
    [({"keys": "los"}, "'los'.*Did you mean 'loss'"), ({"x": "step"}, "'step'.*'iteration'")],
)
def test_a_key_that_no_row_has_costs_a_warning(plot, problem, tmp_path):
    trainer = echo(out=tmp_path)
    trainer.extend(LogReport(to=sinks.Plot(**plot)))
    with pytest.warns(UserWarning, match=problem):
        assert trainer.run([1], max_epochs=2).epoch == 2


def test_too_many_panels_are_cut_with_a_warning(tmp_path, figures):
    trainer = Engine(lambda batch: {f"k{i}": i for i in range(500)}, out=tmp_path)
    trainer.extend(LogReport(to=sinks.Plot()))
    with pytest.warns(UserWarning, match="24 of 500 panels"):
        trainer.run([0])
    assert len(figures[-1].axes) == 24


@pytest.mark.parametrize(
    ("make", "fix"),
    [
        (lambda: sinks.Plot(["loss"]), r"keys=\["),
        (lambda: sinks.Plot("plot"), "png"),
        (lambda: sinks.Plot(x=0), "string"),
        (lambda: sinks.Plot(), "Plot writes 'plot.png'.*out="),
    ],
)
def test_bad_arguments_fail_on_attaching(make, fix):
    with pytest.raises((TypeError, ValueError), match=fix):
        echo().extend(LogReport(log_name=None, to=make()))


def test_too_many_panels_cost_one_warning_at_the_users_line(tmp_path, monkeypatch):
    monkeypatch.setattr("stoker.sinks.plot.render_figure", lambda *_: b"")
    trainer = Engine(lambda batch: {f"key{n}": batch for n in range(25)}, out=tmp_path)
    trainer.extend(LogReport(to=sinks.Plot()))
    with pytest.warns(UserWarning, match="only 24 of 25 panels.*keys=") as caught:
        trainer.run([1], max_epochs=2)
    assert [warning.filename for warning in caught] == [__file__]
