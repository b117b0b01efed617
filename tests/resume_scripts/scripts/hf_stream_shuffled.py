"""A Hugging Face stream with a shuffle buffer, which its state_dict leaves out."""

import sys

import datasets
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from toy import mlp, points, seed_everything, update

from stoker import Engine
from stoker.extensions import Checkpoint, LogReport

seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
x, y = points(48)
dataset = datasets.Dataset.from_dict({"x": x.tolist(), "label": y.tolist()})
stream = dataset.to_iterable_dataset().shuffle(seed=0, buffer_size=40)


def train_step(batch):
    return update(optimizer, F.cross_entropy(model(batch["x"]), batch["label"]))


trainer = Engine(train_step, out=sys.argv[1])
to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(DataLoader(stream.with_format("torch"), batch_size=8), max_epochs=3)
