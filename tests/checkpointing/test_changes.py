"""A run goes on with other settings: by `allow_changes`, in stages, or after a user's edits."""

import collections
import json
import math
from contextlib import suppress
from types import SimpleNamespace

import ignite.handlers
import numpy as np
import pytest
import torch
from jobs import Job, Killed, Samples, bits, contents_of, kill, make_model, seed_all
from parts import column, echo, idle, read_rows, sgd, timeless
from scripts import script
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from stoker import Engine, Events, rng
from stoker.extensions import Checkpoint, EarlyStopping, LogReport, ReduceOnPlateau, Schedule


def starts_of(out):
    return json.loads((out / "run.json").read_text())["starts"]


def run(out, epochs, config, **options):
    trainer = idle(out=out, config=config)
    trainer.extend(Checkpoint({}, **options))
    return trainer.run([0], max_epochs=epochs)


@pytest.mark.parametrize("epochs", [2, 3], ids=["finished", "extended"])
def test_another_config_is_an_error_that_shows_the_ways_on(tmp_path, epochs):
    run(tmp_path, 2, {"lr": 0.1, "model": {"depth": 2}, "seed": 0})
    before = contents_of(tmp_path), (tmp_path / "run.json").read_text()
    with pytest.raises(ValueError) as caught:
        run(tmp_path, epochs, {"lr": 0.2, "model": {"depth": 4}})
    for part in ("lr was 0.1, and is now 0.2", "model.depth was 2, and is now 4", "seed was 0"):
        assert part in str(caught.value)
    assert all(way in str(caught.value) for way in ("out=", "allow_changes=", "start_from="))
    assert (contents_of(tmp_path), (tmp_path / "run.json").read_text()) == before


def test_the_checkpoint_knows_its_config_without_the_record(tmp_path):
    run(tmp_path, 1, {"lr": 0.1})
    first = json.loads((tmp_path / "run.json").read_text())["id"]
    idle(out=tmp_path, config={"lr": 0.2}).run([0])
    with pytest.raises(ValueError, match="lr was 0.1"):
        run(tmp_path, 2, {"lr": 0.2})
    run(tmp_path, 1, {"lr": 0.1})
    assert json.loads((tmp_path / "run.json").read_text())["id"] == first


@pytest.mark.parametrize("epochs", [1, 2], ids=["finished", "extended"])
def test_an_added_key_is_only_recorded(tmp_path, epochs):
    run(tmp_path, 1, {"lr": 0.1})
    run(tmp_path, epochs, {"lr": 0.1, "decay": 0})
    with pytest.raises(ValueError, match="decay was 0, and is now 1"):
        run(tmp_path, 3, {"lr": 0.1, "decay": 1})


def test_the_keys_that_give_the_folder_and_the_limit_may_differ(tmp_path):
    run(tmp_path / "a", 2, {"epochs": 2, "out": tmp_path / "a", "layers": 2})
    moved = (tmp_path / "a").rename(tmp_path / "b")
    assert run(moved, 3, {"epochs": 3, "out": moved, "layers": 2}).epoch == 3
    with pytest.raises(ValueError, match="layers was 2, and is now 4"):
        run(moved, 4, {"epochs": 4, "out": moved, "layers": 4})


def test_a_list_allows_only_its_keys(tmp_path, capsys):
    run(tmp_path, 1, {"optim": {"lr": 7, "beta": 1}, "log_every": 7, "seed": 1})
    config = {"optim": {"lr": 2, "beta": 1}, "log_every": 2, "seed": 1}
    run(tmp_path, 2, config, allow_changes=["optim.lr", "log_*"])
    assert "optim.lr was 7, and is now 2" in capsys.readouterr().err
    assert starts_of(tmp_path)[1]["changes"][1] == "log_every was 7, and is now 2"
    run(tmp_path, 3, config)
    with pytest.raises(ValueError, match=r"(?s)seed was 1.*allow_changes=\['optim', 'seed'\]"):
        run(tmp_path, 4, config | {"seed": 2, "optim": {"lr": 3}}, allow_changes=["optim"])


def rates(out, epochs, lr=1.0, make=None, how="Schedule", plateau=False, **options):
    """The rate of each epoch that this start trains."""
    optimizer = sgd(lr)

    def step(batch):
        optimizer.step()
        return {"lr": optimizer.param_groups[0]["lr"], "loss": 1.0}

    trainer, named, log = Engine(step, out=out), {"optimizer": optimizer}, LogReport()
    named["weight"] = optimizer.param_groups[0]["params"][0]
    if make and how == "Schedule":
        trainer.extend(Schedule(make(optimizer), (1, "epoch")))
    elif make:
        named["scheduler"] = scheduler = make(optimizer)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: scheduler.step())
    if plateau:  # One reduction, after epoch 2.
        trainer.extend(ReduceOnPlateau(optimizer, minimize="loss", patience=0, cooldown=99))
    trainer.extend(log, Checkpoint(named, **options))
    trainer.run([0], max_epochs=epochs)
    return column(log.log, "lr")[starts_of(out)[-1]["iteration"] :]


def cosine(length):
    return lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, length)


def linear(length):
    return lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / length)


def halving(optimizer):
    return lr_scheduler.StepLR(optimizer, 1, 0.5)


def warm_cosine(length):
    def make(optimizer):
        parts = [lr_scheduler.LinearLR(optimizer, 0.1, 1, 2), cosine(length)(optimizer)]
        return lr_scheduler.SequentialLR(optimizer, parts, [2])

    return make


def chain(gamma):
    return lambda o: lr_scheduler.ChainedScheduler([halving(o), lr_scheduler.StepLR(o, 2, gamma)])


def test_a_finished_cosine_is_extended(tmp_path):
    rates(tmp_path, 4, make=cosine(4))
    extended = rates(tmp_path, 8, make=cosine(8), allow_changes=True)
    assert extended == pytest.approx([(1 + math.cos(math.pi * n / 8)) / 2 for n in range(4, 8)])


@pytest.mark.parametrize("how", ["Schedule", "named"])
@pytest.mark.parametrize(
    ("then", "now"),
    [
        ({}, {"lr": 3.0}),
        ({"make": halving}, {"make": halving, "lr": 3.0}),
        ({"make": linear(9)}, {"make": linear(9), "lr": 3.0}),
        ({"make": linear(4)}, {"make": linear(8)}),
        ({"make": halving}, {"make": cosine(8)}),
        ({"make": halving}, {}),
        ({"make": warm_cosine(2)}, {"make": warm_cosine(6)}),
        ({"make": chain(0.5)}, {"make": chain(0.1)}),
    ],
    ids=["rate", "base rate", "LambdaLR", "function", "kind", "none", "sequence", "chain"],
)
def test_the_rates_go_on_as_if_the_run_had_begun_with_the_new_ones(tmp_path, then, now, how):
    expected = rates(tmp_path / "fresh", 8, how=how, **now)
    rates(tmp_path, 4, how=how, **then)
    assert rates(tmp_path, 6, how=how, allow_changes=True, **now) == expected[4:6]
    assert rates(tmp_path, 8, how=how, **now) == expected[6:]


def test_a_schedule_that_is_added_is_put_where_it_would_be(tmp_path):
    rates(tmp_path, 3)
    assert rates(tmp_path, 5, make=halving, allow_changes=True) == [0.5**3, 0.5**4]


@pytest.mark.parametrize(
    ("change", "expected"),
    [({}, 0.1), ({"lr": 2.0}, 2.0), ({"make": halving}, 0.1 * 0.5**3)],
    ids=["nothing", "rate", "schedule"],
)
def test_only_a_new_rate_drops_a_plateaus_reductions(tmp_path, change, expected):
    assert rates(tmp_path, 3, plateau=True) == [1, 1, 0.1]
    assert rates(tmp_path, 4, plateau=True, allow_changes=True, **change) == [expected]


def test_without_it_the_warning_names_it(tmp_path):
    rates(tmp_path, 1)
    with pytest.warns(UserWarning, match="lr=2.0.*allow_changes=True"):
        assert rates(tmp_path, 2, lr=2.0) == [1.0]
    assert rates(tmp_path, 3, lr=2.0, allow_changes=True) == [2.0]


def test_what_the_script_has_changed_applies_and_the_rest_is_the_checkpoints(tmp_path, capsys):
    def setup(s, tau=1.0, decay=0.0):
        model, group = s.model, s.optimizer.param_groups[0]
        model.tau, model.other, group["weight_decay"] = tau, 1.0, decay

        @s.on(Events.EPOCH_COMPLETED(once=1))
        def anneal():
            model.tau, model.other, group["eps"] = 0.5, 0.5, 0.25

    script(tmp_path, setup, epochs=1)
    s = script(tmp_path, lambda s: setup(s, 2.0, 0.1), epochs=2, allow_changes=True)
    group = s.optimizer.param_groups[0]
    assert (s.model.tau, s.model.other, group["weight_decay"], group["eps"]) == (2, 0.5, 0.1, 0.25)
    assert "model.tau was 1.0, and is now 2.0" in capsys.readouterr().err
    assert "weight_decay=0.1" in " ".join(starts_of(tmp_path)[1]["changes"])


@pytest.mark.parametrize("trigger", [(1, "epoch"), (3, "iteration")])
def test_a_run_that_stopped_early_goes_on_if_its_new_patience_allows(tmp_path, trigger):
    def stopped(out, patience, **options):
        def setup(s):
            model = s.model
            s.on(Events.COMPLETED)(lambda: model[2].bias.data.zero_())
            stopper = EarlyStopping(
                minimize="loss", patience=patience, min_delta=9, trigger=trigger
            )
            s.extensions = [stopper, LogReport()]

        s = script(out, setup, epochs=9, **options)
        return s.state.iteration, bits(s.model), timeless(read_rows(out / "log"))

    first = stopped(tmp_path, 1)
    assert first == stopped(tmp_path, 3) == stopped(tmp_path, 1, allow_changes=True)
    assert stopped(tmp_path, 3, allow_changes=True) == stopped(tmp_path / "fresh", 3) != first


def test_a_run_that_its_own_handler_ended_stays_ended(tmp_path):
    def setup(s):
        s.on(Events.EPOCH_COMPLETED(once=1))(s.trainer.terminate)
        s.extensions.append(EarlyStopping(minimize="loss", patience=5))

    script(tmp_path, setup)
    assert script(tmp_path, setup, allow_changes=True).state.epoch == 1


@pytest.mark.parametrize("only_trained", [False, True])
def test_a_backbone_that_the_script_unfreezes_is_trained(tmp_path, only_trained):
    def setup(s, is_frozen):
        s.model[0].requires_grad_(not is_frozen)
        trained = [p for p in s.model.parameters() if p.requires_grad or not only_trained]
        s.optimizer = torch.optim.Adam(trained, lr=0.05)

    first = script(tmp_path, lambda s: setup(s, True), epochs=1)
    second = script(tmp_path, lambda s: setup(s, False), epochs=2)
    assert not torch.equal(first.model[0].weight, second.model[0].weight)
    steps = [second.optimizer.state[second.model[n].weight]["step"] for n in (0, 2)]
    assert steps == [4, 8]


def data():
    return DataLoader(Samples(augment=True), batch_size=3, shuffle=True)


@pytest.mark.parametrize("stop", [2, 4, 5, 8, 10])
def test_a_script_of_stages_may_add_a_group_and_a_head_and_edit_its_data(tmp_path, stop):
    def stages(out, stop=None):
        def setup(s):
            s.optimizer = torch.optim.Adam(s.model[2].parameters(), lr=0.05)

        s = script(out, setup, stop, epochs=None)
        with suppress(Killed):
            s.trainer.run(s.data, max_epochs=1)
            s.optimizer.add_param_group({"params": s.model[0].parameters(), "lr": 0.01})
            s.data.dataset.augment = False
            s.trainer.run(s.data, max_epochs=2)
            s.model.append(nn.Linear(1, 2).requires_grad_(False))
            s.trainer.run(s.data, max_epochs=3)
        return bits(s.model), s.data.dataset.augment

    stages(tmp_path, stop)
    assert stages(tmp_path) == stages(tmp_path / "unbroken")
    assert stages(tmp_path) == (stages(tmp_path / "unbroken")[0], False)


@pytest.mark.parametrize("ending", [Killed, KeyboardInterrupt, ZeroDivisionError])
def test_edits_after_an_error_or_ctrl_c_hold(tmp_path, ending):
    def edit(job):
        job.optimizer.param_groups[0]["lr"] = 0.001
        job.model[0].weight.requires_grad_(False)
        job.model[1].p, job.data.dataset.augment = 0.1, False
        nn.init.ones_(job.model[2].bias)

    def fail():
        raise ending

    job = Job(data, tmp_path, trigger=(4, "iteration"))
    with job.trainer.add_event_handler(Events.ITERATION_STARTED(once=7), fail), suppress(ending):
        job.run(max_epochs=3)
    edit(job)
    with job.trainer.add_event_handler(Events.ITERATION_STARTED(once=6), fail), suppress(ending):
        job.run(max_epochs=3)  # It fails again before the edits are saved.
    edited = job.run(max_epochs=3)
    plain = Job(data)
    plain.plain_loop(1)
    edit(plain)
    assert edited == plain.plain_loop(2)


def test_an_edit_after_a_finished_run_outlasts_an_error_before_the_next_save(tmp_path):
    job = Job(data, tmp_path, trigger=(1, "epoch"))
    job.run(max_epochs=1)
    job.optimizer.param_groups[0]["lr"] = 0.001
    with job.trainer.add_event_handler(Events.ITERATION_STARTED(once=6), kill), suppress(Killed):
        job.run(max_epochs=2)
    edited, plain = job.run(max_epochs=2), Job(data)
    plain.plain_loop(1)
    plain.optimizer.param_groups[0]["lr"] = 0.001
    assert edited == plain.plain_loop(1)


@pytest.mark.parametrize("at", [6, 10])
def test_without_a_checkpoint_a_broken_epoch_is_warned_about_and_can_be_finished(at):
    def broken():
        trainer = idle()
        with trainer.add_event_handler(Events.ITERATION_COMPLETED(once=at), kill), suppress(Killed):
            trainer.run(range(4), max_epochs=3)
        return trainer

    with pytest.warns(UserWarning, match=f"at iteration {at}.*engine.state.epoch -= 1"):
        broken().run(range(4), max_epochs=3)
    trainer = broken()
    trainer.state.epoch -= 1
    assert trainer.run(range(4), max_epochs=3).iteration == 12


def test_a_schedule_that_is_attached_twice_is_warned_about():
    trainer, optimizer = idle(), sgd()
    trainer.extend(Schedule(halving(optimizer), Events.EPOCH_COMPLETED(before=3)))
    trainer.extend(Schedule(halving(optimizer), Events.EPOCH_COMPLETED(after=3)))
    trainer.extend(
        Schedule(halving(optimizer), (1, "epoch")), Schedule(halving(sgd()), (1, "epoch"))
    )
    with pytest.warns(UserWarning, match="StepLR .* stepped twice"):
        trainer.extend(Schedule(halving(optimizer), (1, "epoch")))


def test_triggers_by_epoch_on_an_endless_stream_are_warned_about_early(tmp_path):
    def stream(length):
        trainer = echo(out=tmp_path / str(length))
        trainer.extend(LogReport(trigger=(500, "iteration")), Checkpoint({}))
        trainer.extend(LogReport(log_name=None))
        source = type("Stream", (), {"__iter__": lambda self: iter(range(length))})
        trainer.run(source(), max_iters=10_000 if length > 99 else 150)

    with pytest.warns(UserWarning, match="Checkpoint, LogReport count epochs.*iteration 100"):
        stream(10**9)
    stream(15)


def test_a_search_for_a_rate_is_not_saved_as_the_run(tmp_path):
    job = Job(data, tmp_path)
    finder, objects = (
        ignite.handlers.FastaiLRFinder(),
        {"model": job.model, "optimizer": job.optimizer},
    )
    with (
        pytest.raises(RuntimeError, match="FastaiLRFinder .*find_lr"),
        finder.attach(job.trainer, objects, lambda output: output["loss"].item()) as searcher,
    ):
        searcher.run(job.data)
    assert not (tmp_path / "checkpoints").exists()


def test_an_accelerators_rng_state_is_set_only_if_it_differs(monkeypatch):
    """Setting it makes cuDNN seed its RNNs' dropout anew."""
    calls, state = [], torch.zeros(2)
    backend = SimpleNamespace(
        get_rng_state=lambda i: state, set_rng_state=lambda *a: calls.append(a)
    )
    saved = rng.global_rng_state()
    monkeypatch.setattr(rng, "has_device", lambda device: True)
    monkeypatch.setattr(torch, "get_device_module", lambda device: backend)
    rng.set_global_rng_state(saved | {"cuda:0": torch.zeros(2)})
    assert calls == []
    rng.set_global_rng_state(saved | {"cuda:0": torch.ones(2)})
    assert len(calls) == 1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_resume_with_cudnns_dropout_says_that_it_is_not_exact(tmp_path, monkeypatch, device):
    if device == "cpu":
        monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda tensor: True)

    def resume(epochs, dropout):
        seed_all(0)
        model, trainer = (
            nn.GRU(1, 1, 2, dropout=dropout, device=device),
            idle(out=tmp_path / str(dropout)),
        )
        trainer.extend(Checkpoint({"model": model}))
        trainer.run([0], max_epochs=epochs)

    resume(1, 0.0), resume(2, 0.0), resume(1, 0.5)
    with pytest.warns(UserWarning, match="may not be exact: cuDNN .* GRU"):
        resume(2, 0.5)


@pytest.mark.gpu
def test_a_captured_cuda_graph_goes_on_after_a_resume(tmp_path):
    def train(out, epochs):
        seed_all(0)
        model, batch = make_model().cuda().eval(), torch.ones(2, 3, device="cuda")
        optimizer = torch.optim.Adam(model.parameters(), capturable=True)
        graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()

        def update():
            model(batch).square().mean().backward()
            optimizer.step()

        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            update()
        torch.cuda.current_stream().wait_stream(side)
        optimizer.zero_grad()
        with torch.cuda.graph(graph):
            update()
        trainer = Engine(lambda _: graph.replay(), out=out)
        trainer.extend(Checkpoint({"model": model, "optimizer": optimizer}))
        trainer.run(range(3), max_epochs=epochs)
        return bits(model)

    train(tmp_path, 1)
    assert train(tmp_path, 2) == train(tmp_path / "unbroken", 2)


def test_edits_to_buffers_schedulers_and_moments_hold_too(tmp_path):
    def setup(s):
        s.model.register_buffer("mean", torch.zeros(1))
        s.named["scheduler"] = halving(s.optimizer)

    s = script(tmp_path, setup, stop=6, trigger=(1, "epoch"))
    s.trainer.remove_event_handler(kill, Events.ITERATION_STARTED)
    s.model.mean.fill_(3)
    s.named["scheduler"].gamma = 0.9
    s.optimizer.state.clear()
    s.run()
    steps = s.optimizer.state[s.model[0].bias]["step"]
    assert (s.model.mean, s.named["scheduler"].gamma, steps) == (3, 0.9, 8)


def test_a_new_engine_does_not_take_the_runs_changes_for_the_scripts(tmp_path):
    model = nn.Identity()
    model.tau = 1.0
    for stop in (6, 99):
        trainer = Engine(lambda batch: setattr(model, "tau", model.tau / 2), out=tmp_path)
        trainer.extend(Checkpoint({"model": model}, allow_changes=True))
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=stop), kill)
        with suppress(Killed):
            trainer.run(range(4), max_epochs=2)
    assert model.tau == 0.5**8


@pytest.mark.parametrize(
    "rates",
    [np.linspace(1, 0, 9), collections.defaultdict(float, {4: 0.5})],
    ids=["array", "defaultdict"],
)
def test_a_scheduler_may_hold_any_table_of_rates_through_several_stages(tmp_path, rates):
    class Table(lr_scheduler.LRScheduler):
        def __init__(self, optimizer):
            self.rates = rates
            super().__init__(optimizer)

        def get_lr(self):
            return [float(self.rates[self.last_epoch])]

    optimizer = sgd()
    trainer = Engine(lambda batch: optimizer.step(), out=tmp_path)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, Table(optimizer).step)
    weights = optimizer.param_groups[0]["params"][0]
    trainer.extend(Checkpoint({"weights": weights, "optimizer": optimizer}))
    trainer.run([0], max_epochs=2)
    trainer.run([0], max_epochs=4)
    assert optimizer.param_groups[0]["lr"] == 0.5
