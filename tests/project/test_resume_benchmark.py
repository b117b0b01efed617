"""The benchmark of a late resume counts what that resume loads, not what the run before it did."""

import pytest
import torch

import stoker
from benchmarks.saving import loads_and_start


@pytest.mark.parametrize("kind", [torch.utils.data.DataLoader, stoker.data.DataLoader])
def test_a_late_resume_without_workers_loads_one_batch_again(kind, tmp_path):
    assert loads_and_start(kind, 0, 10_000, tmp_path)[0] == 10_000
    assert loads_and_start(kind, 0, 10_100, tmp_path)[0] == 101
