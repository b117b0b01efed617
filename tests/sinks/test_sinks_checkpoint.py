"""The sinks and the command line beside `Checkpoint`, with real kills."""

import itertools
import os
import random
import signal
import sys
from multiprocessing import get_context

import pytest
from parts import files_in
from sink_parts import file_sinks, job, shown_in

from stoker import Engine, Events
from stoker.cli.main import main
from stoker.extensions import Checkpoint, EarlyStopping


def train(out, kill_at_line=None, plot=False):
    """Kills itself at the nth line that it runs inside the sinks."""
    lines = itertools.count(1)

    def trace(frame, event, argument):
        path = frame.f_code.co_filename
        if f"stoker{os.sep}sinks" not in path and not path.endswith("media_log.py"):
            return None
        if next(lines) == kill_at_line:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace

    trainer, _ = job(out, file_sinks(plot))
    trainer.extend(Checkpoint({}, trigger=(2, "iteration")))
    sys.settrace(trace)
    try:
        trainer.run(range(5), max_epochs=4)
    finally:
        sys.settrace(None)
    return next(lines)


def in_a_process(*args):
    # Forked, which saves importing torch for each kill.
    process = get_context("fork").Process(target=train, args=args)
    process.start()
    process.join(120)
    process.kill()
    process.join()
    return process.exitcode


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken") / "run"
    return out, train(out)


@pytest.mark.parametrize("seed", range(8))
def test_killed_inside_any_sink_a_run_shows_each_row_once(seed, unbroken, tmp_path):
    (expected, lines), rng, out = unbroken, random.Random(seed), tmp_path / "run"
    statuses = []
    while 0 not in statuses:
        assert len(statuses) < 60
        statuses.append(in_a_process(out, rng.randrange(1, lines * (len(statuses) + 1) // 8)))
    assert set(statuses) == {-signal.SIGKILL, 0}
    ours, theirs = shown_in(out), shown_in(expected)
    for sink in ours:
        assert ours[sink] == theirs[sink], sink


def test_a_finished_run_keeps_its_files_and_an_extended_one_goes_on(tmp_path, capsys):
    def run(out, epochs):
        trainer, _ = job(out, file_sinks())
        trainer.extend(Checkpoint({}))
        trainer.run(range(5), max_epochs=epochs)
        return shown_in(out)

    assert run(tmp_path / "a", 2) == run(tmp_path / "a", 2)
    assert run(tmp_path / "a", 3) == run(tmp_path / "b", 3)
    assert not (tmp_path / "a/earlier").exists()


def shown(path, capsys):
    assert main(["show", str(path)]) == 0
    return capsys.readouterr().out


def test_show_follows_a_run_and_its_checkpoints(tmp_path, capsys):
    trainer, _ = job(tmp_path, (), every=5)
    trainer.extend(Checkpoint({}))
    live = []
    trainer.add_event_handler(
        Events.ITERATION_STARTED(once=7), lambda: live.append(shown(tmp_path, capsys))
    )
    trainer.run(range(5), max_epochs=3)
    assert "It has not finished. A restart would go on from iteration 5." in live[0]

    text = shown(tmp_path, capsys)
    assert text.splitlines()[1] == "It has finished."
    listed = [line.split()[:3] for line in text.split("\n\n")[-1].splitlines()[1:]]
    assert [numbers for _, *numbers in listed] == [["3", "15"], ["2", "10"]]
    assert all((tmp_path / name).is_dir() for name, *_ in listed)

    part = next((tmp_path / listed[0][0]).glob("*.pt"))
    part.write_bytes(part.read_bytes()[::-1])
    before = files_in(tmp_path)
    text = shown(tmp_path, capsys)
    assert "damaged: " in text
    assert text.splitlines()[1] == "It has finished. A restart would go on from iteration 10."
    assert files_in(tmp_path) == before


def test_show_needs_no_log_and_tells_an_early_stop(tmp_path, capsys):
    trainer = Engine(lambda batch: 1.0, out=tmp_path)
    trainer.extend(EarlyStopping(minimize="loss", patience=12), Checkpoint({}, keep=None))
    trainer.run([0], max_epochs=50)
    lines = shown(tmp_path, capsys).splitlines()
    assert lines[:2] == [f"{tmp_path}: no log", "It has finished: it stopped early."]
    assert lines[-1] == "and 3 older ones"
