import subprocess
import sys

from parts import ROOT, column, read_rows
from sink_parts import page_data


def test_the_sweep_ranks_its_runs_on_the_terminal_and_the_page(tmp_path):
    command = [sys.executable, "-W", "error::UserWarning", ROOT / "examples/sweep.py"]
    printed = subprocess.check_output([*command, "--out", tmp_path, "--epochs", "2"], text=True)
    logs = {log.parent.relative_to(tmp_path).as_posix(): log for log in tmp_path.glob("*/*/log")}
    expected = sorted(logs, key=lambda name: min(column(read_rows(logs[name]), "val/loss")))
    assert len(expected) == 12
    assert [line.split()[1] for line in printed.splitlines() if line[0].isdigit()] == expected
    page = page_data(tmp_path / "report.html")
    assert [page["runs"][index]["name"] for index in page["order"]] == expected
    assert page["panels"][0]["limits"][1] < 3  # The rate of 30 is off the scale.
