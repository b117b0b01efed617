"""Runs scenarios on real ranks under torchrun: `launch` starts this file, which calls them."""

import importlib
import os
import pickle
import signal
import subprocess
import sys
import warnings
from contextlib import suppress
from pathlib import Path

import psutil
import torch

import stoker

ROOT = Path(__file__).parent.parent
LIMIT = 600


def torchrun(size, *arguments, options=(), **popen):
    paths = os.pathsep.join([str(ROOT / "tests"), *filter(None, sys.path)])
    return psutil.Popen(
        [
            *(sys.executable, "-m", "torch.distributed.run", "--nnodes=1", *options),
            *(f"--nproc-per-node={size}", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"),
            *("--local-addr=127.0.0.1", *map(str, arguments)),
        ],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": paths},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        **popen,
    )


def output_of(process):
    try:
        return process.communicate(timeout=LIMIT)[0]
    except subprocess.TimeoutExpired:
        for child in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                child.send_signal(signal.SIGKILL)
        raise TimeoutError(process.communicate()[0]) from None


def launch(size, folder, *scenarios, options=()):
    """Calls each `scenario(out, rank)`. Returns its ranks' results, or errors, by its name."""
    module, names = scenarios[0].__module__, [scenario.__name__ for scenario in scenarios]
    process = torchrun(size, __file__, folder, module, *names, options=options)
    output = output_of(process)
    assert process.returncode == 0, output
    results = {
        name: [pickle.loads((folder / f"{name}.{rank}").read_bytes()) for rank in range(size)]
        for name in names
    }
    return results | {"output": output}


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
