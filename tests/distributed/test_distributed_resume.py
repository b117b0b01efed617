"""Checkpoints under DDP and FSDP2. The functions without `test_` run on each rank."""

import json
import os
import pickle
import shutil
import signal
import threading
import time
from contextlib import nullcontext, suppress
from unittest import mock

import pytest
import torch
from jobs import Killed, Samples, checkpoints_in, kill, noise, seed_all
from parts import ROOT, FullDisk, column, read_rows, timeless
from ranks import __file__ as launcher
from ranks import launch, output_of, torchrun
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import stoker
from stoker import Engine, Events, load_checkpoint
from stoker.data import ShardSampler
from stoker.extensions import (
    Checkpoint,
    Evaluate,
    FailOnNonFinite,
    KeepBest,
    LogReport,
    ParameterStatistics,
)
from stoker.storage import blocks
from stoker.storage.checkpoints import Checkpoints
from stoker.storage.manifest import encode, entry_for, parse

EPOCHS = 2


def make_model():
    layers = [nn.Linear(3, 128), nn.BatchNorm1d(128), nn.Dropout(0.2), nn.Linear(128, 128)]
    return nn.Sequential(*layers, nn.Tanh(), nn.Linear(128, 1))


def whole(state):
    return {
        name: (value.full_tensor() if hasattr(value, "full_tensor") else value).numpy().tobytes()
        for name, value in state.items()
    }


class Job:
    """Six batches a rank on two ranks, and four on three. Each rank has its own seed."""

    def __init__(self, out, kind, accumulated=1, name_wrapper=True, **options):
        rank, size = stoker.distributed.rank(), stoker.distributed.world_size()
        seed_all(0)
        self.model = self.bare = make_model()
        seed_all(1 + rank)
        if kind == "ddp":
            self.model = DistributedDataParallel(self.bare)
        elif kind == "fsdp":
            for module in (self.bare[3], self.bare):
                fully_shard(module, mesh=init_device_mesh("cpu", (size,)))
        self.kind, self.accumulated, self.steps = kind, accumulated, 0
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01)
        samples, held_out = Samples(36, augment=True), Samples(5)
        self.data = DataLoader(samples, 3, sampler=DistributedSampler(samples, size, rank))
        validation = DataLoader(held_out, 2, sampler=ShardSampler(held_out))
        self.trainer = Engine(lambda engine, x: self.step(x, engine.state.iteration), out=out)
        objects = {"model": self.model if name_wrapper else self.bare, "optimizer": self.optimizer}
        self.checkpoint = Checkpoint(
            objects, ignore=["steps"], **{"trigger": (1, "iteration"), **options}
        )
        self.trainer.extend(
            Evaluate(self.model, lambda x: self.model(x).square().mean(), validation),
            KeepBest(self.model, minimize="val/loss"),
            ParameterStatistics(self.bare[0]),
            FailOnNonFinite(),
            LogReport(trigger=(4, "iteration")),
            self.checkpoint,
        )

    def step(self, batch, iteration):
        self.steps += 1
        syncs = iteration % self.accumulated == 0
        if (iteration - 1) % self.accumulated == 0:
            self.optimizer.zero_grad()
        if self.kind == "fsdp":
            self.model.set_requires_gradient_sync(syncs)
        with self.model.no_sync() if self.kind == "ddp" and not syncs else nullcontext():
            loss = (self.model(batch) - noise()).square().mean()
            loss.backward()
        if syncs:
            self.optimizer.step()
        return loss

    def run(self, stop=None, max_epochs=EPOCHS):
        if stop:
            self.trainer.add_event_handler(Events.ITERATION_STARTED(once=stop + 1), kill)
        with suppress(Killed):
            self.trainer.run(self.data, max_epochs=max_epochs)
        return whole(self.bare.state_dict())

    def plain_loop(self):
        for epoch in range(EPOCHS):
            self.data.sampler.set_epoch(epoch)
            for batch in self.data:
                self.step(batch, self.steps + 1)
        return whole({name: weight.detach() for name, weight in self.bare.named_parameters()})


def resumes(out, stops, *arguments, **options):
    """Whether the unbroken run has a plain loop's weights, and the stops that change its result."""

    def result(folder):
        weights = Job(folder, *arguments, **options).run()
        distributed.barrier()
        return weights, timeless(read_rows(folder / "log")), whole(torch.load(folder / "best.pt"))

    unbroken, inexact = result(out / "unbroken"), []
    for stop in stops:
        Job(out / str(stop), *arguments, **options).run(stop)
        if result(out / str(stop)) != unbroken:
            inexact.append(stop)
    plain = Job(out / "plain", *arguments, **options).plain_loop()
    return plain.items() <= unbroken[0].items(), inexact


def ddp(out, rank):
    return resumes(out, [1, 2, 4, 6, 7], "ddp")


def ddp_bare_in_background(out, rank):
    return resumes(out, [3], "ddp", name_wrapper=False, background=True)


def ddp_accumulating(out, rank):
    return resumes(out, [1, 2, 3, 5], "ddp", accumulated=2)


def fsdp(out, rank):
    return resumes(out, [1, 6, 7], "fsdp")


def fsdp_accumulating_in_background(out, rank):
    return resumes(out, [1, 4], "fsdp", accumulated=2, background=True)


def error_during_a_write(out, rank):
    real_add = Checkpoints.add

    def slow_add(*arguments):
        time.sleep(0.5)
        real_add(*arguments)

    with mock.patch.object(Checkpoints, "add", slow_add):
        Job(out, "ddp", background=True).run(1)
    return checkpoints_in(out)


def ready_made(out, rank):
    def script(out, kind, stop=None):
        job = Job(out / "unused", kind)
        inputs = torch.randn(20, 3, generator=torch.Generator().manual_seed(0))
        pairs, held_out = (
            TensorDataset(inputs, inputs[:, :1]),
            TensorDataset(inputs[:5], inputs[:5, :1]),
        )
        validation = DataLoader(held_out, 2, sampler=ShardSampler(held_out))
        trainer = stoker.create_supervised_trainer(
            job.model, job.optimizer, nn.MSELoss(), gradient_accumulation_steps=3, out=out
        )
        evaluator = stoker.create_supervised_evaluator(job.model, {"error": nn.L1Loss()})
        objects = {"model": job.model, "optimizer": job.optimizer}
        trainer.extend(Evaluate(job.model, evaluator, validation))
        trainer.extend(Checkpoint(objects, trigger=(1, "iteration")))
        trainer.add_event_handler(Events.ITERATION_STARTED(once=stop or 99), kill)
        with suppress(Killed):
            trainer.run(DataLoader(pairs, 2, sampler=DistributedSampler(pairs)), max_epochs=2)
            error = evaluator.run(validation).metrics["error"]
            assert error == trainer.state.metrics["val/error"]
            return whole(job.bare.state_dict()), error
        return None

    exact = []
    for kind in ("ddp", "fsdp"):
        for stop in (3, 8):
            script(out / kind, kind, stop)
        exact.append(script(out / kind, kind) == script(out / f"unbroken {kind}", kind))
    return exact


def to_be_resized(out, rank):
    return {
        kind: Job(out / kind, kind, trigger=(3, "iteration")).run(3) for kind in ("ddp", "fsdp")
    }


def resized(out, rank):
    seen = {}
    for saved, kind in (("ddp", "fsdp"), ("fsdp", "fsdp")):
        job = Job(out.with_name("to_be_resized") / saved, kind)

        def look(job=job, saved=saved):
            moment = job.optimizer.state[job.bare[3].weight]["exp_avg"]
            seen[saved] = whole(job.bare.state_dict()), whole({"moment": moment}), noise()

        job.trainer.add_event_handler(Events.GET_BATCH_STARTED(once=3), look)
        with pytest.warns(UserWarning, match="number of ranks was 2 and is now 3. The weights"):
            job.run()
        assert job.trainer.state.epoch == EPOCHS
    return seen


def one_rank_cannot_write(out, rank):
    Job(out, "ddp").run(2)
    if rank == 1:
        blocks.open = lambda path, mode, **rest: FullDisk()
    try:
        with pytest.raises((OSError, RuntimeError), match="No space left") as caught:
            Job(out, "ddp").run()
    finally:
        vars(blocks).pop("open", None)
    distributed.barrier()
    return str(caught.value), checkpoints_in(out)


def one_rank_is_signalled(out, rank):
    job = Job(out, "ddp", trigger=(9, "epoch"))
    if rank == 1:
        job.trainer.add_event_handler(
            Events.ITERATION_STARTED(once=2), signal.raise_signal, signal.SIGTERM
        )
    with pytest.raises(SystemExit, match="143"):
        job.run()
    again = Job(out, "ddp")
    assert again.run() == Job(out / "unbroken", "ddp").run()
    return job.steps, again.steps


def signalled_before_an_epoch_is_ended(out, rank):
    trainer, ends = Engine(lambda batch: None, out=out), []
    trainer.extend(Checkpoint({}))
    trainer.add_event_handler(Events.ITERATION_STARTED(once=99), trainer.control.vote_after, 150)
    trainer.add_event_handler(
        Events.ITERATION_STARTED(once=99), signal.raise_signal, signal.SIGTERM
    )
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=100), trainer.terminate_epoch)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, ends.append, trainer.live.iteration)
    with pytest.raises(SystemExit):
        trainer.run(range(300), max_epochs=2)
    return ends


def one_rank_asks(out, rank):
    job = Job(out, "ddp", trigger=(9, "epoch"), keep=None)
    if rank == 1:
        job.trainer.add_event_handler(Events.ITERATION_STARTED(once=3), job.checkpoint.__call__)
    job.run()
    return checkpoints_in(out)


def own_values(out, rank):
    """Two entries of a million differ between the ranks, and one extension's state is shared."""

    class Note(stoker.Extension):
        value = None

        def __call__(self, engine):
            self.value = rank

        def state_dict(self):
            return {"value": self.value}

        def load_state_dict(self, state):
            self.value = state["value"]

    for is_first in (True, False):
        table, own, shared = torch.zeros(10**6), Note(), Note()
        shared.state_is_shared = True
        table[7 + rank] = float(is_first)
        trainer = Engine(lambda batch: None, out=out)
        trainer.extend(own, shared, Checkpoint({"table": table}))
        trainer.run([0])
    return table.nonzero().tolist(), own.value, shared.value


def changed_and_branched(out, rank):
    """Each rank has its own config and its own list on the state."""

    def run(name, epochs, lr, **options):
        trainer = Engine(
            lambda batch: seen.append((rank, lr)), out=out / name, config={"rank": rank, "lr": lr}
        )
        seen = trainer.state.seen = []
        trainer.extend(Checkpoint({}, **options))
        try:
            trainer.run([0], max_epochs=epochs)
        except ValueError as error:
            return "lr was 0.1" in str(error)
        return seen

    run("a", 1, 0.1)
    return run("a", 2, 0.1), run("a", 3, 0.2), run("b", 3, 0.2, start_from=out / "a")


def extra_forward_passes(out, rank):
    """Rank 1 has three batches, and rank 0 one. Returns the samples that each way counted."""
    model, seen = Job(out, "fsdp").model, []
    batches = [(torch.ones(2, 3), torch.full((2, 1), 4.0 * rank))] * (1 + 2 * rank)
    by_hand = Engine(lambda batch: seen.append(model(batch[0])) or batch[1].mean())
    by_hand.add_event_handler(Events.STARTED, seen.clear)
    ready_made = stoker.create_supervised_evaluator(model, {"loss": lambda _, y: y.mean()})
    trainer = Engine(lambda batch: None)
    trainer.extend(
        Evaluate(model, by_hand, batches), Evaluate(model, ready_made, batches, name="b")
    )
    metrics = trainer.run([0], max_epochs=2).metrics
    alone = ready_made.run(iter(batches), epoch_length=len(batches)).metrics
    return len(seen), metrics, alone


def killed_once(out, rank):
    job = Job(out, "ddp", trigger=(3, "iteration"))
    if rank == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        job.trainer.add_event_handler(
            Events.ITERATION_STARTED(once=9), signal.raise_signal, signal.SIGKILL
        )
    weights = job.run()
    return weights == Job(out / "unbroken", "ddp").run(), job.steps


def until_signalled(out, rank):
    job = Job(out, "ddp", trigger=(10**6, "epoch"))
    job.trainer.add_event_handler(Events.ITERATION_STARTED(once=2), print, "training", flush=True)
    job.trainer.add_event_handler(Events.ITERATION_STARTED, time.sleep, 0.01)
    job.run(max_epochs=10**5)


EXACT = [ddp, ddp_bare_in_background, ddp_accumulating, fsdp, fsdp_accumulating_in_background]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def two(folder):
    others = [ready_made, to_be_resized, one_rank_cannot_write, one_rank_is_signalled]
    others.append(signalled_before_an_epoch_is_ended)
    return launch(
        2,
        folder,
        *EXACT,
        *others,
        one_rank_asks,
        changed_and_branched,
        error_during_a_write,
        own_values,
        extra_forward_passes,
    )


@pytest.fixture(scope="module")
def before_resizing(two, folder):
    return {kind: load_checkpoint(folder / "to_be_resized" / kind) for kind in ("ddp", "fsdp")}


@pytest.fixture(scope="module")
def three(before_resizing, folder, tmp_path_factory):
    other = tmp_path_factory.mktemp("three")
    (folder / "to_be_resized").rename(other / "to_be_resized")
    return launch(3, other, *EXACT[:4], resized)


@pytest.mark.parametrize("name", [scenario.__name__ for scenario in EXACT])
def test_two_ranks_resume_exactly(two, name):
    assert two[name] == [(True, [])] * 2


@pytest.mark.parametrize("name", [scenario.__name__ for scenario in EXACT[:4]])
def test_three_ranks_resume_exactly(three, name):
    assert three[name] == [(True, [])] * 3


def test_each_rank_gets_its_own_values_back_however_few_differ_and_shared_state_rank_0s(two):
    assert two["own_values"] == [([[7]], 0, 0), ([[8]], 1, 0)]


def test_the_extra_forward_passes_of_a_rank_with_fewer_batches_count_nowhere(two):
    means = {"val/loss": 3, "b/loss": 3}, {"loss": 3}
    assert two["extra_forward_passes"] == [(1, *means), (3, *means)]


def test_the_ready_made_steps_resume_exactly(two):
    assert two["ready_made"] == [[True, True]] * 2


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_best_and_load_checkpoint_give_plain_weights(two, folder, before_resizing, kind):
    make_model().load_state_dict(torch.load(folder / kind / "unbroken/best.pt"))
    state = before_resizing[kind]["model"]
    assert {type(value) for value in state.values()} == {torch.Tensor}
    assert whole(state) == two["to_be_resized"][0][kind]


def test_each_rank_has_a_file_and_keeps_its_own_buffers(two, folder):
    first, second = (each["ddp"] for each in two["to_be_resized"])
    assert first["0.weight"] == second["0.weight"]
    assert first["1.running_mean"] != second["1.running_mean"]
    path = folder / "fsdp/unbroken/checkpoints" / checkpoints_in(folder / "fsdp/unbroken")[-1]
    manifest = json.loads((path / "manifest.json").read_text())
    parts = {name.rpartition("-")[0] for name in manifest["files"]}
    assert parts == {"objects", "rank-0", "rank-1", "shards-0", "shards-1", "files"}
    assert len(checkpoints_in(folder / "fsdp/unbroken")) == 2


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_another_number_of_ranks_gets_the_weights_and_the_optimizer(three, before_resizing, kind):
    saved = before_resizing[kind]
    expected = whole(saved["model"]), whole({"moment": saved["optimizer"]["state"][4]["exp_avg"]})
    assert [each[kind][:2] for each in three["resized"]] == [expected] * 3
    assert len({each[kind][2] for each in three["resized"]}) == 3


def test_one_process_takes_up_a_sharded_run(two, folder):
    job = Job(folder / "fsdp/1", None)
    with pytest.warns(UserWarning, match="number of ranks was 2 and is now 1"):
        job.run(max_epochs=3)
    assert job.steps == 12


def test_the_index_of_the_shards_of_format_1_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (stored,) = ROOT.glob("tests/fixtures/format-1/fsdp-stopped/checkpoints/*")
    path = shutil.copytree(stored, tmp_path / stored.name)
    (path / "sharded/.metadata").write_bytes(pickle.dumps(Payload()))
    manifest = parse((path / "manifest.json").read_bytes(), "")
    entries = {name: entry_for(path / name) for name in manifest["files"]}
    (path / "manifest.json").write_bytes(encode(manifest | {"files": entries}))
    with pytest.raises(RuntimeError, match=r"its index would run \w+.mkdir"):
        load_checkpoint(path)
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_counts_only_once_all_ranks_have_written_it(two):
    (first, names), (second, _) = two["one_rank_cannot_write"]
    assert "rank 1 failed with OSError" in first and "the disk is full" in second
    assert names == ["000001-iteration-1", "000002-iteration-2"]


def test_a_write_in_the_background_outlives_an_error_in_the_loop(two):
    assert two["error_during_a_write"] == [["000001-iteration-1"]] * 2


def test_a_signal_to_one_rank_saves_and_ends_all_at_one_iteration(two):
    first, second = two["one_rank_is_signalled"]
    assert first == second and sum(first) == 12 and 2 <= first[0] <= 6


def test_a_signal_that_waits_for_a_vote_does_not_delay_what_all_ranks_ask_for(two):
    assert two["signalled_before_an_epoch_is_ended"] == [[100]] * 2


def test_a_checkpoint_that_one_rank_asks_for_is_taken_by_all(two):
    assert len(two["one_rank_asks"][0]) == 2


def test_rank_0s_config_counts_and_each_rank_branches_with_its_own_values(two):
    for rank, (resumed, is_refused, branched) in enumerate(two["changed_and_branched"]):
        assert (resumed, is_refused) == ([(rank, 0.1)] * 2, True)
        assert branched == [*resumed, (rank, 0.2)]


def test_with_max_restarts_a_killed_rank_costs_only_the_steps_since_the_checkpoint(tmp_path):
    results = launch(2, tmp_path, killed_once, options=["--max-restarts=1"])
    assert results["killed_once"] == [(True, 12 - 6)] * 2
    assert column(read_rows(tmp_path / "killed_once/log"), "iteration") == [4, 8, 12]


def test_sigterm_to_torchrun_saves(tmp_path):
    process = torchrun(2, launcher, tmp_path, __name__, "until_signalled")
    watchdog = threading.Timer(120, process.terminate)
    watchdog.start()
    assert any("training" in line for line in process.stdout)
    watchdog.cancel()
    process.terminate()
    output = output_of(process)
    (name,) = checkpoints_in(tmp_path / "until_signalled")
    assert output.count(f"{name}. Run again to continue.") == 1, output
