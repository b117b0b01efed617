"""Ignite's scheduler, running average, progress bar and check for NaN."""

import sys

import torch
import torch.nn.functional as F
from ignite.handlers import PiecewiseLinear, ProgressBar, TerminateOnNan
from ignite.metrics import RunningAverage
from toy import mlp, seed_everything, train_loader, update

from stoker import Engine, Events, report
from stoker.extensions import Checkpoint, LogReport

seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def train_step(batch):
    x, y = batch
    return update(optimizer, F.cross_entropy(model(x), y))


trainer = Engine(train_step, out=sys.argv[1])
scheduler = PiecewiseLinear(optimizer, "lr", [(0, 0.001), (4, 0.02), (12, 0.0)])
trainer.add_event_handler(Events.ITERATION_STARTED, scheduler)
trainer.add_event_handler(Events.ITERATION_COMPLETED, TerminateOnNan())
RunningAverage(output_transform=lambda loss: loss).attach(trainer, "running_loss")
ProgressBar().attach(trainer, ["running_loss"])


@trainer.on(Events.EPOCH_COMPLETED)
def log_running_loss(engine):
    report({"smoothed": engine.state.metrics["running_loss"]})


to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(train_loader(), max_epochs=3)
