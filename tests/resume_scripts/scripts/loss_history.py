"""A list of losses that is only printed at the end."""

import sys

import torch
import torch.nn.functional as F
from toy import mlp, seed_everything, train_loader, update

from stoker import Engine, Events
from stoker.extensions import Checkpoint, LogReport

seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
loss_history = []


def train_step(batch):
    x, y = batch
    return update(optimizer, F.cross_entropy(model(x), y))


trainer = Engine(train_step, out=sys.argv[1])


@trainer.on(Events.ITERATION_COMPLETED)
def remember_loss(engine):
    loss_history.append(engine.state.output.item())


to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(train_loader(), max_epochs=3)
print("lowest loss:", min(loss_history))

# warns: loss_history
# fix: Checkpoint(to_save, -> Checkpoint(to_save, ignore=["loss_history*"],
