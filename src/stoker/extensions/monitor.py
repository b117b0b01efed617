"""What ReduceOnPlateau, EarlyStopping and KeepBest share: when to check a key, and its best."""

import functools
import glob
import inspect
import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from stoker.arguments import whole_number
from stoker.distributed import world_size
from stoker.engine import EndEvents, Engine, Extension, Trigger
from stoker.events import Events, Periodic, Priority, split_events
from stoker.extensions.missing_keys import KeyStatus, key_status, not_reported
from stoker.media import Media
from stoker.messages import describe, suggestion, warn
from stoker.reporting.values import Number
from stoker.reporting.window import Window
from stoker.storage.record import RunRecord

_EPOCHS_BEFORE_WARNING = 3
# Stored checkpoints call the checks "looks".
_NO_PROGRESS: Mapping[str, Any] = {"best": None, "bad_looks": 0, "looks": 0, "window": {}}

Init = TypeVar("Init", bound=Callable[..., None])


def explains_arguments(init: Init) -> Init:
    """For a monitor's `__init__`, which is often called as its like in another library is."""
    signature = inspect.signature(init)

    @functools.wraps(init)
    def checked(self: Any, *args: Any, **kwargs: Any) -> None:
        try:
            signature.bind(self, *args, **kwargs)
        except TypeError as error:
            takes = [p for p in signature.parameters.values() if p.default is p.empty][1:]
            call = [p.name + "=..." * (p.kind is p.KEYWORD_ONLY) for p in takes]
            unknown = kwargs.keys() - signature.parameters.keys() - {"mode", "monitor"}
            hint = "".join(suggestion(name, signature.parameters) for name in sorted(unknown))
            raise TypeError(
                f"{type(self).__name__}: {error}.{hint} Name the key and its direction in one, "
                f"with minimize= or maximize=, and give settings by keyword: {type(self).__name__}("
                + ", ".join([*call, 'minimize="val/loss").'])
            ) from None
        init(self, *args, **kwargs)

    return cast(Init, checked)


class Monitor(Extension):
    """Checks one key, and tells its subclass whether each check was an improvement.

    A key from a handler is checked each time it is reported, and a key from the step once per
    epoch, as a mean. A trigger replaces both with the mean since the last check. The first
    `after` checks are ignored.
    """

    priority = Priority.READER
    runs_on_resume = False

    best: float | None
    """The best value so far."""
    _threshold, _is_relative = 0.0, False  # By how much an improvement must beat the best.

    def __init__(
        self, minimize: str | None, maximize: str | None, trigger: Trigger | None, after: int
    ) -> None:
        key = maximize if minimize is None else minimize
        if not isinstance(key, str) or (minimize is None) == (maximize is None):
            raise ValueError(
                f"{type(self).__name__} takes exactly one of minimize= and maximize=, with the "
                f'name of a reported key, as in minimize="val/loss". It got '
                f"minimize={describe(minimize)} and maximize={describe(maximize)}."
            )
        self.trigger = trigger
        self._key = key
        self._after = whole_number("after", after, 0, "It counts checks to ignore.", bools=False)
        self._sign = 1.0 if maximize is None else -1.0
        goal = "minimize" if maximize is None else "maximize"
        self.state_key = f"{self.state_key or type(self).__name__}({goal}={key!r})"
        self._window = Window()
        self._from_handlers = Window()  # What handlers have reported in the event that is firing.
        self._record: RunRecord | None = None  # Of the run that its progress is from.
        self._reset()

    def attach(self, engine: Engine) -> None:
        self._engine = weakref.proxy(engine)
        engine.add_event_handler(Events.STARTED(priority=math.inf), self._begin)
        engine.add_event_handler(Events.COMPLETED(priority=-math.inf), self._end)
        engine.register_events(EndEvents.ENDING)
        engine.add_event_handler(EndEvents.ENDING(priority=math.inf), self._mark_end)
        key = glob.escape(self._key)
        if self.trigger is not None:
            engine.listen(self._window.add, key)
            engine.listen(self._on_report_at_end, key, source="handler")
            for event in split_events(self.trigger):
                period = getattr(event, "filter", None)
                if isinstance(period, Periodic) and period.first > 1:  # It has an `after=`.
                    skipped = event(once=period.first - 1, priority=-math.inf)
                    engine.add_event_handler(skipped, self._drop_skipped)
            return
        engine.listen((window := self._window).add, key, source="step")
        # In a lambda, or a checkpoint would save the window as a handler's owner.
        engine.add_event_handler(Events.EPOCH_STARTED(priority=math.inf), lambda: window.clear())
        engine.add_event_handler((1, "epoch"), self.__call__)
        # Its siblings too: when "val/loss" comes without "val/acc", the slip can be told at once.
        prefix, slash, _ = key.rpartition("/")
        engine.listen(self._on_handler_report, f"{prefix}/*" if slash else key, source="handler")

    def __call__(self, engine: Engine) -> None:
        self._check_mean(self._window, engine)
        if self.trigger is None and world_size() > 1:  # Another rank alone may have had the key.
            engine.defer(self._check_handler_reports)

    def after_resume(self, engine: Engine) -> None:
        self._take_back(engine)

    def state_dict(self) -> dict[str, Any]:
        return {**self._progress(), "before_end": self._before_end}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._load_progress(state)
        self._record = None

    def _progress(self) -> dict[str, Any]:
        return {
            "best": self.best,
            "bad_looks": self._bad_checks,
            "looks": self._checks,
            "window": self._window.state_dict(),
        }

    def _load_progress(self, state: Mapping[str, Any]) -> None:
        """Also resets it, so a subclass's own entries may be missing."""
        self.best = state["best"]
        self._bad_checks, self._checks = state["bad_looks"], state["looks"]
        self._window.load_state_dict(state["window"])
        self._before_end: dict[str, Any] | None = state.get("before_end")

    def _mark_end(self) -> None:
        self._before_end = self._progress()

    def _take_back(self, engine: Engine) -> None:
        """A run that goes on has not had the checks of its earlier end."""
        if self._before_end is not None:
            self._load_progress(self._before_end)

    def _drop_skipped(self) -> None:
        if not self._checks:
            self._window.clear()

    def _after_check(self, value: float, improved: bool, engine: Engine | None) -> None:
        raise NotImplementedError

    def _reset(self) -> None:
        self._load_progress(_NO_PROGRESS)
        self._warned_of_nan = self._warned_of_key = False

    def _check(self, value: float, engine: Engine | None) -> None:
        self._checks += 1
        if self._checks <= self._after:
            return
        if math.isnan(value) and not self._warned_of_nan:
            self._warned_of_nan = True
            where = "" if engine is None else f" at iteration {engine.state.iteration}"
            warn(f"{self.name}: {self._key!r} is NaN{where}, which counts as no improvement.")
        if improved := self._sign * value < self._value_to_beat():
            self.best, self._bad_checks = value, 0
        else:
            self._bad_checks += 1
        self._after_check(value, improved, engine)

    def _value_to_beat(self) -> float:
        """Signed so that lower is better."""
        if self.best is None:
            return math.inf
        best = self._sign * self.best
        if self._is_relative:
            return best * (1.0 - math.copysign(self._threshold, best))
        return best - self._threshold

    def _begin(self, engine: Engine) -> None:
        # Progress that was loaded stays. That of an earlier run in this process goes.
        if engine.run_record.restarts(self._record):
            self._reset()
        self._record = engine.run_record
        self._from_handlers.clear()
        if not engine.run_record.is_restored:
            self._take_back(engine)

    def _on_report_at_end(self, *report: object) -> None:
        if self._before_end is not None and self._engine.last_event_name == EndEvents.ENDING:
            self._engine.defer(self.__call__)  # Its trigger will not come again.

    def _on_handler_report(self, key: str, value: Number | Media, weight: Number) -> None:
        if key == self._key:
            self._from_handlers.add(key, value, weight)
        if key == self._key or not self._checks:
            # Not now, but at this priority: the order of `extend` must not matter, and a
            # validation that reports each of its batches is one check.
            self._engine.defer(self._check_handler_reports)

    def _check_handler_reports(self, engine: Engine) -> None:
        self._check_mean(self._from_handlers, engine)

    def _check_mean(self, window: Window, engine: Engine) -> None:
        mean = window.means().get(self._key)
        window.clear()
        if mean is not None:
            self._check(mean, engine)
        elif not self._checks and self._key not in engine.reported_keys:
            self._check_key(engine)

    def _check_key(self, engine: Engine) -> None:
        verdict = key_status(engine, self._key)
        if verdict is KeyStatus.MISSING:
            raise ValueError(
                f"{self.name}: {not_reported(engine, self._key)} If it only comes later in the "
                "run, say when to start checking: trigger=Events.EPOCH_COMPLETED(after=n)."
            )
        overdue = verdict is KeyStatus.POSSIBLE and engine.state.epoch >= _EPOCHS_BEFORE_WARNING
        if (overdue or verdict is KeyStatus.SUSPECT) and not self._warned_of_key:
            self._warned_of_key = True
            warn(f"{self.name}: so far {not_reported(engine, self._key)}")

    def _end(self, engine: Engine) -> None:
        state, cut_short = engine.state, engine.loop.was_stopped_early()
        if 0 < self._checks <= self._after and not cut_short:
            warn(
                f"{self.name} did nothing: after={self._after} ignored all {self._checks} checks "
                f"of {self._key!r}. Give it a lower after=."
            )
        if self._checks or not state.iteration:
            return
        verdict = key_status(engine, self._key)
        if self._key in engine.reported_keys or verdict is KeyStatus.PROMISED:
            if not cut_short:
                warn(
                    f"{self.name} did nothing: the run ended before it had a number for "
                    f'{self._key!r}. If epochs outlast the run, use trigger=(n, "iteration").'
                )
        elif cut_short and verdict is KeyStatus.TOO_EARLY:
            warn(f"{self.name} did nothing: {not_reported(engine, self._key)}")
        else:
            raise ValueError(f"{self.name}: {not_reported(engine, self._key)}")
