"""`Checkpoint`'s hook under `stoker verify`: kills the process on cue, and reports how it ends."""

import json
import math
import os
import signal
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stoker.checkpointing.checksum import full_checksum
from stoker.checkpointing.inventory.digests import state_checksum
from stoker.checkpointing.manager import CheckpointManager, Options
from stoker.checkpointing.objects import adapter_for
from stoker.checkpointing.serialization import map_tensors
from stoker.distributed.fsdp import to_local
from stoker.engine import Engine
from stoker.events import Events
from stoker.verification import KILLED, Plan


class VerifyingManager(CheckpointManager):
    """The process ends with the run, so that nothing is done with the short run's model."""

    def __init__(self, objects: Mapping[str, Any], options: Options, plan: Plan) -> None:
        self._plan, self._had_parent = plan, options.start_from is not None
        super().__init__(objects, options._replace(start_from=None))
        self._kills = plan.kill is not None and not Path(plan.folder, KILLED).exists()
        self._saved_for_kill: int | None = None  # The iteration.
        self._at_start: dict[str, Any] = {}

    def attach(self, engine: Engine) -> None:
        super().attach(engine)
        engine.add_event_handler(Events.ITERATION_COMPLETED(priority=-math.inf), self._on_iteration)

    @contextmanager
    def enclose(self, engine: Engine) -> Iterator[None]:
        with warnings.catch_warnings(record=True) as caught, super().enclose(engine):
            self._at_start = self._at_start or self._objects(engine)
            yield
        if engine.extensions.are_running:  # It is only paused.
            return
        if self._kills and self._saved_for_kill is not None:
            self._kill(engine)
        report = self._report(engine, [str(warning.message) for warning in caught])
        self._plan.report_of(engine.ranks.coordinator.rank).write_text(json.dumps(report))
        engine.ranks.coordinator.gather("the end of stoker verify", None)
        sys.stdout.flush()
        os._exit(0)

    def _on_iteration(self, engine: Engine) -> None:
        """It dies an iteration after the save, so that the resume has something to take back."""
        state, here = engine.state, engine.loop.state
        if self._kills and self._saved_for_kill is not None:
            self._kill(engine)
        length = state.epoch_length or self._plan.epoch_length
        epochs = state.max_epochs or math.ceil((state.max_iters or 1) / length)
        if self._plan.kill == "in mid-epoch":
            is_due = (state.epoch, here.epoch_iteration) >= (min(2, epochs), max(1, length // 2))
        else:
            is_due = state.epoch >= epochs - 1 and here.ends_epoch
        if self._kills and is_due:
            self._saved_for_kill = state.iteration
            engine.control.request("save")

    def _kill(self, engine: Engine) -> None:
        self.wait(engine)
        Path(self._plan.folder, KILLED).write_text(str(self._saved_for_kill))
        engine.ranks.coordinator.gather("the kill of stoker verify", None)
        os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))

    def _report(self, engine: Engine, messages: list[str]) -> dict[str, Any]:
        walks, inventory = self.script.walk(engine), self.script.inventory
        changed = [*inventory.run.changed(walks.run), *inventory.data.changed(walks.data)]
        logs = (getattr(extension, "log", None) for extension in engine.extensions)
        rows = (
            row for log in logs if isinstance(log, list) for row in log if isinstance(row, dict)
        )
        timed = {"elapsed_time", *(key for each in engine.extensions for key in each.timed_keys)}
        log = [
            [f"{key!r} in the log, at iteration {row.get('iteration')},", repr(value)]
            for row in rows
            for key, value in row.items()
            if key not in timed
        ]
        metrics = {
            f"state.metrics[{key!r}]": state_checksum(value)
            for key, value in engine.state.metrics.items()
            if key not in timed
        }
        return {
            "start": engine.run_record.start,
            "iteration": int(engine.state.iteration),
            "at_start": self._at_start,
            "objects": self._objects(engine) | metrics,
            "log": log,
            "saved": {entry.path: entry.digest for entry in changed if entry.rules.is_saved},
            "unsaved": {entry.path: entry.digest for entry in changed if not entry.rules.is_saved},
            "lost": list(map(str, self.lost)),
            "warnings": [message for message in messages if "exact" in message],
            "never_fired": _never_fired(engine),
            "had_parent": self._had_parent,
        }

    def _objects(self, engine: Engine) -> dict[str, int]:
        """A checksum for each entry in the named objects' states."""
        found: dict[str, int] = {}
        for name, holder in self.script.objects.named(engine).items():
            state = adapter_for(holder, repr(name)).state()
            state = map_tensors(state, to_local)
            parts = state.items() if isinstance(state, dict) else [("", state)]
            found |= {f"{name}.{key}".rstrip("."): full_checksum(part) for key, part in parts}
        return found


def _never_fired(engine: Engine) -> list[str]:
    """The user's handlers, and the extensions by their triggers."""
    entries = [e for e in engine.dispatcher.entries() if e.owner is None or e.handler is e.owner]
    fired = {entry.serial for entry in entries if entry.has_run}
    fired |= {e.serial for e in entries if e.owner and e.owner.run_hook}
    waiting = {e.serial: e for e in entries if e.serial not in fired}.values()
    return [f"{entry.label}, on {getattr(entry.event, 'name', entry.event)}" for entry in waiting]
