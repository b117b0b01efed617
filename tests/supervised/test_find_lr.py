"""`find_lr`, against a range test by hand and a quadratic's closed form."""

import itertools

import matplotlib.image
import pytest
import torch
from IPython.core.formatters import DisplayFormatter
from jobs import Samples, Stream, bits, make_model, noise, seed_all
from parts import timeless
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader

import stoker
from stoker import Engine, Events, create_supervised_trainer, create_trainer, find_lr
from stoker.extensions import EMA, Checkpoint, LogReport


def quadratic(curvature=1.0, loss_of=lambda loss: loss):
    model = nn.Linear(1, 1, bias=False).double()
    nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    trainer = create_trainer(
        model, optimizer, lambda _: loss_of(curvature * model.weight.square().sum() / 2)
    )
    return trainer, model, optimizer


def test_the_losses_are_the_closed_forms_and_the_data_goes_round():
    result = find_lr(*quadratic(), [0, 1, 2], start=1e-3, end=1, steps=7)
    assert result.rates == pytest.approx([10 ** (n / 2 - 3) for n in range(7)], rel=1e-12)
    weights = itertools.accumulate(result.rates[:-1], lambda w, lr: w * (1 - lr), initial=1)
    assert result.losses == pytest.approx([w * w / 2 for w in weights], rel=1e-12)


@pytest.mark.parametrize("shift", [0, -100])
@pytest.mark.parametrize("curvature", [1.0, 1e3])
def test_the_suggestion_follows_the_curvature(curvature, shift, tmp_path):
    result = find_lr(*quadratic(curvature, lambda loss: loss + shift), [0])
    assert 0.01 < result.suggestion * curvature < 0.5
    result.plot(tmp_path / "plots" / "rates.png")
    assert matplotlib.image.imread(tmp_path / "plots" / "rates.png").std() > 0.05


@pytest.mark.parametrize(
    "loss_of", [lambda it: 0 * it, lambda it: 0 * it + noise(), lambda it: it.detach() * 2 - it]
)
def test_there_is_no_suggestion_if_the_loss_never_fell(loss_of, tmp_path):
    seed_all(0)
    result = find_lr(*quadratic(loss_of=loss_of), [0])
    assert result.suggestion is None
    result.plot(tmp_path / "rates.svg")


def test_a_notebook_shows_the_plot_and_the_suggestion(tmp_path):
    result = find_lr(*quadratic(), [0])
    result.plot(tmp_path / "rates.png")
    shown, _ = DisplayFormatter().format(result)
    assert shown["text/plain"] == f"RangeTest(suggestion={result.suggestion})"
    assert shown["image/png"] == (tmp_path / "rates.png").read_bytes()


def test_it_ends_at_the_first_loss_that_is_not_finite():
    trainer, model, optimizer = quadratic(1e12)
    result = find_lr(trainer, model, optimizer, [0])
    assert 10 < len(result.rates) == len(result.losses) < 100
    assert result.losses[-1] > 1e250 and model.weight == 1


def test_groups_keep_the_ratio_of_their_rates():
    model, seen = nn.Linear(1, 1), []
    groups = [{"params": [model.weight]}, {"params": [model.bias], "lr": 0.5}]
    optimizer = torch.optim.SGD(groups, lr=1.0)
    LambdaLR(optimizer, lambda n: n)  # A warm-up, which starts them at 0.
    trainer = Engine(lambda _: seen.append([g["lr"] for g in optimizer.param_groups]) or 1.0)
    find_lr(trainer, model, optimizer, [0], start=1, end=4, steps=2)
    assert seen == [[1, 0.5], [4, 2]]


DATA = {
    "shuffled": lambda: DataLoader(Samples(augment=True), 3, shuffle=True),
    "generator": lambda: DataLoader(Samples(), 3, True, generator=torch.Generator().manual_seed(1)),
    "ours": lambda: stoker.data.DataLoader(Samples(augment=True), 3, shuffle=True),
    "stream": lambda: DataLoader(Stream(augment=True), 3),
    "workers": lambda: DataLoader(Samples(10, True), 3, num_workers=1, persistent_workers=True),
}


def ready_made(model, optimizer, out):
    scheduler = LambdaLR(optimizer, lambda n: n / 10)
    options = {"accumulate": 3, "scheduler": scheduler, "amp_mode": torch.float16, "out": out}
    return create_trainer(model, optimizer, lambda x: model(x).square().mean(), **options), {}


def supervised(model, optimizer, out):
    options = {"gradient_accumulation_steps": 3, "prepare_batch": lambda x: (x, x[:, :1])}
    return create_supervised_trainer(model, optimizer, nn.MSELoss(), out=out, **options), {}


def by_hand(model, optimizer, out):
    scheduler, generator = LambdaLR(optimizer, lambda n: 1 / (n + 1)), torch.Generator()
    critic = nn.BatchNorm1d(3).eval()

    def step(engine, x):
        engine.state.seen.append(len(x))
        engine.state.count += 1
        model.calls += 1
        critic.running_mean += 0.01
        x = critic(x) + torch.rand((), generator=generator) + model.calls / sum(engine.state.seen)
        (loss := model(x / engine.state.count).square().mean()).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad(set_to_none=False)
        return loss

    trainer = Engine(step, out=out)
    trainer.state.seen, trainer.state.count, model.calls = [], 0, 0
    return trainer, {"scheduler": scheduler, "generator": generator, "critic": critic}


@pytest.mark.parametrize(
    ("make_trainer", "data"),
    [*((ready_made, kind) for kind in DATA), (supervised, "shuffled"), (by_hand, "shuffled")],
)
def test_the_run_that_follows_is_as_without_it(tmp_path, make_trainer, data, capsys):
    def script(out, searches):
        seed_all(0)
        loader, model = DATA[data](), nn.Sequential(nn.LayerNorm(3), make_model())
        optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
        ema, (trainer, named) = (
            EMA(model, optimizer, decay=0.9),
            make_trainer(model, optimizer, out),
        )
        named |= {"model": model, "optimizer": optimizer}
        trainer.extend(log := LogReport(), Checkpoint(named))
        started = []
        trainer.add_event_handler(Events.STARTED, lambda: started.append(1))
        for epochs in (2,) if data == "workers" else (2, 3):  # Those cannot be resumed.
            if searches:
                assert len(find_lr(trainer, model, optimizer, loader, steps=8, end=0.1).rates) == 8
                assert out.exists() == (epochs == 3)
            trainer.run(loader, max_epochs=epochs)
        trained = bits(model)
        with ema.applied():
            return trained, bits(model), timeless(log.log), noise(), started

    assert script(tmp_path / "with", True) == script(tmp_path / "without", False)
    assert "could not put back" not in capsys.readouterr().err


def test_all_is_put_back_after_an_error_and_what_cannot_be_is_named(capsys):
    calls = 0

    def failing(loss):
        nonlocal calls
        calls += 1
        return 1 / 0 if calls == 10 else loss

    trainer, model, optimizer = quadratic(loss_of=failing)
    with pytest.raises(ZeroDivisionError):
        find_lr(trainer, model, optimizer, [0], start=0.1)
    assert (model.weight.item(), model.weight.grad, optimizer.param_groups[0]["lr"]) == (
        1,
        None,
        0.1,
    )
    find_lr(trainer, model, optimizer, [0], steps=2)
    assert "could not put back calls" in capsys.readouterr().err


def test_slips_are_explained():
    trainer, model, optimizer = quadratic()
    with pytest.raises(TypeError, match="would use up"):
        find_lr(trainer, model, optimizer, batches := iter([1, 2]))
    assert list(batches) == [1, 2]
    with pytest.raises(TypeError, match="The order is find_lr"):
        find_lr(model, optimizer, trainer, [0])
    with pytest.raises(ValueError, match="must be rising rates"):
        find_lr(trainer, model, optimizer, [0], start=1, end=0.1)
    with pytest.raises(ValueError, match="steps= is 1"):
        find_lr(trainer, model, optimizer, [0], steps=1)
    with pytest.raises(ValueError, match="reported no 'loss'"):
        find_lr(Engine(lambda batch: None), model, optimizer, [0])
