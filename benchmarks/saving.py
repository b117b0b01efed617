"""What checkpoints cost: a large save, a late resume, and a Checkpoint that is not due."""

import os
import statistics
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch

import stoker
from benchmarks.measure import race, ratio
from stoker import Engine, Events
from stoker.extensions import Checkpoint

MEGABYTES = 400


class Stop(BaseException):
    pass


def stop():
    raise Stop


def large_save(rounds):
    """In wall-clock time, since much of it is spent waiting for the disk."""
    weights = (torch.randn(MEGABYTES * 10**6 // 4 // 100) for _ in range(100))
    model = torch.nn.ParameterList(weights)
    times = {"torch.save": [], "Stoker": [], "background": []}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        engines = {
            kind: saving_engine(model, folder / kind, kind == "background", times[kind])
            for kind in ("Stoker", "background")
        }

        def plain():
            began = time.perf_counter()
            with open(folder / "new.pt", "wb") as file:
                torch.save(model.state_dict(), file)
                file.flush()
                os.fsync(file.fileno())
            times["torch.save"].append(time.perf_counter() - began)
            (folder / "new.pt").unlink()

        # The others take their turns inside its run, which keeps its buffers as a real run does.
        @engines["background"].on(Events.GET_BATCH_STARTED)
        def take_turns(engine):
            for thread in threading.enumerate():
                if thread.name == "stoker-checkpoint":
                    thread.join()
            for weight in model:  # So that no save can keep anything of the last.
                weight.data[0] += 1
            turns = [plain, lambda: engines["Stoker"].run(range(10**6), max_epochs=1)]
            for turn in turns[:: -1 if engine.state.iteration % 2 else 1]:
                os.sync()
                turn()
            if engine.state.iteration > rounds + 1:
                stop()

        engines["Stoker"].add_event_handler(Events.ITERATION_STARTED, Engine.interrupt)
        with suppress(Stop):
            engines["background"].run(range(10**6))
        for weight in model:
            weight.data[0] += 1
        growth = _peak_growth(lambda: engines["Stoker"].run(range(10**6)))

    times = {kind: each[-rounds:] for kind, each in times.items()}
    plain_seconds = statistics.median(times["torch.save"])
    print(f"\nSaving {MEGABYTES} MB that has all changed")
    print(f"  torch.save and fsync take {plain_seconds:.2f} s")
    print(f"  {ratio(times['Stoker'], times['torch.save']):.2f} times that, and {growth:.0f} MB")
    print(f"  {ratio(times['background'], times['torch.save']):.3f} times in the background")


def saving_engine(model, out, background, times):
    """Saves after each iteration, and notes how long the loop stands still for it."""
    engine, began = Engine(lambda batch: None, out=out), []
    engine.extend(Checkpoint({"model": model}, trigger=(1, "iteration"), background=background))
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: began.append(time.perf_counter()))

    @engine.on(Events.GET_BATCH_STARTED(priority=999))
    def note():
        if began:
            times.append(time.perf_counter() - began.pop())

    return engine


def _peak_growth(work):
    """In megabytes of resident memory, sampled each millisecond."""
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def sample():
        while not done.wait(0.001):
            sizes.append(process.memory_info().rss)

    sampler = threading.Thread(target=sample)
    sampler.start()
    work()
    done.set()
    sampler.join()
    return (max(sizes) - sizes[0]) / 1e6


class Counted(torch.utils.data.Dataset):
    def __init__(self):
        self.loads = torch.zeros(40_400).share_memory_()  # Workers count too.

    def __len__(self):
        return len(self.loads)

    def __getitem__(self, index):
        self.loads[index] += 1
        return torch.rand(())


def loads_and_start(kind, workers, iterations, out):
    """The batches that a run loads, and the seconds until its first step."""
    dataset, times = Counted(), []
    engine = Engine(lambda batch: times.append(time.perf_counter()), out=out)
    # Or a resume would restore the count of the run before it.
    engine.extend(Checkpoint({}, trigger=(10_000, "iteration"), ignore=["*.loads", "times"]))
    began = time.perf_counter()
    engine.run(kind(dataset, 4, True, num_workers=workers), max_iters=iterations)
    return dataset.loads.sum().item() / 4, times[0] - began


def late_resume(rounds):
    print("\nResuming at batch 10,000")
    for name, kind, workers in (
        ("torch's DataLoader", torch.utils.data.DataLoader, 0),
        ("torch's DataLoader", torch.utils.data.DataLoader, 2),
        ("stoker.data.DataLoader", stoker.data.DataLoader, 0),
        ("stoker.data.DataLoader", stoker.data.DataLoader, 2),
    ):
        with tempfile.TemporaryDirectory() as out:
            for iterations in (10_000, 10_100):
                loads, seconds = loads_and_start(kind, workers, iterations, out)
        again = loads - 100
        print(f"  {name:23}{workers} workers{again:8,.0f} batches loaded again, in {seconds:.2f} s")


def not_due(rounds):
    def contender(trigger, data):
        def set_up(iterations, folder):
            engine = Engine(lambda batch: None, out=folder)
            if trigger:
                engine.extend(Checkpoint({}, trigger=trigger))
            engine.add_event_handler(Events.ITERATION_STARTED(once=iterations), stop)

            def job():
                with suppress(Stop):  # Before the run's last save.
                    engine.run(data(range(10**7)), max_epochs=1)

            return job

        return set_up, 300_000

    print("\nAn attached Checkpoint that is not due")
    for title, trigger, data in (
        ('(1, "epoch")', (1, "epoch"), lambda numbers: numbers),
        ('(n, "iteration")', (10**6, "iteration"), lambda numbers: numbers),
        ('(n, "second")', (600, "second"), lambda numbers: numbers),
        ('(1, "epoch"), on an iterator', (1, "epoch"), iter),
    ):
        times = race({"with": contender(trigger, data), "without": contender(None, data)}, rounds)
        added = statistics.median(a - b for a, b in zip(*times.values(), strict=True))
        print(
            f"  {title:30}{added:+.2f} µs an iteration, {ratio(*times.values()):.2f} times the loop"
        )
