"""Experience replay from a deque of namedtuples that is kept on the engine's state."""

import random
import sys
from collections import deque, namedtuple

import torch
import torch.nn.functional as F
from toy import mlp, seed_everything, train_loader, update

from stoker import Engine
from stoker.extensions import Checkpoint, LogReport

Transition = namedtuple("Transition", "observation action reward")
seed_everything()
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def train_step(batch):
    for observation, label in zip(*batch, strict=True):
        action = random.randrange(3)
        memory.append(Transition(observation, action, float(action == label)))
    sample = random.sample(memory, 8)
    values = model(torch.stack([each.observation for each in sample]))
    chosen = values[range(8), [each.action for each in sample]]
    return update(optimizer, F.mse_loss(chosen, torch.tensor([each.reward for each in sample])))


trainer = Engine(train_step, out=sys.argv[1])
memory = trainer.state.memory = deque(maxlen=20)
to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(train_loader(), max_epochs=3)
