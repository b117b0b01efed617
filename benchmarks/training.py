"""A tiny GPT-2 job beside its peers, and the costs of `EMA`, `Timing` and `predict`."""

import json
import logging
import os
import statistics
import threading
import time
import warnings

import psutil
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader

from benchmarks.measure import race, ratio
from stoker import Engine, create_trainer, predict, report
from stoker.extensions import EMA, Checkpoint, Evaluate, LogReport, Timing

ACCUMULATE, BATCH, LOG_EVERY, SAVE_EVERY, UPDATES = 4, 4, 10, 50, 100


def count_tokens(batch):
    return (batch["labels"][:, 1:] != -100).sum()


class Job:
    """Each contender evaluates and saves every 50 updates, and logs every 10."""

    def __init__(self, updates):
        from transformers import GPT2Config, GPT2LMHeadModel

        torch.manual_seed(0)
        sizes = {"vocab_size": 256, "n_positions": 32, "n_embd": 32, "n_layer": 2, "n_head": 2}
        self.model = GPT2LMHeadModel(
            GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False)
        )
        count = updates * ACCUMULATE * BATCH
        tokens, lengths = (
            torch.randint(256, (count + 64, 32)),
            torch.randint(2, 33, (count + 64, 1)),
        )
        labels = tokens.masked_fill(torch.arange(32) >= lengths, -100)
        samples = [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]
        self.loader = DataLoader(samples[:count], BATCH)
        self.val_loader = DataLoader(samples[count:], BATCH)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-3)
        self.scheduler = LambdaLR(self.optimizer, lambda n: min(1.0, (n + 1) / 10))


def with_stoker(updates, out):
    job = Job(updates)
    model, every = job.model, (SAVE_EVERY, "iteration")

    def val_step(batch):
        report({"loss": model(**batch).loss}, weight=count_tokens(batch))

    options = {"weight": count_tokens, "scheduler": job.scheduler, "clip_grad_norm": 1.0}
    trainer = create_trainer(
        model, job.optimizer, lambda it: model(**it), accumulate=ACCUMULATE, out=out, **options
    )
    trainer.extend(
        Evaluate(model, val_step, job.val_loader, trigger=every),
        LogReport(trigger=(LOG_EVERY, "iteration")),
        Checkpoint({"model": model, "optimizer": job.optimizer}, trigger=every),
    )
    return lambda: trainer.run(job.loader, max_iters=updates)


def by_hand(updates, out):
    job = Job(updates)
    model, optimizer, scheduler = job.model, job.optimizer, job.scheduler

    def validate():
        model.eval()
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            pairs = [(model(**b).loss.item(), count_tokens(b).item()) for b in job.val_loader]
        model.train()
        return sum(loss * count for loss, count in pairs) / sum(count for _, count in pairs)

    def run():
        log, batches, total, tokens = [], iter(job.loader), 0.0, 0
        for update in range(1, updates + 1):
            group = [next(batches) for _ in range(ACCUMULATE)]
            counts = [count_tokens(batch).item() for batch in group]
            optimizer.zero_grad()
            for batch, count in zip(group, counts, strict=True):
                loss = model(**batch).loss
                (loss * (count / sum(counts))).backward()
                total, tokens = total + loss.item() * count, tokens + count
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            row = {"val/loss": validate()} if update % SAVE_EVERY == 0 else {}
            if update % LOG_EVERY == 0:
                log.append({"loss": total / tokens, **row, "iteration": update})
                (out / "log").write_text(json.dumps(log))
                total, tokens = 0.0, 0
            if update % SAVE_EVERY == 0:
                states = [each.state_dict() for each in (model, optimizer, scheduler)]
                torch.save([*states, torch.get_rng_state()], out / "checkpoint.tmp")
                os.replace(out / "checkpoint.tmp", out / "checkpoint.pt")

    return run


def with_lightning(updates, out):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.loggers import CSVLogger

    job = Job(updates)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = job.model

        def training_step(self, batch):
            self.log("loss", loss := self.model(**batch).loss)
            return loss

        def validation_step(self, batch):
            self.log("val/loss", self.model(**batch).loss, batch_size=int(count_tokens(batch)))

        def configure_optimizers(self):
            return [job.optimizer], [{"scheduler": job.scheduler, "interval": "step"}]

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_steps=updates,
        accumulate_grad_batches=ACCUMULATE,
        gradient_clip_val=1.0,
        val_check_interval=SAVE_EVERY * ACCUMULATE,
        log_every_n_steps=LOG_EVERY,
        logger=CSVLogger(out),
        callbacks=[ModelCheckpoint(out, every_n_train_steps=SAVE_EVERY)],
        num_sanity_val_steps=0,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    return lambda: trainer.fit(Module(), job.loader, job.val_loader)


def with_hugging_face(updates, out):
    from transformers import Trainer, TrainingArguments

    job = Job(updates)
    arguments = TrainingArguments(
        out,
        max_steps=updates,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=BATCH,
        gradient_accumulation_steps=ACCUMULATE,
        logging_steps=LOG_EVERY,
        eval_strategy="steps",
        eval_steps=SAVE_EVERY,
        save_steps=SAVE_EVERY,
        save_total_limit=2,
        report_to="none",
        use_cpu=True,
        disable_tqdm=True,
    )
    data = {"train_dataset": job.loader.dataset, "eval_dataset": job.val_loader.dataset}
    return Trainer(job.model, arguments, optimizers=(job.optimizer, job.scheduler), **data).train


def fine_tune(rounds):
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    print(f"\nA tiny GPT-2, {UPDATES} updates with evaluation, a log and checkpoints")
    peers = {"Lightning": with_lightning, "Trainer": with_hugging_face}
    # Stoker is close to the loop by hand, so it takes more rounds to tell them apart.
    for contenders, count in (({"Stoker": with_stoker}, rounds), (peers, max(rounds // 5, 1))):
        jobs = {name: (job, UPDATES) for name, job in {"by hand": by_hand, **contenders}.items()}
        with warnings.catch_warnings(action="ignore"):
            times = race(jobs, count)
        for name in contenders:
            print(
                f"  {name:11}{statistics.median(times[name]) / 1000:7.2f} ms an update"
                f"{ratio(times[name], times['by hand']):7.3f} times the loop by hand"
            )


def peak_growth(work):
    """The most that the process's resident memory has risen during `work()`, in bytes."""
    process, is_done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch():
        while not is_done.wait(0.001):
            sizes.append(process.memory_info().rss)

    (thread := threading.Thread(target=watch)).start()
    result = work()
    is_done.set()
    thread.join()
    sizes.append(process.memory_info().rss)
    del result
    return max(sizes) - sizes[0]


def averaging(width, layers, kind):
    """The optimizer has no gradients, so that its step is only the average's update."""

    def contender(updates, out):
        model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
        optimizer = torch.optim.SGD(model.parameters())
        if kind == "EMA":
            held = EMA(model, optimizer)
        else:
            held = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999))
            optimizer.register_step_post_hook(lambda *_: held.update_parameters(model))
        optimizer.step()
        return lambda: [held, *(optimizer.step() for _ in range(updates))]

    return contender


def ema(rounds):
    print("\nAn update of an average")
    for width, layers, updates in ((16, 100, 100), (1024, 16, 10)):
        kinds = ("EMA", "AveragedModel")
        times = race({kind: (averaging(width, layers, kind), updates) for kind in kinds}, rounds)
        print(
            f"  {layers} layers of width {width}: {statistics.median(times['EMA']):.0f} µs, "
            f"{ratio(times['EMA'], times['AveragedModel']):.2f} times AveragedModel's"
        )
    model = nn.Linear(8192, 8192, bias=False)
    optimizer = torch.optim.SGD(model.parameters())
    average = EMA(model, optimizer)

    def update_and_apply():
        optimizer.step()
        with average.applied():
            time.sleep(0.01)

    copies = peak_growth(update_and_apply) / model.weight.nbytes
    print(f"  Updated and applied, it takes {copies:.2f} times the weights' memory")


def timing(rounds):
    def contender(*kinds):
        def set_up(iterations, out):
            loss = torch.tensor(0.5)
            trainer = Engine(lambda batch: {"loss": loss})
            log = LogReport(trigger=(100, "iteration"), log_name=None)
            trainer.extend(log, *(kind() for kind in kinds))
            return lambda: trainer.run(range(iterations))

        return set_up, 50_000

    times = race({"with": contender(Timing), "without": contender()}, rounds)
    added = statistics.median(a - b for a, b in zip(times["with"], times["without"], strict=True))
    print(f"\nTiming, with a row every 100 iterations\n  {added:.2f} µs an iteration")


def prediction(rounds):
    model = nn.Sequential(nn.Linear(16, 1024), nn.ReLU(), nn.Linear(1024, 64))

    def contender(batches, out):
        data = [torch.ones(64, 16)] * batches
        return lambda: predict(model, model, data)

    times = race({"few": (contender, 500), "many": (contender, 5000)}, max(rounds // 3, 1))
    share = peak_growth(contender(5000, None)) / (5000 * 64 * 64 * 4)
    print(
        f"\npredict\n  5,000 batches take {10 * ratio(times['many'], times['few']):.1f} times the "
        f"time of 500, and {share:.2f} times the outputs' memory"
    )
