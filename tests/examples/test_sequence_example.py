"""The example of a sequence model, and that the benchmark's contenders do the same work."""

import sys

import onnx
import onnxruntime
import pytest
import torch
from parts import read_rows

from benchmarks import sequences
from examples import spaces


def test_bucketing_leaves_under_a_tenth_of_padding_where_shuffling_leaves_half():
    loader, _ = spaces.make_loaders()
    shuffled = torch.utils.data.DataLoader(
        loader.dataset,
        len(loader.dataset) // len(loader),
        shuffle=True,
        generator=torch.Generator().manual_seed(0),
        collate_fn=loader.collate_fn,
    )
    assert spaces.padding_share(loader) < 0.1
    assert spaces.padding_share(shuffled) > 0.4


@pytest.mark.filterwarnings("ignore:.*LeafSpec.*:FutureWarning")  # Inside torch's exporter.
def test_the_example_learns_and_its_export_puts_spaces_back(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["spaces.py", "--out", str(tmp_path), "--epochs", "2"])
    spaces.main()
    assert "onnxruntime differs from torch by at most" in capsys.readouterr().out
    assert read_rows(tmp_path / "log")[-1]["val/accuracy"] > 0.95  # Never a space: 0.78.

    path = tmp_path / "spaces.onnx"
    assert [node.op_type for node in onnx.load(path).graph.node].count("LSTM") == 1
    sentence = "the function returns the value of the object"
    letters, _ = spaces.encode(sentence)
    feed = {"letters": letters[None].numpy(), "lengths": [len(letters)]}
    (logits,) = onnxruntime.InferenceSession(path).run(None, feed)
    assert spaces.decode(letters, logits[0] > 0) == sentence


@pytest.mark.parametrize("kind", sequences.KINDS)
@pytest.mark.parametrize("lengths", ["uniform", "equal", "one long"])
def test_the_benchmarks_contenders_get_the_same_batches_and_give_the_same_output(kind, lengths):
    case = sequences.Case(4, 12, lengths, layers=2)
    ours, packed, dense = (sequences.contender(w, kind, case)(2, None)() for w in sequences.WAYS)
    torch.testing.assert_close(ours, packed)
    torch.testing.assert_close(ours[:, 2], dense[:, 2])  # The one that has no padding.
