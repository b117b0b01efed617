import signal
import subprocess
import sys

import matplotlib.image
import pytest
import torch
from parts import ROOT, column, files_in, read_rows, timeless
from ranks import output_of, torchrun

from benchmarks import digits as benchmark
from examples import many_ranks
from examples.digits import make_loaders, make_model


def test_the_demo_survives_ctrl_c_reaches_97_percent_and_stays_finished(tmp_path):
    command = [sys.executable, "-W", "error::UserWarning", ROOT / "examples/digits.py"]
    command += ["--out", tmp_path]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert "val/accuracy" in process.stdout.readline()
        process.send_signal(signal.SIGINT)
        said = process.communicate()[1].splitlines()[-1]
    (saved,) = sorted(tmp_path.glob("checkpoints/*"))[-1:]
    assert process.returncode == 130
    assert said.endswith(f"in {saved}. Run again to continue.")

    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert f"Continuing from {saved}" in result.stderr
    assert {"best.pt", "log", "plot.png"} < set(files_in(tmp_path))
    assert matplotlib.image.imread(tmp_path / "plot.png").std() > 0.05

    model = make_model().eval()
    model.load_state_dict(torch.load(tmp_path / "best.pt"))
    images, labels = make_loaders()[1].dataset.tensors
    accuracy = (model(images).argmax(1) == labels).double().mean().item()
    rows = read_rows(tmp_path / "log")
    assert accuracy >= 0.97
    assert abs(accuracy - max(column(rows, "val/accuracy"))) < 1e-6
    assert f"{accuracy:.1%}" in result.stdout.splitlines()[-2]
    assert f"epoch {len(rows)}/30" in result.stderr

    again = subprocess.run(command, capture_output=True, text=True)
    assert "already finished" in again.stderr and "To start afresh, delete" in again.stderr
    assert result.stdout.endswith(again.stdout) and f"{accuracy:.1%}" in again.stdout


def test_the_benchmarks_hand_written_loop_does_the_demos_work_to_the_bit(tmp_path):
    results = []
    for contender in (benchmark.with_stoker, benchmark.by_hand):
        out = tmp_path / contender.__name__
        out.mkdir()
        contender(3, out)()
        results.append((timeless(read_rows(out / "log")), torch.load(out / "best.pt")))
    assert results[0][0] == results[1][0]
    torch.testing.assert_close(results[0][1], results[1][1], rtol=0, atol=0)


@pytest.mark.parametrize("size", [1, 2])
def test_one_script_runs_alone_and_under_torchrun(tmp_path, size):
    script = [ROOT / "examples/many_ranks.py", "--out", tmp_path]
    if size == 1:
        output = subprocess.check_output([sys.executable, *script], text=True)
    else:
        output = output_of(torchrun(size, *script))
    model = many_ranks.make_model().eval()
    model.load_state_dict(torch.load(tmp_path / "best.pt"))
    images, labels = many_ranks.make_datasets()[1][:]
    accuracy = many_ranks.accuracy(model(images), labels).item()
    assert accuracy > 0.95
    assert max(column(read_rows(tmp_path / "log"), "val/accuracy")) == pytest.approx(accuracy)
    assert output.count(f"accuracy: {accuracy:.1%}") == output.count("elapsed_time") == 1
    assert "Warning" not in output
