"""A dataclass of state that is passed to the step through functools.partial."""

import functools
import sys
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from toy import mlp, seed_everything, train_loader, update

from stoker import Engine
from stoker.extensions import Checkpoint, LogReport


@dataclass
class Constraint:
    multiplier: float = 0.0
    violations: list[float] = field(default_factory=list)


def train_step(model, optimizer, constraint, batch):
    x, y = batch
    logits = model(x)
    excess = logits.square().mean() - 0.01
    loss = update(optimizer, F.cross_entropy(logits, y) + constraint.multiplier * excess)
    constraint.violations.append(excess.item())
    constraint.multiplier = max(0.0, constraint.multiplier + excess.item())
    return loss


seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
constraint = Constraint()
trainer = Engine(functools.partial(train_step, model, optimizer, constraint), out=sys.argv[1])
to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(train_loader(), max_epochs=3)

# warns: multiplier
# fix: optimizer} -> optimizer, "constraint": constraint}
