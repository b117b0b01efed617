"""A fast tokenizer that pads and truncates in the collate function."""

import random
import sys

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.utils.data import DataLoader
from toy import seed_everything, update
from transformers import PreTrainedTokenizerFast

from stoker import Engine
from stoker.extensions import Checkpoint, LogReport

seed_everything()
words = ["[PAD]", "[UNK]", "good", "bad", "film", "plot", "very", "not"]
backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="[UNK]"))
backend.pre_tokenizer = pre_tokenizers.Whitespace()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]")
texts = [" ".join(random.choices(words[2:], k=random.randint(2, 7))) for _ in range(32)]
model = nn.Sequential(nn.EmbeddingBag(len(words), 8, padding_idx=0), nn.Linear(8, 2))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def collate(texts):
    encoded = tokenizer(texts, padding=True, truncation=True, max_length=6, return_tensors="pt")
    return encoded["input_ids"], torch.tensor([int("good" in text) for text in texts])


def train_step(batch):
    x, y = batch
    return update(optimizer, F.cross_entropy(model(x), y))


trainer = Engine(train_step, out=sys.argv[1])
to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(DataLoader(texts, batch_size=8, shuffle=True, collate_fn=collate), max_epochs=3)
