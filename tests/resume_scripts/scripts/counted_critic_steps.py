"""A WGAN that trains its generator on every third step of an itertools.count."""

import itertools
import sys

import torch
from toy import mlp, seed_everything, train_loader, update

from stoker import Engine
from stoker.extensions import Checkpoint, LogReport

seed_everything()
generator, critic = mlp(4, 6), mlp(6, 1)
opt_g, opt_c = (torch.optim.RMSprop(net.parameters()) for net in (generator, critic))
critic_steps = itertools.count(1)


def train_step(engine, batch):
    fake = generator(torch.randn(8, 4))
    loss = update(opt_c, critic(fake.detach()).mean() - critic(batch[0]).mean())
    for parameter in critic.parameters():
        parameter.data.clamp_(-0.3, 0.3)
    if next(critic_steps) % 3 == 0:
        update(opt_g, -critic(fake).mean())
    return loss


trainer = Engine(train_step, out=sys.argv[1])
to_save = {"generator": generator, "critic": critic, "opt_g": opt_g, "opt_c": opt_c}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(train_loader(), max_epochs=3)

# warns: critic_steps
# fix: next(critic_steps) -> engine.state.iteration
