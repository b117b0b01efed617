"""`minimize` against CasADi and cvxpylayers, and how its time and memory grow with the size."""

import gc
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

from benchmarks.measure import race, ratio
from benchmarks.solver_problems import (
    portfolio,
    random_qps,
    solve_qps,
    solve_qps_in_cvxpylayers,
    van_der_pol,
    van_der_pol_in_casadi,
)

FIRST_STATE = [0.0, 1.0]


def timed(jobs, rounds):
    """Each job's milliseconds in each round. A job includes its own set-up."""
    times = race({name: (lambda *_, job=job: job, 1) for name, job in jobs.items()}, rounds)
    return {name: [each / 1000 for each in values] for name, values in times.items()}


def control_with_gradient(steps):
    first = torch.tensor(FIRST_STATE, dtype=torch.float64, requires_grad=True)
    (van_der_pol(steps, first).x ** 2).sum().backward()


def against_casadi(rounds):
    first = torch.tensor(FIRST_STATE, dtype=torch.float64)
    for steps in (333, 3333):
        jobs = {
            "Stoker": lambda steps=steps: van_der_pol(steps, first).value,
            "MX": lambda steps=steps: van_der_pol_in_casadi(steps, FIRST_STATE, "MX")["f"],
            "SX": lambda steps=steps: van_der_pol_in_casadi(steps, FIRST_STATE, "SX")["f"],
        }
        values = [float(job()) for job in jobs.values()]
        np.testing.assert_allclose(values, values[0], rtol=1e-6)
        ours, by_matrices, by_scalars = timed(jobs, rounds).values()
        print(
            f"  Van der Pol, {3 * steps:5,} variables: {statistics.median(ours):5.0f} ms, "
            f"{ratio(ours, by_matrices):.1f} times CasADi's with MX, "
            f"{ratio(ours, by_scalars):.1f} with SX"
        )


def print_peak_memory(steps):
    """How far one solve and its backward pass raise the peak, after a small one to warm up."""

    def megabytes(name):
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(name)) / 1024

    torch.set_num_threads(1)
    control_with_gradient(50)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = megabytes("VmRSS")
    control_with_gradient(steps)
    print(megabytes("VmHWM") - before)


def growth(rounds):
    sizes = 333, 3333
    few, many = timed({s: lambda s=s: control_with_gradient(s) for s in sizes}, rounds).values()
    print(f"  Ten times the variables, forward and backward: {ratio(many, few):.1f} times the time")
    if sys.platform == "linux":
        code = "from benchmarks.solver_speed import print_peak_memory as f; f({})"
        few, many = (
            float(subprocess.check_output([sys.executable, "-c", code.format(s)])) for s in sizes
        )
        print(f"    and {many / few:.1f} times the memory ({few:.1f} and {many:.1f} MB)")


def against_cvxpylayers(rounds):
    params = random_qps()
    solvers = {
        "batched": lambda: solve_qps(*params).x,
        "cvxpylayers": lambda: solve_qps_in_cvxpylayers(*params),
    }
    torch.testing.assert_close(*(solve() for solve in solvers.values()), rtol=0, atol=5e-3)
    jobs = {name: lambda s=solve: (s() ** 2).sum().backward() for name, solve in solvers.items()}
    ours, theirs = timed(jobs, rounds).values()
    print(
        f"  128 QPs, forward and backward, batched: {statistics.median(ours):.0f} ms, "
        f"{ratio(ours, theirs):.2f} times cvxpylayers's"
    )


def dense(size, rounds):
    solve = portfolio(size)
    contenders = {
        "backward": (lambda *_: (solve().x ** 2).sum().backward, 1),
        "forward": (lambda *_: solve, 1),
    }
    times = race(contenders, rounds)
    print(
        f"  A dense quadratic, {size:4} variables and {size * size + size:9,} params: forward "
        f"{statistics.median(times['forward']) / 1000:5.0f} ms, backward "
        f"{ratio(*times.values()):.3f} times that"
    )


def run(rounds):
    print("\nminimize")
    gc.freeze()  # Or the collection before each job would take longer than the job.
    for compare in (against_casadi, growth, against_cvxpylayers):
        compare(max(rounds // 3, 1))
    for size in (10, 100):
        dense(size, rounds)
    dense(1000, 1)
    gc.unfreeze()
