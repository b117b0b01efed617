"""Warns when a handler reads an evaluation's results just before that evaluation runs.

On an epoch's last iteration, a trigger `(n, "iteration")` waits for the epoch's end, and
`ITERATION_COMPLETED(every=n)` does not.
"""

import functools
from collections.abc import Callable
from typing import Any

from stoker.engine import Engine, Extension
from stoker.events import Events, Periodic
from stoker.messages import warn


class _WatchedMetrics(dict[str, Any]):
    on_read: Callable[[str], None]

    def __getitem__(self, key: str) -> Any:
        self.on_read(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.on_read(key)
        return super().get(key, default)

    def items(self) -> Any:
        for key in self:
            self.on_read(key)
        return super().items()


class StaleResults:
    def __init__(self) -> None:
        self._watched: set[int] = set()  # The serial numbers of handlers.
        self._has_warned = False

    def watch(self, engine: Engine, evaluate: Extension, evaluator: Engine) -> None:
        """The user's handlers that run after the evaluation whenever they run, inside an epoch."""
        entries: list[Any] = engine.dispatcher.entries(Events.ITERATION_COMPLETED)
        own = next((e for e in entries if e.handler is evaluate and e.unit == "iteration"), None)
        for entry in entries[entries.index(own) :] if own else ():
            period = entry.filter or Periodic(1)
            is_users = entry.owner is None or entry.owner.reports_any_key
            if not is_users or entry.unit or entry.serial in self._watched:
                continue
            if own and type(period) is Periodic and period.every % own.filter.every == 0:
                self._watched.add(entry.serial)
                about = (entry.label, evaluate.name, own.filter.every, period.every)
                entry.call = functools.partial(self._call, entry.call, evaluator, about)

    def _call(self, call: Any, evaluator: Engine, about: tuple[Any, ...], engine: Engine) -> None:
        label, name, every, period = about
        if self._has_warned or not engine.loop.state.ends_epoch or engine.state.iteration % every:
            call(engine)
            return

        def on_read(prefix: str, key: str) -> None:
            if str(key).startswith(prefix) and not self._has_warned:
                self._has_warned = True
                warn(
                    f"the handler {label} reads {key!r} from before iteration "
                    f"{engine.state.iteration}: that iteration ends an epoch, so the evaluation "
                    f'waits for the epoch\'s end. Attach the handler to ({period}, "iteration"), '
                    f"which waits too, and not to ITERATION_COMPLETED(every={period})."
                )

        swaps = []
        for state, prefix in ((engine.state, f"{name}/"), (evaluator.state, "")):
            watched = _WatchedMetrics(state.metrics)
            watched.on_read = functools.partial(on_read, prefix)
            swaps.append((state, state.metrics, dict(state.metrics), watched))
            state.metrics = watched
        try:
            call(engine)
        finally:
            for state, metrics, before, watched in swaps:
                now = dict(watched)  # Only its changes: the handler may hold the real one as well.
                for key in before.keys() - now.keys():
                    metrics.pop(key, None)
                metrics.update({k: v for k, v in now.items() if before.get(k, watched) is not v})
                state.metrics = metrics if state.metrics is watched else state.metrics
