"""Runs Stoker and its peers in turn, and prints ratios of CPU time."""

import argparse
import platform
import statistics
from importlib.metadata import version

import torch

from benchmarks import (
    digits,
    growth,
    inventory,
    overhead,
    ranks,
    resume_peers,
    saving,
    sequence_grid,
    sequences,
    sinks,
    solver_speed,
    solvers,
    storage,
    sweeps,
    trackers,
    training,
)
from benchmarks.measure import race, ratio

PACKAGES = ("torch", "pytorch-ignite", "pytorch-pfn-extras", "lightning", "accelerate", "torchdata")


def compare_overhead(title, work, rounds):
    times = race(overhead.contenders(work), rounds)
    print(f"\n{title}")
    for name, each in times.items():
        print(
            f"  {name:11}{statistics.median(each):9.2f} µs an iteration"
            f"{ratio(each, times['Stoker']):9.2f} times Stoker's"
        )


def rows(rounds):
    print("\nA row per iteration")
    pfn_extras = overhead.with_pfn_extras("logged", trigger=(1, "iteration"))
    for name, contender, few in (
        ("Stoker, JSON array", growth.row_per_iteration("log"), 10_000),
        ("Stoker, JSON Lines", growth.row_per_iteration("log.jsonl"), 10_000),
        ("pfn-extras", pfn_extras, 100),
    ):
        sizes = {"few": (contender, few), "many": (contender, 10 * few)}
        times = race(sizes, max(rounds // 3, 1))
        print(
            f"  {name:19}{10 * few:7} rows take {10 * ratio(times['many'], times['few']):5.1f} "
            f"times the time of {few}, at {statistics.median(times['many']):.1f} µs a row"
        )


def memory(rounds):
    early, late = growth.bytes_in_use([10_000, 1_000_000])
    print("\nA million iterations in one window")
    print(f"  {late - early:+} bytes from iteration 10,000 to the last")


def demo(rounds):
    # Many short rounds: the difference is smaller than the machine's drift over a long one.
    times = race({"Stoker": (digits.with_stoker, 2), "by hand": (digits.by_hand, 2)}, 8 * rounds)
    ratios = [a / b for a, b in zip(times["Stoker"], times["by hand"], strict=True)]
    low, middle, high = statistics.quantiles(ratios)
    print("\nThe demo's job, plots apart")
    print(f"  {middle:.3f} times a hand-written loop (quartiles {low:.3f} and {high:.3f})")


WORK = {
    "empty": lambda rounds: compare_overhead("Empty step", "empty", rounds),
    "handlers": lambda rounds: compare_overhead("Ten periodic handlers", "handlers", rounds),
    "logged": lambda rounds: compare_overhead("Two tensors averaged and logged", "logged", rounds),
    "rows": rows,
    "memory": memory,
    "demo": demo,
    "fine-tune": training.fine_tune,
    "ema": training.ema,
    "timing": training.timing,
    "predict": training.prediction,
    "save": saving.large_save,
    "frozen": storage.frozen_weights,
    "save-s3": storage.large_save,
    "storage-growth": storage.growth,
    "resume": saving.late_resume,
    "not-due": saving.not_due,
    "inventory": inventory.language_model,
    "long-list": inventory.long_list,
    "verify": inventory.verify,
    "resume-memory": inventory.peak_memory,
    "ranks": ranks.run,
    "peers": resume_peers.compare,
    "sequences": sequences.speed,
    "sequence-variants": sequences.variants,
    "sequence-growth": sequences.growth,
    "sequence-grid": sequence_grid.run,
    "sinks": sinks.run,
    "sweeps": sweeps.run,
    "trackers": trackers.run,
    "solvers": solvers.run,
    "minimize": solver_speed.run,
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print(f"Python {platform.python_version()},", ", ".join(f"{p} {version(p)}" for p in PACKAGES))
    for name in arguments.only:
        WORK[name](arguments.rounds)


if __name__ == "__main__":
    main()
