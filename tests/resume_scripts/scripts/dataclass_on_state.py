"""A dataclass of running figures on the engine's state, which the step knows by its own name."""

import sys
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from toy import mlp, seed_everything, train_loader, update

from stoker import Engine
from stoker.extensions import Checkpoint, LogReport


@dataclass
class Progress:
    samples_seen: int = 0
    baseline: float | None = None
    recent: list[float] = field(default_factory=list)


seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
progress = Progress()


def train_step(batch):
    x, y = batch
    loss = F.cross_entropy(model(x), y)
    update(optimizer, loss / (progress.baseline or 1.0))
    progress.samples_seen += len(x)
    progress.recent = [*progress.recent[-2:], loss.item()]
    progress.baseline = sum(progress.recent) / len(progress.recent)
    return {"loss": loss, "samples": progress.samples_seen}


trainer = Engine(train_step, out=sys.argv[1])
trainer.state.progress = progress
to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(train_loader(), max_epochs=3)
