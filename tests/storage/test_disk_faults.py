"""A fault at every call that a small run makes to the file system."""

import itertools
import shutil
import signal
import warnings

import pytest
from disk_faults import ALL, CHANGE, EIO, ENOSPC, TAKE_SPACE, die, faulty, in_child
from stored_job import broken_and_resumed, results_in, script

from stoker import load_checkpoint
from stoker.storage import retries


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    return script(out)[1](), results_in(out)


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setenv(retries.VARIABLE, "0")
    monkeypatch.setattr(retries, "_FIRST_PAUSE", 0)


def each_call(out):
    for at in itertools.count():
        shutil.rmtree(out, ignore_errors=True)
        yield at


@pytest.mark.parametrize("background", [False, True])
def test_no_single_error_ends_or_changes_a_run(tmp_path, expected, background):
    out = tmp_path / "run"
    for at in each_call(out):
        # The thread makes the same calls, so there it is those that write.
        with faulty(
            out, TAKE_SPACE if background else ALL, at, ENOSPC if background else EIO
        ) as calls:
            weights = broken_and_resumed(out, background=background)
        if len(calls) <= at:
            break
        assert (weights, results_in(out)) == expected, calls[at]
        assert not (out / "earlier").exists(), calls[at]
        assert load_checkpoint(out)["model"]["2.bias"].numpy().tobytes() == weights["2.bias"]
    assert at > 100


def test_killed_at_any_call_or_inside_any_write_the_rerun_is_exact(tmp_path, expected):
    """A kill at a call that changes nothing leaves what a kill at the next one does."""
    out = tmp_path / "run"

    def doomed():
        with faulty(out, CHANGE, at, die):
            broken_and_resumed(out)

    for at in each_call(out):
        if (code := in_child(doomed)) == 0:
            break
        assert code == -signal.SIGKILL
        assert (script(out)[1](), results_in(out)) == expected, at
    assert at > 100


def test_a_disk_that_stays_full_is_named_and_the_rerun_is_exact(tmp_path, expected):
    out, failures = tmp_path / "run", 0
    for at in each_call(out):
        with (
            faulty(out, TAKE_SPACE, at, ENOSPC, lasts=True) as calls,
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "the sink .* No space left")
            try:
                broken_and_resumed(out)
            except OSError as error:
                assert "No space left" in str(error) and str(out) in str(error), calls[at]
                failures += 1
        if len(calls) <= at:
            break
        assert (script(out)[1](), results_in(out)) == expected, calls[at]
    assert failures > 100


def test_each_sink_outlasts_an_error_in_any_of_its_calls(tmp_path):
    out = tmp_path / "run"
    script(out, all_sinks=True)[1]()
    unbroken = results_in(out, all_sinks=True)
    for name in ("train.log", "tensorboard", "data/scores", ".report.html"):
        for at in each_call(out):
            with faulty(out / name, ALL - {"fsync", "flock"}, at, EIO) as calls:
                broken_and_resumed(out, all_sinks=True)
            if len(calls) <= at:
                break
            assert results_in(out, all_sinks=True) == unbroken, calls[at]
        assert at > 5
