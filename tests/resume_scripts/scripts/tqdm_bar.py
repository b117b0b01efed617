"""A tqdm bar that a handler moves."""

import sys

import torch
import torch.nn.functional as F
from toy import mlp, seed_everything, train_loader, update
from tqdm import tqdm

from stoker import Engine, Events
from stoker.extensions import Checkpoint, LogReport

seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
bar = tqdm(total=12, mininterval=0)


def train_step(batch):
    x, y = batch
    return update(optimizer, F.cross_entropy(model(x), y))


trainer = Engine(train_step, out=sys.argv[1])


@trainer.on(Events.ITERATION_COMPLETED)
def advance_bar(engine):
    bar.set_postfix(loss=float(engine.state.output))
    bar.update()


to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(train_loader(), max_epochs=3)
bar.close()
