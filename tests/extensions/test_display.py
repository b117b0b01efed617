"""The progress bar and the table, in a real terminal, a real notebook and a file."""

import contextlib
import fcntl
import io
import itertools
import os
import pty
import re
import struct
import subprocess
import sys
import termios

import nbclient
import nbformat
import pyte
import pytest
from parts import echo, idle

from stoker import Events, sinks
from stoker.extensions import LogReport, ProgressBar

JOB = """
import logging, sys, time
from stoker import Engine, Events, sinks
from stoker.extensions import Evaluate, LogReport, ProgressBar

logging.basicConfig(stream=sys.stderr, format="%(message)s", force=True)

def step(engine, batch):
    time.sleep(0.06)
    if engine.state.iteration == 6:
        print("a message", end="")
        print(" in two parts")
        logging.warning("a complaint")
    return 1 / engine.state.epoch

trainer, evaluator = Engine(step), Engine(lambda batch: 2.0)
trainer.extend(
    Evaluate(None, evaluator, [0]), LogReport(log_name=None, to=sinks.Table("*loss")), ProgressBar()
)
"""
RUN = "trainer.run(range(4), max_epochs=3);"
LINES = [
    "epoch  iteration       loss   val/loss",
    "    1          4      1.000      2.000",
    "a message in two parts",
    "a complaint",
    "    2          8     0.5000      2.000",
    "    3         12     0.3333      2.000",
]
LAST = r"epoch 3/3 100%.* 12/12 \[00:0\d<00:00, .*it/s\]"


def screen_of(output, columns):
    screen = pyte.Screen(columns, 30)
    pyte.Stream(screen).feed(output)
    return "\n".join(line.rstrip() for line in screen.display).rstrip().split("\n")


def in_terminal(code, columns):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 30, columns, 0, 0))
    output = b""
    with subprocess.Popen([sys.executable, "-X", "utf8", "-c", code], stdout=theirs, stderr=theirs):
        os.close(theirs)
        with contextlib.suppress(OSError):  # How Linux says that the other end has closed.
            while chunk := os.read(ours, 4096):
                output += chunk
    os.close(ours)
    return output.decode()


@pytest.mark.parametrize(
    ("columns", "extra", "ending"),
    [
        (100, "", LAST + " loss=0.3333 val/loss=2.000"),
        (40, "", "epoch 3/3 100%.*"),
        (100, "evaluator.extend(ProgressBar())", LAST + ".*"),
    ],
)
def test_the_bar_the_table_and_prints_share_a_terminal(columns, extra, ending):
    output = in_terminal(f"{JOB}\n{extra}\n{RUN}\nprint('after')", columns)
    *lines, bar, after = screen_of(output, columns)
    assert (lines, after) == (LINES, "after")
    assert re.fullmatch(ending, bar)
    assert len(set(re.findall(r"epoch \d/3 +(\d+)%", output))) >= 4


def test_a_traceback_starts_on_a_line_of_its_own():
    crash = "trainer.add_event_handler(Events.EPOCH_STARTED(once=2), lambda: 1 / 0)"
    lines = screen_of(
        in_terminal(f"import sys; sys.tracebacklimit = 0\n{JOB}\n{crash}\n{RUN}", 90), 90
    )
    assert lines[:2] == LINES[:2]
    assert lines[2].startswith("epoch 2/3  33%")
    assert lines[3:] == ["ZeroDivisionError: division by zero"]


def test_a_redirected_file_has_plain_lines(tmp_path):
    with open(tmp_path / "output", "wb") as file:
        environment = os.environ | {"PYTHONIOENCODING": "ascii", "PYTHONUNBUFFERED": "1"}
        command = [sys.executable, "-c", JOB + RUN]
        subprocess.run(command, stdout=file, stderr=file, env=environment, check=True)
    *lines, bar, _ = (tmp_path / "output").read_bytes().decode("ascii").split("\n")
    assert lines == LINES
    assert re.fullmatch(LAST + " loss=0.3333 val/loss=2.000", bar)


def test_a_notebook_shows_the_table_and_one_bar():
    cell = nbformat.v4.new_code_cell(JOB.replace("sys.stderr", "sys.stdout") + RUN)
    notebook = nbformat.v4.new_notebook(cells=[cell])
    outputs = nbclient.NotebookClient(notebook, timeout=120).execute().cells[0].outputs

    assert {output.get("name") for output in outputs} == {"stdout"}
    # Jupyter lets what follows a carriage return overwrite the line, as a terminal does.
    *lines, bar = screen_of("".join(output.text for output in outputs).replace("\n", "\r\n"), 120)
    assert lines == LINES
    assert re.fullmatch(LAST + ".*", bar)


@pytest.mark.parametrize(
    ("data", "limits", "expected"),
    [
        (range(4), {"max_iters": 6}, "epoch 2 100% 6/6 "),
        (itertools.count(), {"max_iters": 5}, "epoch 1 100% 5/5 "),
        (range(9), {"max_epochs": float("inf")}, "epoch 2 14 "),
        (itertools.count(), {}, "epoch 1/1 14 "),
        (range(10), {"max_epochs": 2}, "epoch 2/2  70% 14/20 "),
    ],
)
def test_the_bar_counts_the_whole_run(data, limits, expected, capsys):
    trainer = idle()
    trainer.extend(ProgressBar())
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=14), trainer.terminate)
    trainer.run(data, **limits)
    assert capsys.readouterr().err.startswith(expected)


def test_the_bar_goes_on_after_a_pause(capsys):
    trainer = echo()
    trainer.extend(ProgressBar())
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=2), trainer.interrupt)
    for _ in range(2):
        trainer.run([1, 2, 3, 6])
    first, second = capsys.readouterr().err.splitlines()
    assert re.fullmatch(r"epoch 1/1  50% 2/4 .* loss=1.500", first)
    assert re.fullmatch(r"epoch 1/1 100% 4/4 .* loss=3.000", second)


def test_the_table_repeats_its_header_when_the_columns_change(capsys):
    table = sinks.Table()
    table({"a": 1.0, "epoch": 1, "elapsed_time": 0.04})
    table({"a": 12345.6, "epoch": 2, "elapsed_time": 61.0})
    table({"a": -1e-7, "損\n": float("nan"), "epoch": 3, "elapsed_time": 62.0})
    table({"損\n": "\x1b[31m", "epoch": 4})
    assert capsys.readouterr().out.splitlines() == [
        "epoch          a  elapsed_time",
        "    1      1.000           0.0",
        "    2      12346          61.0",
        "epoch           a       損\\n  elapsed_time",
        "    3  -1.000e-07        nan          62.0",
        "    4               \\x1b[31m",
    ]


def test_the_table_shows_its_keys_in_their_order(capsys):
    trainer = echo()
    log = LogReport(
        log_name=None,
        postprocess=lambda row: row.update(z=1, y=2),
        to=sinks.Table(["y", "elapsed_time", "l*"]),
    )
    trainer.extend(log)
    trainer.run([1])
    assert capsys.readouterr().out.split()[:5] == [
        "epoch",
        "iteration",
        "y",
        "elapsed_time",
        "loss",
    ]


def test_a_console_that_claims_to_be_a_terminal_but_has_no_size_gets_80_columns(monkeypatch):
    class Console(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", console := Console())
    trainer = echo()
    trainer.extend(ProgressBar())
    trainer.run([1.0, 2.0])
    [line] = screen_of(console.getvalue(), 200)
    assert line.startswith("epoch 1/1 100%") and len(line) == 79


def test_two_bars_leave_the_streams_as_they_were_for_the_next_run():
    first = "other = Engine(step); other.extend(ProgressBar(), ProgressBar()); other.run([0])\n"
    *lines, last = screen_of(in_terminal(JOB + first + RUN, 100), 100)
    assert lines[-len(LINES) :] == LINES and re.match(LAST, last)
