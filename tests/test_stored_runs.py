"""A run that a released Stoker stored still opens, and goes on. Never rewrite a fixture."""

import shutil

import torch
from parts import ROOT, column, files_in, read_rows, sgd

from stoker import Engine
from stoker.extensions import EarlyStopping, KeepBest, LogReport, ReduceOnPlateau

LOSSES = [4, 4, 2, 2, 3, 3, 3, 3, 3, 3, 3, 3]


def job(out):
    model, optimizer = torch.nn.Linear(1, 1), sgd()

    def step(engine, batch):
        torch.nn.init.constant_(model.bias, engine.state.iteration)
        return LOSSES[engine.state.iteration - 1]

    trainer = Engine(step, out=out)
    parts = {
        "array": LogReport(trigger=(4, "iteration")),
        "lines": LogReport(log_name="log.jsonl"),
        "best": KeepBest(model, minimize="loss"),
        "plateau": ReduceOnPlateau(optimizer, minimize="loss", patience=1, cooldown=5),
        "stopper": EarlyStopping(minimize="loss", patience=3),
    }
    trainer.extend(*parts.values())
    return trainer, optimizer, parts | {"trainer": trainer}


def test_logs_and_saved_state_of_three_epochs_go_on(tmp_path):
    out = shutil.copytree(ROOT / "tests/fixtures/logs-and-state", tmp_path / "run")
    trainer, optimizer, parts = job(out)
    for name, state in torch.load(out / "state.pt", weights_only=True).items():
        parts[name].load_state_dict(state)

    assert trainer.run(range(2), max_epochs=6).epoch == 5
    assert column(read_rows(out / "log"), "loss") == [3, 3, 3]
    assert column(read_rows(out / "log"), "iteration") == [4, 8, 10]
    assert column(read_rows(out / "log.jsonl"), "loss") == [4, 2, 3, 3, 3]
    assert torch.load(out / "best.pt", weights_only=True)["bias"] == 4
    assert optimizer.param_groups[0]["lr"] == 0.1
    assert files_in(out) == ["best.pt", "log", "log.jsonl", "state.pt"]
