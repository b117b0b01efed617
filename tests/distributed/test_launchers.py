"""How ranks join, wait for each other and end. The functions without `test_` run on each."""

import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
import torch
from ranks import command_for, free_port, join_again, launch, launch_on_two_nodes, results_of, start
from test_distributed import caught
from test_distributed_resume import Job
from torch import distributed

import stoker
from stoker import Engine, Events
from stoker.distributed.barrier import unused_prefix
from stoker.extensions import LogReport, TimeLimit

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


def on_machines_with_loopback_names(out, rank):
    """The model's group is connected, as NCCL's would be. Each rank says it is another machine."""
    new_group, loopback = distributed.new_group, os.environ["GLOO_SOCKET_IFNAME"]

    def run(host):
        join_again(timedelta(seconds=60))
        with mock.patch.dict(os.environ), mock.patch.object(socket, "gethostname", lambda: host):
            del os.environ["GLOO_SOCKET_IFNAME"]
            with mock.patch.object(distributed, "new_group", with_interface):
                return caught(lambda: Engine(float).run([rank]))

    def with_interface(**options):
        with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=loopback):  # Whatever the real name is.
            return new_group(**options)

    return run(f"127.0.1.{1 + rank}"), run("127.0.1.1")


def without_the_interface(out, rank):
    join_again(timedelta(seconds=60))
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="absent0"):
        return caught(lambda: Engine(float).run([rank]))


def with_a_timeout(out, rank):
    """Rank 1 is late for an exchange, and then never starts a run."""
    join_again(timedelta(seconds=60))
    distributed.barrier()
    distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=2))
    late, absent = Engine(lambda batch: time.sleep(3 * rank)), Engine(int)
    absent.extend(LogReport(log_name=None))
    errors = caught(lambda: late.run([0])), rank or caught(lambda: absent.run([0]))
    join_again(timedelta(seconds=60))
    return errors


def time_is_up_on_one(out, rank):
    def script(out, seconds):
        job, limit = Job(out, "ddp", trigger=(9, "epoch")), TimeLimit(seconds)
        job.trainer.extend(limit)
        return job.run(), job.steps, limit.reached

    (_, *first), (weights, *second) = script(out, 1e-9 if rank else 3600), script(out, 3600)
    return first, second, weights == script(out / "unbroken", 3600)[0]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    scenarios = on_machines_with_loopback_names, without_the_interface, with_a_timeout
    return launch(2, tmp_path_factory.mktemp("pair"), time_is_up_on_one, *scenarios)


def test_a_time_limit_on_one_rank_suspends_all_at_one_iteration(pair):
    assert pair["time_is_up_on_one"] == [([1, True], [11, False], True)] * 2


def test_a_gloo_group_that_cannot_connect_is_an_error_that_names_the_variable(pair):
    for on_two_machines, on_one in pair["on_machines_with_loopback_names"]:
        assert "'127.0.1.1' leads to no address but loopback" in on_two_machines
        assert "set GLOO_SOCKET_IFNAME" in on_two_machines and on_one == ""
    for error in pair["without_the_interface"]:
        assert "could not connect" in error and "set GLOO_SOCKET_IFNAME" in error


def test_the_ranks_wait_for_each_other_no_longer_than_the_users_timeout(pair):
    late, absent = pair["with_a_timeout"][0]
    assert "has waited 2 s for the others" in late and "init_process_group(timeout=" in late
    assert "timeout of 2 s" in absent and "alone=True" in absent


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
        mock.patch("stoker.distributed.gloo.check_hosts"),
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
