"""Q-learning on a chain, with a target network and a global deque of namedtuples."""

import copy
import random
import sys
from collections import deque, namedtuple

import torch
import torch.nn.functional as F
from torch import nn
from toy import seed_everything, update

from stoker import Engine
from stoker.extensions import Checkpoint, LogReport

Transition = namedtuple("Transition", "position action reward next_position")
seed_everything()
model = nn.Embedding(5, 2)
target = copy.deepcopy(model).requires_grad_(False)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
replay_memory = deque(maxlen=16)


def train_step(_):
    position = 2
    for _ in range(4):
        action = random.randrange(2)
        next_position = min(max(position + 2 * action - 1, 0), 4)
        replay_memory.append(Transition(position, action, float(next_position == 4), next_position))
        position = next_position
    batch = Transition(*map(torch.tensor, zip(*random.sample(replay_memory, 4), strict=True)))
    returns = batch.reward + 0.9 * target(batch.next_position).amax(1)
    return update(optimizer, F.huber_loss(model(batch.position)[range(4), batch.action], returns))


trainer = Engine(train_step, out=sys.argv[1])
trainer.add_event_handler((5, "iteration"), lambda: target.load_state_dict(model.state_dict()))
to_save = {"model": model, "target": target, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(max_epochs=3, epoch_length=4)

# warns: replay_memory
# fix: optimizer} -> optimizer, "replay_memory": replay_memory}
