"""What the run's folder and its stores say when they refuse, or fail."""

import errno
import itertools
import json
import os

import fsspec
import pytest
from parts import echo, idle

from stoker import Extension, load_checkpoint
from stoker.extensions import Checkpoint
from stoker.storage import manifest, scratch
from stoker.storage.blocks import Block, file_of
from stoker.storage.checkpoints import Checkpoints, stored_as
from stoker.storage.choosing import check_all, newest_whole
from stoker.storage.mirror import Mirror
from stoker.storage.remote import Remote


class Notes(Extension):
    def __call__(self, engine):
        pass


def claim_twice(out):
    files = idle(out=out).files
    for _ in range(2):
        files.claim("notes.txt", Notes())


def saved(out):
    trainer = echo(out=out)
    trainer.extend(Checkpoint({}))
    trainer.run([1.0])
    return next((out / "checkpoints").glob("*-iteration-*"))


def failing(number):
    def fail(*arguments, **options):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda out: idle(out=3), TypeError, "out= is 3, not the path of a folder"),
        (lambda out: idle(out=out / "file"), NotADirectoryError, "is a file. Name a folder"),
        (lambda out: idle().files.root, ValueError, r"no folder. Write Engine\(step, out="),
        (lambda out: idle().files.claim("a", Notes()), ValueError, "Notes writes 'a'.* out="),
        (claim_twice, ValueError, "both write 'notes.txt'. Give one of them another"),
        (lambda out: idle(out=out).files.path("../a"), ValueError, "not a file inside the run's"),
        (lambda out: idle(out=out).files.set_aside("folder"), IsADirectoryError, "Move it, or"),
        (load_checkpoint, FileNotFoundError, "has no checkpoint. Give load_checkpoint the folder"),
    ],
)
def test_a_slip_with_the_folder_is_refused_with_its_fix(use, error, message, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "folder").mkdir()
    with pytest.raises(error, match=message):
        use(tmp_path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda old: b"{", "manifest.json cannot be read"),
        (lambda old: json.dumps(old).encode(), "manifest.json does not match its checksum"),
        (lambda old: manifest.encode(old | {"format": 9}), "has checkpoint format 9.* Upgrade"),
        (lambda old: manifest.encode(old | {"files": {"../a": {}}}), "a file outside its folder"),
    ],
)
def test_a_manifest_that_cannot_be_trusted_is_refused_with_the_reason(edit, message, tmp_path):
    path = saved(tmp_path) / manifest.MANIFEST
    path.write_bytes(edit(manifest.parse(path.read_bytes(), "")))
    with pytest.raises(RuntimeError, match=message):
        load_checkpoint(tmp_path)


def test_a_file_that_reads_back_wrong_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_RETRY_SECONDS", "0")
    monkeypatch.setattr(os, "fsync", lambda descriptor: os.pwrite(descriptor, b"?", 0))
    with pytest.raises(OSError, match="checksum, straight after it was written"):
        file_of("objects", [Block.of(lambda: b"weights")], ".bin").write(tmp_path, sync=True)


def test_a_file_that_is_disowned_is_set_aside_and_leaves_the_saved_state(tmp_path):
    files = idle(out=tmp_path).files
    for name in ("a", "b"):
        files.write_with(name, lambda file: file.write(b"old"))
    files.disown("a")
    assert files.state_dict()["ours"].tolist() == ["b"]
    files.write_with("a", lambda file: file.write(b"new"))
    assert (tmp_path / "earlier/1/a").read_bytes() == b"old"


def test_a_reader_that_a_live_run_outpaces_gives_up_and_names_keep(tmp_path):
    names = (f"{number}-iteration-{number}" for number in itertools.count())
    with pytest.raises(RuntimeError, match="faster than they can be read.* higher keep="):
        newest_whole(Checkpoints(tmp_path), lambda: [stored_as(next(names))], check_all)


def test_a_rank_on_another_disk_is_told_to_share_one(tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_RETRY_SECONDS", "0")
    with pytest.raises(OSError, match="cannot see rank 0's file.* disk that all ranks share"):
        Checkpoints(tmp_path).enter("000001-iteration-1")


def test_a_record_that_cannot_be_written_ends_no_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(os, "replace", failing(errno.EROFS))
    assert echo(out=tmp_path).run([1.0]).iteration == 1
    assert "run.json: Read-only file system." in capsys.readouterr().err


def test_a_write_to_a_bucket_that_is_gone_is_not_taken_for_a_missing_file(monkeypatch):
    monkeypatch.setattr(fsspec.get_filesystem_class("memory"), "pipe_file", failing(errno.ENOENT))
    with pytest.raises(OSError, match="could not write memory://gone/run/log") as caught:
        Remote("memory://gone/run").write("log", b"")
    assert not isinstance(caught.value, FileNotFoundError)


def test_files_that_cannot_be_sent_at_the_exit_stay_and_are_named(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("STOKER_RETRY_SECONDS", "0")
    monkeypatch.setattr(fsspec.get_filesystem_class("memory"), "pipe_file", failing(errno.EIO))
    mirror = Mirror(Remote("memory://down/run"), tmp_path / "run")
    mirror.root.mkdir()
    (mirror.root / "final.pt").touch()
    mirror.may_send = True
    scratch._close(mirror, os.getpid())
    said = capsys.readouterr().err
    assert "Not all files of the run were sent" in said and f"They are in {mirror.root}" in said
    assert (mirror.root / "final.pt").exists()


def test_a_save_that_is_abandoned_writes_no_further_file(tmp_path):
    store = Checkpoints(tmp_path)
    store.begin(name := "000001-iteration-1")
    store.abandoned.set()
    with pytest.raises(InterruptedError, match="abandoned"):
        store.add(name, [file_of("objects", [Block.of(lambda: b"weights")], ".bin")], [])
    assert os.listdir(tmp_path / name) == [".stoker"]
