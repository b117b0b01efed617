"""Strong augmentation that a handler turns off for the last epochs."""

import sys

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset
from toy import mlp, points, seed_everything, update

from stoker import Engine, Events
from stoker.extensions import Checkpoint, LogReport


def add_noise(x):
    return x + 0.5 * torch.randn_like(x)


def leave_alone(x):
    return x


class Augmented(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return self.augment(x), y


seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
dataset = Augmented(*points())
dataset.augment = add_noise


def train_step(batch):
    x, y = batch
    return update(optimizer, F.cross_entropy(model(x), y))


trainer = Engine(train_step, out=sys.argv[1])


@trainer.on(Events.EPOCH_STARTED(once=2))
# fix: @trainer.on(Events.STARTED(event_filter=lambda engine, _: engine.state.epoch >= 2))
def stop_augmenting():
    dataset.augment = leave_alone


to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(DataLoader(dataset, batch_size=8, shuffle=True), max_epochs=3)

# warns: augment
