"""How `setup` joins the ranks. The functions without `test_` run on each of them."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
import torch
from ranks import command_for, free_port, launch_on_two_nodes, results_of, start
from test_distributed_resume import Job
from torch import distributed

import stoker
from stoker import Engine, Events
from stoker.distributed.barrier import unused_prefix

BATCH_SCRIPT = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "2", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}


def task(rank):
    """What `srun -n 2` sets. `make test-slurm` runs the real one."""
    step = {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "127.0.0.[1]"}
    return BATCH_SCRIPT | step | {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank)}


def one_dies_while_the_other_is_blocked(out, rank):
    """Rank 0 never fails, so its agent restarts it without counting that."""
    job = Job(out, "ddp", trigger=(3, "iteration"))

    @job.trainer.on(Events.ITERATION_STARTED(once=9))
    def fail():
        if job.trainer.run_record.start == "fresh":
            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Or its agent would wait for 30 s.
            signal.raise_signal(signal.SIGKILL) if rank else time.sleep(600)

    is_exact = job.run() == Job(out / "unbroken", "ddp").run()
    return is_exact, job.steps, os.environ["TORCHELASTIC_RESTART_COUNT"]


def mean_of_the_ranks(out, rank):
    return Engine(float).run([rank]).metrics["loss"]


def test_two_agents_that_count_restarts_differently_go_on_from_the_checkpoint(tmp_path):
    results = launch_on_two_nodes(tmp_path, one_dies_while_the_other_is_blocked, max_restarts=1)
    resumed = results["one_dies_while_the_other_is_blocked"]
    assert sorted(resumed) == [(True, 12 - 6, "0"), (True, 12 - 6, "1")]


def test_ranks_agree_on_a_new_prefix_wherever_earlier_starts_broke_off():
    store, prefixes = distributed.HashStore(), []
    for ranks in ([0, 1, 2], [2], [1, 2, 0], [0], [1, 0], [2, 0, 1]):
        store.set_timeout(timedelta(seconds=60 if len(ranks) == 3 else 0.05))
        with ThreadPoolExecutor(3) as pool:
            calls = [pool.submit(unused_prefix, store, rank, 3) for rank in ranks]
        if len(ranks) == 3:
            prefixes += {call.result() for call in calls}
        elif 0 in ranks:
            assert "of 3 ranks called setup()" in str(calls[-1].exception())
    assert len(set(prefixes)) == len(prefixes) == 3


def test_tasks_join_by_slurms_variables(tmp_path):
    scenarios, port = [mean_of_the_ranks], {"MASTER_PORT": str(free_port())}
    tasks = [start(*command_for(tmp_path, scenarios), env=task(rank) | port) for rank in (0, 1)]
    assert results_of(tasks, 2, tmp_path, scenarios)["mean_of_the_ranks"] == [0.5, 0.5]


def simulated_setup(environment, accelerator="cuda", count=2, has_nccl=True):
    """The device, and the back end, rank and size that it would join with."""

    def rendezvous(url):
        yield distributed.HashStore(), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

    with (
        mock.patch.dict(os.environ, environment),
        mock.patch.multiple(
            torch.accelerator,
            current_accelerator=lambda **_: torch.device(accelerator),
            current_device_index=lambda: 0,
            device_count=lambda: count,
            set_device_index=lambda index: None,
        ),
        mock.patch.object(distributed, "is_nccl_available", lambda: has_nccl),
        mock.patch.object(distributed, "rendezvous", rendezvous),
        mock.patch.object(distributed, "init_process_group") as init,
        mock.patch("stoker.distributed.process.unused_prefix", return_value="prefix"),
    ):
        device = str(stoker.distributed.setup())
    calls = [(*c.args, c.kwargs["rank"], c.kwargs["world_size"]) for c in init.call_args_list]
    return device, *calls


RANK_3 = {"RANK": "3", "WORLD_SIZE": "4"}
TORCHRUN = RANK_3 | {"LOCAL_RANK": "1", "TORCHELASTIC_RUN_ID": "none"}
MAC = {"accelerator": "mps", "count": 1}
SETUPS = {
    "srun": (task(1), {}, ("cuda:1", ("nccl", 1, 2))),
    "srun --gpus-per-task=1": (task(1), {"count": 1}, ("cuda:0", ("nccl", 1, 2))),
    "srun -n 1": (task(0) | {"SLURM_STEP_NUM_TASKS": "1"}, {}, ("cuda:0",)),
    "srun --pty": (task(0) | {"SLURM_PTY_PORT": "1"}, {}, ("cuda:0",)),
    "a batch script": (BATCH_SCRIPT, {}, ("cuda:0",)),
    "torchrun under srun": (task(0) | TORCHRUN, {}, ("cuda:1", ("nccl", 3, 4))),
    "Windows": (TORCHRUN, {"has_nccl": False}, ("cuda:1", ("gloo", 3, 4))),
    "a Mac": ({}, MAC, ("mps:0",)),
    "torchrun on a Mac": (TORCHRUN, MAC, ("cpu", ("gloo", 3, 4))),
    "another launcher on a Mac": (RANK_3, MAC, ("cpu", ("gloo", 3, 4))),
}


@pytest.mark.parametrize(("environment", "machine", "expected"), SETUPS.values(), ids=SETUPS)
def test_the_device_and_back_end_on_simulated_machines(environment, machine, expected):
    assert simulated_setup(environment, **machine) == expected


def test_more_ranks_than_gpus_is_an_error_that_names_the_launchers_option():
    with pytest.raises(RuntimeError, match="torchrun --nproc-per-node=1"):
        simulated_setup(task(0) | TORCHRUN, count=1)
    with pytest.raises(RuntimeError, match="srun --ntasks-per-node=2"):
        simulated_setup(task(2))
