"""Parses the command line, runs the subcommand, and prints an error as one line."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import Any

from stoker.messages import printable

_RUN = "a run's folder or URL, a folder with runs below it, or a log file"


def main(argv: Sequence[str] | None = None) -> int:
    given = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _run(given)
    except BrokenPipeError:  # As after `| head`. Python would complain again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (OSError, ValueError, ModuleNotFoundError) as error:
        print(f"stoker: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _run(given: argparse.Namespace) -> int:
    """Each command imports only what it needs, and `--help` nothing."""
    if given.command == "verify":
        from stoker.cli.verify import verify

        return verify(given.script, given.epochs, given.epoch_length)
    from stoker.plotting.goals import Goals
    from stoker.reporting.keys import Keys

    keys, goals = Keys(given.keys), Goals(given.minimize, given.maximize, given.order)
    if given.command == "show":
        from stoker.cli.show import show

        print(show(given.runs, given.x, keys, goals, given.json), flush=True)
    else:
        from stoker.cli.report import Report

        report = Report(given.runs, given.output, given.title, given.x, keys, goals)
        report.watch() if given.watch else report.write()
    return 0


class _Goal(argparse.Action):
    """Also keeps the order of the keys across --minimize and --maximize, since the first ranks."""

    def __call__(self, parser: Any, given: Any, keys: Any, flag: str | None = None) -> None:
        setattr(given, self.dest, [*(getattr(given, self.dest) or ()), *keys])
        given.order = [*given.order, *keys]


def _at_least_two(text: str) -> int:
    if not text.isdecimal() or int(text) < 2:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 2 up")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="stoker", description="Look at runs, and test scripts.")
    commands = parser.add_subparsers(dest="command", required=True)

    about = "print a run's status, values and checkpoints, or a ranked table of several runs"
    # RUN first: after the list of an option it would be taken for one more key.
    usage = "%(prog)s RUN [RUN ...] [options]"
    showing = commands.add_parser("show", usage=usage, help=about, description=about)
    showing.add_argument("--json", action="store_true", help="print a list, best first, as JSON")

    about = "draw one or several runs on the same axes, below a ranked table"
    reporting = commands.add_parser("report", usage=usage, help=about, description=about)
    reporting.add_argument(
        "-o",
        "--output",
        default="report.html",
        metavar="FILE",
        help="ending in .html, .png, .svg, .pdf or .jpg (default: %(default)s)",
    )
    reporting.add_argument("--title", help="(default: the names of the runs)")
    about = "redraw as the runs go on, until Ctrl-C; an open page follows"
    reporting.add_argument("--watch", action="store_true", help=about)

    about = "test whether a script, killed and run again, ends as if it had not been"
    usage = "%(prog)s [--epochs N] [--epoch-length N] -- COMMAND..."
    verifying = commands.add_parser("verify", usage=usage, help=about, description=about)
    verifying.add_argument("script", nargs="+", metavar="COMMAND", help="such as python train.py")
    for flag, default, about in (
        ("--epochs", 3, "the epochs of each short run"),
        ("--epoch-length", 4, "the iterations of each epoch and evaluation"),
    ):
        about += " (default: %(default)s)"
        verifying.add_argument(flag, type=_at_least_two, default=default, metavar="N", help=about)

    for command in (showing, reporting):
        command.add_argument("runs", nargs="+", metavar="RUN", help=_RUN)
        command.add_argument("-x", metavar="KEY", help="the x axis (default: epoch or iteration)")
        about = "names or patterns of what to show (default: all)"
        command.add_argument("--keys", nargs="+", action="extend", metavar="KEY", help=about)
        for flag, about in {
            "--minimize": "keys whose lowest value is the best (default: told by their names)",
            "--maximize": "keys whose highest value is the best; the first key given ranks runs",
        }.items():
            command.add_argument(flag, nargs="+", action=_Goal, metavar="KEY", help=about)
        command.set_defaults(order=[])
    return parser
