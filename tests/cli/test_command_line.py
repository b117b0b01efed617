import json
import math
import subprocess
import sys
import xml.etree.ElementTree as ElementTree

import matplotlib
import matplotlib.image
import pytest
from parts import column, files_in
from sink_parts import ODD_KEYS, job, page_data, pixels_of

from stoker import Events, sinks
from stoker.cli.main import main
from stoker.extensions import Checkpoint
from stoker.plotting.goals import Goals

CHAINER = [
    {"main/loss": 0.9, "validation/main/accuracy": 0.5, "lr": 0.1, "epoch": 1, "iteration": 600},
    {"main/loss": 0.3, "validation/main/accuracy": 0.75, "lr": 0.1, "epoch": 2, "iteration": 1200},
    {"main/loss": math.nan, "validation/main/accuracy": 0.1, "epoch": 3, "iteration": 1800}
    | {"elapsed_time": 125.5},
]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(name, rows):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "log").write_text(json.dumps(rows, indent=4))

    write("result", CHAINER)
    return write


def test_show_prints_where_a_run_stands(capsys):
    assert main(["show", "result"]) == 0
    first, *rest = capsys.readouterr().out.splitlines()
    assert first.startswith(
        "result/log: epoch 3, iteration 1800, 3 rows, 2 min 5 s elapsed, written"
    )
    assert rest == [
        "",
        "key                       last    best",
        "main/loss                 nan     min 0.3000 at epoch 2, 1 not finite",
        "validation/main/accuracy  0.1000  max 0.7500 at epoch 2",
        "lr                        0.1000  always 0.1000",
    ]
    main(["show", "result/log", "--keys", "*acc*", "--minimize", "val*", "-x", "iteration"])
    assert capsys.readouterr().out.splitlines()[3:] == [
        "validation/main/accuracy  0.1000  min 0.1000 at iteration 1800"
    ]


@pytest.mark.parametrize(
    ("goal", "keys"),
    [
        (["min"], ["val/loss", "trainLoss", "loss_ema", "cross_entropy", "top5-error", "loss/0"]),
        (["max"], ["val_acc", "acc1", "mAP", "mIoU", "macro F1", "loss/accuracy", "rouge2"]),
        (["min", "max"], ["lr", "entropy", "loss_scale", "glossary", "accel", "mapping"]),
    ],
)
def test_a_name_tells_which_way_is_better_or_both_ends_are_given(goal, keys):
    assert [Goals().of(key) for key in keys] == [goal] * len(keys)


def test_show_tells_text_from_numbers(in_a_folder, capsys):
    in_a_folder("quoted", [{"loss": "0.5"}])
    main(["show", "quoted"])
    assert capsys.readouterr().out.splitlines()[-1] == "loss  '0.5'  text, not a number"


def test_show_obeys_no_key(in_a_folder, capsys):
    in_a_folder("odd", [dict.fromkeys(ODD_KEYS, 10**400)])
    assert main(["show", "odd"]) == 0
    lines = capsys.readouterr().out.split("\n")
    assert len(lines) == len(ODD_KEYS) + 4
    assert all(line.isprintable() for line in lines)
    assert any(line.startswith("[bold] ") for line in lines)


def test_report_draws_runs_on_the_same_axes_under_names_that_differ(in_a_folder, tmp_path):
    in_a_folder("a/seed0", [{"loss": 1, "epoch": 1, "iteration": 5}])
    in_a_folder("b/seed0", [{"loss": i, "epoch": 1, "iteration": i} for i in (2, 4)])
    in_a_folder("c/just begun", [])
    assert main(["report", "a/seed0", "b/seed0/log", "c/just begun", "a/seed0/"]) == 0
    page = page_data(tmp_path / "report.html")
    [panel] = page["panels"]
    assert page["x"] == "iteration"
    assert [(c["label"], c["x"], c["y"]) for c in panel["curves"]] == [
        ("a/seed0: loss", [5], [1]),
        ("b/seed0: loss", [2, 4], [2, 4]),
    ]

    assert main(["report", "a/seed0", "b/seed0", "-o", "new/both.png"]) == 0
    assert matplotlib.image.imread("new/both.png").std() > 0.05
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        assert main(["report", "a/seed0", "b/seed0", "-o", "both.svg", "--title", "$5"]) == 0
    texts = {text.strip() for text in ElementTree.parse("both.svg").getroot().itertext()}
    assert texts >= {"a/seed0: loss", "b/seed0: loss", "$5"}


@pytest.mark.parametrize(("row", "x"), [({"step": 7, "y": 1}, "step"), ({"y": 1}, "row")])
def test_a_log_without_our_counters_is_drawn_too(row, x, in_a_folder, tmp_path):
    in_a_folder("other", [row])
    assert main(["report", "other"]) == 0
    page = page_data(tmp_path / "report.html")
    assert (page["x"], column(page["panels"], "name")) == (x, ["y"])


@pytest.mark.parametrize("sink", [sinks.HTML, sinks.DataFiles])
def test_report_shows_a_run_that_is_training_with_its_pictures(sink, tmp_path):
    trainer, log = job(tmp_path / "run", sink())

    @trainer.on(Events.ITERATION_STARTED(once=8))
    def look():
        log.state_dict()
        before = files_in(trainer.out)
        assert main(["report", "run", "--keys", "loss", "picture"]) == 0
        assert files_in(trainer.out) == before

    trainer.run(range(12))
    page = page_data(tmp_path / "report.html")
    assert page["panels"][0]["curves"][0]["x"] == [3, 6]
    [slides] = page["slides"]
    assert [pixels_of(frame["content"]).max() for frame in slides["frames"]] == [1, 4]


def test_report_leaves_out_the_pictures_of_a_run_inside_the_folder(tmp_path):
    job(tmp_path / "run", sinks.HTML("pages/own.html", keys="sample"))[0].run([0])
    job(tmp_path / "run/finetuned", sinks.HTML())[0].run([0])
    assert main(["report", "run"]) == 0
    assert column(page_data(tmp_path / "report.html")["slides"], "label") == ["sample"]


@pytest.mark.parametrize("command", ["show", "report"])
def test_the_usage_gives_an_order_that_works(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--keys", "lr", "result"])
    assert capsys.readouterr().err.startswith(f"usage: stoker {command} RUN ")
    assert main([command, "result", "--keys", "lr"]) == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("show reslt", "reslt does not exist. Did you mean 'result'"),
        ("show result --keys main/los", "Did you mean 'main/loss'"),
        ("show result --minimize main/los", "Did you mean 'main/loss'"),
        ("report result --maximize main/los", "Did you mean 'main/loss'"),
        ("report result -x iterations", "the rows of result have"),
        ("report result -o result/log", "ends in one of html"),
        ("report result -o result/log/a.html", "-o is 'result/log/a.html', but"),
        ("report result broken", "broken cannot be read as a log: it begins with 'x"),
        ("report empty -o a.png", "no numbers to draw yet"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(arguments, cause, tmp_path, capsys):
    (tmp_path / "broken").write_text("x\ny")
    (tmp_path / "empty").write_text("[]")
    assert main(arguments.split()) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert cause in err
    assert files_in(tmp_path) == ["broken", "empty", "result/log"]


def test_python_m_stoker_works_on_a_terminal_without_unicode(in_a_folder, monkeypatch):
    in_a_folder("run", [{"損": 1}])
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    result = subprocess.run([sys.executable, "-m", "stoker", "show", "run"], capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
    assert rb"\u640d" in result.stdout


READ_AND_DRAW = """
import sys
from stoker import read_log
from stoker.cli.main import main

assert len(read_log("run")) == 2
for command in ("show run", "report run -o page.html", "report run -o figure.png"):
    assert main(command.split()) == 0
assert "torch" not in sys.modules
"""


def test_reading_and_drawing_a_run_imports_no_torch(tmp_path):
    trainer, _ = job("run", [sinks.HTML(), sinks.DataFiles()])
    trainer.extend(Checkpoint({}))
    trainer.run(range(6))
    result = subprocess.run([sys.executable, "-c", READ_AND_DRAW], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "It has finished." in result.stdout
    kinds = {slide["kind"] for slide in page_data(tmp_path / "page.html")["slides"]}
    assert kinds == {"Image", "Vector", "Histogram", "Text"}
    assert matplotlib.image.imread("figure.png").std() > 0


def test_too_many_panels_for_a_picture_are_said(in_a_folder, monkeypatch, capsys):
    monkeypatch.setattr("stoker.plotting.figure.render_figure", lambda *_: b"")
    in_a_folder("wide", [{f"key{n}": 1 for n in range(25)}])
    assert main(["report", "wide", "-o", "a.png"]) == 0
    assert "24 of 25 panels. Pick some with --keys" in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--epochs", "--epoch-length"])
def test_verify_refuses_a_run_that_is_too_short_to_interrupt(flag, capsys):
    with pytest.raises(SystemExit):
        main(["verify", flag, "1", "--", "true"])
    assert f"{flag}: '1' is not a whole number from 2 up" in capsys.readouterr().err


def test_a_page_shows_no_file_from_outside_the_folder_of_its_index(tmp_path):
    job(tmp_path / "run", sinks.DataFiles(keys="sample"))[0].run([0])
    assert main(["report", "run"]) == 0
    assert len(page_data(tmp_path / "report.html")["slides"]) == 1
    (tmp_path / "notes.txt").write_text("private")
    index = tmp_path / "run/data/.index.jsonl"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"copy": "../../notes.txt"}) + "\n")
    assert main(["report", "run"]) == 0
    assert page_data(tmp_path / "report.html")["slides"] == []
