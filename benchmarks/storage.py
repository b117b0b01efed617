"""What a save writes and sends, and how that grows with a run."""

import itertools
import os
import statistics
import tempfile
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from benchmarks import s3
from benchmarks.measure import ratio
from benchmarks.saving import MEGABYTES, saving_engine
from stoker import Engine, Events, sinks
from stoker.extensions import Checkpoint, LogReport


@contextmanager
def _bucket(counts_bytes):
    """Yields a function that counts the bytes that have been sent, if it is asked for."""
    s3.stay_on_loopback()
    with s3.server() as endpoint, s3.Proxy(endpoint) as proxy:
        os.environ["AWS_ENDPOINT_URL"] = proxy.endpoint if counts_bytes else endpoint
        yield lambda: sum(size for _, _, size in proxy.requests)


def _new_url():
    return f"s3://{s3.BUCKET}/{uuid.uuid4().hex}"


def _bytes_written():
    """By this process, to any file. Only Linux counts them."""
    return psutil.Process().io_counters().write_chars


def frozen_weights(rounds):
    def share_of_later_save(out, count):
        layers = [torch.nn.Linear(1000, 1000).requires_grad_(False) for _ in range(50)]
        model = torch.nn.Sequential(*layers, torch.nn.Linear(1000, 100))
        optimizer, counts = torch.optim.Adam(model[-1].parameters()), [count()]

        def step(batch):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()

        trainer = Engine(step, out=out)
        trainer.extend(LogReport(), Checkpoint({"model": model, "optimizer": optimizer}))
        trainer.add_event_handler(Checkpoint.SAVED, lambda: counts.append(count()))
        trainer.run(torch.randn(1, 2, 1000), max_epochs=5)
        first, *later = (b - a for a, b in itertools.pairwise(counts))
        return max(later) / first

    print("\nA later save with 200 MB frozen, and a head of 0.4 MB in Adam")
    with tempfile.TemporaryDirectory() as out:
        print(f"  {share_of_later_save(out, _bytes_written):.2%} of the first's bytes on the disk")
    with _bucket(counts_bytes=True) as bytes_sent:
        print(f"  {share_of_later_save(_new_url(), bytes_sent):.2%} over the wire")


def large_save(rounds):
    weights = (torch.randn(MEGABYTES * 10**6 // 4 // 100) for _ in range(100))
    model, times = torch.nn.ParameterList(weights), {"s3fs": [], "Stoker": []}
    with _bucket(counts_bytes=False), tempfile.TemporaryDirectory() as folder:
        client, file = s3.client(os.environ["AWS_ENDPOINT_URL"]), Path(folder, "weights.pt")
        torch.save(model.state_dict(), file)
        engine = saving_engine(model, _new_url(), False, times["Stoker"])

        @engine.on(Events.ITERATION_STARTED)
        def take_turn():
            os.sync()
            began = time.perf_counter()
            client.put_file(str(file), url := _new_url())
            times["s3fs"].append(time.perf_counter() - began)
            client.rm_file(url)
            for weight in model:
                weight.data[0] += 1
            os.sync()

        engine.run(range(rounds // 3 + 3))
    plain, own = (each[1 : len(times["Stoker"])] for each in times.values())
    print(f"\nSaving {MEGABYTES} MB to S3, which s3fs uploads in {statistics.median(plain):.2f} s")
    print(f"  {ratio(own, plain):.2f} times that")


def _rows(out, count):
    trainer = Engine(lambda batch: {"loss": 1 / (1 + batch)}, out=out)
    log = LogReport(trigger=(1, "iteration"), to=sinks.CSV())
    trainer.extend(log, Checkpoint({}, trigger=(1000, "iteration")))
    trainer.run(range(count))


def _saves(out, count):
    trainer = Engine(lambda batch: {"loss": 1 / (1 + batch)}, out=out)
    checkpoint = Checkpoint({}, trigger=(1, "iteration"), keep=None)
    trainer.extend(LogReport(trigger=(1, "iteration")), checkpoint)
    trainer.run(range(count))


def _files(out, count):
    def step(engine, batch):
        with engine.files.write(f"samples/{batch}.txt", sync=False) as file:
            file.write(b"a sample")

    trainer = Engine(step, out=out)
    trainer.extend(Checkpoint({}, trigger=(100, "iteration")))
    trainer.run(range(count))


def growth(rounds):
    def cost(job, out, count, count_bytes):
        before, began = count_bytes(), time.perf_counter()
        job(out, count)
        return time.perf_counter() - began, count_bytes() - before

    def compare(place, new_out, count_bytes, rounds):
        for name, job, few in (
            ("rows", _rows, 10_000),
            ("saves", _saves, 150),
            ("files", _files, 1000),
        ):
            job(new_out(), few // 10)
            pairs = [
                [cost(job, new_out(), count, count_bytes) for count in (few, 10 * few)]
                for _ in range(rounds)
            ]
            seconds, size = (statistics.median(b[i] / a[i] for a, b in pairs) for i in (0, 1))
            print(
                f"  {10 * few:7,} {name:6}{place:11}{seconds:5.1f} times the time, and "
                f"{size:4.1f} times the bytes"
            )

    print("\nTen times the work")
    with tempfile.TemporaryDirectory() as folder:
        compare("on a disk", lambda: tempfile.mkdtemp(dir=folder), _bytes_written, rounds // 5 or 1)
    with _bucket(counts_bytes=True) as bytes_sent:
        compare("on S3", _new_url, bytes_sent, 1)
