"""Parses the command line, runs the subcommand, and prints an error as one line."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from stoker.cli.report import report
from stoker.cli.show import show
from stoker.cli.verify import verify
from stoker.messages import printable
from stoker.plotting.goals import Goals
from stoker.reporting.keys import Keys

_RUN = "a run's folder or URL, or a log file"


def main(argv: Sequence[str] | None = None) -> int:
    given = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if given.command == "verify":
            return verify(given.script, given.epochs, given.epoch_length)
        keys, goals = Keys(given.keys), Goals(given.minimize, given.maximize)
        if given.command == "show":
            print(show(given.run, given.x, keys, goals), flush=True)
        else:
            print(report(given.runs, given.output, given.title, given.x, keys, goals), flush=True)
    except BrokenPipeError:  # As after `| head`. Python would complain again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (OSError, ValueError, ModuleNotFoundError) as error:
        print(f"stoker: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _at_least_two(text: str) -> int:
    if not text.isdecimal() or int(text) < 2:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 2 up")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="stoker", description="Look at runs, and test scripts.")
    commands = parser.add_subparsers(dest="command", required=True)

    about = "print where a run stands, its best and last values, and its checkpoints"
    # RUN first: after the list of an option it would be taken for one more key.
    usage = "%(prog)s RUN [options]"
    showing = commands.add_parser("show", usage=usage, help=about, description=about)
    showing.add_argument("run", metavar="RUN", help=_RUN)

    about = "draw one or several runs on the same axes"
    usage = "%(prog)s RUN [RUN ...] [options]"
    reporting = commands.add_parser("report", usage=usage, help=about, description=about)
    reporting.add_argument("runs", nargs="+", metavar="RUN", help=_RUN)
    reporting.add_argument(
        "-o",
        "--output",
        default="report.html",
        metavar="FILE",
        help="ending in .html, .png, .svg, .pdf or .jpg (default: %(default)s)",
    )
    reporting.add_argument("--title", help="(default: the names of the runs)")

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
        command.add_argument("-x", metavar="KEY", help="the x axis (default: epoch or iteration)")
        for flag, about in {
            "--keys": "names or patterns of what to show (default: all)",
            "--minimize": "keys whose lowest value is the best (default: told by their names)",
            "--maximize": "keys whose highest value is the best",
        }.items():
            command.add_argument(flag, nargs="+", action="extend", metavar="KEY", help=about)
    return parser
