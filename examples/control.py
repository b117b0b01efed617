"""Learn a controller's cost from what an expert did, by differentiating model-predictive control.

    python examples/control.py [--out DIR] [--epochs N]

An expert brings a batch of swinging pendulums to rest with a weak motor. The learner solves the
same control problems with a cost of its own, and is trained to choose the expert's torques. Each
solve starts from the one before it. Stop the training at any moment, and it goes on to the same
bits when you run it again. Needs cyipopt.
"""

import argparse

import torch
from torch import nn

from stoker import Engine, sinks
from stoker.extensions import Checkpoint, LogReport
from stoker.solvers import minimize

HORIZON, DT, MOST_TORQUE = 12, 0.15, 2.0
EXPERT_WEIGHTS = torch.tensor([8.0, 2.0], dtype=torch.float64)


def advance(state, torque):
    """One step of the pendulum. A state is an angle and a speed."""
    angle, speed = state.unbind(-1)
    speed = speed + DT * (torque - 3 * angle.sin())
    return torch.stack([angle + DT * speed, speed], -1)


def plan(states, weights, start=None):
    """The best plan from each state. A row of a plan is a torque, and the state that follows it."""

    def cost(x, state):
        return (weights * x[:, 1:] ** 2).sum() + (x[:, 0] ** 2).sum()

    def defects(x, state):
        return x[:, 1:] - advance(torch.cat([state[None], x[:-1, 1:]]), x[:, 0])

    return minimize(
        cost,
        states.new_zeros(len(states), HORIZON, 3),
        states,
        constraints=defects,
        constraint_bounds=(0, 0),
        bounds=([-MOST_TORQUE, None, None], [MOST_TORQUE, None, None]),
        batched=True,
        start=start,
    )


def demonstrations(pendulums=8, steps=10):
    """For each step in time, the pendulums' states and the torques that the expert chose."""
    generator = torch.Generator().manual_seed(0)
    states = 2 * torch.rand(pendulums, 2, generator=generator, dtype=torch.float64) - 1
    batches, result = [], None
    for _ in range(steps):
        result = plan(states, EXPERT_WEIGHTS, start=result)
        torques = result.x[:, 0, 0]
        batches.append((states, torques))
        states = advance(states, torques)
    return batches


class Cost(nn.Module):
    """The weights of the angle and of the speed, beside a weight of 1 for the torque."""

    def __init__(self):
        super().__init__()
        self.log_weights = nn.Parameter(torch.zeros(2, dtype=torch.float64))

    def forward(self):
        return self.log_weights.exp()


def make_trainer(model, out):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.2, betas=(0.8, 0.99))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.98)

    def step(batch):
        states, torques = batch
        optimizer.zero_grad()
        result = plan(states, model(), start=trainer.state.warm_start)
        loss = ((result.x[:, 0, 0] - torques) ** 2).mean()
        loss.backward()
        optimizer.step()
        scheduler.step()
        # The next solve depends on this one, so it is kept where a checkpoint saves it.
        trainer.state.warm_start = result.state_dict()
        return {"loss": loss, "solver_iterations": result.iterations.double().mean()}

    trainer = Engine(step, out=out)
    trainer.state.warm_start = None
    trainer.extend(
        LogReport(to=[sinks.Table()]),
        Checkpoint({"model": model, "optimizer": optimizer, "scheduler": scheduler}),
    )
    return trainer


def main():
    parser = argparse.ArgumentParser(description="Learn a cost through model-predictive control.")
    parser.add_argument("--out", default="runs/control", metavar="DIR", help="the run's folder")
    parser.add_argument("--epochs", type=int, default=8, metavar="N", help="of 10 batches each")
    arguments = parser.parse_args()

    model = Cost()
    make_trainer(model, arguments.out).run(demonstrations(), max_epochs=arguments.epochs)
    for name, weights in (("Learned", model()), ("Expert's", EXPERT_WEIGHTS)):
        print("{} weights: angle {:.2f}, speed {:.2f}".format(name, *weights.tolist()))


if __name__ == "__main__":
    main()
