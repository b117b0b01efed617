import subprocess
import sys

from parts import ROOT, read_rows
from sink_parts import pixels_of, shown_in


def test_the_autoencoder_sends_each_field_to_its_sinks(tmp_path):
    command = [sys.executable, "-W", "error::UserWarning", ROOT / "examples/autoencoder.py"]
    options = ["--out", tmp_path, "--epochs", "3", "--tensorboard"]
    result = subprocess.run([*command, *options], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    rows, shown = read_rows(tmp_path / "log"), shown_in(tmp_path)
    assert rows[-1]["val/loss"] < 0.6 * rows[0]["val/loss"]
    assert "hardest='digit" in shown["message"]
    assert "psnr" not in shown["message"]
    assert pixels_of(shown["data"]["data/reconstructions.png"]).shape == (38, 78)
    assert "data/loss.txt" not in shown["data"]
    assert [len(slides["frames"]) for slides in shown["page"][1]] == [3] * 4
    assert len(shown["board"]["codes"]) == 3
