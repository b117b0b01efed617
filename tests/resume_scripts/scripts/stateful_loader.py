"""torchdata's StatefulDataLoader, and the best weights loaded when the run completes."""

import sys

import torch
import torch.nn.functional as F
from torch.utils.data import TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader
from toy import mlp, points, seed_everything, update, val_loader

from stoker import Engine, Events
from stoker.extensions import Checkpoint, Evaluate, KeepBest, LogReport

seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def train_step(batch):
    x, y = batch
    return update(optimizer, F.cross_entropy(model(x), y))


def val_step(batch):
    x, y = batch
    return {"loss": F.cross_entropy(model(x), y)}


trainer = Engine(train_step, out=sys.argv[1])
trainer.extend(Evaluate(model, val_step, val_loader()), KeepBest(model, minimize="val/loss"))


@trainer.on(Events.COMPLETED)
def load_best(engine):
    model.load_state_dict(torch.load(engine.out / "best.pt"))


to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(StatefulDataLoader(TensorDataset(*points()), batch_size=8, shuffle=True), max_epochs=3)
