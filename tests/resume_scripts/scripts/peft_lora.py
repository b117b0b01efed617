"""LoRA adapters on a frozen GPT-2."""

import sys

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from toy import seed_everything, tokens, update
from transformers import GPT2Config, GPT2LMHeadModel

from stoker import Engine
from stoker.extensions import Checkpoint, Evaluate, LogReport

seed_everything()
config = GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
lora = LoraConfig(task_type="CAUSAL_LM", r=2, lora_dropout=0.1, fan_in_fan_out=True)
model = get_peft_model(GPT2LMHeadModel(config), lora)
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)


def compute_loss(ids):
    return model(input_ids=ids, labels=ids).loss


trainer = Engine(lambda ids: update(optimizer, compute_loss(ids)), out=sys.argv[1])
trainer.extend(Evaluate(model, compute_loss, [tokens(8, seed=1)]))
to_save = {"model": model, "optimizer": optimizer}
trainer.extend(LogReport(), Checkpoint(to_save, trigger=(1, "iteration")))
trainer.run(DataLoader(tokens(), batch_size=8, shuffle=True), max_epochs=3)
