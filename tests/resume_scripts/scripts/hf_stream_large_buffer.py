"""A Hugging Face stream from a generator, with a shuffle buffer that holds all of it."""

import sys

import datasets
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from toy import mlp, points, seed_everything, update

from stoker import Engine, Events
from stoker.extensions import Checkpoint, LogReport


def generate_rows():
    for x, y in zip(*points(40), strict=True):
        yield {"x": x.tolist(), "label": int(y)}


def collate(rows):
    return torch.tensor([row["x"] for row in rows]), torch.tensor([row["label"] for row in rows])


seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
stream = datasets.IterableDataset.from_generator(generate_rows).shuffle(seed=1, buffer_size=1000)


def train_step(batch):
    x, y = batch
    return update(optimizer, F.cross_entropy(model(x), y))


trainer = Engine(train_step, out=sys.argv[1])
trainer.add_event_handler(Events.EPOCH_STARTED, lambda engine: stream.set_epoch(engine.state.epoch))
to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(DataLoader(stream, batch_size=8, collate_fn=collate), max_epochs=3)
