"""Judges whether a key that has not been reported may still come.

Only the end of the run can prove that it will not, since any handler may hold an `if`. Waiting for
that would waste the run, so a key counts as missing once every handler has had its turn and either
no handler of the user's could be hiding it, or it looks like a slip for a key that did come.
"""

from difflib import get_close_matches
from enum import Enum, auto

from stoker.engine.dispatcher import Attached
from stoker.engine.engine import Engine
from stoker.events import Events, Priority
from stoker.messages import suggestion

_RECURRING = (
    Events.EPOCH_STARTED,
    Events.GET_BATCH_STARTED,
    Events.GET_BATCH_COMPLETED,
    Events.ITERATION_STARTED,
    Events.ITERATION_COMPLETED,
    Events.EPOCH_COMPLETED,
)
_ENDINGS = (Events.TERMINATE, Events.INTERRUPT, Events.EXCEPTION_RAISED)


class Outlook(Enum):
    TOO_EARLY = auto()
    DOUBTFUL = auto()
    MISSING = auto()


def outlook(engine: Engine, key: str) -> Outlook:
    reporters = [h for h in engine.handlers() if _may_report(h)]
    if any(not h.has_run and h.event in _RECURRING for h in reporters):
        return Outlook.TOO_EARLY
    is_a_slip = any(_is_a_slip_for(key, other) for other in engine.reported_keys)
    if is_a_slip or all(map(_is_built_in, reporters)):
        return Outlook.MISSING
    return Outlook.DOUBTFUL


def writer_never_ran(engine: Engine) -> bool:
    """Whether the run was too short for an evaluation, or its like, to come due."""
    return any(
        not h.has_run and h.priority >= Priority.WRITER and _may_report(h)
        for h in engine.handlers()
    )


def not_reported(engine: Engine, key: str) -> str:
    keys = engine.reported_keys
    if not keys:
        return f'{key!r} has not been reported, nor has any other key. Return {{"loss": loss}}.'
    return f"{key!r} has not been reported. These keys have: {keys}.{suggestion(key, keys)}"


def _may_report(attached: Attached) -> bool:
    if attached.event in _ENDINGS:
        return False
    return not _is_built_in(attached) or attached.priority == Priority.WRITER


def _is_built_in(attached: Attached) -> bool:
    owner = getattr(attached.handler, "__self__", attached.handler)
    return type(owner).__module__.startswith("stoker.")


def _is_a_slip_for(key: str, other: str) -> bool:
    prefix, other_prefix = key.rpartition("/")[0], other.rpartition("/")[0]
    if prefix and other_prefix:  # "val/acc" or "validation/loss" beside "val/loss".
        same_group = prefix.startswith(other_prefix) or other_prefix.startswith(prefix)
        return same_group or bool(get_close_matches(key, [other], cutoff=0.8))
    if other in key:  # "val/loss" and "loss_2" are further keys beside "loss".
        return False
    return other.endswith(f"/{key}") or bool(get_close_matches(key, [other], cutoff=0.8))
