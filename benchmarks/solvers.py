"""What a solver costs inside autograd, and what it costs to check its gradient."""

import statistics
from collections import Counter

import numpy as np
import torch
from scipy.optimize import rosen, rosen_der

from benchmarks.gradient_cases import right_cases, wrong_cases
from benchmarks.measure import race, ratio
from stoker.solvers import check_gradient, differentiable


def objective(x):
    return x @ x


def gradient(x):
    return 2 * x


class ByHand(torch.autograd.Function):
    """The shortest that is right for this solver: float64 on the CPU only, no copies, no checks."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.tensor(objective(x.detach().numpy()))

    @staticmethod
    def backward(ctx, upstream):
        (x,) = ctx.saved_tensors
        return upstream * torch.from_numpy(gradient(x.detach().numpy()))


def uses(function):
    def contender(iterations, out):
        x = torch.full((100,), 0.6, dtype=torch.float64, requires_grad=True)

        def job():
            for _ in range(iterations):
                function(x).backward()

        return job

    return contender


def overhead(rounds):
    functions = {"differentiable": differentiable(objective, gradient), "by hand": ByHand.apply}
    times = race({name: (uses(each), 1000) for name, each in functions.items()}, 2 * rounds)
    ours, theirs = (statistics.median(each) for each in times.values())
    print(
        f"  forward and backward take {ratio(*times.values()):.2f} times a hand-written Function's "
        f"({ours:.1f} and {theirs:.1f} µs)"
    )


def counted(spoil=np.asarray):
    calls = Counter()
    function = differentiable(
        lambda x: calls.update(["values"]) or rosen(x),
        lambda x: calls.update(["gradients"]) or spoil(rosen_der(x)),
    )
    return function, calls


def solver_calls():
    x = torch.full((10_000,), 0.6, dtype=torch.float64, requires_grad=True)
    negated_entry = np.where(np.arange(10_000) == 1234, -1, 1)
    for title, spoil, use in [
        ("one use", np.asarray, lambda f: f(x).backward()),
        ("one use under no_grad", np.asarray, torch.no_grad()(lambda f: f(x))),
        ("checking a right gradient", np.asarray, lambda f: check_gradient(f, x)),
        ("naming a wrong sign", np.negative, lambda f: check_gradient(f, x)),
        ("locating a wrong entry", negated_entry.__mul__, lambda f: check_gradient(f, x)),
        ("gradcheck", np.asarray, lambda f: torch.autograd.gradcheck(f, (x,), atol=1e-3)),
    ]:
        function, calls = counted(spoil)
        use(function)
        print(f"  {title:27}{calls['values']:6} values{calls['gradients']:7} gradients")


def verdicts(seeds):
    right = [case.check() for case in right_cases(seeds)]
    caught = sum(not case.check() for case in wrong_cases(seeds))
    costs = [each.evaluations for each in right]
    print(
        f"  {sum(not each for each in right)} false alarms in {len(seeds)} right gradients "
        f"({sum(cost <= 30 for cost in costs)} within 30 evaluations, at most {max(costs)}); "
        f"{caught} of {len(seeds)} wrong ones caught"
    )


def run(rounds):
    print("\nSolvers")
    overhead(rounds)
    solver_calls()
    verdicts(range(200))
