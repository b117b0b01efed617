"""The best weights saved by hand, with the best loss in a global."""

import math
import sys

import torch
import torch.nn.functional as F
from toy import mlp, seed_everything, train_loader, update, val_loader

from stoker import Engine, Events
from stoker.extensions import Checkpoint, Evaluate, LogReport

seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
best_loss = math.inf


def train_step(batch):
    x, y = batch
    return update(optimizer, F.cross_entropy(model(x), y))


def val_step(batch):
    x, y = batch
    return {"loss": F.cross_entropy(model(x), y)}


trainer = Engine(train_step, out=sys.argv[1])
# fix: trainer.state.best_loss = math.inf
trainer.extend(Evaluate(model, val_step, val_loader()))


@trainer.on(Events.EPOCH_COMPLETED)
def save_if_better(engine):
    global best_loss
    loss = engine.state.metrics["val/loss"]
    if loss < best_loss - 0.5:
        best_loss = loss
        torch.save(model.state_dict(), engine.out / "best.pt")


to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(train_loader(), max_epochs=3)

# warns: best_loss
# fix: loss < best_loss -> loss < engine.state.best_loss
# fix: best_loss = loss -> engine.state.best_loss = loss
