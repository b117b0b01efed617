"""Means, stops and files on real ranks. The functions without `test_` run on each of them."""

import time
import warnings
from unittest import mock

import pytest
import torch
from parts import column, echo, files_in, idle, read_rows, sgd, timeless
from ranks import launch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import stoker
from stoker import Engine, Events, Extension, Window, report, sinks
from stoker.data import ShardSampler
from stoker.engine import ranks as engine_ranks
from stoker.extensions import (
    Checkpoint,
    EarlyStopping,
    Evaluate,
    KeepBest,
    LogReport,
    ProgressBar,
    ReduceOnPlateau,
)
from stoker.media import Text

VALUES = torch.tensor([1.0, 2.0, 4.0, 8.0, 16.0])


def lockstep(**options):
    """An engine whose step waits for the other ranks, as one under DDP does."""
    return Engine(lambda batch: distributed.all_reduce(torch.ones(1)), **options)


def shard(values, batch_size=2):
    return DataLoader(values, batch_size, sampler=ShardSampler(values))


def caught(action):
    """The messages of the error and the warnings."""
    with warnings.catch_warnings(record=True, action="always") as records:
        try:
            action()
        except Exception as error:
            return str(error)
    return " ".join(str(record.message) for record in records)


def validation(out, rank):
    norm = nn.BatchNorm1d(1)
    model = DistributedDataParallel(norm)
    trainer = Engine(lambda batch: model(torch.randn(4, 1)).sum().backward())

    def step(batch):
        model(batch[:, None])
        return {"value": batch.mean(), "running mean": norm.running_mean[0]}

    trainer.extend(
        Evaluate(model, step, shard(VALUES)), Evaluate(model, step, shard(VALUES[:1]), name="one")
    )
    return trainer.run([0], max_epochs=2).metrics


def uneven_evaluator(out, rank):
    evaluator = Engine(lambda batch: batch.mean())
    runs = [shard(VALUES, 1), [VALUES] * 200 if rank else [VALUES[:1]], shard(VALUES[:1])]
    return [evaluator.run(data).metrics["loss"] for data in runs]


def log(out, rank):
    def step(batch):
        report({f"only {rank}": rank, "constant": 0.1})
        return {"loss": batch.mean()}

    rows, trainer = [], Engine(step, out=out)
    report_log = LogReport(trigger=(2, "iteration"), to=[sinks.CSV(), sinks.Table(), rows.append])
    trainer.extend(report_log, ProgressBar(), KeepBest(nn.Linear(1, 1), minimize="loss"))
    if rank == 0:
        trainer.add_event_handler(Events.COMPLETED, report, {"note": Text("from one rank")})
    trainer.run([torch.full([1 + 2 * rank], 1.0 + rank)] * 2)
    return timeless(report_log.log), len(rows)


def monitors(out, rank):
    """Each rank's own loss would say otherwise, and one key comes from rank 1 alone."""
    losses, optimizer = [[4, 1, 9, 0, 0, 0], [4, 3, -1, 8, 8, 8]][rank], sgd()
    trainer = Engine(lambda engine, batch: losses[engine.state.iteration - 1])
    trainer.extend(
        EarlyStopping(minimize="loss", patience=2, trigger=(1, "iteration")),
        ReduceOnPlateau(optimizer, minimize="lonely", patience=0),
    )
    if rank == 1:
        trainer.add_event_handler(Events.EPOCH_COMPLETED, report, {"lonely": 1})
    else:
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: None)
    state = trainer.run([0, 0], max_epochs=3)
    return state.iteration, optimizer.param_groups[0]["lr"]


def own_window(out, rank):
    class Watch(Extension):
        def attach(self, engine):
            self.window = Window()
            engine.listen(self.window.add)

        def __call__(self, engine):
            self.seen = self.window.means(), self.window.means(read_back=False)

    trainer, watch = echo(), Watch()
    trainer.extend(watch)
    trainer.run([float(rank)])
    return watch.seen


def windows_anywhere(out, rank):
    """Each is read by a handler that all ranks have, unless its name says otherwise."""
    trainer, evaluator, seen = echo(), echo(), {}
    windows = {name: Window() for name in ("dict", "outer", "listener 0", "handler 0", "sink")}

    def read(name):
        seen[name] = windows[name].means()["loss"]

    for name in ("dict", "handler 0", "sink"):
        trainer.listen(lambda *report, name=name: windows[name].add(*report))

    class Listens(Extension):
        trigger = None

        def attach(self, engine):
            engine.listen(windows["outer"].add)

    trainer.extend(Listens())
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: read("dict"))
    trainer.add_event_handler(Events.COMPLETED, lambda: rank or read("listener 0"))
    evaluator.add_event_handler(Events.ITERATION_COMPLETED(once=1), read, "outer")
    if rank == 0:
        trainer.listen(windows["listener 0"].add)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: read("handler 0"))
        evaluator.extend(ProgressBar())
    evaluate = Evaluate(None, evaluator, [4.0 * rank] * (1 + 2 * rank))
    by_rank = [
        lambda: evaluate(trainer),
        lambda: evaluate(trainer),
    ]
    trainer.add_event_handler(Events.EPOCH_COMPLETED, by_rank[rank])
    trainer.extend(LogReport(log_name=None, to=lambda row: read("sink")))
    return seen, trainer.run([float(rank)]).metrics["val/loss"]


def stops(out, rank):
    ends = {}
    for who in ([0, 1], [1]):
        for wish in ("terminate", "terminate_epoch", "interrupt"):
            trainer = lockstep()
            if rank in who:
                trainer.add_event_handler(
                    Events.ITERATION_STARTED(once=100), getattr(trainer, wish)
                )
            ends[wish, len(who)] = trainer.run(range(1000)).iteration
    return ends


def clocks(out, rank):
    trainer, fired = idle(), []
    trainer.add_event_handler(Events.ITERATION_STARTED, time.sleep, 0.002 + 0.004 * rank)
    trainer.add_event_handler((0.05, "second"), fired.append, trainer.live.iteration)
    trainer.run(range(300))
    return fired


def collectives(out, rank):
    def count(keys, rows, iterations):
        trainer = Engine(lambda batch: dict.fromkeys(map(str, range(keys)), 1.0))
        trainer.extend(LogReport(trigger=(iterations // rows, "iteration"), log_name=None))
        with mock.patch.object(distributed, "all_gather", wraps=distributed.all_gather) as spy:
            trainer.run(range(iterations))
        return spy.call_count

    return count(1, 4, 4), count(500, 4, 4), count(1, 1, 2000)


def slips(out, rank):
    def with_extensions(*extensions, out=out, data=(0,)):
        trainer = echo(out=out)
        trainer.extend(*extensions)
        return caught(lambda: trainer.run(data))

    padded = DataLoader(VALUES, sampler=DistributedSampler(VALUES))
    return {
        "padded": with_extensions(Evaluate(None, lambda batch: 1.0, padded)),
        "one log": with_extensions(*[LogReport()] * (rank == 0)),
        "one checkpoint": with_extensions(Checkpoint({}) if rank == 0 else ProgressBar()),
        "two folders": with_extensions(Checkpoint({}), out=out / str(rank)),
        "uneven": with_extensions(LogReport(trigger=(2, "iteration")), data=[0] * (1 + 4 * rank)),
        "afterwards": with_extensions(LogReport()),
    }


def on_one_rank(out, rank):
    engine_ranks.JOIN_SECONDS = 0.5
    said = None
    if rank == 0:
        assert Engine(lambda batch: batch, alone=True).run([3.0]).metrics == {"loss": 3}
        said = [caught(lambda: Engine(float).run([3.0])) for _ in range(2)]
    distributed.barrier()
    engine_ranks.JOIN_SECONDS = 30
    return said, echo().run([float(rank)]).metrics


def failures(out, rank):
    def run(who, swallows):
        trainer = Engine(lambda batch: 1 / (batch != 5 or rank not in who))
        errors = []
        if swallows:
            trainer.add_event_handler(Events.EXCEPTION_RAISED, lambda e: errors.append(str(e)))
        raised = caught(lambda: trainer.run(range(10**9 if len(who) == 1 else 9), max_epochs=2))
        return errors or raised

    return run([1], swallows=False), run([1], swallows=True), run([0, 1], swallows=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def results(folder):
    scenarios = [validation, uneven_evaluator, log, monitors, own_window, stops, clocks]
    scenarios.append(windows_anywhere)
    return launch(2, folder, *scenarios, collectives, slips, on_one_rank, failures)


def agreed(results, name):
    first, second = results[name]
    assert first == second
    return first


def test_five_samples_on_two_ranks_give_the_mean_of_five_and_one_that_of_one(results):
    metrics = agreed(results, "validation")
    assert (metrics["val/value"], metrics["one/value"]) == (31 / 5, 1)
    assert metrics["val/running mean"] == metrics["one/running mean"] != 0


def test_an_evaluator_run_by_hand_may_have_other_numbers_of_batches(results):
    expected = [31 / 5, (1 + 200 * 5 * VALUES.mean().item()) / 1001, 1]
    assert agreed(results, "uneven_evaluator") == pytest.approx(expected, rel=1e-12)


def test_a_row_holds_true_means_of_all_ranks_keys_and_one_rank_writes(results, folder):
    (rows, sent), (same_rows, sent_too) = results["log"]
    means = {"only 0": 0, "constant": 0.1, "loss": (1 * 1 + 3 * 2) / 4, "only 1": 1}
    assert rows == same_rows == timeless(read_rows(folder / "log/log"))
    assert rows == [{**means, "epoch": 1, "iteration": 2}, {"epoch": 1, "iteration": 2}]
    assert (sent, sent_too) == (2, 0)
    assert files_in(folder / "log") == ["best.pt", "log", "log.csv"]
    assert len((folder / "log/log.csv").read_text().splitlines()) == 3
    assert results["output"].count("loss=1.750") == results["output"].count(" 1.750 ") == 1


def test_monitors_decide_alike_and_stop_on_the_spot(results):
    assert agreed(results, "monitors") == (4, 0.1)


def test_a_users_window_has_the_means_of_all_ranks(results):
    assert results["own_window"] == [({"loss": 0.5}, {"loss": rank}) for rank in (0, 1)]


def test_a_window_is_shared_wherever_it_is_kept_unless_only_some_ranks_have_it(results):
    shared, own = {"dict": 0.5, "outer": 0.5}, {"listener 0": 0, "handler 0": 0, "sink": 0}
    assert results["windows_anywhere"] == [(shared | own, 3), (shared, 3)]


@pytest.mark.parametrize("wish", ["terminate", "terminate_epoch", "interrupt"])
def test_all_stop_on_the_spot_if_all_ask_and_together_soon_if_one_does(results, wish):
    ends = agreed(results, "stops")
    assert ends[wish, 2] == 100
    assert 100 <= ends[wish, 1] <= 164


def test_time_triggers_fire_at_the_same_iterations(results):
    assert len(agreed(results, "clocks")) >= 3


def test_a_row_costs_the_same_collectives_for_any_keys_and_an_iteration_none(results):
    one_key, many_keys, long_run = agreed(results, "collectives")
    assert 0 < one_key == many_keys
    assert long_run < 2000 / 5


def test_slips_are_explained_and_none_hangs(results, folder):
    first, second = results["slips"]
    assert "makes 6 samples out of 5" in first["padded"] and "ShardSampler" in first["padded"]
    assert "LogReport is not attached alike on all ranks" in first["one log"]
    for each in (first, second):
        assert "Checkpoint is attached on some ranks only" in each["one checkpoint"]
        assert "which is not rank 0's folder" in each["two folders"]
        assert "the ranks are out of sync" in each["uneven"]
        assert "the means of LogReport" in each["uneven"]
        assert each["afterwards"] == ""
    assert column(read_rows(folder / "slips/log"), "epoch") == [1]


def test_an_engine_that_one_rank_runs_goes_alone_with_one_warning(results):
    (said, metrics), (_, same_metrics) = results["on_one_rank"]
    assert "runs alone" in said[0] and "alone=True" in said[0] and said[1] == ""
    assert metrics == same_metrics == {"loss": 0.5}


def test_an_error_on_one_rank_ends_all_and_only_one_on_all_can_end_an_epoch(results):
    first, second = results["failures"]
    assert second == ("division by zero", ["division by zero"], ["division by zero"] * 2)
    assert "has lost another rank" in first[0] and first[1] == [first[0]]
    assert first[2] == second[2]


def test_without_a_launcher_setup_joins_nothing():
    accelerators = [name for name in ("cuda", "mps", "xpu") if getattr(torch, name).is_available()]
    assert stoker.distributed.setup().type == next(iter(accelerators), "cpu")
    assert not distributed.is_initialized()
    assert list(ShardSampler(VALUES)) == list(range(5))


def test_a_shard_sampler_explains_what_it_takes():
    with pytest.raises(TypeError, match="takes a dataset that has a length"):
        ShardSampler(DataLoader(VALUES))
    with pytest.raises(ValueError, match="rank is 2, but world_size is 2"):
        len(ShardSampler(VALUES, rank=2, world_size=2))
