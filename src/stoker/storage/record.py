"""What identifies a run, and how it began."""

from dataclasses import dataclass
from typing import Any, Literal

Start = Literal["fresh", "continued", "resumed", "branched"]
"""From iteration 0; from the counters in memory; from its own checkpoint; from another run's."""


@dataclass(frozen=True, eq=False)
class RunRecord:
    """`engine.run_record`. Each start makes a new one, and a pause keeps it."""

    start: Start = "fresh"
    id: str | None = None
    config: dict[str, Any] | None = None

    def restarts(self, earlier: "RunRecord | None") -> bool:
        """Whether progress that was made under the `earlier` record belongs to another run."""
        return self.start == "fresh" and earlier is not None and earlier is not self
