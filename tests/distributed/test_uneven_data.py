"""Ranks with different numbers of batches. The functions without `test_` run on each of them."""

import time
from contextlib import nullcontext
from datetime import timedelta

import pytest
import torch
from ignite.metrics import ROC_AUC, RocCurve
from ignite.metrics.regression import MedianAbsoluteError
from jobs import bits
from parts import read_rows
from ranks import join_again, launch
from sklearn.metrics import roc_auc_score, roc_curve
from test_distributed import caught, shard
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset

import stoker
from stoker import Engine, Events
from stoker.extensions import Checkpoint, Evaluate, LogReport

SCORES = torch.tensor([0.1, 0.4, 0.35, 0.8, 0.7, 0.2, 0.9])
LABELS = torch.tensor([0, 0, 1, 1, 0, 1, 1])


class Stream:
    """Has no length."""

    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


class Job:
    def __init__(self, rank, lengths=(6, 4), kind=list, out=None):
        torch.manual_seed(0)
        self.model = DistributedDataParallel(nn.Sequential(nn.Linear(2, 1), nn.BatchNorm1d(1)))
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.1)
        self.data = kind(list(torch.randn(2, 6, 3, 2)[rank, : lengths[rank]]))
        self.trainer = Engine(self.step, out=out)

    def step(self, batch):
        self.optimizer.zero_grad()
        loss = (self.model(batch) - batch[:, :1]).square().mean()
        loss.backward()
        self.optimizer.step()
        return loss

    def plain_loop(self, epochs):
        with self.model.join():
            losses = [self.step(batch).item() for _ in range(epochs) for batch in self.data]
        return bits(self.model), losses


def inside_join(out, rank):
    """For each way to write it, whether the weights are a plain loop's."""
    same = {}
    expected, losses = Job(rank).plain_loop(2)
    for kind in (list, Stream):
        job = Job(rank, kind=kind, out=out / kind.__name__)
        job.trainer.extend(LogReport())
        with job.model.join():
            job.trainer.run(job.data, max_epochs=2)
        same[kind.__name__] = bits(job.model) == expected

    job = Job(rank, out=out / "two calls")
    job.trainer.extend(LogReport())
    kept = job.model.join()  # It outlives its block.
    with kept:
        for epochs in (1, 2):
            job.trainer.run(job.data, max_epochs=epochs)
    same["two calls"] = bits(job.model) == expected and job.trainer.files.is_writer == (rank == 0)

    job, plain = Job(rank), Job(rank)
    for epochs in (1, 2):
        with job.model.join():
            job.trainer.run(job.data, max_epochs=epochs)
        plain.plain_loop(1)
    same["each epoch"] = bits(job.model) == bits(plain.model)
    afterwards = Engine(float).run([rank] * (1 + 2 * rank)).metrics["loss"]
    return same, losses, afterwards


def accumulating_inside_join(out, rank):
    """Three updates on rank 0, and two on rank 1. Returns both weights, and a stream's error."""

    def train(job, data):
        trainer = stoker.create_supervised_trainer(
            job.model, job.optimizer, nn.MSELoss(), gradient_accumulation_steps=2
        )
        with job.model.join():
            trainer.run(data([(x, x[:, :1]) for x in job.data]))
        return job.model.module[1].weight.item()

    plain = Job(rank)
    with plain.model.join():
        for number, x in enumerate(plain.data, 1):
            with plain.model.no_sync() if number % 2 else nullcontext():
                ((plain.model(x) - x[:, :1]).square().mean() / 2).backward()
            if number % 2 == 0:
                plain.optimizer.step()
                plain.optimizer.zero_grad()
    weights = train(Job(rank), list), plain.model.module[1].weight.item()
    return weights, caught(lambda: train(Job(rank, (3, 3)), Stream))


def even_inside_join(out, rank):
    job = Job(rank, (4, 4))
    with job.model.join():
        return job.trainer.run(job.data).metrics["loss"]


def with_an_epoch_length(out, rank):
    job = Job(rank)
    return job.trainer.run(job.data, max_epochs=2, epoch_length=4).iteration, bits(job.model)


def slow_without_collectives(out, rank):
    """Rank 0 waits at its data's end for long enough to look at rank 1, which is only slow."""
    evaluator = Engine(lambda batch: batch)
    evaluator.add_event_handler(Events.ITERATION_STARTED(once=1), distributed.barrier)
    evaluator.add_event_handler(Events.ITERATION_STARTED(once=2), time.sleep, 2.3)
    return evaluator.run([1.0, 4.0] if rank else [1.0]).metrics["loss"]


def ignite_metrics(out, rank):
    data = shard(TensorDataset(SCORES, LABELS))
    metrics = {"auc": ROC_AUC(check_compute_fn=False), "curve": RocCurve()}
    trainer = Engine(lambda batch: None)
    trainer.extend(Evaluate(None, stoker.create_supervised_evaluator(nn.Identity(), metrics), data))
    found = trainer.run([0], max_epochs=2).metrics

    by_hand = Engine(lambda batch: (batch[0], batch[1].float()))
    MedianAbsoluteError().attach(by_hand, "median")
    return found["val/auc"], found["val/curve"][0].tolist(), by_hand.run(data).metrics["median"]


def deadlocks(out, rank):
    """Each breaks the process group."""

    def error_of(job, block=nullcontext):
        def run():
            with block():
                job.trainer.run(job.data, max_epochs=2)

        message = caught(run)
        join_again(timedelta(seconds=60))
        return message

    errors = {
        "lists": error_of(Job(rank)),
        "streams": error_of(Job(rank, (4, 6), Stream)),
        "empty": error_of(Job(rank, (6, 0))),
    }
    job = Job(rank, out=out)
    job.trainer.extend(Checkpoint({"model": job.model}))
    return errors | {"saved inside join": error_of(job, job.model.join)}


@pytest.fixture(scope="module")
def uneven_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("uneven")


@pytest.fixture(scope="module")
def uneven(uneven_folder):
    scenarios = [inside_join, even_inside_join, with_an_epoch_length, slow_without_collectives]
    return launch(2, uneven_folder, *scenarios, accumulating_inside_join, ignite_metrics, deadlocks)


def test_inside_join_a_run_has_a_plain_loops_weights_and_rank_0s_log(uneven, uneven_folder):
    ways = dict.fromkeys(["list", "Stream", "two calls", "each epoch"], True)
    (same, losses, _), (same_too, *_) = uneven["inside_join"]
    assert same == same_too == ways
    for name in ("list", "Stream", "two calls"):
        logged = [row["loss"] for row in read_rows(uneven_folder / "inside_join" / name / "log")]
        assert logged == pytest.approx([sum(losses[:6]) / 6, sum(losses[6:]) / 6])
    assert "each rank has its own means" in uneven["output"]


def test_inside_join_the_ready_made_trainer_accumulates_as_a_plain_loop_does(uneven):
    for (weight, expected), error in uneven["accumulating_inside_join"]:
        assert weight == expected != 1
        assert "cannot be synced inside join(). Give the data a length" in error


def test_means_are_shared_after_the_block_and_inside_it_if_the_lengths_are_equal(uneven):
    assert [afterwards for *_, afterwards in uneven["inside_join"]] == [3 / 4] * 2
    assert len(set(uneven["even_inside_join"])) == 1


@pytest.mark.parametrize(
    ("case", "numbers"),
    [
        ("lists", "4 batches on rank 1 and 6 on rank 0"),
        ("streams", "4 batches on rank 0 and at least 5 on rank 1"),
        ("empty", "0 batches on rank 1 and 6 on rank 0"),
        ("saved inside join", "4 batches on rank 1 and 6 on rank 0"),
    ],
)
def test_a_deadlock_is_an_error_on_every_rank_that_names_the_data(uneven, case, numbers):
    for errors in uneven["deadlocks"]:
        assert f"the data has {numbers}" in errors[case] and "epoch_length=" in errors[case]


def test_the_fix_that_the_error_names_works(uneven):
    (iterations, weights), (same_iterations, other_weights) = uneven["with_an_epoch_length"]
    assert iterations == same_iterations == 8
    assert weights["module.0.weight"] == other_weights["module.0.weight"]


def test_a_rank_that_is_only_slow_is_waited_for(uneven):
    assert uneven["slow_without_collectives"] == [2.0] * 2


def test_ignites_metrics_over_all_samples_are_true_for_7_samples_on_2_ranks(uneven):
    for auc, curve, median in uneven["ignite_metrics"]:
        assert auc == pytest.approx(roc_auc_score(LABELS, SCORES))
        assert curve == pytest.approx(roc_curve(LABELS, SCORES)[0].tolist())
        assert median == pytest.approx((SCORES - LABELS).abs().median().item())
