"""A global that holds the time at which the epoch began."""

import sys
import time

import torch
import torch.nn.functional as F
from toy import mlp, seed_everything, train_loader, update

from stoker import Engine, Events
from stoker.extensions import Checkpoint, LogReport

seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
epoch_began = time.perf_counter()


def train_step(batch):
    x, y = batch
    return update(optimizer, F.cross_entropy(model(x), y))


trainer = Engine(train_step, out=sys.argv[1])


@trainer.on(Events.EPOCH_STARTED)
def start_clock():
    global epoch_began
    epoch_began = time.perf_counter()


@trainer.on(Events.EPOCH_COMPLETED)
def print_duration():
    print(f"the epoch took {time.perf_counter() - epoch_began:.3f}s")


to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(train_loader(), max_epochs=3)

# warns: epoch_began
# fix: Checkpoint(to_save, -> Checkpoint(to_save, ignore=["epoch_began*"],
