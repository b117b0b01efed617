"""Joins the process group that `torchrun` has set up, and tells this process's rank."""

import atexit
import os

import torch
from torch import distributed


def setup() -> torch.device:
    """Join the process group, if a launcher has set one up, and return this process's device.

    That is the accelerator with the process's local rank, or the CPU if there is none. Calling it
    again, or after your own `init_process_group`, joins nothing more::

        device = stoker.distributed.setup()
        model = make_model().to(device)
        if stoker.distributed.world_size() > 1:
            model = DistributedDataParallel(model)
    """
    device = _device()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ and not is_joined():
        store, number, size = next(distributed.rendezvous("env://"))
        # After a restart, the launcher's store still holds the addresses of the dead ranks.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        distributed.init_process_group(
            distributed.Backend.default_device_backend_map.get(device.type, "gloo"),
            store=distributed.PrefixStore(f"attempt-{attempt}", store),
            rank=number,
            world_size=size,
        )
        atexit.register(_leave, os.getpid())
    return device


def rank() -> int:
    """This process's number, from 0. It is 0 without a process group.

    >>> rank(), world_size()
    (0, 1)
    """
    return distributed.get_rank() if is_joined() else 0


def world_size() -> int:
    """The number of processes. It is 1 without a process group."""
    return distributed.get_world_size() if is_joined() else 1


def is_joined() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def _device() -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or (accelerator.type == "mps" and "LOCAL_RANK" in os.environ):
        return torch.device("cpu")  # MPS has no collectives.
    if "LOCAL_RANK" not in os.environ:
        return torch.device(accelerator.type, torch.accelerator.current_device_index())
    index, count = int(os.environ["LOCAL_RANK"]), torch.accelerator.device_count()
    if index >= count:
        raise RuntimeError(
            f"this process has local rank {index}, but the machine has {count} {accelerator.type} "
            f"device(s). Start it with torchrun --nproc-per-node={count}."
        )
    torch.accelerator.set_device_index(index)
    return torch.device(accelerator.type, index)


def _leave(process: int) -> None:
    if os.getpid() == process and is_joined():
        distributed.destroy_process_group()
