"""The Slurm script, on a real cluster of one node."""

import math
import os
import re
import signal
import tempfile
from pathlib import Path

import pytest
import torch
from parts import read_rows, timeless
from slurm_cluster import running_cluster, wait_for

from stoker import load_checkpoint

pytestmark = pytest.mark.slurm

EPOCHS = 40


@pytest.fixture(scope="module")
def cluster():
    # pytest's own folders have names that are too long for a socket.
    with tempfile.TemporaryDirectory() as folder, running_cluster(Path(folder)) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def unbroken(cluster):
    """The folder and the output of a run under plain `srun`."""
    out = cluster.folder / "unbroken"
    command = ["python", "examples/many_ranks.py", f"--out={out}", f"--epochs={EPOCHS}"]
    return out, cluster.run("srun", "-n", "2", *command)


def submit(cluster, out, *options):
    sbatch = ["sbatch", "--parsable", "--cpus-per-task=1", "examples/requeue.sbatch"]
    return cluster.run(*sbatch, f"--out={out}", f"--epochs={EPOCHS}", *options).strip()


def wait_for_training(out):
    wait_for(lambda: any(out.glob("checkpoints/*/manifest.json")))


def assert_same_result(out, expected):
    assert timeless(read_rows(out / "log")) == timeless(read_rows(expected / "log"))
    weights = [load_checkpoint(folder)["model"] for folder in (out, expected)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_two_tasks_of_plain_srun_are_two_ranks_of_one_run(unbroken):
    out, output = unbroken
    assert output.count("Best validation accuracy: 9") == 1
    assert read_rows(out / "log")[-1]["iteration"] == EPOCHS * 1440 // 48
    assert "rank-1" in "".join(map(Path.read_text, out.glob("checkpoints/*/manifest.json")))


def test_at_its_time_limit_the_job_requeues_itself_until_the_run_is_finished(
    cluster, unbroken, tmp_path
):
    seconds = math.ceil(read_rows(unbroken[0] / "log")[-1]["elapsed_time"] / 2)
    job, output = cluster.ended(submit(cluster, tmp_path, f"--time-limit=0:{seconds:02}"))
    assert (job["JobState"], job["ExitCode"]) == ("COMPLETED", "0:0"), output
    saved = re.findall(r"Reached the time limit, and saved iteration (\d+)", output)
    assert saved == re.findall(r"Continuing from .* iteration (\d+)\.", output)
    assert int(job["Restarts"]) == len(saved) >= 1
    assert output.count("Best validation accuracy") == 1 and "Warning" not in output
    assert not list(cluster.folder.glob("unfinished-*"))
    assert_same_result(tmp_path, unbroken[0])


def test_a_job_that_slurm_requeues_saves_and_goes_on(cluster, unbroken, tmp_path):
    number = submit(cluster, tmp_path)
    wait_for_training(tmp_path)
    cluster.run("scontrol", "requeue", number)
    job, output = cluster.ended(number)
    assert (job["JobState"], job["Restarts"]) == ("COMPLETED", "1"), output
    (saved,) = re.findall(r"Saved iteration (\d+)", output)
    assert re.findall(r"Continuing from .* iteration (\d+)\.", output) == [saved]
    assert_same_result(tmp_path, unbroken[0])


def test_a_crash_of_one_rank_fails_the_job_and_a_new_one_goes_on(cluster, unbroken, tmp_path):
    number = submit(cluster, tmp_path)
    wait_for_training(tmp_path)
    tasks = [line.split() for line in cluster.run("scontrol", "listpids", number).splitlines()]
    (process,) = (int(pid) for pid, _, step, task, *_ in tasks if (step, task) == ("0", "1"))
    os.kill(process, signal.SIGKILL)
    job, output = cluster.ended(number)
    assert (job["JobState"], job["Restarts"]) == ("FAILED", "0"), output
    assert job["ExitCode"] != "0:0" and "Best validation accuracy" not in output

    job, output = cluster.ended(submit(cluster, tmp_path))
    assert job["JobState"] == "COMPLETED" and "Continuing from" in output
    assert_same_result(tmp_path, unbroken[0])
