"""Warns early when extensions wait for the end of an epoch that may never come."""

from typing import Any

from stoker.events import Events
from stoker.messages import warn

_EARLIEST, _LATEST, _LONG_RUN = 20, 100, 1000


def long_epoch_check(engine: Any) -> int:
    """The iteration at which to warn if no epoch has ended by then, or 0 for none."""
    state = engine.state
    if state.max_iters is None:
        return 0
    # Nothing tells an endless stream from a long one, but a short one shows itself by ending.
    may_not_end = state.epoch_length is None or _LONG_RUN <= state.max_iters < state.epoch_length
    wait = int(max(_EARLIEST, min(_LATEST, state.max_iters / 10)))
    return state.iteration + wait if may_not_end and _waiting(engine) else 0


def warn_of_long_epoch(engine: Any) -> None:
    state = engine.state
    if state.epoch_length is None:
        cause = "The data has no length. If it is endless, or outlasts max_iters,"
    else:
        cause = f"An epoch has {state.epoch_length:,} iterations, more than max_iters, so"
    if waiting := _waiting(engine):
        warn(
            f"the triggers of {', '.join(waiting)} count epochs, and none has ended by iteration "
            f'{state.iteration}. {cause} they never fire. Write trigger=(n, "iteration"), or give '
            "run() an epoch_length=."
        )


def _waiting(engine: Any) -> list[str]:
    """The extensions that only the end of an epoch calls."""
    names = []
    for extension in engine.extensions:
        calls = [e for e in engine.dispatcher.entries() if e.handler is extension]
        if calls and all(entry.event == Events.EPOCH_COMPLETED for entry in calls):
            names.append(type(extension).__name__)
    return names
