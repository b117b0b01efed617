"""Joins the process group of a script that `torchrun` or `srun` has started, and tells the rank."""

import atexit
import os
import re
import time

import torch
from torch import distributed

from stoker.distributed import gloo
from stoker.distributed.barrier import unused_prefix

_PORTS = range(15000, 30000)
"""Below those that Linux hands out to clients."""


def setup() -> torch.device:
    """Join the other ranks that `torchrun` or `srun` has started, and return this rank's device.

    In a script that runs alone, on a second call, and after your own `init_process_group`, it
    only returns the device.

    - With GPUs, that is the one with the process's local rank, or the only one that its Slurm task
      sees. The back end is NCCL, or gloo on Windows.
    - Without GPUs it is the CPU, with gloo. So it is for ranks on a Mac, since MPS has no
      collectives.

    Under `srun`, it sets `RANK`, `LOCAL_RANK` and `WORLD_SIZE` from Slurm's variables. The ranks
    meet on the step's first node, at a port made from the job's number, unless `MASTER_ADDR` or
    `MASTER_PORT` is set. For tasks that are separate runs, as in a sweep, do not call it.

    >>> model = torch.nn.Linear(1, 1).to(setup())
    >>> if world_size() > 1:
    ...     model = torch.nn.parallel.DistributedDataParallel(model)

    Raises:
        RuntimeError: If the machine has more ranks than GPUs, or if gloo would listen on loopback
            while some ranks are on other machines.
    """
    if not _is_launched() and not is_joined():
        os.environ.update(_slurm_variables())
    device = _device()
    if _is_launched() and not is_joined():
        store, number, size = next(distributed.rendezvous("env://"))
        backend = distributed.Backend.default_device_backend_map.get(device.type, "gloo")
        if not distributed.is_backend_available(backend):  # Windows lacks NCCL.
            backend = "gloo"
        store = distributed.PrefixStore(unused_prefix(store, number, size), store)
        if backend == "gloo":
            gloo.check_hosts(distributed.PrefixStore("stoker/hosts", store), size)
        distributed.init_process_group(backend, store=store, rank=number, world_size=size)
        atexit.register(_leave, os.getpid())
    return device


def rank() -> int:
    """This process's number, from 0. It is 0 without a process group.

    >>> rank()
    0
    """
    return distributed.get_rank() if is_joined() else 0


def world_size() -> int:
    """The number of processes. It is 1 without a process group.

    >>> world_size()
    1
    """
    return distributed.get_world_size() if is_joined() else 1


def is_joined() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def _is_launched() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def _slurm_variables() -> dict[str, str]:
    """Those that `torchrun` would have set. There are none unless `srun` has started several tasks.

    `SLURM_NTASKS` would not tell: a batch script has it too, and so has the shell of `srun --pty`.
    """
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) < 2 or "SLURM_PTY_PORT" in os.environ:
        return {}
    # Jobs that share a node often have consecutive numbers, as the steps of one job have.
    step = 101 * int(os.environ["SLURM_JOB_ID"]) + int(os.environ["SLURM_STEP_ID"])
    return {
        "RANK": os.environ["SLURM_PROCID"],
        "LOCAL_RANK": os.environ["SLURM_LOCALID"],
        "WORLD_SIZE": os.environ["SLURM_STEP_NUM_TASKS"],
        "MASTER_ADDR": os.environ.get("MASTER_ADDR")
        or _first_host(os.environ["SLURM_STEP_NODELIST"]),
        "MASTER_PORT": os.environ.get("MASTER_PORT") or str(_PORTS[step % len(_PORTS)]),
    }


def _first_host(hosts: str) -> str:
    """
    >>> _first_host("rack[2-3]-gpu[08-11,14],login")
    'rack2-gpu08'
    """
    return re.sub(r"\[(\d+)[^]]*\]", r"\1", hosts).partition(",")[0]


def _device() -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    is_rank = "LOCAL_RANK" in os.environ or _is_launched() or is_joined()
    if accelerator is None or (accelerator.type == "mps" and is_rank):
        return torch.device("cpu")  # MPS has no collectives.
    if "LOCAL_RANK" not in os.environ:
        return torch.device(accelerator.type, torch.accelerator.current_device_index())
    index, count = int(os.environ["LOCAL_RANK"]), torch.accelerator.device_count()
    is_task = "SLURM_LOCALID" in os.environ and not distributed.is_torchelastic_launched()
    if is_task and count == 1:  # With --gpus-per-task, each task sees only its own.
        index = 0
    if index >= count:
        option = "srun --ntasks-per-node" if is_task else "torchrun --nproc-per-node"
        raise RuntimeError(
            f"this process has local rank {index}, but the machine has {count} {accelerator.type} "
            f"device(s). Start it with {option}={count}."
        )
    torch.accelerator.set_device_index(index)
    return torch.device(accelerator.type, index)


def _leave(process: int) -> None:
    if os.getpid() == process and is_joined():
        distributed.destroy_process_group()
        # A model may keep gloo's threads alive. One that asks for the GIL while Python shuts down,
        # to free the last collective's tensors, aborts the process. So let them have it now.
        time.sleep(0.1)
