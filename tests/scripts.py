"""A small script that a test adds to, stops and runs again."""

import warnings
from contextlib import suppress
from types import SimpleNamespace

import torch
from jobs import Killed, Samples, bits, kill, make_model, seed_all
from torch.utils.data import DataLoader

from stoker import Engine, Events
from stoker.extensions import Checkpoint


def script(out, setup=lambda s: None, stop=None, epochs=3, config=None, **options):
    """`setup(s)` adds to the script. It may set `s.scale`, a function whose result the loss uses.

    The step reaches `s` only through what `setup` returns there. Epochs have four iterations.
    """
    seed_all(0)
    s = SimpleNamespace(model=make_model(), named={}, scale=lambda: 1.0, extensions=[])
    s.optimizer = torch.optim.Adam(s.model.parameters(), lr=0.05)
    s.data = DataLoader(Samples(augment=True), batch_size=3, shuffle=True)
    parts = []

    def step(batch):
        model, optimizer, scale = parts
        optimizer.zero_grad()
        loss = (model(batch) * scale() - 1).square().mean()
        loss.backward()
        optimizer.step()
        return {"loss": loss}

    s.trainer = Engine(step, out=out, config=config)
    s.state, s.on = s.trainer.state, s.trainer.on
    setup(s)
    parts += [s.model, s.optimizer, s.scale]
    named = {"model": s.model, "optimizer": s.optimizer} | s.named
    s.trainer.extend(*s.extensions, Checkpoint(named, **{"trigger": (1, "iteration")} | options))
    if stop is not None:
        s.trainer.add_event_handler(Events.ITERATION_STARTED(once=stop + 1), kill)
    s.run = lambda trainer=s.trainer, data=s.data: trainer.run(data, max_epochs=epochs)
    if epochs:
        with suppress(Killed):
            s.run()
    return s


def assert_exact(folder, setup, stops=(3, 4, 6, 10), **options):
    """And that the setup matters. Returns the last resumed script."""
    expected = bits(script(folder / "unbroken", setup, **options).model)
    assert expected != bits(script(folder / "plain").model)
    for stop in stops:
        script(folder / str(stop), setup, stop, **options)
        resumed = script(folder / str(stop), setup, **options)
        assert bits(resumed.model) == expected, stop
    return resumed


def warnings_of(function, *args, **kwargs):
    with warnings.catch_warnings(record=True, action="always") as caught:
        function(*args, **kwargs)
    return [str(each.message) for each in caught if each.category is UserWarning]


def killed_and_resumed(out, setup, stop=10, **options):
    """The warnings of the killed run, and those of the resume."""
    return [warnings_of(script, out, setup, at, **options) for at in (stop, None)]
