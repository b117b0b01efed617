"""examples/finetune.py, on a tiny GPT-2 and a text that counts."""

import ast
import inspect
import random
import re
import sys

import pytest
import torch
from language_model import save_with_tokenizer
from parts import ROOT, column, read_rows
from ranks import output_of, start, torchrun

from stoker import read_log
from stoker.cli.main import main

SCRIPT = ROOT / "examples/finetune.py"
WORDS = [f"w{number}" for number in range(12)]
FOLDERS = ["best", "best-2", "best-3"]
KILLED_AT_UPDATE_8 = f"""
import itertools, os, runpy
from torch.optim.optimizer import register_optimizer_step_pre_hook
updates = itertools.count(1)
register_optimizer_step_pre_hook(lambda *_: os.kill(os.getpid(), 9) if next(updates) == 8 else None)
runpy.run_path({str(SCRIPT)!r}, run_name="__main__")
"""


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    folder, draw = tmp_path_factory.mktemp("finetune"), random.Random(0)
    save_with_tokenizer(folder / "model", WORDS)
    spans = ((first := draw.randrange(12), first + draw.randrange(2, 20)) for _ in range(100))
    paragraphs = (" ".join(WORDS[at % 12] for at in range(*span)) for span in spans)
    (folder / "text").write_text("\n\n".join(paragraphs))
    options = {"model": folder / "model", "text": folder / "text", "lr": 0.02, "updates": 14}
    return [f"--{key}={value}" for key, value in options.items()] + ["--evaluate-every=3"]


def printed_loss(process):
    output = output_of(process)
    assert process.returncode == 0 and "UserWarning" not in output, output
    (loss,) = re.findall(r"Test loss of the best adapter: (.*)", output)
    return float(loss)


def losses_of(adapter, arguments, monkeypatch):
    """On the validation and the test set, as peft loads the folder, one sample at a time."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    from examples import finetune

    monkeypatch.setattr(sys, "argv", ["finetune.py", *arguments])
    args = finetune.parse_arguments()
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(args.model), adapter)

    @torch.no_grad()
    def loss_on(samples):
        total = sum(model(ids[None], labels=ids[None]).loss * (len(ids) - 1) for ids in samples)
        return total.item() / sum(len(ids) - 1 for ids in samples)

    return [loss_on(loader.dataset) for loader in finetune.make_loaders(args)[1:]]


def check_adapters(out, test_loss, arguments, monkeypatch):
    rows = read_rows(out / "log")
    assert column(rows, "iteration") == [3, 6, 9, 12, 14]
    assert rows[-1]["val/loss"] < rows[0]["val/loss"] - 0.05
    val, test = zip(*(losses_of(out / it, arguments, monkeypatch) for it in FOLDERS), strict=True)
    assert val == pytest.approx(sorted(column(rows, "val/loss"))[:3], abs=1e-5)
    assert test[0] == pytest.approx(test_loss, abs=1e-5)


def test_a_fine_tune_that_is_killed_at_a_url_ends_with_the_adapters_of_an_unbroken_one(
    arguments, tmp_path, url, bucket, monkeypatch
):
    loss = printed_loss(start(SCRIPT, *arguments, "--out", tmp_path))
    check_adapters(tmp_path, loss, arguments, monkeypatch)

    killed = start("-c", KILLED_AT_UPDATE_8, *arguments, "--out", url)
    output = output_of(killed)
    assert killed.returncode == -9, output
    assert column(read_log(url), "iteration") == [3, 6]
    assert printed_loss(start(SCRIPT, *arguments, "--out", url)) == loss
    for key in ("loss", "val/loss", "lr", "grad_norm"):
        assert column(read_log(url), key) == column(read_log(tmp_path), key)
    for name in (f"{folder}/adapter_model.safetensors" for folder in FOLDERS):
        assert bucket.cat(f"{url}/{name}") == (tmp_path / name).read_bytes()


def test_the_fine_tune_runs_unchanged_under_torchrun(arguments, tmp_path, monkeypatch):
    loss = printed_loss(torchrun(2, SCRIPT, *arguments, "--out", tmp_path))
    check_adapters(tmp_path, loss, arguments, monkeypatch)


def test_verify_finds_the_fine_tune_exact(arguments, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    status = main(["verify", "--", sys.executable, str(SCRIPT), *arguments])
    assert (status, capsys.readouterr().out.splitlines()[-1]) == (0, "exact")


def test_the_fine_tunes_wiring_is_at_most_12_statements():
    from examples.finetune import fine_tune

    (function,) = ast.parse(inspect.getsource(fine_tune)).body
    statements = [node for node in ast.walk(function) if isinstance(node, ast.stmt)]
    assert len(statements[1:]) <= 12
