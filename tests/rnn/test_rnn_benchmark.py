"""The benchmark of the grid compares like with like, and reports every cell."""

import pytest
import torch

from benchmarks import sequence_grid, sequences


@pytest.mark.parametrize("lengths", sequence_grid.AXES["lengths"])
def test_the_call_with_lengths_does_the_same_work_as_torchs_packed_path(lengths, monkeypatch):
    case = sequences.Case(4, 20, lengths, units=8)
    batch = case.draw(torch.Generator().manual_seed(0))
    monkeypatch.setattr(sequences.Case, "draw", lambda case, generator: batch)
    ours, packed = (sequences.contender(w, "LSTM", case)(1, None)() for w in ("lengths=", "packed"))
    torch.testing.assert_close(ours, packed)


def test_the_summary_names_the_cells_above_a_limit(monkeypatch, capsys):
    monkeypatch.setitem(sequence_grid.LIMITS, "packed", 0)
    axes = {name: values[:1] for name, values in sequence_grid.AXES.items()}
    sequence_grid.run(1, axes | {"mode": ("training", "inference")}, batch=2)
    printed = capsys.readouterr().out
    assert printed.count("2 of 2 cells above 0") == 2
    assert printed.count("of 1 cells above 1.25") == 2
    assert printed.count("LSTM float32  inference  32 units, uniform up to  10") == 3


def test_the_grid_leaves_out_bfloat16_on_a_cpu_without_it(monkeypatch, capsys):
    """There torch's dense LSTM raises under autocast."""
    monkeypatch.setattr(sequence_grid, "HAS_FAST_BFLOAT16", False)
    axes = {name: values[:1] for name, values in sequence_grid.AXES.items()}
    sequence_grid.run(1, axes | {"precision": ("float32", "bfloat16")}, batch=2)
    printed = capsys.readouterr().out
    assert "those cells are left out" in printed
    assert "LSTM float32" in printed and "LSTM bfloat16" not in printed
