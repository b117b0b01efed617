"""A handler that appends pseudo-labelled samples to the training list."""

import sys

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from toy import mlp, points, seed_everything, update

from stoker import Engine, Events
from stoker.extensions import Checkpoint, LogReport

seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
samples = list(zip(*points(), strict=True))
unlabelled = points(24, seed=2)[0].split(8)


def train_step(batch):
    x, y = batch
    return update(optimizer, F.cross_entropy(model(x), y))


trainer = Engine(train_step, out=sys.argv[1])


@trainer.on(Events.EPOCH_COMPLETED)
def add_pseudo_labels(engine):
    x = unlabelled[engine.state.epoch - 1]
    with torch.no_grad():
        samples.extend(zip(x, model(x).argmax(1), strict=True))


to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(DataLoader(samples, batch_size=8, shuffle=True), max_epochs=3)
