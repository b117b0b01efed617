"""The logging module with a file handler, print, and a start time in a global."""

import logging
import sys
import time

import torch
import torch.nn.functional as F
from toy import mlp, seed_everything, train_loader, update

from stoker import Engine, Events
from stoker.extensions import Checkpoint, LogReport

START = time.time()
logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
logger = logging.getLogger("train")
logger.addHandler(logging.FileHandler("train.log"))
seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def train_step(batch):
    x, y = batch
    return update(optimizer, F.cross_entropy(model(x), y))


trainer = Engine(train_step, out=sys.argv[1])


@trainer.on(Events.ITERATION_COMPLETED(every=2))
def log_loss(engine):
    logger.info("iteration %d, loss %.3f", engine.state.iteration, engine.state.output)


@trainer.on(Events.EPOCH_COMPLETED)
def print_time(engine):
    print(f"epoch {engine.state.epoch} ended after {time.time() - START:.1f}s")


to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(train_loader(), max_epochs=3)
