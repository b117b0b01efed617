"""`stoker verify`: runs a script briefly, unbroken and then killed, and compares the results."""

import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, get_args

from stoker.messages import printable
from stoker.verification import KILLED, NO_CHECKPOINT, VARIABLE, KillPoint, Plan

Reports = list[dict[str, Any]]
"""One for each rank."""

_LAST_LINES = 25


class NotExact(Exception):
    """Its text is the verdict."""


def verify(command: Sequence[str], epochs: int, epoch_length: int) -> int:
    """Prints the verdict, and returns the exit status."""
    _print(
        f"Each run has up to {epochs} epochs of {epoch_length} iterations, and a scratch folder as "
        "engine.out. Paths and trackers that the script opens itself are not redirected."
    )
    with tempfile.TemporaryDirectory(prefix="stoker-verify-") as scratch:
        plans = (
            Plan(os.path.join(scratch, str(number)), epochs, epoch_length, kill)
            for number, kill in enumerate([None, None, *get_args(KillPoint)])
        )
        try:
            _check(command, plans)
        except NotExact as verdict:
            _print(f"\n{verdict}")
            return 1
    _print("\nexact")
    return 0


def _check(command: Sequence[str], plans: Iterator[Plan]) -> None:
    first = _reports(command, next(plans), "unbroken")
    _print_notes(first[0])
    second = _reports(command, next(plans), "unbroken again")
    if difference := _difference(first, second, "at_start"):
        raise NotExact(
            f"not deterministic: in two unbroken runs, {difference} before the first step. Seed "
            "the script before it builds anything: torch.manual_seed(0), and random.seed and "
            "numpy.random.seed if it uses them."
        )
    if difference := _difference(first, second, "objects", "log"):
        raise NotExact(
            f"not deterministic: in two unbroken runs, {difference}. Seed every generator that it "
            "draws from, sort any set that it iterates over, report no timings, and on a GPU call "
            "torch.use_deterministic_algorithms(True)."
        )
    for one, other in zip(first, second, strict=True):  # Such as a timer.
        for part in ("saved", "unsaved"):
            one["noisy"] = one.get("noisy", []) + [k for k, _ in _unequal(one[part], other[part])]
    told: set[str] = set()
    for plan in plans:
        resumed = _reports(command, plan, f"killed {plan.kill} and run again")
        _check_resume(first, resumed, plan)
        for line in sorted(set(resumed[0]["lost"]) - told):
            _print(f"  Lost, with no effect on this short run: {line}")
            told.add(line)


def _check_resume(unbroken: Reports, resumed: Reports, plan: Plan) -> None:
    was_killed = Path(plan.folder, KILLED).exists()
    if was_killed and resumed[0]["start"] != "resumed":
        raise NotExact(
            f"wrong resume: killed {plan.kill} and run again, the script started from zero. It "
            "must give the same out= each time, with no time or random name in it, and leave that "
            "folder in place."
        )
    if not was_killed:
        _print("  The run ended before that point, so nothing was killed.")
    difference = _difference(unbroken, resumed, "objects", "log")
    if difference := difference or _difference(unbroken, resumed, "saved"):
        causes = [line for report in resumed for line in report["lost"]]
        causes = causes or [text for report in resumed for text in report["warnings"]]
        causes = causes or [
            f"{path} differs at the end."
            for one, other in zip(unbroken, resumed, strict=True)
            for path, _ in _unequal(one["unsaved"], other["unsaved"])
            if path not in one["noisy"]
        ]
        causes = causes or [
            "State that Stoker cannot see: inside another library's object, in a file, in a "
            "loader's workers, or under a path in ignore=."
        ]
        lines = "".join(f"\n  {line}" for line in list(dict.fromkeys(causes))[:12])
        raise NotExact(
            f"wrong resume: the script is deterministic, but killed {plan.kill} and run again, "
            f"{difference}. The likely cause:{lines}"
        )


def _reports(command: Sequence[str], plan: Plan, title: str) -> Reports:
    folder = Path(plan.folder)
    folder.mkdir()
    _print(f"Running it {title}")
    status = _run(command, plan)
    # A launcher such as torchrun may have started it again by itself.
    if (folder / KILLED).exists() and not plan.report_of(0).exists():
        status = _run(command, plan)
    files = sorted(folder.glob(plan.report_of("*").name), key=lambda path: (len(path.name), path))
    if files and not status:
        return [json.loads(file.read_text()) for file in files]
    if status:
        output = (folder / "output").read_text(errors="replace").splitlines()[-_LAST_LINES:]
        verdict = "wrong resume" if (folder / KILLED).exists() else "crashed"
        raise NotExact(
            f"{verdict}: the command ended with status {status} when it was {title}. Its last "
            "lines:" + "".join(f"\n  {line}" for line in output)
        )
    if (folder / NO_CHECKPOINT).exists():
        raise NotExact(
            "no Checkpoint: the script's engine has none, so a killed run would start from zero. "
            'Give it a folder, Engine(step, out="runs/name"), and write trainer.extend(Checkpoint('
            '{"model": model, "optimizer": optimizer})).'
        )
    raise NotExact("no Checkpoint: the command ended without running an engine of Stoker's.")


def _run(command: Sequence[str], plan: Plan) -> int:
    environment = os.environ | {VARIABLE: json.dumps(plan)}
    with open(Path(plan.folder, "output"), "wb") as output:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        try:
            process = subprocess.Popen(command, env=environment, start_new_session=True, **streams)
        except (FileNotFoundError, PermissionError) as error:
            raise ValueError(
                f"cannot run {command[0]!r}: {error.strerror}. Write the whole command, as in: "
                "stoker verify -- python train.py"
            ) from None
    try:
        return process.wait()
    except KeyboardInterrupt:
        process.terminate()  # A launcher passes that on to its ranks.
        with suppress(subprocess.TimeoutExpired):
            process.wait(5)
        raise
    finally:
        if hasattr(os, "killpg"):  # Whatever the script has left behind, in the group it was given.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _difference(one: Reports, other: Reports, *parts: str) -> str:
    """The first in each of the `parts`, on the first rank that has one. Empty if there is none."""
    for rank, (mine, theirs) in enumerate(zip(one, other, strict=True)):
        found, noisy = list[str](), mine.get("noisy", ())
        for part in parts:
            pairs = (p for p in _unequal(mine[part], theirs[part]) if p[0] not in noisy)
            found += [key + (how if part == "log" else " differs") for key, how in islice(pairs, 1)]
        if found:
            return ", and ".join(found) + (f" on rank {rank}" if len(one) > 1 else "")
    return ""


def _unequal(one: Any, other: Any) -> Iterator[tuple[str, str]]:
    """Of two dicts or lists of pairs: the keys whose values differ, and how."""
    one, other = dict(one), dict(other)
    for key in one | other:
        if one.get(key) != other.get(key):
            yield key, f" is {other.get(key, 'missing')} instead of {one.get(key, 'missing')}"


def _print_notes(report: dict[str, Any]) -> None:
    if report["had_parent"]:
        _print("  start_from= is left out, so the runs begin at zero.")
    for handler in report["never_fired"]:
        _print(f"  Never fired, and so not tested: {handler}")


def _print(text: str) -> None:
    print("\n".join(map(printable, text.split("\n"))), flush=True)
