"""Kills a job at random moments until it finishes, and compares it with an unbroken one."""

import argparse
import functools
import itertools
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
import uuid
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import torch

import stoker
from benchmarks import s3
from benchmarks.resume_job import EPOCHS, build, learn, loss_of, weights_of
from stoker import Engine, Events
from stoker.extensions import Checkpoint, Evaluate, KeepBest, LogReport

LOADERS = {"torch": torch.utils.data.DataLoader, "stoker": stoker.data.DataLoader}
SETTINGS = list(itertools.product(LOADERS, (False, True), (2, 0), ("a disk", "S3")))
LOGS = ("log", "log.jsonl")
FAULTS = ("inexact runs", "runs with a row lost or doubled", "wrong exits", "workers left behind")
PATIENCE = 120
PREFIX = uuid.uuid4().hex

forking = multiprocessing.get_context("fork")  # So that no start waits for torch to be imported.


def url_of(out):
    return f"s3://{s3.BUCKET}/{PREFIX}/{out.name}"


def script(out, loader, background, workers, store, has_group, is_training):
    os.setsid()
    has_group.set()
    tempfile.tempdir = tempfile.mkdtemp(dir=out.parent)  # Each start is as on another machine.
    warnings.simplefilter("error", UserWarning)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    with open(out.with_suffix(".stderr"), "a") as file:
        os.dup2(file.fileno(), 2)
    model, optimizer, data = build(workers, LOADERS[loader])
    validation = torch.utils.data.DataLoader(data.dataset, batch_size=16, num_workers=workers // 2)
    place = url_of(out) if store == "S3" else out
    trainer = Engine(lambda batch: learn(model, optimizer, batch), out=place)
    objects = {"model": model, "optimizer": optimizer}
    trainer.extend(
        Evaluate(model, lambda batch: loss_of(model, batch), validation, trigger=(2, "epoch")),
        KeepBest(model, minimize="val/loss"),
        LogReport(trigger=(5, "iteration"), log_name=LOGS[0]),
        LogReport(trigger=(1, "iteration"), log_name=LOGS[1]),
        Checkpoint(objects, trigger=(3, "iteration"), background=background),
    )
    trainer.add_event_handler(Events.ITERATION_STARTED, setattr, is_training, "value", True)
    trainer.run(data, max_epochs=EPOCHS)
    torch.save(weights_of(model), out.with_suffix(".final"))


class Attempt:
    """One start of the script, in a process group of its own."""

    def __init__(self, out, setting):
        has_group, self.is_training = forking.Event(), forking.RawValue("b", False)
        self.process = forking.Process(
            target=script, args=(out, *setting, has_group, self.is_training)
        )
        self.process.start()
        assert has_group.wait(PATIENCE)

    def ends_within(self, seconds):
        deadline = time.monotonic() + seconds
        # Not join, which would also wait for any worker that has inherited its pipe.
        while self.process.exitcode is None and time.monotonic() < deadline:
            time.sleep(0.001)
        return self.process.exitcode is not None

    def survivors(self):
        """The processes of its group that are still alive a few seconds on. They are ended."""
        deadline = time.monotonic() + 4  # torch's own watchdog would take at least 5 s.
        while (alive := list(self._members())) and time.monotonic() < deadline:
            time.sleep(0.05)
        for process in alive:
            process.kill()
        return len(alive)

    def _members(self):
        for process in psutil.process_iter():
            with suppress(ProcessLookupError, psutil.NoSuchProcess):
                if os.getpgid(process.pid) == self.process.pid and process.status() != "zombie":
                    yield process


def checkpoint_files(out, store):
    """The names of the files in each checkpoint's folder."""
    if store == "S3":
        names = bucket().find(f"{url_of(out)}/checkpoints")
    else:
        names = [f"{at}/{name}" for at, _, files in os.walk(out / "checkpoints") for name in files]
    paths = [path for path in map(Path, names) if path.parent.name != "shared"]
    return [{p.name for p in paths if p.parent == at} for at in {path.parent for path in paths}]


@functools.cache
def bucket():
    return s3.client(os.environ["AWS_ENDPOINT_URL"])


def plain_loop(loader, background, workers, store):
    model, optimizer, data = build(workers, LOADERS[loader])
    for _ in range(EPOCHS):
        for batch in data:
            learn(model, optimizer, batch)
    return weights_of(model)


def rows_in(out):
    lines = (out / LOGS[1]).read_text().splitlines()
    rows = json.loads((out / LOGS[0]).read_text()) + [json.loads(line) for line in lines]
    return [{key: row[key] for key in row if key != "elapsed_time"} for row in rows]


def best_in(out):
    return torch.cat([value.flatten() for value in torch.load(out / "best.pt").values()])


def unbroken_run(out, setting):
    """Returns its duration."""
    began = time.monotonic()
    attempt = Attempt(out, setting)
    assert attempt.ends_within(PATIENCE)
    assert attempt.process.exitcode == 0, out.with_suffix(".stderr").read_text()
    return time.monotonic() - began


def broken_run(out, setting, duration, chance, tally, most_kills):
    attempts = []
    while True:
        resumes = any("manifest.json" in files for files in checkpoint_files(out, setting[3]))
        attempt = Attempt(out, setting)
        attempts.append(attempt)
        # Short delays are made more likely, to land in the resume.
        delay = duration * 0.6 * chance.random() ** 2 if tally["kills"] < most_kills else PATIENCE
        if attempt.ends_within(delay):
            tally["wrong exits"] += attempt.process.exitcode != 0
            break
        number, to_group = chance.choice([signal.SIGKILL, signal.SIGTERM]), chance.random() < 0.5
        is_saving = any("manifest.json" not in each for each in checkpoint_files(out, setting[3]))
        is_training = attempt.is_training.value
        with suppress(ProcessLookupError):
            (os.killpg if to_group else os.kill)(attempt.process.pid, number)
        if not attempt.ends_within(PATIENCE):
            raise TimeoutError(f"{number.name} did not end the run in {out}")
        if attempt.process.exitcode == 0:
            break
        tally["wrong exits"] += attempt.process.exitcode not in (-number, 128 + number)
        tally.update(["kills", number.name, f"with {setting[2]} workers", f"on {setting[3]}"])
        tally["to the whole group"] += to_group
        tally["during a save"] += is_saving
        tally["during a resume"] += resumes and not is_training
    tally["workers left behind"] += sum(attempt.survivors() for attempt in attempts)


def torture(kills, seed, folder):
    chance, tally, durations = random.Random(seed), Counter(dict.fromkeys(FAULTS, 0)), {}
    for number, setting in enumerate(itertools.cycle(SETTINGS)):
        if tally["kills"] >= kills:
            break
        expected = plain_loop(*setting)  # First, so that the forks have everything imported.
        unbroken, out = folder / f"unbroken-{number % len(SETTINGS)}", folder / str(number)
        if setting not in durations:
            durations[setting] = unbroken_run(unbroken, setting)
            if setting[3] == "S3":  # What it must end with is the result on a disk.
                unbroken_run(unbroken, (*setting[:3], "a disk"))
        most_kills = min(kills, tally["kills"] + max(2, kills // len(SETTINGS)))
        broken_run(out, setting, durations[setting], chance, tally, most_kills)
        if not out.with_suffix(".final").exists():
            raise RuntimeError(out.with_suffix(".stderr").read_text())
        if setting[3] == "S3":
            bucket().get(url_of(out), str(out), recursive=True)
        is_exact = torch.equal(torch.load(out.with_suffix(".final")), expected)
        tally["inexact runs"] += not (is_exact and torch.equal(best_in(out), best_in(unbroken)))
        tally["runs with a row lost or doubled"] += rows_in(out) != rows_in(unbroken)
        tally["runs"] += 1
    return tally


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.torture", description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork")  # For the loaders' workers too.
    s3.stay_on_loopback()
    with tempfile.TemporaryDirectory() as folder, s3.server() as endpoint:
        os.environ["AWS_ENDPOINT_URL"] = endpoint
        tally = torture(arguments.kills, arguments.seed, Path(folder))
    for name in sorted(
        tally, key=lambda name: (name in FAULTS, name not in ("runs", "kills"), name)
    ):
        print(f"{tally[name]:5} {name}")
    sys.exit(any(tally[fault] for fault in FAULTS))


if __name__ == "__main__":
    main()
