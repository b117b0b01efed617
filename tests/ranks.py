"""Runs scenarios on real ranks under torchrun: `launch` starts this file, which calls them."""

import importlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import torch

import stoker

ROOT = Path(__file__).parent.parent
LIMIT = 600


def start(*command, env=None, **popen):
    """A Python process in a group of its own, which finds the tests' modules and no GPU."""
    paths = os.pathsep.join(map(os.path.abspath, [ROOT / "tests", *filter(None, sys.path)]))
    return psutil.Popen(
        [sys.executable, *map(str, command)],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": paths} | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        **popen,
    )


def torchrun(size, *arguments, options=(), nodes=1, port=0, **popen):
    return start(
        *("-m", "torch.distributed.run", f"--nnodes={nodes}", f"--nproc-per-node={size}"),
        *("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"),
        *options,
        *arguments,
        **popen,
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def two_nodes(folder, *arguments, max_restarts=0, env=None):
    """Starts two torchrun agents with a rank each. Wait for them with `outputs_of`.

    Their working folders and homes are `folder/node-0` and `folder/node-1`.
    """
    port, agents = free_port(), []
    for node in range(2):
        (home := folder / f"node-{node}").mkdir(parents=True, exist_ok=True)
        options = [f"--max-restarts={max_restarts}", f"--rdzv-conf=is_host={node == 0}"]
        own = {"cwd": home, "env": {"HOME": str(home)} | (env or {})}
        agents.append(torchrun(1, *arguments, options=options, nodes=2, port=port, **own))
    return agents


def output_of(process, limit=LIMIT):
    try:
        return process.communicate(timeout=limit)[0]
    except subprocess.TimeoutExpired:
        for child in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                child.send_signal(signal.SIGKILL)
        raise TimeoutError(process.communicate()[0]) from None


def outputs_of(processes, limit=LIMIT):
    """They are read side by side, since one that waits on a full pipe would hold up the other."""
    with ThreadPoolExecutor(len(processes)) as pool:
        return list(pool.map(lambda process: output_of(process, limit), processes))


def launch(size, folder, *scenarios, options=()):
    """Calls each `scenario(out, rank)`. Returns its ranks' results, or errors, by its name."""
    process = torchrun(size, *command_for(folder, scenarios), options=options)
    return results_of([process], size, folder, scenarios)


def launch_on_two_nodes(folder, *scenarios, **options):
    """`launch`, with the options of `two_nodes`."""
    agents = two_nodes(folder, *command_for(folder, scenarios), **options)
    return results_of(agents, 2, folder, scenarios)


def command_for(folder, scenarios):
    return __file__, folder, scenarios[0].__module__, *(each.__name__ for each in scenarios)


def results_of(processes, size, folder, scenarios):
    output = "".join(outputs_of(processes))
    assert not any(process.returncode for process in processes), output
    results = {
        name: [pickle.loads((folder / f"{name}.{rank}").read_bytes()) for rank in range(size)]
        for name in (scenario.__name__ for scenario in scenarios)
    }
    return results | {"output": output}


def join_again(timeout):
    """On a rank: replace the process group, as a script's own `init_process_group` makes it."""
    store, rank, size = next(torch.distributed.rendezvous("env://"))
    store = torch.distributed.PrefixStore(f"again-{store.add(f'again/{rank}', 1)}", store)
    torch.distributed.destroy_process_group()
    torch.distributed.init_process_group(
        "gloo", store=store, rank=rank, world_size=size, timeout=timeout
    )


def main(folder, module, *names):
    assert stoker.distributed.setup() == stoker.distributed.setup() == torch.device("cpu")
    rank = stoker.distributed.rank()
    warnings.simplefilter("error", UserWarning)
    for name in names:
        print(f"rank {rank} begins {name}", flush=True)
        result = getattr(importlib.import_module(module), name)(Path(folder) / name, rank)
        (Path(folder) / f"{name}.{rank}").write_bytes(pickle.dumps(result))
        torch.distributed.barrier()


if __name__ == "__main__":
    main(*sys.argv[1:])
