"""`Timing`, on a clock that the job itself moves, and `Profile`."""

import json
import time
from collections import Counter

import pytest
import torch
from jobs import Killed, bits, kill, make_model, seed_all
from parts import Remote, column, echo, files_in, idle

from stoker import Engine, Events, create_trainer, report
from stoker.extensions import Checkpoint, Evaluate, KeepBest, LogReport, Profile, Timing


@pytest.fixture
def spend(monkeypatch):
    now = [time.perf_counter()]
    for name in ("perf_counter", "monotonic"):
        monkeypatch.setattr(time, name, lambda: now[0])

    def spend(seconds):
        now[0] += seconds

    return spend


class Slow:
    def __init__(self, spend, seconds, start=0):
        self.spend, self.seconds, self.start = spend, seconds, start

    def __len__(self):
        return 6

    def __iter__(self):
        self.spend(self.start)
        return (self.spend(self.seconds) or torch.ones(8, 3) for _ in range(6))


def timed(trainer, *others, trigger=(1, "epoch"), **options):
    trainer.extend(log := LogReport(trigger=trigger, log_name=None), Timing(**options), *others)
    return log


def times(row):
    return pytest.approx([value for key, value in row.items() if key.startswith("time/")])


def test_the_three_parts_are_seconds_per_iteration_and_an_evaluation_is_in_its_row(spend, capsys):
    trainer = Engine(lambda batch: spend(5) or 1.0)
    log = timed(trainer, Evaluate(None, lambda batch: spend(12), [0]))
    trainer.add_event_handler(Events.STARTED, spend, 100)
    trainer.add_event_handler(Events.ITERATION_STARTED | Events.ITERATION_COMPLETED, spend, 0.5)
    metrics = trainer.run(Slow(spend, 1, start=6), max_epochs=2).metrics
    assert [key for key in log.log[0] if "/" in key] == [
        *("time/data", "time/step", "time/handlers", "time/samples_per_second")
    ]
    assert all(times(each) == [2, 5, 3, 0.8] for each in (*log.log, metrics))
    assert capsys.readouterr().err == ""


def test_with_create_trainer_an_iteration_is_an_update_and_the_unit_is_its_weight(spend):
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters())
    trainer = create_trainer(
        model, optimizer, lambda x: spend(2) or model(x).mean(), accumulate=4, weight=torch.numel
    )
    fine = timed(
        trainer, coarse := LogReport(log_name=None), trigger=(1, "iteration"), unit="tokens"
    )
    trainer.run(Slow(spend, 1))
    assert times(fine.log[0]) == [4, 8, 0, 8] and times(fine.log[1]) == [2, 4, 0, 8]
    assert times(coarse.log[0]) == [3, 6, 0, 8]
    assert "time/tokens_per_second" in coarse.log[0]


def test_the_time_between_an_interrupt_and_the_next_run_does_not_count(spend):
    trainer = Engine(lambda batch: spend(1))
    log = timed(trainer)
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=2), trainer.interrupt)
    trainer.run(range(4))
    spend(1000)
    trainer.run(range(4))
    assert times(log.log[0]) == [0, 1, 0]


@pytest.mark.parametrize(("each", "start", "count"), [(3, 0, 1), (0.5, 0, 0), (0, 1000, 0)])
def test_it_says_once_if_the_loop_mostly_waits_for_data(spend, capsys, each, start, count):
    trainer = Engine(lambda batch: spend(1))
    timed(trainer, trigger=(1, "iteration"))
    trainer.run(Slow(spend, each, start))
    assert capsys.readouterr().err.count("more num_workers") == count


def test_it_adds_no_row_and_a_resume_has_the_same_keys(tmp_path):
    def script(out, stop=None):
        trainer = echo(out=out)
        log = timed(trainer, Checkpoint({}, trigger=(1, "iteration")), trigger=(4, "iteration"))
        trainer.add_event_handler(Events.COMPLETED, lambda: stop and kill())
        trainer.run([1.0] * 3, max_iters=10)
        return [(row["iteration"], sorted(row)) for row in log.log]

    with pytest.raises(Killed):
        script(tmp_path / "killed", stop=True)
    assert script(tmp_path / "killed") == (expected := script(tmp_path / "unbroken"))
    assert [iteration for iteration, _ in expected] == [4, 8, 10]


def test_a_weight_on_an_accelerator_is_not_read_back_between_rows():
    trainer = Engine(lambda batch: report({"loss": Remote.of(1.0)}, weight=Remote.of(7.0)))
    log, reads = timed(trainer), []
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: reads.append(Remote.reads))
    trainer.run(range(5))
    assert len(set(reads)) == 1 and log.log[0]["time/samples_per_second"] > 0


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_on_a_gpu_it_waits_only_at_a_row(monkeypatch):
    model, waits = make_model().cuda(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    trainer = create_trainer(model, optimizer, lambda x: model(x).mean(), accumulate=2)
    log, synchronize = timed(trainer), torch.cuda.synchronize
    monkeypatch.setattr(
        torch.cuda, "synchronize", lambda: waits.append(trainer.state.iteration) or synchronize()
    )
    for iteration, mode in ((2, "error"), (9, "default")):
        event = Events.ITERATION_COMPLETED(once=iteration)
        trainer.add_event_handler(event, lambda mode=mode: torch.cuda.set_sync_debug_mode(mode))
    try:
        trainer.run([torch.ones(4, 3, device="cuda")] * 20)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert waits == [10] and column(log.log, "time/step")[0] > 0


def profiled(out, *extensions):
    seed_all(0)
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    trainer = create_trainer(model, optimizer, lambda x: model(x).mean(), accumulate=2, out=out)
    trainer.extend(
        Evaluate(model, lambda x: {"loss": model(x).mean()}, [torch.ones(1, 3)]),
        KeepBest(model, minimize="val/loss"),
        Checkpoint({"model": model, "optimizer": optimizer}),
        *extensions,
    )

    @trainer.on(Events.ITERATION_COMPLETED)
    def mark(engine):
        with torch.profiler.record_function(f"iteration {engine.state.iteration}"):
            pass

    trainer.run([torch.ones(4, 3)] * 8, max_epochs=2)
    return bits(model)


@pytest.mark.parametrize(("start", "numbers"), [(2, [2, 3, 4]), (7, [7, 8])])
def test_the_trace_has_those_iterations_with_each_part_labelled(tmp_path, start, numbers):
    assert profiled(tmp_path, Profile(start=start, iterations=3)) == profiled(tmp_path / "plain")
    assert files_in(tmp_path / "profile") == ["table.txt", "trace.json"]
    events = json.loads((tmp_path / "profile/trace.json").read_text())["traceEvents"]
    names = Counter(event["name"].partition(" in line")[0] for event in events)
    assert {n for n in names if n.startswith("iteration ")} == {f"iteration {n}" for n in numbers}
    assert names["data"] == names["step"] == names["mark"] == len(numbers)
    assert all(names[name] for name in ("val", "KeepBest", "Checkpoint", "aten::addmm"))
    table = (tmp_path / "profile/table.txt").read_text()
    assert "step" in table and len(table.splitlines()) < 30


def test_an_error_stops_the_profiler(tmp_path):
    trainer = Engine(lambda batch: 1 / batch, out=tmp_path)
    trainer.extend(Profile(start=1))
    with pytest.raises(ZeroDivisionError):
        trainer.run([1, 0])
    assert not torch.autograd._profiler_enabled() and (tmp_path / "profile/trace.json").exists()


def test_slips_are_explained(tmp_path):
    with pytest.raises(ValueError, match='such as "samples" or "tokens"'):
        Timing(unit=(1, "epoch"))
    with pytest.raises(ValueError, match="has a Timing already"):
        idle().extend(Timing(), Timing())
    with pytest.raises(ValueError, match="count from 1"):
        Profile(start=0)
    with pytest.raises(ValueError, match="iterations= is 0"):
        Profile(iterations=0)
    with pytest.raises(ValueError, match="the engine has none"):
        idle().extend(Profile())
    (trainer := idle(out=tmp_path)).extend(Profile())
    with pytest.warns(UserWarning, match="starts at iteration 10, and the run ended at 3"):
        trainer.run(range(3))
