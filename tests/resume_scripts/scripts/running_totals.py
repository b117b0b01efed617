"""A dict of totals that the step adds to, and a handler reports and clears."""

import sys
from collections import defaultdict

import torch
import torch.nn.functional as F
from toy import mlp, seed_everything, train_loader, update

from stoker import Engine, Events, report
from stoker.extensions import Checkpoint, LogReport

seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
totals = defaultdict(float)


def train_step(batch):
    x, y = batch
    logits = model(x)
    totals["correct"] += (logits.argmax(1) == y).sum().item()
    totals["seen"] += len(y)
    return update(optimizer, F.cross_entropy(logits, y))


trainer = Engine(train_step, out=sys.argv[1])


@trainer.on(Events.EPOCH_COMPLETED)
def report_accuracy():
    report({"accuracy": totals["correct"] / totals["seen"]})
    totals.clear()


to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(train_loader(), max_epochs=3)

# warns: totals
# fix: optimizer} -> optimizer, "totals": totals}
