"""Times the recurrent layers in every cell of a grid, against torch's packed and dense calls."""

import argparse
import itertools
import statistics

import torch

from benchmarks.measure import ratio
from benchmarks.sequences import KINDS, Case, times_of

AXES = {
    "kind": KINDS,
    "precision": ("float32", "bfloat16"),
    "mode": ("training", "inference"),
    "units": (32, 128, 384),
    "lengths": ("uniform", "similar"),
    "steps": (10, 50, 200),
}
BATCH = 64
LIMITS = {"packed": 1.1, "dense": 1.25}
"""The most that Stoker may take, in times torch's. That for the dense call holds in training."""


def measure_cell(kind, precision, mode, units, lengths, steps, *, batch, rounds):
    """Stoker's milliseconds, and how many times each of torch's calls that is."""
    case = Case(batch, steps, lengths, units, mode == "training", precision == "bfloat16")
    # A large cell takes seconds a round, and varies less.
    times = times_of(kind, case, max(1, min(rounds, rounds * 1500 // (units * steps)), rounds // 5))
    ratios = {way: ratio(times["Stoker"], times[way]) for way in LIMITS}
    return statistics.median(times["Stoker"]) / 1000, ratios


def run(rounds, axes=AXES, batch=BATCH):
    print(f"\nSequences: Stoker's time for a batch of {batch}, and how many times torch's that is")
    results = {way: {} for way in LIMITS}
    for cell in itertools.product(*axes.values()):
        milliseconds, ratios = measure_cell(*cell, batch=batch, rounds=rounds)
        title = "{:4} {:8} {:9} {:3} units, {} up to {:3}".format(*cell)
        for way in LIMITS if "training" in cell else ["packed"]:
            results[way][title] = ratios[way]
        shown = "".join(f"  {way}{value:5.2f}" for way, value in ratios.items())
        print(f"  {title}{milliseconds:8.1f} ms{shown}", flush=True)
    for way, limit in LIMITS.items():
        over = {title: value for title, value in results[way].items() if value > limit}
        print(f"  {len(over)} of {len(results[way])} cells take over {limit} times the {way} call")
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
