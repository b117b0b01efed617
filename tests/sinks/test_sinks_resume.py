"""After a resume, every file sink shows what it would have shown in an unbroken run."""

import io
import os
import shutil

import numpy as np
import pytest
import torch
from parts import column, files_in
from sink_parts import csv_rows, file_sinks, job, shown_in
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from stoker import Events, sinks
from stoker.extensions import Checkpoint
from stoker.media import Vector

DATA, EPOCHS = range(5), 3


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    job(out, file_sinks())[0].run(DATA, max_epochs=EPOCHS)
    return out


def saved_at(epoch, trainer, log):
    file = io.BytesIO()
    trainer.add_event_handler(
        Events.EPOCH_COMPLETED(once=epoch, priority=0),
        lambda: torch.save([trainer.state_dict(), log.state_dict()], file),
    )
    return file


def loaded(file, trainer, log):
    states = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    trainer.load_state_dict(states[0])
    log.load_state_dict(states[1])
    return trainer


def assert_same(out, expected, plot=False):
    ours, theirs = shown_in(out), shown_in(expected)
    for sink in ours.keys() - ({"plot"} if not plot else set()):
        assert ours[sink] == theirs[sink], sink
    assert not (out / "earlier").exists()


def test_an_extended_run_takes_its_last_row_back_from_every_sink(unbroken, tmp_path):
    trainer, log = job(tmp_path, file_sinks())
    trainer.run(DATA, max_epochs=2)
    assert column(log.log, "iteration") == [3, 6, 9, 10]
    trainer.run(DATA, max_epochs=EPOCHS)
    assert_same(tmp_path, unbroken, plot=True)


def test_later_rows_and_their_files_are_dropped(tmp_path):
    job(tmp_path / "short", file_sinks(plot=False))[0].run(DATA, max_iters=6)
    trainer, log = job(tmp_path / "run", file_sinks(plot=False))
    file = saved_at(1, trainer, log)
    trainer.run(DATA, max_iters=15)
    loaded(file, *job(tmp_path / "run", file_sinks(plot=False))).run(DATA, max_iters=6)
    assert_same(tmp_path / "run", tmp_path / "short")


@pytest.mark.parametrize("epoch", [1, 2])
@pytest.mark.parametrize("torn", [1, 30])
def test_files_that_a_kill_has_torn_are_mended(epoch, torn, unbroken, tmp_path):
    trainer, log = job(tmp_path, file_sinks(plot=False))
    file = saved_at(epoch, trainer, log)
    trainer.run(DATA, max_epochs=EPOCHS)
    for name in files_in(tmp_path):
        if name.endswith((".csv", ".media", "loss.txt", ".log", ".stoker.0")):
            os.truncate(tmp_path / name, (tmp_path / name).stat().st_size - torn)
    with open(tmp_path / "data/.index.jsonl", "a") as index:  # It is written before its file.
        index.write('{"row": 5, "epoch": 4, "iteration": 18, "key": "loss"'[:torn])
    loaded(file, *job(tmp_path, file_sinks(plot=False))).run(DATA, max_epochs=EPOCHS)
    assert_same(tmp_path, unbroken)


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda path: shutil.rmtree(path.parent.parent), [3]),
        (lambda path: shutil.rmtree(path.parent), [np.nan, np.nan, 3]),
        (lambda path: os.truncate(path, 0), [np.nan, np.nan, 3]),
        (lambda path: os.truncate(path, 130), [np.nan, np.nan, 3]),
    ],
)
def test_vectors_go_on_in_step_with_the_index_after_their_file_is_lost(damage, expected, tmp_path):
    def step(engine, batch):
        return {"loss": 1, "val/scores": Vector([engine.state.epoch])}

    def run(epochs):
        trainer, _ = job(tmp_path, sinks.DataFiles(), step, every=1)
        trainer.extend(Checkpoint({}))
        trainer.run([0], max_epochs=epochs)

    run(2)
    damage(tmp_path / "data/val/scores.npy")
    run(3)
    np.testing.assert_array_equal(np.load(tmp_path / "data/val/scores.npy")[:, 0], expected)
    assert (tmp_path / "data/.index.jsonl").read_text().count("Vector") == len(expected)
    assert np.loadtxt(tmp_path / "data/loss.txt")[:, 0].tolist() == [1, 2, 3]


@pytest.mark.parametrize("past", ["not there", "deleted"])
def test_a_sink_without_its_files_gets_the_numbers_from_the_log(past, unbroken, tmp_path):
    trainer, log = job(tmp_path, file_sinks(plot=False) if past == "deleted" else ())
    file = saved_at(2, trainer, log)
    trainer.run(DATA, max_epochs=2)
    shutil.rmtree(tmp_path)
    loaded(file, *job(tmp_path, file_sinks(plot=False))).run(DATA, max_epochs=EPOCHS)
    ours, theirs = shown_in(tmp_path), shown_in(unbroken)
    assert ours["csv"] == theirs["csv"]
    assert ours["page"][0] == theirs["page"][0]
    assert ours["board"]["loss"] == theirs["board"]["loss"]
    assert ours["data"]["data/loss.txt"] == theirs["data"]["data/loss.txt"]
    assert ours["message"].count("loss=") == 5


@pytest.mark.parametrize("case", ["a sink is added", "the folder is another run's"])
def test_a_resume_does_not_overwrite_the_files_of_another_run(case, tmp_path):
    job(tmp_path / "run", sinks.CSV(), lambda batch: 99)[0].run([0])
    is_added = case == "a sink is added"
    trainer, log = job(tmp_path / "run", ()) if is_added else job(tmp_path / "own", sinks.CSV())
    file = saved_at(1, trainer, log)
    trainer.run(DATA)
    loaded(file, *job(tmp_path / "run", sinks.CSV())).run(DATA, max_epochs=2)
    [moved] = tmp_path.glob("run/earlier/*/log.csv")
    assert column(csv_rows(moved), "loss") == ["99.0"]
    assert len(csv_rows(tmp_path / "run/log.csv")) == 4


def test_a_key_that_came_only_before_the_resume_is_not_missed(tmp_path, recwarn):
    trainer, log = job(tmp_path, sinks.DataFiles(keys=["loss", "picture"]), every=5)
    file = saved_at(1, trainer, log)
    trainer.run(DATA)
    resumed = job(tmp_path, sinks.DataFiles(keys=["loss", "picture"]), lambda batch: 1, every=5)
    loaded(file, *resumed).run(DATA, max_epochs=2)
    assert recwarn.list == []
    assert (tmp_path / "data/picture.png").exists()


def test_a_tensorboard_that_stays_open_forgets_the_dropped_rows(tmp_path):
    trainer, log = job(tmp_path, sinks.TensorBoard())
    file = saved_at(1, trainer, log)
    trainer.run(DATA, max_epochs=2)
    reader = EventAccumulator(str(tmp_path / "tensorboard"))  # The one that its server uses.

    def steps():
        tags = ("loss", "picture", "spread", "sample")
        return [[event.step for event in reader.Reload().Tensors(tag)] for tag in tags]

    assert steps() == [[3, 6, 9, 10]] * 4
    loaded(file, *job(tmp_path, sinks.TensorBoard())).run(DATA, max_epochs=EPOCHS)
    assert steps() == [[3, 6, 9, 12, 15]] * 4
