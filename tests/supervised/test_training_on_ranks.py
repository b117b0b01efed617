"""`create_trainer` and its companions on two real ranks."""

import warnings
from contextlib import suppress

import pytest
import torch
from jobs import Killed, kill
from parts import timeless
from ranks import launch
from token_job import Parts, count_tokens, loss_of, make_batches, numbers_in, with_large_batches
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, DistributedSampler

from stoker import Events, create_trainer, evaluate, find_lr, predict, report
from stoker.data import ShardSampler
from stoker.extensions import EMA, Checkpoint, Evaluate, KeepBest, LogReport, Timing

# In turn: unequal weights; a batch without a token; a rank without one; no token; a short group.
LENGTHS = [
    [[12, 11], [9], [0], [3], [0], [0, 0], [0], [0], [1]],
    [[1], [2, 1, 1], [12], [0], [4], [7, 2], [0], [0], [12, 12]],
]
BATCHES = [make_batches(each, seed) for seed, each in enumerate(LENGTHS)]
GROUPS = [BATCHES[0][at : at + 2] + BATCHES[1][at : at + 2] for at in (0, 2, 4, 8)]
X = torch.randn(7, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def sharded(model):
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
    for part in (model[0], model):
        fully_shard(part)
    return model


WRAPPERS = {
    "DDP": DistributedDataParallel,
    "static graph": lambda model: DistributedDataParallel(model, static_graph=True),
    "FSDP2": sharded,
}


def updates(out, rank):
    results = {}
    for name, wrap in WRAPPERS.items():
        parts = Parts(wrap)
        trainer = parts.trainer(accumulate=2)
        trainer.extend(log := LogReport(trigger=(1, "iteration"), log_name=None))
        find_lr(trainer, parts.model, parts.optimizer, BATCHES[rank], steps=3, end=0.1)
        trainer.run(BATCHES[rank], max_epochs=2)
        log.log = [row for row in log.log if "loss" in row]
        results[name] = parts.weights(), numbers_in(log)
    return results


def syncs(out, rank):
    """It is given the bare model here, and `loss_step` calls the wrapper."""
    parts, calls = Parts(), []
    wrapper = DistributedDataParallel(parts.model)
    wrapper.register_comm_hook(None, lambda _, bucket: calls.append(0) or allreduce_hook(_, bucket))
    options = {"weight": count_tokens, "scheduler": parts.scheduler, "clip_grad_norm": 0.4}
    trainer = create_trainer(
        parts.model, parts.optimizer, lambda batch: loss_of(wrapper, batch), accumulate=2, **options
    )
    trainer.run(BATCHES[rank])
    return parts.weights(), len(calls)


def passes(out, rank):
    results = {}
    for name in ("DDP", "FSDP2"):
        model = Parts(WRAPPERS[name]).model
        loader = DataLoader(X, 3, sampler=ShardSampler(X))  # Two batches, and one.
        padded = DataLoader(X, 2, sampler=DistributedSampler(X))
        results[name] = [
            evaluate(model, lambda x, model=model: {"mean": model(x).mean()}, loader)["mean"],
            predict(model, model, loader),
            predict(model, lambda x, model=model: {"y": model(x)}, padded)["y"],
        ]
    lonely = DataLoader(X[:1], sampler=ShardSampler(X[:1]))
    return results | {"one sample": predict(None, lambda x: x, lonely)}


def job(wrap, out, rank, stop=99, iterations=9):
    parts = Parts(wrap)
    trainer, ema = (
        parts.trainer(accumulate=2, out=out),
        EMA(parts.model, parts.optimizer, decay=0.5),
    )

    def val_step(x):
        report({"y": parts.model(x).mean(), "loss": abs(trainer.state.iteration - 2.2)})

    loader = DataLoader(X, 3, sampler=ShardSampler(X))
    trainer.extend(
        ema,
        Evaluate(ema, val_step, loader, trigger=(2, "iteration"), at_end=True),
        best := KeepBest(ema, minimize="val/loss", keep=2, restore=True),
        log := LogReport(["loss", "val/*"], trigger=(2, "iteration")),
        Timing(),
        Checkpoint({"model": parts.model, "optimizer": parts.optimizer}, trigger=(2, "iteration")),
    )
    trainer.add_event_handler(Events.ITERATION_STARTED(once=stop), kill)
    trainer.run(BATCHES[rank], max_iters=iterations)
    with ema.applied():
        average = parts.weights()
    files = [torch.load(path) for path in best.paths] if rank == 0 else None
    return parts.weights(), average, timeless(log.log), files


def whole_jobs(out, rank):
    results = {}
    for name in ("DDP", "FSDP2"):
        wrap, folder = WRAPPERS[name], out / name
        with suppress(Killed):
            job(wrap, folder / "killed", rank, stop=6)
        job(wrap, folder / "longer", rank, iterations=3)
        results[name] = [job(wrap, folder / run, rank) for run in ("unbroken", "killed", "longer")]
    with pytest.raises(TypeError, match="only a shard of a model in FSDP2"):
        KeepBest(Parts(sharded).model, minimize="loss", save=print)
    return results


def restores(out, rank):
    """Each rank has a folder of its own, as on nodes without a shared disk."""
    parts, folders = Parts(DistributedDataParallel), []

    def save(folder):
        folders.append(folder)
        (folder / "note").write_text("")

    trainer = parts.trainer(accumulate=2, out=f"{out}-{rank}")
    trainer.extend(
        Evaluate(None, lambda _: {"loss": trainer.state.epoch}, [0]),
        KeepBest(parts.model, minimize="val/loss", restore=True, save=save),
    )
    trainer.run(BATCHES[rank], max_epochs=2)
    return parts.weights(), len(folders)


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    scenarios = (updates, syncs, passes, whole_jobs, restores)
    return launch(2, tmp_path_factory.mktemp("ranks"), *scenarios)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_an_update_is_that_of_one_large_batch_from_all_ranks(on_two_ranks, wrapper):
    for results in on_two_ranks["updates"]:
        close(results[wrapper], with_large_batches(2 * GROUPS))


def test_it_syncs_once_for_each_update_also_if_it_is_given_the_bare_model(on_two_ranks):
    for weights, count in on_two_ranks["syncs"]:
        close(weights, with_large_batches(GROUPS)[0])
        assert count == len(GROUPS)


@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2"])
def test_each_rank_gets_the_means_and_predictions_of_the_whole_dataset(on_two_ranks, wrapper):
    expected = Parts().model(X).detach()
    for results in on_two_ranks["passes"]:
        close(results[wrapper], [expected.mean().item(), expected, expected])
        close(results["one sample"], X[:1])


@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2"])
def test_a_killed_and_a_longer_run_end_with_the_best_average(on_two_ranks, wrapper):
    parts = Parts()
    peer = AveragedModel(parts.model, multi_avg_fn=get_ema_multi_avg_fn(0.5))
    for count in range(3):
        torch.nn.utils.vector_to_parameters(
            with_large_batches(GROUPS[:count])[0], parts.model.parameters()
        )
        peer.update_parameters(parts.model)
    expected = torch.nn.utils.parameters_to_vector(peer.parameters()).detach()
    for results in on_two_ranks["whole_jobs"]:
        unbroken, *others = results[wrapper]
        close(unbroken[:2], (expected, expected))
        for other in others:
            torch.testing.assert_close(other, unbroken, rtol=0, atol=0)
    close(on_two_ranks["whole_jobs"][0][wrapper][0][3][0], peer.module.state_dict())


def test_restore_reads_no_file_and_save_is_called_on_rank_0(on_two_ranks):
    for rank, (weights, calls) in enumerate(on_two_ranks["restores"]):
        close(weights, with_large_batches(GROUPS)[0])
        assert calls == (rank == 0)
