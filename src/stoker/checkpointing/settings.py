"""Checks a run's `config` against that of the checkpoint that it would go on from."""

import json
import os
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from stoker.engine import Engine
from stoker.messages import printable
from stoker.storage.config import ABSENT, differences

AllowChanges = bool | Sequence[str]


def config_changes(engine: Engine, saved: Mapping[str, Any], allowed: AllowChanges) -> list[str]:
    """Describes the differences from a `saved` record, or raises if one is not allowed."""
    # Rank 0's counts, since the others may have their own device or rank in it.
    now = engine.ranks.coordinator.gather("the config", engine.run_record.config)[0]
    if (then := saved["config"]) is None or now is None:
        return []
    changes, refused = [], []
    last = [*saved["starts"][-1:], *saved.get("saved_by", ())]
    for key, old, new in differences(then, now):
        if old is ABSENT or _follows_start(old, new, last, engine):
            continue
        is_now = "is now missing" if new is ABSENT else f"is now {_shown(new)}"
        changes.append(printable(f"{key} was {_shown(old)}, and {is_now}"))
        if not _is_allowed(key, allowed):
            refused.append((key, changes[-1]))
    if refused:
        out = engine.files.location
        keys = [*(allowed if isinstance(allowed, Sequence) else ()), *(key for key, _ in refused)]
        lines = "".join(f"\n  {line}" for _, line in refused)
        raise ValueError(
            f"the config is not that of the run in {out}:{lines}\nFor another experiment, "
            f"choose another folder as out=. To go on with these settings, write Checkpoint(..., "
            f"allow_changes={keys!r}), or allow_changes=True. To branch off, choose another "
            f"folder and write Checkpoint(..., start_from={out!r})."
        )
    return changes


def _is_allowed(key: str, allowed: AllowChanges) -> bool:
    """A pattern also allows all that is nested under it."""
    if isinstance(allowed, bool):
        return allowed
    parts = key.split(".")
    above = [".".join(parts[:count]) for count in range(1, len(parts) + 1)]
    return any(each == glob or fnmatchcase(each, glob) for each in above for glob in allowed)


def _follows_start(old: Any, new: Any, last: Sequence[Mapping[str, Any]], engine: Engine) -> bool:
    """Whether the key is what gives the run its folder or its limit."""
    state = engine.state
    limit = state.max_epochs if state.max_iters is None else state.max_iters
    if isinstance(old, str) and isinstance(new, str):
        then = [os.path.normpath(start[key]) for start in last for key in ("out", "path")]
        now = [os.path.normpath(str(path)) for path in (engine.files.location, engine.files.root)]
        old, new = (os.path.normpath(os.path.expanduser(path)) for path in (old, new))
        return old in then and new in now
    are_numbers = all(type(value) in (int, float) for value in (old, new))
    return are_numbers and new == limit and any(old == start["limit"] for start in last)


def _shown(value: Any) -> str:
    text = repr(value) if isinstance(value, str | bool | None) else json.dumps(value)
    return text if len(text) <= 200 else f"{text[:200]}..."
