"""Fine-tune distilgpt2 with LoRA on the paragraphs of a text file.

    python examples/finetune.py [--text FILE] [--out DIR_OR_URL]
    torchrun --standalone --nproc-per-node=2 examples/finetune.py [--out s3://bucket/lora]

Without a file it learns the help topics that come with Python. Stop it at any moment and start it
again in the same way: it goes on to the same result. The three best adapters are the folders best,
best-2 and best-3, for `PeftModel.from_pretrained`. Needs transformers and peft.
"""

import argparse
import random
import re
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DistributedSampler
from transformers import AutoModelForCausalLM, AutoTokenizer

from stoker import create_trainer, distributed, evaluate, report, sinks
from stoker.data import DataLoader, ShardSampler
from stoker.extensions import Checkpoint, Evaluate, KeepBest, LogReport, Timing

IGNORED = -100
MOST_HELD_OUT = 64


def parse_arguments():
    parser = argparse.ArgumentParser(description="Fine-tune a language model with LoRA.")
    parser.add_argument("--text", metavar="FILE", help="with blank lines between paragraphs")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--out", default="runs/finetune", metavar="DIR", help="a folder or a URL")
    parser.add_argument("--updates", type=int, default=60, metavar="N")
    parser.add_argument("--evaluate-every", type=int, default=10, metavar="N")
    parser.add_argument("--accumulate", type=int, default=4, metavar="N")
    parser.add_argument("--batch-size", type=int, default=2, metavar="N", help="on each rank")
    parser.add_argument("--max-tokens", type=int, default=64, metavar="N", help="in a sample")
    parser.add_argument("--lr", type=float, default=2e-3)
    return parser.parse_args()


def read_samples(args):
    """Long paragraphs, and a text that has none, are cut into pieces."""
    text = Path(args.text).read_text("utf-8") if args.text else "\n\n".join(topics.values())
    paragraphs = dict.fromkeys(" ".join(each.split()) for each in re.split(r"\n\s*\n", text))
    tokenized = AutoTokenizer.from_pretrained(args.model)(list(paragraphs), verbose=False)
    pieces = (torch.tensor(ids).split(args.max_tokens) for ids in tokenized["input_ids"])
    samples = [piece for each in pieces for piece in each if len(piece) > 1]
    if len(samples) < 10:
        raise SystemExit(f"{args.text} gives {len(samples)} samples, and this needs 10 or more.")
    random.Random(0).shuffle(samples)
    return samples


def collate(samples):
    labels = pad_sequence(samples, batch_first=True, padding_value=IGNORED)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels != IGNORED, "labels": labels}


def make_loaders(args):
    samples, size = read_samples(args), args.batch_size
    count = min(MOST_HELD_OUT, len(samples) // 10)
    val, test, train = samples[:count], samples[count : 2 * count], samples[2 * count :]
    shuffled = DistributedSampler(train, distributed.world_size(), distributed.rank())
    return (
        DataLoader(train, size, sampler=shuffled, collate_fn=collate),
        DataLoader(val, size, sampler=ShardSampler(val), collate_fn=collate),
        DataLoader(test, size, sampler=ShardSampler(test), collate_fn=collate),
    )


def make_model(args, device):
    torch.manual_seed(distributed.rank())  # Each has its own dropout. DDP sends rank 0's weights.
    base = AutoModelForCausalLM.from_pretrained(args.model, use_cache=False)
    is_gpt2 = base.config.model_type == "gpt2"  # Its layers hold their weights transposed.
    lora = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, fan_in_fan_out=is_gpt2)
    return get_peft_model(base, lora).to(device)


def count_tokens(batch):
    """Those that are predicted, which the first of each sample is not."""
    return (batch["labels"][:, 1:] != IGNORED).sum()


def fine_tune(args, lora, device, train_loader, val_loader, test_loader):
    model = DistributedDataParallel(lora) if distributed.world_size() > 1 else lora
    optimizer = torch.optim.AdamW([p for p in lora.parameters() if p.requires_grad], args.lr)

    def val_step(batch):
        output = lora(**{key: value.to(device) for key, value in batch.items()})
        report({"loss": output.loss}, weight=count_tokens(batch))

    trainer = create_trainer(
        model,
        optimizer,
        lambda batch: model(**batch),
        accumulate=args.accumulate,
        weight=count_tokens,
        scheduler=LambdaLR(optimizer, lambda update: min(1.0, (update + 1) / 10)),
        clip_grad_norm=1.0,
        device=device,
        out=args.out,
        config=args,
    )
    every = (args.evaluate_every, "iteration")
    trainer.extend(
        Evaluate(model, val_step, val_loader, trigger=every, at_end=True),
        KeepBest(model, minimize="val/loss", keep=3, restore=True, save=lora.save_pretrained),
        LogReport(trigger=every, to=[sinks.Table()]),
        Timing(unit="tokens"),
        Checkpoint({"model": model, "optimizer": optimizer}, trigger=every),
    )
    trainer.run(train_loader, max_iters=args.updates)
    return evaluate(model, val_step, test_loader)["loss"]


def main():
    args, device = parse_arguments(), distributed.setup()
    loss = fine_tune(args, make_model(args, device), device, *make_loaders(args))
    if distributed.rank() == 0:
        print(f"Test loss of the best adapter: {loss:.6f}")


if __name__ == "__main__":
    main()
