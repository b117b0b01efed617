"""The job that `create_trainer` is for: a stream, a bucket, MLflow, the best three and a test."""

import argparse
import itertools

import pytest
import torch
from jobs import Killed, bits, kill
from language_model import tiny_gpt2
from parts import column, read_rows
from torch.optim.lr_scheduler import LambdaLR

from benchmarks import tracker_servers, training
from stoker import Events, create_trainer, evaluate, read_log, report, sinks
from stoker.extensions import Checkpoint, Evaluate, KeepBest, LogReport, Timing

tracker_servers.stay_on_loopback()


class Counting:
    """An endless stream of padded sequences that count."""

    def __iter__(self):
        for number in itertools.count():
            ids = (torch.arange(8) + torch.tensor([[number], [5 * number]])) % 12
            lengths = torch.tensor([[2 + number % 7], [8 - number % 3]])
            yield {"input_ids": ids, "labels": ids.masked_fill(torch.arange(8) >= lengths, -100)}


def count_tokens(batch):
    return (batch["labels"][:, 1:] != -100).sum()


def job(out, stop=None):
    from peft import LoraConfig, get_peft_model

    args = argparse.Namespace(lr=0.02, out=out)
    model = get_peft_model(tiny_gpt2(12), LoraConfig(fan_in_fan_out=True, lora_dropout=0.1))
    optimizer = torch.optim.AdamW(model.parameters(), args.lr)
    scheduler = LambdaLR(optimizer, lambda update: min(1.0, (update + 1) / 5))
    stream = Counting()
    val_loader, test_loader = (list(itertools.islice(stream, at, at + 3)) for at in (0, 3))

    def val_step(batch):
        report({"loss": model(**batch).loss}, weight=count_tokens(batch))

    trainer = create_trainer(
        model, optimizer, lambda batch: model(**batch), accumulate=4, weight=count_tokens,
        scheduler=scheduler, clip_grad_norm=1.0, out=out, config=args,
    )  # fmt: skip
    every = (4, "iteration")
    trainer.extend(
        Evaluate(model, val_step, val_loader, trigger=every, at_end=True),
        KeepBest(model, minimize="val/loss", keep=3, restore=True, save=model.save_pretrained),
        LogReport(trigger=(2, "iteration"), to=[sinks.Table(), sinks.MLflow()]),
        Timing(unit="tokens"),
        Checkpoint({"model": model, "optimizer": optimizer}, trigger=every),
    )
    if stop:
        trainer.add_event_handler(Events.ITERATION_STARTED(once=stop), kill)
    trainer.run(stream, max_iters=17)
    return bits(model), [evaluate(model, val_step, it)["loss"] for it in (val_loader, test_loader)]


def test_the_lora_job_survives_a_kill_and_sends_each_row_to_mlflow_once(
    tmp_path, url, bucket, monkeypatch
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "first").as_uri())
    weights, losses = job(tmp_path / "unbroken")
    rows = read_log(tmp_path / "unbroken")
    scores = [row["val/loss"] for row in rows if "val/loss" in row]
    assert column(rows, "iteration") == [*range(2, 17, 2), 17] and len(scores) == 5
    assert losses[0] == min(scores) < scores[0] - 0.05
    assert all(row["time/tokens_per_second"] > 0 for row in rows)

    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "second").as_uri())
    with pytest.raises(Killed):
        job(url, stop=12)
    assert job(url) == (weights, losses)
    for name in ("best", "best-2", "best-3"):
        path = f"{name}/adapter_model.safetensors"
        assert bucket.cat(f"{url}/{path}") == (tmp_path / "unbroken" / path).read_bytes()
    (sent,) = tmp_path.glob("second/*/*/metrics/loss")  # A line has the time, value and step.
    points = [line.split()[1:] for line in sent.read_text().splitlines()]
    assert [(int(step), float(value)) for value, step in points] == [
        (row["iteration"], row["loss"]) for row in rows
    ]


def test_the_benchmarks_loop_by_hand_does_the_work_of_create_trainer(tmp_path):
    logs = []
    for contender in (training.with_stoker, training.by_hand):
        (out := tmp_path / contender.__name__).mkdir()
        contender(training.SAVE_EVERY, out)()
        rows = read_rows(out / "log")
        logs.append([*column(rows, "loss"), rows[-1]["val/loss"]])
    assert logs[0] == pytest.approx(logs[1], rel=1e-5)
