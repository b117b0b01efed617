"""A BERT classifier from a config, with the warm-up schedule of transformers."""

import sys

import torch
from torch.utils.data import DataLoader
from toy import seed_everything, tokens, update
from transformers import BertConfig, BertForSequenceClassification, get_linear_schedule_with_warmup

from stoker import Engine
from stoker.extensions import Checkpoint, LogReport

seed_everything()
config = BertConfig(
    vocab_size=16, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
)
model = BertForSequenceClassification(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = get_linear_schedule_with_warmup(optimizer, num_warmup_steps=2, num_training_steps=12)
rows = [{"input_ids": ids, "labels": ids[0] % 2} for ids in tokens()]


def train_step(batch):
    loss = update(optimizer, model(**batch).loss)
    scheduler.step()
    return loss


trainer = Engine(train_step, out=sys.argv[1])
to_save = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(DataLoader(rows, batch_size=8, shuffle=True), max_epochs=3)
