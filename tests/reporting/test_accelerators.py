"""Values on an accelerator stay there until a mean is needed.

A meta tensor raises when it is read, and `Remote` counts its reads, so most of this needs no GPU.
"""

import io
import math
import sys

import pytest
import torch
from parts import Remote, column, sgd, timeless

from stoker import Engine, Events, report, sinks
from stoker.extensions import (
    EarlyStopping,
    Evaluate,
    FailOnNonFinite,
    KeepBest,
    LogReport,
    ObserveLR,
    ParameterStatistics,
    ProgressBar,
    ReduceOnPlateau,
    progress_bar,
)


def job(device, out):
    model = torch.nn.Linear(2, 1, device=device)
    optimizer = sgd()
    optimizer.param_groups[0]["lr"] = torch.ones((), device=device)

    def step(x):
        loss = model(x).sum()
        loss.backward()
        report({"per_token": loss.reshape(1).half(), "plain": 1.0}, weight=(x > 0).sum())
        return {"loss": loss}

    trainer = Engine(step, out=out)
    bar = ProgressBar()
    bar.trigger = (1, "iteration")
    trainer.extend(
        LogReport(trigger=(50, "iteration"), to=[sinks.Table()]),
        bar,
        FailOnNonFinite(),
        ObserveLR(optimizer),
        ParameterStatistics(model, (10, "iteration")),
        EarlyStopping(minimize="loss", patience=3),
        ReduceOnPlateau(optimizer, minimize="loss", trigger=(50, "iteration")),
        KeepBest(model, minimize="loss"),
    )
    return trainer, [torch.ones(4, 2, device=device)] * 100


def test_nothing_is_read_back_before_the_first_row(tmp_path, monkeypatch):
    monkeypatch.setattr(progress_bar, "_LINE_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    trainer, data = job("meta", tmp_path)
    with pytest.raises(RuntimeError, match="meta tensor"):
        trainer.run(data)
    assert trainer.state.iteration == 50
    assert sys.stderr.getvalue().count("\n") >= 49


def test_reads_happen_only_at_rows_and_give_the_same_rows_as_on_the_cpu():
    def run(make):
        def step(i):
            report({"x": make(math.sin(i), torch.bfloat16)}, weight=make(i % 3, None))
            report({"empty": make(math.nan if i % 2 else 2.0, None)}, weight=make(1 - i % 2, None))
            return {"loss": make(1 / (i + 1), torch.float32)}

        trainer, reads = Engine(step), []
        log = LogReport(trigger=(10, "iteration"), log_name=None)
        trainer.extend(log, ProgressBar(), FailOnNonFinite())
        trainer.add_event_handler(Events.ITERATION_STARTED, lambda: reads.append(Remote.reads))
        trainer.run(range(35))
        return timeless(log.log), [i for i in range(1, 35) if reads[i] > reads[i - 1]]

    rows, read_at = run(Remote.of)
    assert read_at == [10, 20, 30]
    assert rows == run(lambda value, dtype: torch.tensor(value, dtype=dtype))[0]
    assert column(rows, "empty") == [2.0] * 4


def test_a_report_at_the_epochs_end_reads_no_other_key_back():
    trainer, reads = Engine(lambda batch: Remote.of(1.0)), []

    @trainer.on(Events.EPOCH_COMPLETED)
    def score():
        before = Remote.reads
        report({"score": 2})
        reads.append(Remote.reads - before)

    assert trainer.run([0]).metrics == {"loss": 1, "score": 2}
    assert reads == [0]


def test_a_float64_value_on_an_accelerator_counts_as_it_was_when_reported():
    total = Remote.of(0.0, torch.float64)
    assert Engine(lambda batch: total.add_(1)).run(range(3)).metrics == {"loss": 2.0}


@pytest.mark.parametrize(
    ("moment", "stops_at"), [("row", 5), ("epoch", 8), ("state_dict", 4), ("max_iters", 6)]
)
def test_a_non_finite_value_on_an_accelerator_is_traced_to_its_iteration(moment, stops_at):
    trainer, guard = Engine(lambda i: Remote.of(math.inf if i >= 2 else 1.0)), FailOnNonFinite()
    trainer.extend(guard)
    if moment == "row":
        trainer.extend(LogReport(trigger=(5, "iteration"), log_name=None))
    if moment == "state_dict":
        trainer.add_event_handler(Events.ITERATION_COMPLETED(every=2), guard.state_dict)
    with pytest.raises(RuntimeError, match="'loss' is NaN or infinite at iteration 3"):
        trainer.run(range(8), max_iters=6 if moment == "max_iters" else 20)
    assert trainer.state.iteration == stops_at


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_cuda_is_not_waited_for_between_rows(tmp_path):
    trainer, data = job("cuda", tmp_path)
    mode = torch.cuda.set_sync_debug_mode
    trainer.add_event_handler(Events.ITERATION_STARTED(once=2), lambda: mode("error"))
    trainer.add_event_handler(Events.ITERATION_STARTED(once=50), lambda: mode("default"))
    try:
        assert trainer.run(data).iteration == 100
    finally:
        mode("default")
    assert torch.load(tmp_path / "best.pt")["weight"].is_cpu


@pytest.mark.gpu
def test_evaluation_leaves_the_cuda_stream_alone():
    def draws(*extensions):
        torch.manual_seed(0)
        seen = []
        trainer = Engine(lambda batch: seen.append(torch.rand(1, device="cuda").item()))
        trainer.extend(*extensions)
        trainer.run([0], max_epochs=3)
        return seen

    assert draws(Evaluate(None, lambda batch: torch.rand((), device="cuda"), [0])) == draws()
