"""The run's folder: what `out=` may be, and which files a resume takes for its own."""

import sys
from pathlib import Path

import fsspec  # noqa: F401
import pytest
from jobs import Killed, kill
from parts import echo, files_in, idle
from torch import nn

from stoker import Events, load_checkpoint, read_log, sinks
from stoker.extensions import Checkpoint, KeepBest, LogReport


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        (Path("s3://bucket/run"), ValueError, "lost a slash.* string: 's3://bucket/run'"),
        ("s3://", ValueError, "names no bucket"),
        ("s4://bucket/run", ValueError, "begins with s4, which fsspec has no back end for"),
        ("gs://bucket/run", ModuleNotFoundError, "pip install gcsfs"),
        ("s3://bucket/run", ModuleNotFoundError, r'pip install "stoker\[s3\]"'),
    ],
)
@pytest.mark.parametrize(
    "use",
    [lambda u: idle(out=u), lambda u: Checkpoint({}, start_from=u), load_checkpoint, read_log],
)
def test_a_url_that_cannot_work_is_refused_at_once(
    given, error, message, use, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for package, protocol in (("s3fs", "s3"), ("gcsfs", "gs")):  # As if they were not installed.
        monkeypatch.setitem(sys.modules, package, None)
        monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, protocol, raising=False)
    with pytest.raises(error, match=message):
        use(given)
    assert list(tmp_path.iterdir()) == []


def test_a_file_url_is_a_local_folder(tmp_path):
    assert idle(out=f"file://{tmp_path}/run").out == tmp_path / "run"


@pytest.mark.parametrize("name", ["runs/2026-01-01T12:30", "lr:0.1/seed", "./s3:/bucket/run"])
def test_a_folder_may_have_a_colon_in_its_name(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = echo(out=name)
    trainer.extend(LogReport())
    trainer.run([1.0])
    assert read_log(name)[0]["loss"] == 1


def script(out, *extensions, killed_at=99):
    trainer = echo(out=out)
    trainer.extend(*extensions, Checkpoint({}, trigger=(1, "iteration")))
    trainer.add_event_handler(Events.ITERATION_STARTED(once=killed_at), kill)
    return trainer


def test_a_claimed_file_from_after_the_checkpoint_is_deleted(tmp_path):
    def best():
        return KeepBest(nn.Linear(1, 1), minimize="loss")

    with pytest.raises(Killed):
        script(tmp_path, best(), killed_at=2).run([1.0] * 3)
    (tmp_path / "best.pt").write_text("as if written after the checkpoint")
    with pytest.raises(Killed):
        script(tmp_path, best(), killed_at=3).run([1.0] * 3)
    assert not (tmp_path / "best.pt").exists() and not (tmp_path / "earlier").exists()


def test_a_file_that_the_run_had_not_claimed_is_never_deleted(tmp_path):
    with pytest.raises(Killed):
        script(tmp_path, LogReport(), killed_at=2).run([1.0] * 3)
    for name in ("log.csv", "notes.txt"):
        (tmp_path / name).write_text("somebody else's")
    trainer = script(tmp_path, LogReport(to=sinks.CSV()))
    trainer.add_event_handler(Events.STARTED, trainer.files.set_aside, "notes.txt")
    trainer.run([1.0] * 3)
    assert files_in(tmp_path / "earlier") == ["1/log.csv", "1/notes.txt"]


def test_a_file_that_is_claimed_in_the_middle_of_a_resumed_run_is_moved_aside(tmp_path):
    script(tmp_path).run([1.0])
    (tmp_path / "best.pt").write_text("somebody else's")
    trainer, best = script(tmp_path), KeepBest(nn.Linear(1, 1), minimize="loss")
    trainer.add_event_handler(Events.EPOCH_STARTED, lambda: trainer.extend(best))
    trainer.run([1.0], max_epochs=2)
    assert (tmp_path / "earlier/1/best.pt").read_text() == "somebody else's"


def test_the_file_of_an_extension_that_is_also_named_stays_the_runs_own(tmp_path):
    for epochs in (1, 2, 3):
        trainer, best = echo(out=tmp_path), KeepBest(nn.Linear(1, 1), minimize="loss")
        trainer.listen(lambda *_, files=trainer.files: files.set_aside("best.pt"))
        trainer.extend(best, Checkpoint({"best": best}))
        trainer.run([1.0], max_epochs=epochs)
    assert (tmp_path / "best.pt").exists() and not (tmp_path / "earlier").exists()
