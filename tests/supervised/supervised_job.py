"""Run by test_supervised_ranks.py under torchrun. Writes how each case went on this rank."""

import itertools
import json
import sys
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from supervised_parts import (
    Unsized,
    assert_close,
    assert_same,
    batches,
    on_large_batches,
    parts,
    trainer_for,
    weights,
)
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.profiler import profile

from stoker import Events, create_supervised_evaluator, evaluate, report
from stoker.extensions import Evaluate


def fsdp(model):
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


WRAPS = {
    "ddp": DDP,
    "ddp-views": lambda model: DDP(model, gradient_as_bucket_view=True),
    "ddp-static": lambda model: DDP(model, static_graph=True),
    "ddp-compiled": lambda model: torch.compile(DDP(model), backend="aot_eager"),
    "ddp-nested": lambda model: nn.Sequential(DDP(model)),
    "fsdp": fsdp,
}
DATA = [batches(2, 5, 3, 4, 1, 6, seed=1), batches(4, 1, 3, 2, 7, 2, seed=2)]


def both(start, stop):
    return DATA[0][start:stop] + DATA[1][start:stop]


def equals_the_large_batch(wrap, rank):
    expected = on_large_batches([both(0, 4), both(4, 6)] * 2, clip=0.1)
    for data in (DATA[rank], Unsized(DATA[rank])):
        model, optimizer = parts(wrap=wrap)
        trainer = trainer_for(model, optimizer, 4, clip_grad_norm=0.1)
        evaluator = create_supervised_evaluator(model)  # Inside a group, it must change nothing.
        trainer.extend(Evaluate(model, evaluator, DATA[rank][:1], trigger=(3, "iteration")))
        trainer.run(data, max_epochs=2)
        assert_close(model, expected)


def ends_a_group_at_terminate_epoch(wrap, rank):
    model, optimizer = parts(wrap=wrap)
    trainer = trainer_for(model, optimizer, 4)
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=2), lambda e: e.terminate_epoch())
    trainer.run(DATA[rank], max_epochs=2)
    assert_close(model, on_large_batches([both(0, 2), both(0, 4), both(4, 6)]))


def drops_an_earlier_runs_group(wrap, rank):
    model, optimizer = parts(wrap=wrap)
    trainer = trainer_for(model, optimizer, 4)
    trainer.run(DATA[rank], max_iters=2)
    trainer.state.max_iters = None
    trainer.run(DATA[rank], max_epochs=1)
    assert_close(model, on_large_batches([both(0, 4), both(4, 6)]))


def evaluates_unequal_numbers_of_batches(wrap, rank):
    def build(model):
        model.append(nn.BatchNorm1d(2).double())  # DDP sends buffers, if there are any.
        return model

    model, plain = parts(wrap=lambda m: wrap(build(m)))[0], parts(wrap=build)[0].eval()
    model.register_forward_hook(lambda *_: report({"passes": 1}))
    evaluator, seen, passes = create_supervised_evaluator(model), [], []
    evaluator.listen(lambda *value: passes.append(value), "passes")
    evaluator.on(Events.ITERATION_COMPLETED)(lambda e: seen.append(e.state.output[0]))
    data = DATA[rank][: 1 + 2 * rank]
    before = list(map(id, model.parameters()))
    evaluator.run(data)
    assert list(map(id, model.parameters())) == before
    torch.testing.assert_close(seen, [plain(x) for x, _ in data])
    assert len(passes) <= len(data)
    trainer_for(model, torch.optim.SGD(model.parameters())).run(DATA[rank][:1])


def ddp_syncs_once_in_a_group(rank):
    model, optimizer = parts(wrap=DDP)
    trainer, synced = trainer_for(model, optimizer, 4), []

    def hook(group, bucket):
        synced.append(trainer.state.iteration)
        return allreduce_hook(group, bucket)

    model.register_comm_hook(None, hook)
    trainer.run(DATA[rank], max_epochs=2)
    assert synced == [4, 6, 10, 12]


def fsdp_syncs_once_in_a_group(rank):
    def reductions(steps):
        with profile() as trace:
            trainer_for(*parts(wrap=fsdp), steps).run(DATA[rank])
        return sum("c10d::" in e.name and "reduce_scatter" in e.name for e in trace.events())

    assert (reductions(1), reductions(4)) == (6 * 2, 2 * 2)


def ddp_without_accumulation_is_the_plain_loop(rank):
    (model, optimizer), (plain, plain_optimizer) = parts(wrap=DDP), parts(wrap=DDP)
    trainer_for(model, optimizer).run(DATA[rank])
    for x, y in DATA[rank]:
        plain_optimizer.zero_grad()
        mse_loss(plain(x), y).backward()
        plain_optimizer.step()
    assert_same(model, plain)


class Branches(nn.ModuleList):
    """Each rank takes its own branch for batches of an even size, and none takes the last."""

    def forward(self, x):
        return self[2 if len(x) % 2 else dist.get_rank()](x)


def branches(_):
    model = Branches(nn.Linear(3, 2).double() for _ in range(4))
    return DDP(model, find_unused_parameters=True)


def ddp_ends_a_group_late_with_unused_parameters(rank):
    def run(data):
        model = parts(wrap=branches)[0]
        trainer_for(model, torch.optim.AdamW(model.parameters()), 4).run(data)
        assert model.module[3].weight.grad is None
        return model

    assert_close(run(Unsized(DATA[rank])), run(DATA[rank]))


def takes_up_an_open_group(wrap, rank):
    given = batches(2 + 2 * rank, 1, 3, 1, seed=rank)  # Only the first takes a rank's own branch.

    def run(stop, count):
        model, optimizer = parts(wrap=wrap)
        trainer, data = trainer_for(model, optimizer, 4), iter(given[:count])
        if stop:  # A new model and trainer get what a checkpoint holds.
            first, first_optimizer = parts(wrap=wrap)
            earlier = trainer_for(first, first_optimizer, 4)
            earlier.run(data, max_iters=stop)
            for new, old in zip(model.parameters(), first.parameters(), strict=True):
                new.grad = old.grad
            [ours], [theirs] = trainer.extensions, earlier.extensions
            ours.load_state_dict(theirs.state_dict())
            trainer.state.iteration, trainer.state.max_epochs = stop, 1
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "the data gave no batch")
            trainer.run(data)
        return model

    for stop, count in [(1, 3), (3, 3), (3, 4)]:  # The second group ends with no forward pass.
        assert_same(run(stop, count), run(None, count))


def fsdp_refuses_a_rank_without_a_batch(rank):
    model, _ = parts(wrap=fsdp)
    with pytest.raises(ValueError, match="rank 1 has no batch to evaluate.*at least one sample"):
        evaluate(model, lambda batch: model(batch[0]).mean(), DATA[rank][: 1 - rank])


def the_older_fsdp_is_refused(rank):
    model, optimizer = parts()
    older = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    with pytest.raises(TypeError, match="Use torch.distributed.fsdp.fully_shard"):
        trainer_for(older, optimizer, 2)


def all_ranks_skip_an_overflow(wrap, rank):
    model, optimizer = parts(torch.float32, wrap)
    before, data = weights(model), batches(2, 2, dtype=torch.float32)
    data[0][1][0, 0] = 1e30 if rank else 0.0
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    trainer_for(model, optimizer, 2, amp_mode=torch.float16, scaler=scaler).run(data)
    assert torch.equal(weights(model), before)
    assert scaler.get_scale() == 2.0


CASES = {
    f"{case.__name__}-{name}": (case, (WRAPS | {"ddp-unused": branches})[name])
    for case, name in [
        *itertools.product([takes_up_an_open_group], ["ddp", "ddp-unused", "fsdp"]),
        *itertools.product([equals_the_large_batch, evaluates_unequal_numbers_of_batches], WRAPS),
        *itertools.product(
            [
                ends_a_group_at_terminate_epoch,
                drops_an_earlier_runs_group,
                all_ranks_skip_an_overflow,
            ],
            ["ddp", "fsdp"],
        ),
    ]
} | {
    case.__name__: (case,)
    for case in [
        ddp_syncs_once_in_a_group,
        fsdp_syncs_once_in_a_group,
        ddp_without_accumulation_is_the_plain_loop,
        ddp_ends_a_group_late_with_unused_parameters,
        the_older_fsdp_is_refused,
        fsdp_refuses_a_rank_without_a_batch,
    ]
}

if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=30))
    outcomes = {}
    for name, (case, *arguments) in CASES.items():
        try:
            case(*arguments, dist.get_rank())
            outcomes[name] = "passed"
        except Exception:
            outcomes[name] = traceback.format_exc()
        Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(outcomes))
    dist.barrier()
    dist.destroy_process_group()
