"""Runs at a URL, on a real S3 server."""

import itertools
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import types
from collections import Counter
from pathlib import Path

import fsspec
import pytest
import torch
from disk_faults import forking, in_child
from parts import ROOT, column, echo, idle, timeless
from stored_job import results_in, script

from stoker import Engine, Events, load_checkpoint, read_log, sinks
from stoker.cli.main import main
from stoker.extensions import Checkpoint, LogReport
from stoker.media import Text
from stoker.storage import retries, scratch
from stoker.storage.budget import TimeBudget


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken") / "run"
    return script(out, all_sinks=True)[1](), results_in(out, all_sinks=True)


@pytest.fixture
def download(bucket, tmp_path):
    def download(url):
        folder = Path(tempfile.mkdtemp(dir=tmp_path), "run")
        bucket.get(url, str(folder), recursive=True)
        return folder

    return download


@pytest.fixture(autouse=True)
def new_machine(monkeypatch, tmp_path):
    """Call it to go on as on another machine, with nothing but the bucket."""

    def move():
        monkeypatch.setattr(scratch, "_mirrors", {})

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(threading, "_register_atexit", lambda *arguments: None)
    move()
    return move


@pytest.fixture
def always_busy(monkeypatch):
    """There is no time to rewrite a grown file, or to send it whole."""
    monkeypatch.setattr(TimeBudget, "spent", True)


def names_at(bucket, url):
    return sorted(name.partition("/run/")[2] for name in bucket.find(url))


def bytes_sent(proxy):
    return sum(size for _, _, size in proxy.requests)


def assert_no_file_is_spare(bucket, url):
    names = names_at(bucket, url)
    manifests = [json.loads(bucket.cat(f"{url}/{n}")) for n in names if n.endswith("manifest.json")]
    needed = {f"checkpoints/shared/{file}" for each in manifests for file in each["files"]}
    assert {name for name in names if "/shared/" in name} == needed
    assert sum(name.endswith(".stoker") for name in names) == len(manifests)


@pytest.mark.parametrize("background", [False, True])
def test_a_run_goes_on_elsewhere_with_nothing_but_the_bucket(
    url, expected, download, new_machine, bucket, capsys, background
):
    script(url, killed_at=3, all_sinks=True, background=background)[1]()
    new_machine()
    trainer, run = script(url, all_sinks=True, background=background)
    assert (run(), results_in(trainer.out, True)) == expected
    assert results_in(download(url), True) == expected[1]
    assert f"Continuing from {url}/checkpoints/000001-iteration-2" in capsys.readouterr().err
    assert_no_file_is_spare(bucket, url)


def test_a_download_of_one_checkpoint_names_the_folder_that_it_lacks(url, bucket, tmp_path):
    script(url, killed_at=3)[1]()
    bucket.get(f"{url}/checkpoints/000001-iteration-2", str(tmp_path / "one"), recursive=True)
    with pytest.raises(RuntimeError, match=r"is missing. In a bucket its files are in \.\./shared"):
        load_checkpoint(tmp_path / "one")


def test_killed_at_any_request_the_rerun_is_exact(url, proxy, download, new_machine, tmp_path):
    """A kill at a request that changes nothing leaves what a kill at the next one does."""
    expected = script(tmp_path / "unbroken")[1](), results_in(tmp_path / "unbroken")

    def doomed():
        script(here, killed_at=3)[1]()
        new_machine()
        script(here)[1]()

    def fault(method, path):
        if method != "GET" and method != "HEAD" and next(count) >= at:
            os.kill(process.pid, signal.SIGKILL)
            return "drop"
        return None

    for at in itertools.count():
        here, count, proxy.fault = f"{url}/{at}/run", itertools.count(), fault
        process = forking.Process(target=doomed)
        process.start()
        process.join()
        proxy.fault = lambda method, path: None
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL
        assert (script(here)[1](), results_in(download(here))) == expected, at
    assert at > 25


@pytest.mark.parametrize("kind", ["error", "drop", "lose", "tear"])
def test_each_request_may_fail_once(url, proxy, download, new_machine, tmp_path, kind, monkeypatch):
    """The job draws from `random`, which a client's pauses must not."""
    expected = script(tmp_path / "unbroken")[1](), results_in(tmp_path / "unbroken")
    monkeypatch.setattr(fsspec.get_filesystem_class("s3"), "retries", 1)  # Only Stoker's are left.
    counts = Counter()

    def fault(*request):
        counts[request] += 1
        return kind if counts[request] % 5 == 1 else None

    monkeypatch.setenv(retries.VARIABLE, "20")
    proxy.fault = fault
    script(url, killed_at=3)[1]()
    new_machine()
    counts.clear()
    assert (script(url)[1](), results_in(download(url))) == expected


def test_an_outage_that_lasts_reports_no_save_and_leaves_the_last_whole(
    url, proxy, new_machine, expected, monkeypatch, bucket
):
    monkeypatch.setattr(fsspec.get_filesystem_class("s3"), "retries", 1)
    trainer, run = script(url, all_sinks=True)
    saved = []

    @trainer.on(Checkpoint.SAVED)
    def break_down(path):
        saved.append(path.name)
        proxy.fault = lambda method, path: "error" if "manifest" in path else None

    with pytest.raises(OSError, match=f"could not save {url}/.*iteration-4.*manifest.json.*intact"):
        run()
    proxy.fault = lambda method, path: None
    assert saved == ["000001-iteration-2"]
    new_machine()
    assert script(url, all_sinks=True)[1]() == expected[0]
    assert_no_file_is_spare(bucket, url)


@pytest.mark.parametrize("problem", ["bucket", "keys", "writing", "address"])
def test_a_store_that_cannot_be_used_is_an_error_before_the_first_step(
    url, proxy, monkeypatch, problem
):
    monkeypatch.setattr(fsspec.get_filesystem_class("s3"), "retries", 1)
    error, message = PermissionError, "could not (list|write) s3://.*AWS_ACCESS_KEY_ID"
    if problem == "bucket":
        url, error, message = "s3://no-such/run", FileNotFoundError, "bucket of s3://no-such/run"
    elif problem == "keys":
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    elif problem == "writing":
        proxy.fault = lambda method, path: "refuse" if method == "PUT" else None
    else:
        monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
        error, message = OSError, "could not list s3://.*the store's address"
    trainer, run = script(url)
    with pytest.raises(error, match=message):
        run()
    assert trainer.state.iteration == 0


@pytest.mark.parametrize("background", [False, True])
def test_of_two_runs_the_earlier_stops_and_changes_nothing(
    url, new_machine, expected, download, bucket, background
):
    trainer, run = script(url, all_sinks=True, background=background)
    left = {}

    @trainer.on(Events.ITERATION_STARTED(once=4))
    def start_another():
        trainer.loop.hook.wait(trainer)
        assert in_child(lambda: script(url, all_sinks=True)[1]()) == 0
        left.update(bucket.cat(bucket.find(url)))

    with pytest.raises(RuntimeError, match=f"another run is using {url}: it started later"):
        run()
    assert bucket.cat(list(left)) == left
    assert results_in(download(url), True) == expected[1]
    assert script(url, all_sinks=True)[1]() == expected[0]  # In this process, with its stale files.


def test_of_two_runs_that_start_at_once_one_is_refused(url, proxy, bucket):
    both = threading.Barrier(2, timeout=60)

    def hold_back(method, path):
        if method == "PUT" and ".starts" in path:
            both.wait()

    def start():
        try:
            script(url)[1]()
        except RuntimeError as error:
            sys.exit(7 if "another run is using" in str(error) else 1)

    proxy.fault = hold_back
    processes = [forking.Process(target=start) for _ in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert sorted(process.exitcode for process in processes) == [0, 7]
    assert_no_file_is_spare(bucket, url)


def test_a_refused_config_a_finished_run_and_an_evaluator_claim_nothing(url, proxy, new_machine):
    def train(lr):
        new_machine()
        trainer = echo(out=url, config={"lr": lr, "out": url})
        trainer.extend(LogReport(), Checkpoint({}))
        trainer.run([1.0])
        return trainer

    train(0.1)
    proxy.requests.clear()
    with pytest.raises(ValueError, match=f"not that of the run in {url}"):
        train(0.2)
    assert read_log(train(0.1).out)[0]["loss"] == 1
    new_machine()
    echo(out=url).run([2.0])
    assert {method for method, _, _ in proxy.requests} <= {"GET", "HEAD"}


def test_frozen_weights_are_sent_once_also_after_a_resume(url, proxy, new_machine):
    def train(epochs):
        new_machine()
        torch.manual_seed(0)
        frozen, head = torch.randn(2**21), torch.zeros(4000)
        trainer = idle(out=url)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, head.add_, 1)
        trainer.extend(Checkpoint({"frozen": frozen, "head": head}))
        trainer.run([0], max_epochs=epochs)
        return frozen

    train(3)
    assert 2**23 < bytes_sent(proxy) < 1.03 * 2**23
    proxy.requests.clear()
    frozen = train(4)
    assert bytes_sent(proxy) < 0.02 * 2**23
    assert load_checkpoint(url)["frozen"].equal(frozen) and load_checkpoint(url)["head"][0] == 4


@pytest.mark.parametrize("when", ["between starts", "between saves"])
def test_a_shared_file_that_is_deleted_is_sent_again(url, bucket, new_machine, expected, when):
    def delete():
        bucket.rm(bucket.glob(f"{url}/checkpoints/shared/objects-*.bin"))

    trainer, run = script(url, killed_at=3 if when == "between starts" else None)
    if when == "between saves":
        trainer.add_event_handler(Events.ITERATION_STARTED(once=3), delete)
    run()
    if when == "between starts":
        delete()
        new_machine()
        with pytest.warns(UserWarning, match="repaired from the script's own tensors"):
            script(url)[1]()
    assert load_checkpoint(url)["model"]["0.weight"].numpy().tobytes() == expected[0]["0.weight"]


def growing(out, killed_at=10**6):
    trainer = Engine(lambda batch: {"loss": batch, "text": Text(f"{batch:5}" * 200)}, out=out)
    trainer.extend(
        LogReport(trigger=(1, "iteration"), to=sinks.HTML(keys="text")),
        Checkpoint({}, trigger=(100, "iteration")),
    )
    trainer.add_event_handler(Events.ITERATION_STARTED(once=killed_at), die_at_once)
    trainer.run(range(1500))
    return trainer


def die_at_once():
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_file_that_grows_is_sent_in_patches_and_whole_at_the_end(
    url, proxy, bucket, always_busy, download, tmp_path
):
    media = ".report.html.media"
    expected = (growing(tmp_path / "unbroken").out / media).read_bytes()
    assert in_child(lambda: growing(url, killed_at=1450)) == -signal.SIGKILL
    sent = sum(size for _, path, size in proxy.requests if media in path or ".patches" in path)
    assert bucket.size(f"{url}/{media}") < len(expected) / 4 and sent < 2 * len(expected)
    assert column(read_log(url), "loss") == list(range(1400))
    assert (growing(download(url)).out / media).read_bytes() == expected
    growing(url)
    assert bucket.cat(f"{url}/{media}") == expected
    assert column(json.loads(bucket.cat(f"{url}/log")), "loss") == list(range(1500))
    assert not bucket.exists(f"{url}/.patches")


def test_the_mirror_deletes_only_what_the_run_wrote(url, bucket):
    bucket.pipe({f"{url}/log": b"[]", f"{url}/notes.txt": b"mine", f"{url}/below/.starts/1": b""})
    trainer = echo(out=url)
    trainer.extend(LogReport(), Checkpoint({}))

    @trainer.on(Events.EPOCH_STARTED)
    def rotate(engine):
        bucket.pipe(f"{url}/later[{engine.state.epoch}].txt", b"mine too")
        (trainer.out / f"sample[{engine.state.epoch}].txt").touch()
        (trainer.out / f"sample[{engine.state.epoch - 1}].txt").unlink(missing_ok=True)

    trainer.run([1.0], max_epochs=2)
    assert [name for name in names_at(bucket, url) if not name.startswith("checkpoints")] == [
        *(".starts/000001", "below/.starts/1", "earlier/1/log", "later[1].txt", "later[2].txt"),
        *("log", "notes.txt", "run.json", "sample[2].txt"),
    ]


def test_a_working_folder_that_is_cleared_deletes_nothing_in_the_bucket(url, bucket):
    trainer, run = script(url)

    @trainer.on(Checkpoint.SAVED)
    def clear():
        for path in trainer.out.parent.rglob("*"):
            if path.is_file():
                path.unlink()

    with pytest.raises(OSError, match="has been deleted. Set TMPDIR"):
        run()
    assert {"best.pt", "notes/first.txt"} <= set(names_at(bucket, url))


def test_a_paused_run_goes_on_and_a_fresh_one_sets_the_last_aside(url, bucket, new_machine):
    for loss in (1.0, 2.0, 3.0):
        new_machine()
        trainer = echo(out=url)
        trainer.extend(LogReport())
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=1), trainer.interrupt)
        trainer.run([loss] * 2)
        trainer.run([loss] * 2)
    places = (f"{url}/earlier/1", f"{url}/earlier/2/log", url)
    assert [read_log(place)[0]["loss"] for place in places] == [1, 2, 3]


def test_what_a_script_writes_after_its_run_is_sent_when_it_exits(url, bucket, tmp_path):
    code = (
        "import sys; from stored_job import script; trainer, run = script(sys.argv[1]); run(); "
        "(trainer.out / 'model.onnx').write_text('exported')"
    )
    home = tmp_path / "home"
    home.mkdir()
    paths = {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), *sys.path])}
    empty = dict.fromkeys(["HOME", "TMPDIR"], str(home))

    def killed():
        tempfile.tempdir = str(home)
        trainer, run = script(url)
        trainer.add_event_handler(Events.ITERATION_STARTED(once=4), die_at_once)
        run()

    assert in_child(killed) == -signal.SIGKILL and list(home.glob("stoker-*"))
    subprocess.run(
        [sys.executable, "-c", code, url], env=os.environ | paths | empty, cwd=home, check=True
    )
    assert bucket.cat(f"{url}/model.onnx") == b"exported"
    assert list(home.glob("stoker-*")) == []


def test_in_the_background_the_upload_runs_beside_training(url, proxy):
    has_trained_on = threading.Event()
    proxy.fault = lambda method, path: (
        None if "shared" not in path or has_trained_on.wait(60) else "refuse"
    )
    trainer, run = script(url, background=True)
    trainer.add_event_handler(Events.ITERATION_STARTED(once=4), has_trained_on.set)
    run()
    assert load_checkpoint(url)["optimizer"]["state"]


def test_the_readers_and_a_branch_take_a_url(url, expected, tmp_path, capsys, bucket):
    trainer, run = script(url, all_sinks=True, keep=None)
    run()
    first = f"{url}/checkpoints/000001-iteration-2"
    for place in (url, f"{url}/", f"{url}/checkpoints", trainer.out):
        assert load_checkpoint(place)["model"]["2.bias"].numpy().tobytes() == expected[0]["2.bias"]
    assert load_checkpoint(first)["model"]["2.bias"].numpy().tobytes() != expected[0]["2.bias"]
    assert timeless(read_log(url)) == expected[1]["log"]
    assert timeless(read_log(f"{url}/pairs.jsonl")) == expected[1]["pairs"]
    for out in (tmp_path / "branch", f"{url}-branch"):
        branch, run = script(out, start_from=first, all_sinks=True)
        assert run() == expected[0]
        assert branch.run_record.parent["id"] == trainer.run_record.id
    capsys.readouterr()
    assert main(["show", url]) == 0
    shown = capsys.readouterr().out
    assert (
        shown.startswith(f"{url}/log: ") and "It has finished" in shown and "damaged" not in shown
    )
    assert main(["report", url, f"{url}-branch", "-o", f"{url}/both.html"]) == 0
    page = bucket.cat(f"{url}/both.html").decode()
    assert "run-branch" in page and "data:image/png" in page
    assert main(["show", f"{url}/nowhere"]) == 1
    assert f"{url}/nowhere does not exist" in capsys.readouterr().err
    with pytest.raises(FileNotFoundError, match=f"{url}/nowhere does not exist"):
        load_checkpoint(f"{url}/nowhere")
    with pytest.raises(NotADirectoryError, match=f"{url}/best.pt is a file"):
        load_checkpoint(f"{url}/best.pt")


def test_a_local_run_that_is_uploaded_goes_on_there(url, bucket, tmp_path, expected, download):
    script(tmp_path / "run", killed_at=3, all_sinks=True)[1]()
    bucket.put(str(tmp_path / "run"), url, recursive=True)
    assert (script(url, all_sinks=True)[1](), results_in(download(url), True)) == expected
    assert not bucket.exists(f"{url}/checkpoints/000001-iteration-2")


def test_a_back_end_with_folders_works_too(expected, new_machine, tmp_path):
    url = f"memory://{tmp_path.name}/run"
    script(url, killed_at=3, all_sinks=True)[1]()
    new_machine()
    trainer, run = script(url, all_sinks=True)
    assert (run(), results_in(trainer.out, True)) == expected
    assert timeless(read_log(url)) == expected[1]["log"]


def test_the_retries_of_gcsfs_get_a_generator_of_their_own(monkeypatch, tmp_path):
    """In place of its module, which pauses for `random.random()` seconds and more."""
    module = types.SimpleNamespace(random=random)
    monkeypatch.setitem(sys.modules, "gcsfs.retry", module)
    echo(out=f"memory://{tmp_path.name}/run").run([1.0])
    before = random.getstate()
    assert 0 <= module.random.random() < 1 and random.getstate() == before
