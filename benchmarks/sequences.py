"""Pack, forward, pad and backward, against torch's packed path and its dense padded call."""

import itertools
import statistics
import time
from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.nn.utils import rnn as torch_rnn

from benchmarks.measure import race, ratio
from stoker import rnn

INPUTS = 64
KINDS = ("LSTM", "GRU")
WAYS = ("Stoker", "packed", "dense")


@dataclass(frozen=True)
class Case:
    batch: int
    steps: int
    lengths: str = "uniform"
    units: int = 128
    training: bool = True
    autocast: bool = False
    layers: int = 1  # Two are also bidirectional.
    threads: int = 1

    def draw(self, generator):
        """A new batch each time, as in training: oneDNN is faster on shapes that it has met."""
        least, most = {
            "uniform": (1, self.steps),
            "similar": (self.steps - self.steps // 10, self.steps),
            "equal": (self.steps, self.steps),
            "one long": (1, 10),
        }[self.lengths]
        lengths = torch.randint(least, most + 1, (self.batch,), generator=generator)
        lengths[self.batch // 2] = self.steps
        x = torch.randn(self.steps, self.batch, INPUTS, generator=generator)
        return x.requires_grad_(), lengths


def contender(way, kind, case):
    torch.manual_seed(0)
    home, functions = (nn, torch_rnn) if way in ("packed", "dense") else (rnn, rnn)
    module = getattr(home, kind)(INPUTS, case.units, case.layers, bidirectional=case.layers > 1)
    # Stoker's second call gets batches of its own, or oneDNN would have met all their shapes.
    generator = torch.Generator().manual_seed(int(way == "lengths="))

    def call(x, lengths):
        if way == "dense":
            return module(x)[0]
        if way == "lengths=":
            return module(x, lengths=lengths)[0]
        output, _ = module(functions.pack_padded_sequence(x, lengths, enforce_sorted=False))
        return functions.pad_packed_sequence(output)[0]

    def set_up(iterations, out):
        batches = [case.draw(generator) for _ in range(iterations)]
        module.zero_grad()

        @torch.set_grad_enabled(case.training)
        def job():
            for batch in batches:
                with torch.autocast("cpu", enabled=case.autocast):
                    output = call(*batch)
                if case.training:
                    output.sum().backward()
            return output

        return job

    return set_up


def times_of(kind, case, rounds, ways=WAYS):
    iterations = max(1, min(20, 256_000 // (case.batch * case.steps * case.units)))
    # CPU time would count a second thread's waiting as work.
    clock = time.process_time if case.threads == 1 else time.perf_counter
    threads = torch.get_num_threads()
    torch.set_num_threads(case.threads)
    try:
        return race({way: (contender(way, kind, case), iterations) for way in ways}, rounds, clock)
    finally:
        torch.set_num_threads(threads)


def peak_bytes(way, kind, case):
    """The most that torch's allocator holds at once during a batch, beyond weights and input."""
    job = contender(way, kind, case)(1, None)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        job()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def compare(title, case, rounds):
    line = f"  {title:26}{case.batch:3} x {case.steps:<4}"
    for kind in KINDS:
        times = times_of(kind, case, rounds if case.steps < 100 else max(rounds // 3, 1))
        packed, dense = (ratio(times[way], times["Stoker"]) for way in WAYS[1:])
        milliseconds = statistics.median(times["Stoker"]) / 1000
        line += f"  {kind}{milliseconds:7.1f} ms, packed{packed:6.2f}, dense{dense:6.2f}"
    print(line, flush=True)


def speed(rounds):
    print("\nSequences: Stoker's time for a batch, and how many times that torch takes")
    for batch, steps in ((64, 20), (64, 50), (64, 200), (32, 500)):
        compare("Training", Case(batch, steps), rounds)


def variants(rounds):
    print("\nSequences: other work, and other lengths")
    usual = Case(64, 50)
    for title, case in (
        ("Two threads", replace(usual, threads=2)),
        ("Two bidirectional layers", replace(usual, layers=2)),
        ("Inference", replace(usual, training=False)),
        ("Inference", Case(32, 500, training=False)),
        ("Inference", Case(8, 10, training=False)),
        ("Equal lengths", replace(usual, lengths="equal")),
        ("A batch of one", Case(1, 50, "equal")),
        ("A batch of one, inference", Case(1, 50, "equal", training=False)),
        ("One long among short", Case(64, 200, "one long")),
    ):
        compare(title, case, rounds)


def growth(rounds):
    print("\nSequences: peak memory in training, and growth with the length")
    for kind in KINDS:
        peaks = (f"{way} {peak_bytes(way, kind, Case(64, 200)) / 1e6:.0f} MB" for way in WAYS)
        print(f"  {kind:5} 64 x 200:", ", ".join(peaks))
        cases = {"short": Case(8, 500), "long": Case(8, 5000)}
        contenders = {name: (contender("Stoker", kind, case), 1) for name, case in cases.items()}
        times = race(contenders, max(rounds // 3, 1))
        short, long = (peak_bytes("Stoker", kind, case) for case in cases.values())
        print(
            f"  {kind:5} 8 x 5,000 takes {ratio(times['long'], times['short']):.1f} times the time "
            f"of 8 x 500, and {long / short:.1f} times the memory"
        )
