"""Times the recurrent layers in every cell of a grid, against torch's packed and dense calls."""

import argparse
import gc
import itertools
import statistics
from collections import defaultdict

import torch

from benchmarks.measure import cpu_seconds, ratio
from benchmarks.sequences import KINDS, Case, contender, times_of
from stoker.rnn.internals import HAS_FAST_BFLOAT16

AXES = {
    "kind": KINDS,
    "precision": ("float32", "bfloat16"),
    "mode": ("training", "inference"),
    "units": (32, 128, 384),
    "lengths": ("uniform", "similar"),
    "steps": (10, 50, 200),
}
BATCH = 64
CALLS = ("Stoker", "lengths=")
"""Stoker's layer between its packing functions, and on the padded batch with `lengths=`."""
LIMITS = {"packed": 1.1, "dense": 1.25}
"""The most that Stoker should take, in times torch's call. The dense one counts in training."""


def measure_cell(kind, precision, mode, units, lengths, steps, *, batch, rounds):
    """Stoker's milliseconds, and the ratio of each of its calls to each of torch's."""
    case = Case(batch, steps, lengths, units, mode == "training", precision == "bfloat16")
    peers = list(LIMITS) if case.training else ["packed"]
    # A large cell takes seconds a round, and varies less.
    rounds = max(1, rounds // 5, min(rounds, rounds * 2000 // (units * steps)))
    if case.training and units * steps > 10_000:
        # torch's packed path is quadratic, and would take most of the time, so run it once.
        times = times_of(kind, case, rounds, [*CALLS, "dense"])
        times["packed"] = [1e6 * cpu_seconds(contender("packed", kind, case), 1)] * rounds
    else:
        times = times_of(kind, case, rounds, [*CALLS, *peers])
    ratios = {(peer, call): ratio(times[call], times[peer]) for peer in peers for call in CALLS}
    return statistics.median(times["Stoker"]) / 1000, ratios


def run(rounds, axes=AXES, batch=BATCH):
    print(f"\nSequences: Stoker's time for a batch of {batch}, and how many times torch's that is,")
    print("first with the packing functions and then with lengths=")
    if "bfloat16" in axes["precision"] and not HAS_FAST_BFLOAT16:
        print("  This CPU has no bfloat16 instructions, so those cells are left out.")
        axes = axes | {"precision": [each for each in axes["precision"] if each != "bfloat16"]}
    gc.freeze()  # Or the collection before each round takes longer than most rounds.
    results = defaultdict(dict)
    for cell in itertools.product(*axes.values()):
        milliseconds, ratios = measure_cell(*cell, batch=batch, rounds=rounds)
        title = "{:4} {:8} {:9} {:3} units, {} up to {:3}".format(*cell)
        line = f"  {title}{milliseconds:7.1f} ms"
        for (peer, call), value in ratios.items():
            results[peer, call][title] = value
            line += f", {peer}{value:5.2f}" if call == CALLS[0] else f"{value:5.2f}"
        print(line, flush=True)
    gc.unfreeze()
    for (peer, call), values in results.items():
        over = {title: value for title, value in values.items() if value > LIMITS[peer]}
        print(
            f"  {call} over {peer}: median {statistics.median(values.values()):.2f}, highest "
            f"{max(values.values()):.2f}; {len(over)} of {len(values)} cells above {LIMITS[peer]}"
        )
        for title, value in over.items():
            print(f"    {title}{value:6.2f}")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sequence_grid", description=__doc__)
    for name, values in AXES.items():
        choices = None if isinstance(values[0], int) else values
        parser.add_argument(
            f"--{name}", nargs="+", type=type(values[0]), choices=choices, default=values
        )
    parser.add_argument("--batch", type=int, default=BATCH)
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    run(arguments.rounds, {name: getattr(arguments, name) for name in AXES}, arguments.batch)


if __name__ == "__main__":
    main()
