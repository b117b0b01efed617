"""What `stoker verify` asks of a script that it runs. It says so through the environment."""

import json
import os
from pathlib import Path
from typing import Literal, NamedTuple

import xxhash

VARIABLE = "STOKER_VERIFY"
KILLED, NO_CHECKPOINT = "killed", "no-checkpoint"
"""Marker files: the script has killed itself; it has an engine that saves nothing."""

KillPoint = Literal["in mid-epoch", "at an epoch's end"]


class Plan(NamedTuple):
    folder: str  # The scratch folder of this run, and of the one that resumes it.
    epochs: int
    epoch_length: int
    kill: KillPoint | None

    def redirect(self, out: Path) -> Path:
        """Another `out` leads to another folder, so that a resume that misses its run shows."""
        name = xxhash.xxh3_64_hexdigest(os.fsencode(out))
        return Path(self.folder, name, out.name or "run")

    def report_of(self, rank: int | str) -> Path:
        return Path(self.folder, f"report-{rank}.json")


def current_plan() -> Plan | None:
    text = os.environ.get(VARIABLE)
    return Plan(*json.loads(text)) if text else None
