"""Message, CSV, DataFiles and TensorBoard, each read back by a reader of its format."""

import logging
import math
import random
import subprocess
import sys

import numpy as np
import pandas
import pytest
import torch
from parts import column, echo, files_in
from sink_parts import (
    ODD_KEYS,
    board,
    board_contents,
    csv_rows,
    file_sinks,
    job,
    page_data,
    pixels_of,
)
from tensorboard.plugin_util import markdown_to_safe_html

from stoker import Events, report, sinks
from stoker.extensions import LogReport
from stoker.media import Histogram, Image, Text, Vector
from stoker.sinks.tensorboard import _crc32c


def test_a_message_goes_to_a_logger_and_a_file(tmp_path, caplog):
    message = sinks.Message("mine", "logs/train.log", keys=["loss", "s*", "picture*"])
    with caplog.at_level(logging.INFO, "mine"):
        job(tmp_path, message)[0].run(range(4))
    lines = [
        "epoch=1 iteration=3 loss=0.6111 scores=[1, 1] sample='text 1'",
        "epoch=1 iteration=4 loss=0.2500 scores=[4, 4] sample='text 4'",
    ]
    assert caplog.record_tuples == [("mine", logging.INFO, line) for line in lines]
    assert (tmp_path / "logs/train.log").read_text().splitlines() == lines


def test_a_message_is_seen_whether_or_not_logging_is_set_up(monkeypatch, caplog, capsys):
    row = {"loss": 2.0, "epoch": 1, "100%s": 1}
    sinks.Message()(row)
    assert (caplog.messages, capsys.readouterr().err) == (["epoch=1 loss=2.000 100%s=1"], "")
    monkeypatch.setattr(logging.root, "handlers", [])
    sinks.Message()(row)
    assert capsys.readouterr().err == "epoch=1 loss=2.000 100%s=1\n"


def test_a_logger_that_would_show_nothing_is_warned_about(tmp_path):
    with pytest.warns(UserWarning, match="'quiet' shows nothing.*basicConfig"):
        job(tmp_path, sinks.Message(logging.getLogger("quiet")))[0].run([0])


def test_the_table_equals_the_log_and_a_late_key_gets_its_column(tmp_path):
    trainer, log = job(tmp_path, sinks.CSV(), every=1)
    trainer.add_event_handler(Events.ITERATION_STARTED(once=2), report, {"x": -math.inf})
    trainer.run(range(100), max_epochs=2)
    table = pandas.read_csv(tmp_path / "log.csv", float_precision="round_trip")
    assert list(table) == ["epoch", "iteration", "loss", "elapsed_time", "x", "late"]
    pandas.testing.assert_frame_equal(table, pandas.DataFrame(log.log)[list(table)], rtol=0, atol=0)


def test_a_spreadsheet_finds_no_formula(tmp_path):
    notes = {
        "=A1": "=1+1",
        "b": " @x",
        "c": "-x",
        "d": -1.5,
        "e": 'a,"b"\nc',
        "f": [1, {"g": None}],
    }
    job(tmp_path, sinks.CSV(keys=list(notes)), postprocess=lambda r: r.update(notes))[0].run([0])
    assert csv_rows(tmp_path / "log.csv") == [
        {"epoch": "1", "iteration": "1", "'=A1": "'=1+1", "b": "' @x", "c": "'-x", "d": "-1.5"}
        | {"e": 'a,"b"\nc', "f": '[1, {"g": null}]'}
    ]


def test_each_key_has_a_file(tmp_path):
    trainer, log = job(tmp_path, sinks.DataFiles())
    trainer.add_event_handler(Events.ITERATION_STARTED(once=5), report, {"val/x": math.nan})
    trainer.run(range(6), max_epochs=2)

    data, moments = tmp_path / "data", [3, 6, 9, 12]
    assert files_in(data) == sorted(
        [".index.jsonl", "late.txt", "loss.txt", "val/x.txt", "scores.npy", "picture.png"]
        + ["sample.txt", *(f"sample/{at:08}.txt" for at in moments)]
        + [f"picture/{at:08}.png" for at in moments]
    )
    expected = [[row["epoch"], row["iteration"], row["loss"]] for row in log.log]
    assert np.loadtxt(data / "loss.txt").tolist() == expected
    np.testing.assert_array_equal(np.loadtxt(data / "val/x.txt"), [1, 6, math.nan])
    np.testing.assert_array_equal(
        np.load(data / "scores.npy"), [[1, 1, np.nan], [4, 4, np.nan], [7, 7, np.nan], [10] * 3]
    )
    assert pixels_of((data / "picture/00000006.png").read_bytes()).tolist() == [[4] * 5] * 2
    assert pixels_of((data / "picture.png").read_bytes()).tolist() == [[10] * 5] * 2
    assert (data / "sample.txt").read_text() == "text 10"


def test_vectors_stack_up_past_a_longer_count(tmp_path):
    job(tmp_path, sinks.DataFiles(), lambda i: {"v": Vector([i, -i])}, 1)[0].run(range(120))
    assert np.load(tmp_path / "data/v.npy").tolist() == [[i, -i] for i in range(120)]


def test_two_pictures_of_one_iteration_are_both_kept(tmp_path):
    trainer, _ = job(tmp_path, sinks.DataFiles(keys="picture"), every=1)
    trainer.add_event_handler(Events.COMPLETED, report, {"picture": Image([[9]])})
    trainer.run([0])
    pictures = sorted((tmp_path / "data/picture").iterdir())
    assert [pixels_of(path.read_bytes()).max() for path in pictures] == [1, 9]


@pytest.fixture(params=["google-crc32c", "tensorboard's"])
def each_checksum(request, monkeypatch):
    if request.param == "tensorboard's":
        monkeypatch.setitem(sys.modules, "google_crc32c", None)
    _crc32c.cache_clear()
    yield
    _crc32c.cache_clear()


def test_tensorboards_own_reader_finds_every_kind(tmp_path, each_checksum):
    picture = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
    values = torch.linspace(-1, 3, 500).tolist()

    def step(i):
        media = {"picture": Image(picture), "spread": Histogram([*values, math.nan])}
        texts = {"plain": Text("A cat."), "marked": Text("<unk> *a*\n# b")}
        return {"loss": i / 4, "far": 1e300, "flat": Histogram([2, 2]), **media, **texts}

    job(tmp_path, sinks.TensorBoard(), step, every=2)[0].run(range(4))
    reader = board(tmp_path / "tensorboard")
    found = board_contents(reader)
    assert set(found) == {"loss", "far", "picture", "spread", "flat", "plain", "marked"}
    assert found["loss"] == [(2, 0.125), (4, 0.625)]
    assert found["far"] == [(2, math.inf), (4, math.inf)]
    image = reader.Images("picture")[1]
    assert (image.step, image.height, image.width) == (4, 5, 7)
    np.testing.assert_array_equal(pixels_of(image.encoded_image_string), picture)
    _, spread = found["spread"][0]
    assert (spread.min, spread.max, spread.num, spread.sum) == (-1, 3, 500, pytest.approx(500))
    assert spread.bucket == np.histogram(values, [-1, *spread.bucket_limit])[0].tolist()
    assert found["flat"][0][1].bucket == [2]

    assert reader.SummaryMetadata("plain").plugin_data.plugin_name == "text"
    assert found["plain"][0] == (2, b"A cat.")
    assert "&lt;unk&gt; *a*\n# b" in markdown_to_safe_html(found["marked"][0][1])


def test_odd_keys_stay_text_and_inside_the_folder(tmp_path):
    keys = [*ODD_KEYS, "a", "A", "a.txt/b", "a/", "a//", "%2E%2E/x", "a/" * 300]
    out = tmp_path / "deep/run"

    def step(batch):
        pictures = {f"{key}/p": Image([[number]], value_range=(0, 255)) for key, number in numbers}
        return dict(numbers) | pictures

    numbers = [(key, number) for number, key in enumerate(keys)]
    job(out, file_sinks(plot=False), step)[0].run([0])

    assert all(name.startswith("deep/run/") for name in files_in(tmp_path))
    names = files_in(out / "data")
    assert len({name.casefold() for name in names}) == len(names) == 1 + 3 * len(keys)
    tables = [np.loadtxt(path, encoding="utf-8")[2] for path in (out / "data").rglob("*.txt")]
    assert sorted(tables) == list(range(len(keys)))
    assert {"損失.txt", "[bold].txt", "=SUM(A1).txt"} <= set(names)
    [line] = (out / "train.log").read_text(encoding="utf-8").splitlines()
    assert line.isprintable()
    [row] = csv_rows(out / "log.csv")
    assert (row["'=SUM(A1)"], row["損失"], len(row)) == ("2.0", "11.0", len(keys) + 3)
    page = page_data(out / "report.html")
    assert {c["label"] for panel in page["panels"] for c in panel["curves"]} == set(keys)
    assert board_contents(board(out / "tensorboard"))["../x"] == [(1, 3)]


def test_sinks_leave_the_random_streams_alone(tmp_path):
    def streams():
        return random.getstate(), np.random.get_state()[1:3], torch.get_rng_state().tolist()

    before = streams()
    job(tmp_path, file_sinks())[0].run(range(4))
    np.testing.assert_equal(streams(), before)


def test_a_fresh_run_moves_the_sinks_files_aside_and_no_others(tmp_path):
    mine = ["data/train.npy", "data/picture/mine.png", "tensorboard/events.out.tfevents.1.mine"]
    for name in [*mine, "data/loss.txt"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("mine")
    trainer, _ = job(tmp_path, file_sinks())
    trainer.run(range(12))
    first = {
        name: (tmp_path / name).read_bytes()
        for name in files_in(tmp_path)
        if name not in mine and not name.startswith("earlier")
    }
    trainer.run(range(2))

    assert (tmp_path / "earlier/1/data/loss.txt").read_text() == "mine"
    assert [(tmp_path / name).read_text() for name in mine] == ["mine"] * 3
    moved = tmp_path / "earlier/2"
    assert {name: (moved / name).read_bytes() for name in files_in(moved)} == first
    assert len(csv_rows(tmp_path / "log.csv")) == len(np.load(tmp_path / "data/scores.npy")) == 1
    assert not (tmp_path / "data/late.txt").exists()


def test_a_picture_that_cannot_be_shown_costs_no_number(tmp_path):
    trainer, _ = job(
        tmp_path, sinks.DataFiles(), lambda i: {"x": i, "p": Image(np.ones((0, 5)))}, 1
    )
    with pytest.warns(UserWarning, match="'p' cannot be shown.*no pixels") as caught:
        trainer.run([5, 6])
    assert len(caught) == 1
    assert np.loadtxt(tmp_path / "data/x.txt")[:, 2].tolist() == [5, 6]


def test_rows_that_could_not_be_written_come_later(tmp_path):
    trainer, _ = job(tmp_path, sinks.CSV("tables/log.csv"), every=1)
    (tmp_path / "tables").write_text("in the way")
    trainer.add_event_handler(Events.ITERATION_STARTED(once=3), (tmp_path / "tables").unlink)
    with pytest.warns(UserWarning, match="CSV failed"):
        trainer.run(range(4))
    assert column(csv_rows(tmp_path / "tables/log.csv"), "iteration") == list("1234")


def test_fast_rows_are_written_in_batches_and_all_are_there_for_a_checkpoint(tmp_path):
    trainer, log = job(tmp_path, sinks.CSV(), lambda i: i, every=1)
    counts = []

    @trainer.on(Events.ITERATION_COMPLETED(once=[1, 2, 2000, 2001], priority=0))
    def count():
        if trainer.state.iteration == 2001:
            log.state_dict()
        counts.append(len(csv_rows(tmp_path / "log.csv")))

    trainer.run(range(2002))
    assert counts[:2] == [1, 2]
    assert counts[2] < 2000
    assert counts[3] == 2001


@pytest.mark.parametrize(
    ("sink", "problem"),
    [
        (lambda: sinks.CSV(keys="picture"), "CSV was asked for 'picture', but shows no Image"),
        (lambda: sinks.TensorBoard(keys="scores"), "shows no Vector"),
        (lambda: sinks.DataFiles(keys="los"), "Did you mean 'loss'"),
        (lambda: sinks.HTML(maximize="los"), "HTML was asked for 'los'"),
        (lambda: sinks.HTML(x="iter"), r"Did you mean 'iteration'\? The run"),
        (lambda: lambda row: sinks.CSV()(row), "not inside a function"),
    ],
)
def test_a_sink_that_would_show_nothing_says_why(sink, problem, tmp_path):
    with pytest.warns(UserWarning, match=problem):
        job(tmp_path, sink())[0].run([0])


@pytest.mark.parametrize(
    ("make", "fix"),
    [
        (lambda: sinks.CSV(["loss"]), r"CSV\(keys="),
        (lambda: sinks.DataFiles("../data"), "inside the run's folder"),
        (lambda: sinks.TensorBoard("/tmp/elsewhere"), "inside the run's folder"),
        (lambda: sinks.Message("train.log"), "filename="),
        (lambda: sinks.Message(["loss"]), "keys="),
        (lambda: sinks.HTML("loss"), r"\.html"),
        (lambda: sinks.HTML(maximize=True), "maximize= is True, but takes names or patterns"),
        (lambda: [sinks.CSV(), sinks.CSV(keys="loss")], "both write 'log.csv'"),
        (lambda: sinks.Message(filename="log"), "Message and another LogReport"),
        (lambda: sinks.CSV, r"CSV\(\)"),
    ],
)
def test_bad_arguments_fail_before_the_run(make, fix, tmp_path):
    with pytest.raises((TypeError, ValueError), match=fix):
        echo(out=tmp_path).extend(LogReport(to=make()))


WITHOUT_TENSORBOARD = """
import sys, stoker
print([name for name in ("tensorboard", "matplotlib", "PIL", "yaml") if name in sys.modules])
sys.modules["tensorboard"] = None
stoker.sinks.TensorBoard()
"""


def test_tensorboard_is_optional():
    command = [sys.executable, "-c", WITHOUT_TENSORBOARD]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout == "[]\n"
    assert result.stderr.endswith("pip install tensorboard\n")
