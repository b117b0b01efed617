"""A warm-up that counts its steps in a closure."""

import sys

import torch
import torch.nn.functional as F
from toy import mlp, seed_everything, train_loader, update

from stoker import Engine
from stoker.extensions import Checkpoint, LogReport


def main():
    seed_everything()
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    warmup_steps = 0

    def train_step(batch):
        nonlocal warmup_steps
        warmup_steps += 1
        optimizer.param_groups[0]["lr"] = 0.01 * min(1, warmup_steps / 8)
        x, y = batch
        return update(optimizer, F.cross_entropy(model(x), y))

    trainer = Engine(train_step, out=sys.argv[1])
    # fix: trainer.state.warmup_steps = 0
    to_save = {"model": model, "optimizer": optimizer}
    trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
    trainer.run(train_loader(), max_epochs=3)


main()

# warns: warmup_steps
# fix: warmup_steps += 1 -> trainer.state.warmup_steps += 1
# fix: warmup_steps / 8 -> trainer.state.warmup_steps / 8
