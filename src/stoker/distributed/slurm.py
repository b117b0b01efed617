"""Tells a task of `srun` what `torchrun` would have told it."""

import re
from collections.abc import Mapping

_PORTS = range(15000, 30000)
"""Below those that Linux hands out to clients."""


def launch_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """`RANK`, `MASTER_ADDR` and the others. There are none unless `srun` has started several tasks.

    `SLURM_NTASKS` would not tell: a batch script has it too, and so has the shell of `srun --pty`.
    """
    if int(environment.get("SLURM_STEP_NUM_TASKS", 1)) < 2 or "SLURM_PTY_PORT" in environment:
        return {}
    # Jobs that share a node often have consecutive numbers, as the steps of one job have.
    step = 101 * int(environment["SLURM_JOB_ID"]) + int(environment["SLURM_STEP_ID"])
    return {
        "RANK": environment["SLURM_PROCID"],
        "LOCAL_RANK": environment["SLURM_LOCALID"],
        "WORLD_SIZE": environment["SLURM_STEP_NUM_TASKS"],
        "MASTER_ADDR": environment.get("MASTER_ADDR")
        or _first_host(environment["SLURM_STEP_NODELIST"]),
        "MASTER_PORT": environment.get("MASTER_PORT") or str(_PORTS[step % len(_PORTS)]),
    }


def _first_host(hosts: str) -> str:
    """
    >>> _first_host("rack[2-3]-gpu[08-11,14],login")
    'rack2-gpu08'
    """
    return re.sub(r"\[(\d+)[^]]*\]", r"\1", hosts).partition(",")[0]
