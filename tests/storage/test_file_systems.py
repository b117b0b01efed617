"""Folders as users leave them, and simulated file systems that refuse or delay things."""

import errno
import fcntl
import os
import shutil
import stat
from pathlib import Path

import pytest
import torch
from disk_faults import CHANGE, error, faulty
from jobs import checkpoints_in, contents_of
from parts import idle
from stored_job import broken_and_resumed, results_in, script

from stoker import Engine, Events, load_checkpoint, sinks
from stoker.extensions import Checkpoint, LogReport
from stoker.storage import blocks, retries


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    return script(out)[1](), results_in(out)


def refuse(monkeypatch, owner, name, number, when=lambda *arguments: True):
    """Returns the calls that have been refused."""
    real, refused = getattr(owner, name), []

    def call(*arguments, **options):
        if when(*arguments):
            refused.append(arguments)
            error(number)()
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, call)
    return refused


def train(out, epochs, **options):
    trainer = idle(out=out)
    trainer.extend(Checkpoint({"x": torch.zeros(1)}, **options))
    return trainer.run([0], max_epochs=epochs)


def test_what_only_has_a_checkpoints_name_is_passed_over_and_kept(tmp_path, expected):
    folder = tmp_path / "checkpoints"
    (folder / "1-iteration-500").mkdir(parents=True)
    (folder / "1-iteration-500/model.pt").write_text("mine")
    (folder / "000007-iteration-7").write_text("a file")
    (folder / "000008-iteration-8").symlink_to("nowhere")
    (folder / "000002-iteration-2").write_text("in the way")
    (folder / "000003-iteration-4").symlink_to("nowhere")
    before = contents_of(folder)
    assert (broken_and_resumed(tmp_path), results_in(tmp_path)) == expected
    assert contents_of(folder).items() > before.items()
    assert (folder / "000008-iteration-8").is_symlink()


def test_a_rerun_without_keep_none_prunes_only_its_own(tmp_path):
    train(tmp_path, 3, keep=None)
    train(tmp_path, 7, keep=1)
    assert [name.rpartition("-")[2] for name in checkpoints_in(tmp_path)] == ["1", "2", "3", "7"]


def test_a_finished_run_opens_in_a_read_only_folder_and_cannot_go_on(tmp_path, expected):
    script(tmp_path)[1]()
    with faulty(tmp_path, CHANGE, 0, error(errno.EROFS), lasts=True):
        assert script(tmp_path)[1]() == expected[0]
        trainer = script(tmp_path)[0]
        with pytest.raises(OSError, match="is read-only .* start_from="):
            trainer.run(range(4), max_epochs=2)
    assert results_in(tmp_path) == expected[1]


def test_a_prune_that_fails_is_said_once_and_made_up_for(tmp_path, monkeypatch, capsys):
    trainer = idle(out=tmp_path)
    trainer.extend(Checkpoint({}, keep=1))

    def is_refused(path):
        return trainer.state.epoch < 5 and Path(path).name == "manifest.json"

    refuse(monkeypatch, os, "unlink", errno.EACCES, is_refused)
    counts = []
    trainer.add_event_handler(
        Checkpoint.SAVED, lambda: counts.append(len(checkpoints_in(tmp_path)))
    )
    trainer.run([0], max_epochs=5)
    assert counts == [1, 2, 3, 4, 1]
    assert capsys.readouterr().err.count("Could not delete an old checkpoint") == 1


@pytest.mark.parametrize("background", [False, True])
def test_a_mounted_bucket_without_links_or_a_folders_rename_or_fsync(
    tmp_path, expected, monkeypatch, background
):
    links = refuse(monkeypatch, os, "link", errno.EPERM)
    syncs = refuse(monkeypatch, os, "fsync", errno.EINVAL, lambda f: stat.S_ISDIR(os.fstat(f)[0]))
    for name in ("rename", "replace"):
        refuse(monkeypatch, os, name, errno.ENOSYS, lambda path, target: os.path.isdir(path))
    script(tmp_path, killed_at=4, trigger=(1, "iteration"), keep=2, background=background)[1]()
    next(tmp_path.glob("checkpoints/*-iteration-3/rank-0-*.pt")).write_bytes(b"")
    with pytest.warns(UserWarning, match="iteration-3 is damaged"):
        weights = script(tmp_path, background=background)[1]()
    assert (weights, results_in(tmp_path)) == expected
    assert links and syncs


def test_no_commit_before_every_file_is_seen(tmp_path, monkeypatch):
    """As NFS may hide another machine's file for a while, or for good."""
    write, hidden = blocks.NewFile.write, []

    def write_elsewhere(file, folder, sync):
        write(file, folder, sync)
        if file.name.startswith("rank-0"):
            hidden.append((shutil.move(folder / file.name, tmp_path / file.name), folder))

    def list_and_forget(folder, listdir=os.listdir):
        names = listdir(folder)
        if hidden and Path(folder) == hidden[0][1].parent and is_passing:
            shutil.move(*hidden.pop())
        return names

    monkeypatch.setattr(blocks.NewFile, "write", write_elsewhere)
    monkeypatch.setattr(os, "listdir", list_and_forget)
    is_passing = True
    train(tmp_path / "run", 1)
    assert not hidden and load_checkpoint(tmp_path / "run")["x"] == 0
    is_passing = False
    with pytest.raises(OSError, match="rank 0 cannot see.*rank-0-.*intact"):
        train(tmp_path / "run", 2)
    assert checkpoints_in(tmp_path / "run") == ["000001-iteration-1"]


def test_a_killed_save_leaves_a_name_that_is_not_used_again(tmp_path):
    train(tmp_path, 1)
    (unfinished := tmp_path / "checkpoints/000002-iteration-2").mkdir()
    (unfinished / ".stoker").touch()
    (unfinished / "objects-0.pt").touch()
    train(tmp_path, 2)
    assert checkpoints_in(tmp_path) == ["000001-iteration-1", "000003-iteration-2"]


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_without_locks_a_run_warns_and_a_killed_one_blocks_nothing(
    tmp_path, expected, monkeypatch, number
):
    refuse(monkeypatch, fcntl, "flock", number)
    with pytest.warns(UserWarning, match="has no locks") as caught:
        weights = broken_and_resumed(tmp_path)
    assert (weights, results_in(tmp_path), len(caught)) == (*expected, 2)


def test_a_file_that_a_reader_on_windows_has_open_is_replaced_later(
    tmp_path, expected, monkeypatch
):
    def is_open(path, target):
        recent = [each[1] for each in refused[-5:]]
        return Path(target).name in ("log", "best.pt") and recent != [target] * 5

    monkeypatch.setenv(retries.VARIABLE, "30")
    monkeypatch.setattr(retries, "_FIRST_PAUSE", 1e-4)
    refused = refuse(monkeypatch, os, "replace", errno.EACCES, is_open)
    assert (broken_and_resumed(tmp_path), results_in(tmp_path)) == expected
    assert {Path(target).name for _, target in refused} == {"log", "best.pt"}


def test_a_fault_that_lasts_names_the_file(tmp_path, monkeypatch):
    trainer, run = script(tmp_path)

    @trainer.on(Events.ITERATION_STARTED(once=3))
    def break_down():
        refuse(monkeypatch, os, "replace", errno.EIO, lambda _, to: Path(to).name == "best.pt")

    with pytest.raises(OSError, match=f"Input/output error: '{tmp_path}/best.pt'"):
        run()
    assert checkpoints_in(tmp_path) == ["000001-iteration-2"]
    assert load_checkpoint(tmp_path).keys() == {"model", "optimizer"}


@pytest.mark.parametrize("text", ["soon", "-1", "nan"])
def test_a_patience_that_is_no_number_of_seconds_is_refused(monkeypatch, text):
    monkeypatch.setenv(retries.VARIABLE, text)
    with pytest.raises(ValueError, match=f"STOKER_RETRY_SECONDS is '{text}', not a number"):
        retries.retry(error(errno.EIO), "log")


def test_keys_that_windows_takes_for_devices_get_other_file_names(tmp_path):
    keys = ["aux/loss", "nul", "val/COM1", "con.mean", "auxiliary"]
    trainer = Engine(lambda batch: {key: n for n, key in enumerate(keys)}, out=tmp_path)
    trainer.extend(LogReport(to=sinks.DataFiles()))
    trainer.run([0])
    paths = [path.relative_to(tmp_path) for path in tmp_path.glob("data/**/*.txt")]
    assert len(paths) == len(keys) and Path("data/auxiliary.txt") in paths
    stems = {part.partition(".")[0].upper() for path in paths for part in path.parts}
    assert not stems & {"AUX", "NUL", "COM1", "CON"}
