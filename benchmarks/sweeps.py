"""The command line's start, a page of 200 runs, and what `--watch` reads."""

import contextlib
import io
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks.measure import race, ratio
from stoker import Engine
from stoker.cli.main import main as command
from stoker.cli.report import Report
from stoker.extensions import Checkpoint, LogReport
from stoker.plotting.goals import Goals
from stoker.reporting.keys import Keys

ROWS = 1000
KEYS = [f"{group}{name}" for name in ("loss", "accuracy", "a", "b", "c") for group in ("", "val/")]

# From the click's own time stamp to the end of the frame that shows its result.
TIME_A_CLICK = """() => {
  window.answered = new Promise((resolve) => addEventListener("click", ({ timeStamp }) => {
    requestAnimationFrame(() => setTimeout(() => resolve(performance.now() - timeStamp)));
  }, { once: true }));
}"""


def rows_of(seed, count=ROWS):
    """Noisy curves that fall, each at its own pace."""
    random = np.random.default_rng(seed)
    falling = np.exp(-np.arange(count)[:, None] / random.uniform(100, 900))
    values = falling + random.uniform(0, 0.5) + 0.1 * random.random((count, len(KEYS)))
    return [
        {**dict(zip(KEYS, row, strict=True)), "epoch": 1 + at // 100, "iteration": at + 1}
        for at, row in enumerate(values.tolist())
    ]


def write_log(run, rows):
    (run / "log").write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")


def write_sweep(folder, count):
    for number in range(count):
        run = folder / f"lr{(1 + number // 10) / 100}" / f"seed{number % 10}"
        config = {"lr": (1 + number // 10) / 100, "seed": number % 10}
        Engine(float, out=run, config=config).run([0])
        write_log(run, rows_of(number))


def child_seconds():
    times = os.times()
    return times.children_user + times.children_system


def start_up(rounds):
    with tempfile.TemporaryDirectory() as out:
        engine = Engine(lambda row: {key: row[key] for key in KEYS}, out=out, config={"lr": 0.1})
        engine.extend(LogReport(trigger=(1, "iteration")), Checkpoint({}))
        engine.run(rows_of(0))
        commands = {
            "import torch": ["-c", "import torch"],
            "stoker --help": ["-m", "stoker", "--help"],
            "stoker show": ["-m", "stoker", "show", out],
        }

        def contender(arguments):
            line = [sys.executable, *arguments]
            return lambda *_: lambda: subprocess.run(line, check=True, capture_output=True)

        contenders = {name: (contender(arguments), 1) for name, arguments in commands.items()}
        for what, clock in (("Elapsed", time.perf_counter), ("CPU", child_seconds)):
            times = race(contenders, rounds, clock)
            print(f"\n{what} time of a whole process; the run has {ROWS:,} rows and a checkpoint")
            for name, each in times.items():
                share = ratio(each, times["import torch"])
                print(f"  {name:14}{statistics.median(each) / 1e6:6.2f} s{share:7.3f} of torch's")


def page(folder, rounds):
    def contender(count, out):
        return lambda: command(["report", str(folder / f"{count}"), "-o", f"{folder}/{count}.html"])

    times = race({"few": (contender, 20), "many": (contender, 200)}, rounds)
    print(f"\nA page of runs with {ROWS:,} rows of {len(KEYS)} keys each")
    print(
        f"  200 runs take {10 * ratio(times['many'], times['few']):.1f} times the time of 20: "
        f"{200 * statistics.median(times['many']) / 1e6:.1f} s, "
        f"{(folder / '200.html').stat().st_size / 1e6:.1f} MB"
    )


def clicks(path, rounds):
    from playwright.sync_api import sync_playwright

    browser = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    if browser is None:
        print("  To time clicks, install Chromium, or name it in CHROMIUM.")
        return
    targets = {
        "one run alone": "#ranking .run >> nth=2",
        "all runs again": "#everything",
        "sort": "th.setting button >> nth=0",
        "log scale": "text=Log scale >> nth=0",
    }
    times, work = ({name: [] for name in targets} for _ in range(2))
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update"]
        chromium = playwright.chromium.launch(executable_path=browser, args=flags)
        tab = chromium.new_page(offline=True, viewport={"width": 1440, "height": 900})
        tab.goto(path.as_uri())
        session = tab.context.new_cdp_session(tab)
        session.send("Performance.enable", {"timeDomain": "threadTicks"})

        def worked():
            """The CPU time of the page's thread, which other work on the machine hardly changes."""
            metrics = session.send("Performance.getMetrics")["metrics"]
            return next(1e3 * each["value"] for each in metrics if each["name"] == "TaskDuration")

        for _ in range(rounds):
            for name, selector in targets.items():
                tab.hover(selector)
                tab.wait_for_timeout(300)
                tab.evaluate(TIME_A_CLICK)
                before = worked()
                tab.mouse.down()
                tab.mouse.up()
                times[name].append(tab.evaluate("window.answered"))
                work[name].append(worked() - before)
    for name, each in times.items():
        print(
            f"  a click for {name:15}{statistics.median(each):5.0f} ms, at most {max(each):.0f}; "
            f"{statistics.median(work[name]):.0f} ms of the page's CPU time"
        )


def watch(folder):
    """By the bytes that the kernel has handed to this process, whatever file they are from."""

    def bytes_read():
        counters = psutil.Process().io_counters()
        return getattr(counters, "read_chars", counters.read_bytes)

    report = Report([f"{folder}/200"], f"{folder}/live.html", None, None, Keys(None), Goals())
    run = folder / "200/lr0.01/seed0"
    rows, results = rows_of(0, ROWS + 1), {}
    write_log(run, rows[:-1])
    with report.runs:
        for name in ("at first", "if nothing has changed", "when one run gains a row"):
            if "gains" in name:
                write_log(run, rows)
            read, began = bytes_read(), time.process_time()
            report.update()
            results[name] = bytes_read() - read, time.process_time() - began
    print(f"\n--watch on the 200 runs, where a row has {len(json.dumps(rows[-1]))} bytes")
    for name, (size, seconds) in results.items():
        print(f"  {name:26}reads {size:11,} bytes in {seconds:.2f} s")


def run(rounds):
    few = max(rounds // 3, 1)
    start_up(few)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with contextlib.redirect_stderr(io.StringIO()):
            for count in (20, 200):
                write_sweep(folder / f"{count}", count)
        page(folder, few)
        clicks(folder / "200.html", rounds)
        watch(folder)
