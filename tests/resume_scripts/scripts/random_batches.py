"""A dataclass config, no loader, and a rate that the step sets from the iteration."""

import math
import sys
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from toy import mlp, points, seed_everything, update

from stoker import Engine
from stoker.extensions import Checkpoint, LogReport


@dataclass
class Config:
    out: str
    lr: float = 0.02
    batch_size: int = 8
    steps: int = 12


config = Config(sys.argv[1])
seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
x, y = points(64)


def train_step(engine, _):
    for group in optimizer.param_groups:
        group["lr"] = config.lr * math.cos(engine.state.iteration / config.steps)
    index = torch.randint(len(x), (config.batch_size,))
    return update(optimizer, F.cross_entropy(model(x[index]), y[index]))


trainer = Engine(train_step, out=config.out)
to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(max_iters=config.steps, epoch_length=4)
