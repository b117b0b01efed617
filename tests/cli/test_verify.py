"""`stoker verify` on real scripts, in real processes that it kills."""

import socket
import sys

import pytest
from parts import files_in

from stoker.cli.main import main

pytestmark = pytest.mark.slow

SCRIPT = """
import os, time, torch
from torch.utils.data import DataLoader
from stoker import Engine, Events, distributed, sinks
from stoker.extensions import Checkpoint, Evaluate, KeepBest, LogReport, TimeLimit

distributed.setup()
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(2, 1))
if distributed.world_size() > 1:
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters())
loader = DataLoader(torch.randn(100_000, 2), 4, shuffle=True)
scale = 1.0

def step(batch):
    optimizer.zero_grad()
    loss = model(batch * scale).square().mean()
    loss.backward()
    optimizer.step()
    return {"loss": loss}

trainer = Engine(step, out="run")
trainer.extend(
    Evaluate(model, lambda batch: model(batch).mean(), loader, trigger=(5000, "iteration")),
    KeepBest(model, minimize="val/loss"),
    LogReport(trigger=(60, "second"), to=[]),
    Checkpoint({"model": model, "optimizer": optimizer}, trigger=(10, "epoch"), background=True),
)
# more
trainer.run(loader, max_epochs=100)
open("after", "w").close()
"""


@pytest.fixture
def verify(tmp_path, monkeypatch, capsys):
    def run(*edits, launcher=()):
        source = SCRIPT
        for old, new in zip(edits[::2], edits[1::2], strict=True):
            assert old in source
            source = source.replace(old, new)
        (tmp_path / "train.py").write_text(source)
        monkeypatch.chdir(tmp_path)
        status = main(["verify", "--", sys.executable, *launcher, "train.py", "--lr", "1"])
        return status, capsys.readouterr().out

    return run


def test_an_exact_script_leaves_no_file_and_reaches_no_server(verify, tmp_path, url, proxy):
    limit = "trainer.extend(TimeLimit(0.001))\n"
    never = "trainer.add_event_handler(Events.EPOCH_COMPLETED(once=500), print)\n"
    timer = "began = {}\ntrainer.on(Events.EPOCH_STARTED)(lambda: began.update(at=time.time()))"
    with socket.create_server(("127.0.0.1", 0)) as server:
        sink = f"to=[sinks.Visdom('http://127.0.0.1', {server.getsockname()[1]})]"
        status, said = verify("to=[]", sink, '"run"', f'"{url}"', "# more", limit + never + timer)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert (status, said.splitlines()[-1]) == (0, "exact")
    assert [line.strip() for line in said.splitlines() if "Never fired" in line] == [
        "Never fired, and so not tested: print, on EPOCH_COMPLETED"
    ]
    assert "not redirected" in said
    assert "Lost, with no effect on this short run: began" in said
    assert files_in(tmp_path) == ["train.py"] and proxy.requests == []


def test_hidden_state_is_a_wrong_resume_with_its_path(verify):
    handler = (
        "@trainer.on(Events.EPOCH_STARTED(once=40))\ndef late():\n    global scale\n    scale = 2.0"
    )
    status, said = verify("# more", handler)
    assert status == 1
    assert "wrong resume: the script is deterministic, but killed in mid-epoch" in said
    assert "model.1.weight differs, and 'loss' in the log, at iteration 9" in said
    assert "scale was 2.0, and is now 1.0" in said


def test_an_unseeded_script_is_not_blamed_on_the_resume(verify):
    status, said = verify("torch.manual_seed(0)", "")
    assert (status, "not deterministic" in said, "torch.manual_seed" in said) == (1, True, True)
    assert "killed" not in said


def test_a_folder_that_is_named_by_the_time_is_found_out(verify):
    status, said = verify('out="run"', 'out=f"runs/{time.time()}"')
    assert (status, "the same out= each time" in said) == (1, True)


def test_a_script_without_a_checkpoint_is_cut_short_and_told(verify):
    status, said = verify('    Checkpoint({"model"', '    # Checkpoint({"model"')
    assert (status, "no Checkpoint: the script's engine has none" in said) == (1, True)


def test_a_crash_shows_its_last_lines(verify):
    status, said = verify("loss.backward()", "loss.backwards()")
    assert (status, "crashed" in said, "has no attribute 'backwards'" in said) == (1, True, True)


def test_it_works_round_torchrun(verify):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    status, said = verify(
        launcher=[*torchrun, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    )
    assert (status, said.splitlines()[-1]) == (0, "exact")
    assert "nothing was killed" not in said


def test_a_command_that_cannot_run_or_has_no_engine_is_explained(capsys):
    assert main(["verify", "--", "train.py"]) == 1
    assert "stoker verify -- python train.py" in capsys.readouterr().err
    assert main(["verify", "--", sys.executable, "-c", "pass"]) == 1
    assert "without running an engine" in capsys.readouterr().out


def test_a_script_that_draws_unseeded_numbers_in_its_step_is_not_deterministic(verify):
    status, said = verify("loss.backward()", "(loss * (1 + time.time() % 1)).backward()")
    assert (status, "not deterministic" in said, "Seed every generator" in said) == (1, True, True)
