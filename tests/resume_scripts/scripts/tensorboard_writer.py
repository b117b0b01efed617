"""A SummaryWriter in a folder named after the time of the start."""

import sys
import time

import torch
import torch.nn.functional as F
from torch.utils.tensorboard import SummaryWriter
from toy import mlp, seed_everything, train_loader, update

from stoker import Engine, Events
from stoker.extensions import Checkpoint, LogReport

run_name = f"mlp-{time.time_ns()}"
writer = SummaryWriter(f"tensorboard/{run_name}")
seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def train_step(engine, batch):
    x, y = batch
    loss = update(optimizer, F.cross_entropy(model(x), y))
    writer.add_scalar("train/loss", loss, engine.state.iteration)
    return loss


trainer = Engine(train_step, out=sys.argv[1])
trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: print("curves are in", run_name))
to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(train_loader(), max_epochs=3)
writer.close()
