"""Real processes, ended by real signals."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
import time

import psutil
import pytest
import torch
from jobs import Job, Samples, checkpoints_in, contents_of
from parts import ROOT, idle
from torch.utils.data import DataLoader

from stoker import Engine, Events, load_checkpoint
from stoker.extensions import Checkpoint, Evaluate

SCRIPT = """
import os, sys, time, torch, stoker
from jobs import Job, Samples
from torch.utils.data import DataLoader
from stoker import Events
from stoker.extensions import Evaluate

def pause():
    print("paused", flush=True)
    sys.stdin.readline()

def data(kind=DataLoader, **options):
    return lambda: kind(Samples(40, augment=True), batch_size=3, shuffle=True, **options)

if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.multiprocessing.set_start_method("fork", force=True)
    out = sys.argv[1]
"""


def data(kind=DataLoader, **options):
    return lambda: kind(Samples(40, augment=True), batch_size=3, shuffle=True, **options)


@pytest.fixture
def start(tmp_path):
    """Starts a script in a process group of its own, and waits until it has called `pause`."""
    started = []

    def start(body):
        path = tmp_path / "script.py"
        path.write_text(SCRIPT + textwrap.indent(textwrap.dedent(body), "    "))
        process = psutil.Popen(
            [sys.executable, path, tmp_path / "run"],
            env={**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), *sys.path])},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        started.append(process)
        assert process.stdout.readline() == "paused\n", process.stderr.read()
        return process

    yield start
    for process in started:
        with process:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def ctrl_c():
    """A test runner that was started in the background has Ctrl-C ignored."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


def have_ended(processes):
    deadline = time.monotonic() + 4  # torch's own watchdog would take at least 5 s.
    while time.monotonic() < deadline:
        try:
            if all(not p.is_running() or p.status() == "zombie" for p in processes):
                return True
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.05)
    return False


@pytest.mark.parametrize(
    ("number", "options", "status"),
    [
        (signal.SIGTERM, "", 143),
        (signal.SIGINT, "", -signal.SIGINT),
        (signal.SIGTERM, "persistent_workers=True", 143),
        (signal.SIGTERM, "multiprocessing_context='spawn'", 143),
    ],
    ids=["SIGTERM", "Ctrl-C", "persistent", "spawn"],
)
def test_a_signal_to_the_group_finishes_the_iteration_saves_and_ends_all(
    start, tmp_path, number, options, status
):
    process = start(f"""
        job = Job(data(num_workers=2, {options}), out, trigger=(9, "epoch"))
        job.trainer.add_event_handler(Events.GET_BATCH_STARTED(once=5), pause)
        job.trainer.add_event_handler(Events.EXCEPTION_RAISED, lambda error: print("swallowed"))
        job.run()
        print("went on")
    """)
    workers = process.children()
    os.killpg(process.pid, number)
    time.sleep(0.3)  # For the workers to die in, if they would.
    stdout, stderr = process.communicate("\n", timeout=60)
    assert (process.returncode, stdout) == (status, "")
    assert f"Saved iteration 6 in {tmp_path}/run/checkpoints/000001-iteration-6." in stderr
    assert "DataLoader worker" not in stderr
    assert len(workers) >= 2 and have_ended(workers)
    resumed = data(num_workers=2, persistent_workers="persistent" in options)
    assert Job(resumed, tmp_path / "run", trigger=(1, "epoch")).run() == Job(resumed).plain_loop(1)


@pytest.mark.parametrize(
    ("kind", "method"), [("DataLoader", "spawn"), ("stoker.data.DataLoader", "forkserver")]
)
def test_a_signal_to_the_group_while_workers_start_saves(start, tmp_path, kind, method):
    process = start(f"""
        torch.multiprocessing.set_forkserver_preload([])
        loader = data({kind}, num_workers=1, multiprocessing_context="{method}")
        job = Job(loader, out, trigger=(9, "epoch"))
        job.trainer.add_event_handler(Events.GET_BATCH_STARTED, pause)
        job.run()
    """)
    children = process.children(recursive=True)
    os.killpg(process.pid, signal.SIGTERM)  # The worker takes seconds to import torch.
    stderr = process.communicate("\n", timeout=60)[1]
    assert (process.returncode, checkpoints_in(tmp_path / "run")) == (143, ["000001-iteration-1"])
    assert "Saved iteration 1" in stderr and "DataLoader worker" not in stderr
    assert len(children) >= 2 and have_ended(children)


def test_a_signal_to_the_group_during_an_evaluation_waits_for_it(start, tmp_path):
    process = start("""
        job = Job(data(), out, trigger=(9, "epoch"))
        loader = data(stoker.data.DataLoader, num_workers=1)()
        evaluate = Evaluate(job.model, lambda batch: 1.0, loader)
        evaluate.evaluator.add_event_handler(Events.ITERATION_STARTED(once=2), pause)
        job.trainer.extend(evaluate)
        job.run(max_epochs=2)
    """)
    os.killpg(process.pid, signal.SIGTERM)
    time.sleep(0.3)
    process.communicate("\n", timeout=60)
    assert process.returncode == 143
    assert checkpoints_in(tmp_path / "run") == ["000001-iteration-14"]


def test_a_second_run_is_refused_but_a_rerun_straight_after_a_kill_is_not(start, tmp_path):
    process = start("""
        job = Job(data(num_workers=2), out)
        job.trainer.add_event_handler(Events.ITERATION_STARTED(once=3), pause)
        job.run()
    """)
    out, workers = tmp_path / "run", process.children()
    before = contents_of(out)
    with pytest.raises(RuntimeError, match="another run is using"):
        Job(data(), out).run()
    assert contents_of(out) == before

    for worker in workers:
        worker.suspend()  # So that they are sure to outlive it.
    process.kill()
    process.wait(60)
    job = Job(data(num_workers=2), out, trigger=(1, "epoch"))
    try:
        job.run()
    finally:
        for worker in workers:
            worker.resume()
    assert job.steps == 14 - 2
    assert len(workers) == 2 and have_ended(workers)


def test_a_child_of_the_step_can_still_be_terminated(start):
    process = start("""
        import multiprocessing
        def fork():
            for delay in (0.2, *[0] * 10):  # Also before it has had time to set itself up.
                child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[20])
                child.start()
                time.sleep(delay)
                child.terminate()
                child.join()
                assert child.exitcode == -15
            pause()
        job = Job(data(), out, trigger=(1, "epoch"))
        job.trainer.add_event_handler(Events.ITERATION_STARTED(once=1), fork)
        job.run()
    """)
    assert process.children() == []
    process.communicate("\n", timeout=60)
    assert process.returncode == 0


@pytest.mark.usefixtures("ctrl_c")
@pytest.mark.parametrize(
    "event",
    [
        Events.STARTED,
        Events.EPOCH_STARTED(once=2),
        Events.ITERATION_STARTED(once=14),
        Events.ITERATION_COMPLETED(once=5),
        Events.EPOCH_COMPLETED(once=1),
        Events.EPOCH_COMPLETED(once=2),
        Events.COMPLETED,
    ],
    ids=str,
)
def test_ctrl_c_anywhere_repeats_no_step(tmp_path, event):
    first = Job(data(), tmp_path, trigger=(9, "epoch"), background=True)
    first.trainer.add_event_handler(event, signal.raise_signal, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        first.run(max_epochs=2)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    second = Job(data(), tmp_path, trigger=(9, "epoch"))
    assert second.run(max_epochs=2) == Job(data()).plain_loop(2)
    assert first.steps + second.steps == 28


@pytest.mark.usefixtures("ctrl_c")
def test_a_second_ctrl_c_stops_at_once_and_no_handler_swallows_it(tmp_path, capsys):
    def impatient():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        raise AssertionError("the handler went on")

    job, evaluator = Job(data(), tmp_path, trigger=(2, "iteration")), Engine(lambda x: impatient())
    job.trainer.extend(Evaluate(None, evaluator, [0], trigger=(3, "iteration")))
    for engine in (job.trainer, evaluator):
        engine.add_event_handler(Events.EXCEPTION_RAISED, lambda error: None)
    with pytest.raises(KeyboardInterrupt):
        job.run()
    assert (job.steps, checkpoints_in(tmp_path)) == (3, ["000001-iteration-2"])
    assert "Stopped without saving. Run again to continue from" in capsys.readouterr().err


def test_a_repeated_sigterm_still_saves_and_then_reaches_the_scripts_own_handler(tmp_path):
    def twice():
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)

    seen, job = [], Job(data(), tmp_path, trigger=(9, "epoch"))
    job.trainer.add_event_handler(Events.ITERATION_STARTED(once=3), twice)
    earlier = signal.signal(signal.SIGTERM, lambda *_: seen.append(checkpoints_in(tmp_path)))
    try:
        with pytest.raises(SystemExit, match="143"):
            job.run()
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert seen == [["000001-iteration-3"]]


def test_a_step_that_fails_after_the_signal_is_not_saved(tmp_path, capsys):
    def fail():
        signal.raise_signal(signal.SIGTERM)
        raise OSError("a helper process died")

    job = Job(data(), tmp_path, trigger=(2, "iteration"))
    job.trainer.add_event_handler(Events.ITERATION_STARTED(once=3), fail)
    job.trainer.add_event_handler(Events.EXCEPTION_RAISED, lambda error: None)
    with pytest.raises(SystemExit, match="143"):
        job.run()
    assert checkpoints_in(tmp_path) == ["000001-iteration-2"]
    assert "could not be saved after the signal: OSError: a helper" in capsys.readouterr().err


def test_a_signal_during_a_resume_ends_it_at_once(tmp_path):
    Job(data(), tmp_path).run_until(2)
    before, job = contents_of(tmp_path), Job(data(), tmp_path)
    job.trainer.add_event_handler(Events.STARTED, signal.raise_signal, signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        job.run()
    assert (job.steps, contents_of(tmp_path)) == (0, before)


def test_a_run_in_another_thread_saves_without_catching_signals(tmp_path):
    trainer = idle(out=tmp_path)
    trainer.extend(Checkpoint({"x": torch.ones(1)}))
    thread = threading.Thread(target=trainer.run, args=([0],))
    thread.start()
    thread.join()
    assert load_checkpoint(tmp_path)["x"] == 1


def test_the_torture_finds_no_fault():
    command = [sys.executable, "-m", "benchmarks.torture", "--kills", "16", "--seed", "0"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "16 kills" in result.stdout
    assert "0 inexact runs" in result.stdout


def test_an_error_while_workers_start_does_not_hang_the_exit(start):
    """The workers already ignore SIGTERM, with which Python would end them."""
    process = start("""
        has_started = torch.multiprocessing.Event()

        class Failing(list):
            def __iter__(self):
                has_started.wait()
                pause()
                yield {}["index"]

        options = {"num_workers": 1, "worker_init_fn": lambda _: has_started.set()}
        Job(lambda: DataLoader(Samples(4), sampler=Failing([0]), **options), out).run()
    """)
    _, errors = process.communicate("\n", timeout=120)
    assert process.returncode == 1 and "KeyError: 'index'" in errors
