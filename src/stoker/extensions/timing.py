"""Reports where the loop's time goes."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from stoker.engine import Engine, Extension, Part
from stoker.events import Events, Priority
from stoker.extensions.log_report import LogReport
from stoker.messages import describe, say
from stoker.reporting.reports import report

_ENOUGH_ITERATIONS, _ENOUGH_SECONDS = 5, 0.05


class Timing(Extension):
    """Reports where the loop's time goes: before each row of the log, and as an epoch or run ends.

    - `time/data`, `time/step` and `time/handlers` are seconds per iteration. Evaluations and saves
      count as handlers.
    - `time/<unit>_per_second` is the weight of the step's `loss`, over all ranks, per second of
      all three.

    Like `elapsed_time`, these keys are outside the promise of the same log after a resume.

    It waits for an accelerator only before a row, and counts that wait as the step's. It says once
    if the loop spends more than half of its time waiting for data. An engine takes one `Timing`.

    >>> trainer = Engine(lambda batch: {"loss": 1.0})
    >>> trainer.extend(Timing())
    >>> sorted(trainer.run(range(3)).metrics)
    ['loss', 'time/data', 'time/handlers', 'time/samples_per_second', 'time/step']

    Args:
        unit: What the weight of the loss counts. With a `weight=` that counts tokens, `"tokens"`.
    """

    trigger = None
    priority = Priority.READER + 1  # After the evaluations, whose time belongs to their epoch.
    modifies_objects = reports_any_key = False

    def __init__(self, unit: str = "samples") -> None:
        if not isinstance(unit, str) or not unit or "/" in unit:
            raise ValueError(
                f"unit= is {describe(unit)}, not a word for what the weight of the loss counts, "
                'such as "samples" or "tokens".'
            )
        self.timed_keys = [f"time/{k}" for k in ("data", "step", "handlers", f"{unit}_per_second")]
        self._weight: Any  # It may be a tensor, which stays on its accelerator.
        self._clear()
        self._since = time.perf_counter()
        self._longest_wait = self._waited = self._total = 0.0
        self._count, self._has_said = 0, False

    def attach(self, engine: Engine) -> None:
        if any(isinstance(other, Timing) for other in engine.extensions):
            raise ValueError("this engine has a Timing already. One serves every LogReport.")
        engine.listen(self._add_weight, "loss", source="step")
        engine.register_events(LogReport.BEFORE_ROW)
        engine.add_event_handler(Events.STARTED(priority=-math.inf), self.after_resume)
        engine.add_event_handler(Events.INTERRUPT(priority=-math.inf), self._count_time)
        engine.add_event_handler(LogReport.BEFORE_ROW, self._before_row)
        engine.add_event_handler(Events.EPOCH_COMPLETED | Events.TERMINATE, self._report)

    def after_resume(self, engine: Engine) -> None:
        self._since = time.perf_counter()
        if engine.run_record.start == "fresh":
            self._clear()

    def wrap(self, part: Part, function: Callable[..., Any]) -> Callable[..., Any]:
        clock = time.perf_counter

        def fetch(*args: Any) -> Any:
            began = clock()
            batch = function(*args)
            self._data += (wait := clock() - began)
            if wait > self._longest_wait:
                self._longest_wait = wait
            return batch

        def step(*args: Any) -> Any:
            began = clock()
            output = function(*args)
            self._step += clock() - began
            self._iterations += 1
            return output

        return fetch if part == "data" else step

    def state_dict(self) -> dict[str, Any]:
        seconds = self._seconds + time.perf_counter() - self._since
        return {"sums": [self._iterations, self._data, self._step, seconds, float(self._weight)]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._iterations, self._data, self._step, self._seconds, self._weight = state["sums"]

    def _clear(self) -> None:
        self._iterations = 0
        self._data = self._step = self._seconds = 0.0
        self._weight = 0.0

    def _add_weight(self, key: str, value: Any, weight: Any) -> None:
        self._weight = self._weight + weight

    def _count_time(self, engine: Engine) -> None:
        """Without the time for which the run was interrupted."""
        now = time.perf_counter()
        self._seconds += min(now - self._since, time.monotonic() - engine.control.called_at)
        self._since = now

    def _before_row(self, engine: Engine) -> None:
        """The row is about to wait for the accelerator, which is still at work on the steps."""
        if self._iterations and (accelerator := torch.accelerator.current_accelerator()):
            backend, began = torch.get_device_module(accelerator), time.perf_counter()
            if getattr(backend, "is_initialized", backend.is_available)():
                backend.synchronize()
                self._step += time.perf_counter() - began
        self._report(engine)

    def _report(self, engine: Engine) -> None:
        if not (count := self._iterations):
            return
        self._count_time(engine)
        data, step, seconds, weight = self._data, self._step, self._seconds, self._weight
        self._clear()
        times = (data / count, step / count, max(seconds - data - step, 0.0) / count)
        report(dict(zip(self.timed_keys, times, strict=False)), weight=count)
        if seconds > 0 and (isinstance(weight, torch.Tensor) or weight):
            ranks = engine.ranks.coordinator.size if engine.ranks.all_have(self.name) else 1
            report({self.timed_keys[-1]: weight * ranks / seconds}, weight=seconds)
        self._count += count
        self._waited, self._total = self._waited + data, self._total + seconds
        if not self._has_said and engine.files.is_writer:
            self._say_if_waiting()

    def _say_if_waiting(self) -> None:
        # One long wait, as for workers to start, says nothing of the others.
        waited, total = self._waited - self._longest_wait, self._total - self._longest_wait
        if self._count >= _ENOUGH_ITERATIONS and waited > max(total / 2, _ENOUGH_SECONDS):
            self._has_said = True
            say(
                f"The loop waits for data {waited / total:.0%} of the time. Give the DataLoader "
                "more num_workers, or prepare the samples beforehand."
            )
