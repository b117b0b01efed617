"""A GPT-2 with tied weights, which generates a sample after each epoch."""

import sys

import torch
from torch.utils.data import DataLoader
from toy import seed_everything, tokens, update
from transformers import GPT2Config, GPT2LMHeadModel

from stoker import Engine, Events
from stoker.extensions import Checkpoint, LogReport

seed_everything()
config = GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)


def train_step(ids):
    model.train()
    return update(optimizer, model(ids, labels=ids).loss)


trainer = Engine(train_step, out=sys.argv[1])


@trainer.on(Events.EPOCH_COMPLETED)
def print_sample():
    model.eval()
    print(model.generate(tokens(1, 2), max_new_tokens=2, do_sample=True, pad_token_id=0))


to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(DataLoader(tokens(), batch_size=8, shuffle=True), max_epochs=3)
