import subprocess
import sys

import matplotlib.image
import torch
from parts import ROOT, column, files_in, read_rows, timeless

from benchmarks import digits as benchmark
from examples.digits import make_loaders, make_model


def test_the_demo_reaches_97_percent_and_leaves_its_files(tmp_path):
    command = [sys.executable, "-W", "error::UserWarning", ROOT / "examples/digits.py"]
    result = subprocess.run([*command, "--out", tmp_path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert files_in(tmp_path) == ["best.pt", "log", "plot.png"]
    assert matplotlib.image.imread(tmp_path / "plot.png").std() > 0.05

    model = make_model().eval()
    model.load_state_dict(torch.load(tmp_path / "best.pt"))
    images, labels = make_loaders()[1].dataset.tensors
    accuracy = (model(images).argmax(1) == labels).double().mean().item()
    rows = read_rows(tmp_path / "log")
    assert accuracy >= 0.97
    assert abs(accuracy - max(column(rows, "val/accuracy"))) < 1e-6
    assert f"{accuracy:.1%}" in result.stdout.splitlines()[len(rows) + 1 :][-2]
    assert f"epoch {len(rows)}/30" in result.stderr


def test_the_benchmarks_hand_written_loop_does_the_demos_work_to_the_bit(tmp_path):
    results = []
    for contender in (benchmark.with_stoker, benchmark.by_hand):
        out = tmp_path / contender.__name__
        out.mkdir()
        contender(3, out)()
        results.append((timeless(read_rows(out / "log")), torch.load(out / "best.pt")))
    assert results[0][0] == results[1][0]
    torch.testing.assert_close(results[0][1], results[1][1], rtol=0, atol=0)
