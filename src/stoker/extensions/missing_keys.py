"""Judges whether a key that has not been reported may still come.

Only the end of the run can prove that it will not, since any handler may hold an `if`. Waiting for
that would waste the run. So once every handler has had its turn, a key counts as missing if it
looks like a slip, if an evaluation of that name lacked it, or if the user has no handlers.
"""

import re
from difflib import SequenceMatcher
from enum import Enum, auto

from stoker.engine import Engine
from stoker.events import ITERATION_EVENTS, Events, Priority
from stoker.messages import suggestion

_RECURRING = (Events.EPOCH_STARTED, *ITERATION_EVENTS, Events.EPOCH_COMPLETED)
_ENDINGS = (Events.TERMINATE, Events.INTERRUPT, Events.EXCEPTION_RAISED)


class KeyStatus(Enum):
    PROMISED = auto()  # An evaluation of that name, or its like, has yet to run.
    TOO_EARLY = auto()  # Something that could report it has yet to run.
    POSSIBLE = auto()  # Everything has run, but a handler of the user's could still report it.
    SUSPECT = auto()  # It looks like a slip, but something has yet to run.
    MISSING = auto()


def key_status(engine: Engine, key: str) -> KeyStatus:
    pairs = zip(engine.handlers(), engine.dispatcher.entries(), strict=True)
    handlers = [(h, e.owner) for h, e in pairs if h.event not in _ENDINGS]
    users = [h for h, owner in handlers if owner is None or owner.reports_any_key]
    writers = [h for h, _ in handlers if h not in users and h.priority == Priority.WRITER]
    owners = [h for h in writers if key.startswith(f"{getattr(h.handler, 'name', '')}/")]
    if not all(h.has_run for h in owners):
        return KeyStatus.PROMISED

    is_a_slip = key in engine.state.metrics or any(
        _resembles(key, other) for other in engine.reported_keys
    )
    awaited = users if owners else users + writers
    if any(not h.has_run and h.event in _RECURRING for h in awaited):
        return KeyStatus.SUSPECT if is_a_slip else KeyStatus.TOO_EARLY
    if is_a_slip or owners:
        return KeyStatus.MISSING
    # The step has had its turn when it has seen all the data.
    if engine.state.epoch <= 1 and engine.last_event_name != Events.EPOCH_COMPLETED:
        return KeyStatus.TOO_EARLY
    return KeyStatus.POSSIBLE if users else KeyStatus.MISSING


def writer_never_ran(engine: Engine) -> bool:
    """Whether the run was too short for an evaluation, or its like, to come due."""
    writers = [h for h in engine.handlers() if h.priority == Priority.WRITER]
    return any(not h.has_run and h.event in _RECURRING for h in writers)


def not_reported(engine: Engine, key: str) -> str:
    keys = engine.reported_keys
    if key in engine.state.metrics:
        fix = f" It is only in state.metrics: pass it to report({{{key!r}: ...}}) in a handler."
    else:
        fix = suggestion(key, keys) if keys else ' Return {"loss": loss} from the step.'
    return f"{key!r} has not been reported. These keys have: {keys}.{fix}"


def _resembles(key: str, other: str) -> bool:
    """Whether `key` looks like a slip for `other`, and not like a further key beside it."""
    if re.sub(r"\d+", "", key) == re.sub(r"\d+", "", other):  # top1 and top5
        return False
    (group, _, name), (other_group, _, other_name) = key.rpartition("/"), other.rpartition("/")
    if name == other_name and other_group:  # "accuracy" or "validation/loss" for "val/..."
        first, other_first = key.split("/")[0], other.split("/")[0]
        return not group or first in other_first or other_first in first
    if group == other_group:  # "acc" for "accuracy", but "loss_ema" is new beside "loss"
        abbreviated = other_name.startswith(name) and other_name[len(name) :].isalpha()
        return abbreviated or SequenceMatcher(None, name, other_name).ratio() >= 0.75
    return re.sub(r"[\W_]", "", key).lower() == re.sub(r"[\W_]", "", other).lower()  # "val_loss"
