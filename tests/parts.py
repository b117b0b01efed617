"""Small parts that several test files build with."""

import errno
import io
import json
import os
from pathlib import Path

import torch

from stoker import Engine

ROOT = Path(__file__).parent.parent


def idle(**kwargs):
    return Engine(lambda batch: None, **kwargs)


def echo(**kwargs):
    """An engine whose batches are its losses."""
    return Engine(lambda batch: {"loss": batch}, **kwargs)


def sgd(lr=1.0, groups=1):
    parameters = [{"params": [torch.zeros(1, requires_grad=True)]} for _ in range(groups)]
    return torch.optim.SGD(parameters, lr=lr)


def strict_json(text):
    def refuse(token):
        raise ValueError(f"bare {token} is not JSON")

    return json.loads(text, parse_constant=refuse)


def read_rows(path):
    text = Path(path).read_text()
    if str(path).endswith(".jsonl"):
        return [strict_json(line) for line in text.splitlines()]
    return strict_json(text)


def timeless(rows):
    return [{key: value for key, value in row.items() if key != "elapsed_time"} for row in rows]


def column(rows, key):
    return [row.get(key) for row in rows]


def files_in(folder):
    """Without the records, which every run has."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "run.json")
    return sorted(path.relative_to(folder).as_posix() for path in files)


class FullDisk(io.FileIO):
    """A file that takes no bytes, as /dev/full does on the systems that have it."""

    def __init__(self):
        super().__init__(os.devnull, "w")

    def write(self, data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


class Remote(torch.Tensor):
    """Passes for a tensor on an accelerator, and counts how often one is read back."""

    reads = 0
    is_cpu = False

    @classmethod
    def of(cls, value, dtype=None):
        return torch.tensor(value, dtype=dtype).as_subclass(cls)

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func.__name__ in ("item", "tolist", "cpu", "numpy", "__float__", "__int__", "__bool__"):
            Remote.reads += 1
        return super().__torch_function__(func, types, args, kwargs)
