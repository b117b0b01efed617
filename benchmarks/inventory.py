"""What it costs that a resume checks its work: the walk, `stoker verify`, and a resume's memory."""

import re
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from contextlib import ExitStack, contextmanager, redirect_stderr
from pathlib import Path
from unittest import mock

import torch
from torch.utils.data import DataLoader

from benchmarks.measure import ratio
from stoker import Engine
from stoker.checkpointing.data_state import DataState
from stoker.checkpointing.inventory.run_inventory import RunInventory
from stoker.checkpointing.manager import CheckpointManager
from stoker.checkpointing.run_state import Script
from stoker.extensions import Checkpoint

README = Path(__file__).parent.parent / "README.md"
PARTS = [
    (Script, "walk"),
    (RunInventory, "save"),
    (RunInventory, "warn_of_unsaved_states"),
    (DataState, "snapshot"),
]

TRAINING = """
import os, resource, sys, torch
from stoker import Engine, Events
from stoker.extensions import Checkpoint
model = torch.nn.Sequential(*(torch.nn.Linear(2500, 2500) for _ in range(20)))
optimizer = torch.optim.Adam(model.parameters(), foreach=False)

def show(title):
    print(title, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, flush=True)

def step(batch):
    optimizer.zero_grad()
    model(torch.ones(2500)).sum().backward()
    optimizer.step()

trainer = Engine(step, out=sys.argv[1])
trainer.extend(Checkpoint({"model": model, "optimizer": optimizer}))
trainer.add_event_handler(Events.STARTED, print, "Started")
trainer.add_event_handler(Checkpoint.RESUMED, lambda: (show("peak"), os._exit(0)))
trainer.add_event_handler(Events.ITERATION_COMPLETED(once=3), show, "peak")
trainer.run(range(3), max_epochs=int(sys.argv[2]))
"""


@contextmanager
def timing_of_saves():
    """Gives two lists: each save's seconds, and the inventory's part of them."""
    saves, parts = [], []

    def timed(method, note):
        def call(*args, **kwargs):
            began = time.perf_counter()
            result = method(*args, **kwargs)
            note(time.perf_counter() - began)
            return result

        return call

    def save(manager, *args, whole=timed(CheckpointManager._save, saves.append), **kwargs):  # noqa: B008
        pending.clear()
        whole(manager, *args, **kwargs)
        parts.append(sum(pending))

    pending = []
    with ExitStack() as stack:
        for owner, name in PARTS:
            method = timed(getattr(owner, name), pending.append)
            stack.enter_context(mock.patch.object(owner, name, method))
        stack.enter_context(mock.patch.object(CheckpointManager, "_save", save))
        yield saves, parts


def save_often(step, objects, data, rounds):
    with tempfile.TemporaryDirectory() as out, timing_of_saves() as times, redirect_stderr(None):
        trainer = Engine(step, out=out)
        trainer.extend(Checkpoint(objects, trigger=(1, "iteration")))
        trainer.run(data, max_iters=rounds)
    return times


def language_model(rounds):
    import transformers

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))  # distilgpt2's shape
    optimizer = torch.optim.Adam(model.parameters())

    def step(tokens):
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()

    data = DataLoader(torch.randint(50_000, (100, 8)))
    saves, parts = save_often(step, {"model": model, "optimizer": optimizer}, data, min(rounds, 7))
    print(f"\nSaving distilgpt2 with Adam takes {statistics.median(saves):.2f} s")
    print(f"  The inventory: {1e3 * statistics.median(parts):.0f} ms, {ratio(parts, saves):.1%}")


def long_list(rounds):
    data = DataLoader([(number, 0.5) for number in range(10**7)], 8)
    _, parts = save_often(lambda batch: None, {}, data, rounds)
    tracemalloc.start()
    save_often(lambda batch: None, {}, data, 3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print("\nA dataset of ten million items in a list")
    print(f"  {1e3 * statistics.median(parts):.0f} ms a save, and at most {peak / 1e6:.1f} MB")


def verify(rounds):
    source = re.search(r"```python\n(.*?)```", README.read_text(), re.S)[1]
    first_step = source.replace("    x, y = batch\n", "    __import__('os')._exit(0)\n", 1)
    times = {"first.py": [], "train.py": []}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "first.py").write_text(first_step)
        Path(folder, "train.py").write_text(source)
        for _ in range(min(rounds, 3)):
            for name, each in times.items():
                prefix = [sys.executable, "-m", "stoker", "verify", "--"] * (name == "train.py")
                began = time.perf_counter()
                command = [*prefix, sys.executable, name]
                subprocess.run(command, cwd=folder, check=True, capture_output=True)
                each.append(time.perf_counter() - began)
    print(
        f"\nstoker verify on the README's script takes {statistics.median(times['train.py']):.0f} s"
    )
    print(f"  {ratio(times['train.py'], times['first.py']):.1f} times its time to the first step")


def peak_memory(rounds):
    with tempfile.TemporaryDirectory() as out:
        commands = ([sys.executable, "-c", TRAINING, out, epochs] for epochs in "12")
        outputs = [subprocess.run(c, check=True, capture_output=True, text=True) for c in commands]
    training, resume = (int(re.search(r"peak (\d+)", each.stdout)[1]) for each in outputs)
    print("\nResuming 1.5 GB of weights and moments, with a STARTED handler")
    print(f"  Its peak memory is {resume / training:.2f} times that of training")
