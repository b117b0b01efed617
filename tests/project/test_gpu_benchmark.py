"""The GPU benchmark's code, on the CPU too. Its peers must do the work that Stoker does."""

import re

import pytest
import torch

from benchmarks import gpu
from stoker import load_checkpoint

each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


def results_of(title, device, out):
    ours, _, theirs, _ = gpu.COMPARISONS[title]
    return [way(torch.device(device), 16, 3, out)() for way in (ours, theirs)]


@each_device
@pytest.mark.parametrize("title", ["A training step", "An LSTM batch"])
def test_the_peer_gets_the_same_result(title, device, tmp_path):
    torch.testing.assert_close(*results_of(title, device, tmp_path), rtol=1e-3, atol=1e-5)


@each_device
def test_the_peer_saves_the_same_weights_as_often(device, tmp_path):
    results_of("A checkpoint", device, tmp_path)
    assert len(list(tmp_path.glob("checkpoints/0*"))) == len(list(tmp_path.glob("*.pt"))) == 3
    expected = torch.load(tmp_path / "2.pt", "cpu")
    torch.testing.assert_close(load_checkpoint(tmp_path)["model"], expected, rtol=0, atol=0)


def test_it_prints_a_ratio_to_each_peer(capsys):
    gpu.main(["--device", "cpu", "--width", "8", "--rounds", "1"])
    peers = re.findall(r"\d ms, *\d+\.\d\d times the time of (.*)", capsys.readouterr().out)
    assert peers == ["a hand-written loop", "torch's packed LSTM", "torch.save and fsync"]


def test_it_does_not_fall_back_to_the_cpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        gpu.main([])
    assert "there is no GPU" in capsys.readouterr().err
