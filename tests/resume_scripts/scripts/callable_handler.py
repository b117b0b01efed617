"""A handler that is an object, and halves the rate when its patience runs out."""

import math
import sys

import torch
import torch.nn.functional as F
from toy import mlp, seed_everything, train_loader, update

from stoker import Engine, Events
from stoker.extensions import Checkpoint, LogReport


class HalveOnPlateau:
    def __init__(self, optimizer):
        self.optimizer = optimizer
        self.lowest_loss = math.inf

    def __call__(self, engine):
        loss = engine.state.metrics["loss"]
        if loss > self.lowest_loss - 0.5:
            self.optimizer.param_groups[0]["lr"] /= 2
        self.lowest_loss = min(self.lowest_loss, loss)


seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def train_step(batch):
    x, y = batch
    return update(optimizer, F.cross_entropy(model(x), y))


trainer = Engine(train_step, out=sys.argv[1])
halver = HalveOnPlateau(optimizer)
trainer.add_event_handler(Events.EPOCH_COMPLETED, halver)
to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(train_loader(), max_epochs=3)

# warns: lowest_loss
# fix: optimizer} -> optimizer, "halver": halver}
