"""Where a run starts and ends: the arguments of `run`, and the engine's `state_dict`.

Everything is checked before the state is changed, so a refused call leaves it as it was.
"""

import math
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from stoker.engine.loop_state import LoopState
from stoker.engine.state import State, Unstarted
from stoker.messages import describe

Limits = tuple[Any, Any, Any]
"""The arguments of `run` that `_LIMITS` names."""

_LIMITS = ("max_epochs", "max_iters", "epoch_length")
_PLANNED = ("iteration", "epoch", *_LIMITS)


def plan_run(
    state: State,
    data: Iterable[Any] | None,
    limits: Limits,
    *,
    pass_length: int | None,
    paused: bool,
    may_be_empty: bool,
) -> bool:
    """Set the state up for a call of `run`. True if the run is fresh, False if it goes on."""
    max_epochs, max_iters, epoch_length = map(_count, _LIMITS, limits)
    plan = State(**{name: getattr(state, name) for name in _PLANNED})
    _move_limit(plan, max_epochs, max_iters)

    unlimited = plan.max_epochs is None and plan.max_iters is None
    fresh = unlimited or (LoopState(plan).is_done() and not paused)
    if fresh:
        plan.iteration = plan.epoch = 0
        plan.max_iters = max_iters
        plan.max_epochs = 1 if max_epochs is None and max_iters is None else max_epochs
        if data is not None or epoch_length is not None:
            plan.epoch_length = None
    if plan.epoch_length is None:
        plan.epoch_length = pass_length if epoch_length is None else epoch_length
    elif epoch_length not in (None, plan.epoch_length):
        raise ValueError(
            f"epoch_length is {epoch_length}, but the run that is being continued has "
            f"{plan.epoch_length}. Leave it out, or start afresh with state.max_epochs = None."
        )
    if plan.epoch_length is None and data is None:
        raise ValueError("run() needs data, or an epoch_length if the step takes no batches.")
    if epoch_length == 0:
        raise ValueError("epoch_length is 0, so an epoch has zero size. Give a number from 1 up.")
    if plan.epoch_length == 0 and may_be_empty:
        plan.epoch_length = None
    elif plan.epoch_length == 0:
        raise ValueError(
            "the data has zero size. A DataLoader with drop_last=True has none if its dataset is "
            "smaller than one batch."
        )
    for name in _PLANNED:
        setattr(state, name, getattr(plan, name))
    return fresh


def save_position(state: State, user_keys: Iterable[str]) -> OrderedDict[str, Any]:
    limit = "max_epochs" if state.max_iters is None else "max_iters"
    values = {key: getattr(state, key) for key in ("epoch_length", "iteration", limit, *user_keys)}
    return OrderedDict((key, 0 if isinstance(v, Unstarted) else v) for key, v in values.items())


def load_position(state: State, saved: Mapping[str, Any], user_keys: list[str]) -> None:
    if not isinstance(saved, Mapping):
        raise TypeError(f"load_state_dict takes a mapping, not {describe(saved)}.")
    counter = _one_of(saved, "iteration", "epoch")
    limit = _one_of(saved, "max_epochs", "max_iters")
    for key in ("epoch_length", *user_keys):
        _one_of(saved, key)
    count, length = int(saved[counter]), saved["epoch_length"]
    iteration = epoch = 0
    if count:
        if length is None or length < 1:
            raise ValueError(
                f"the saved epoch_length is {length}, but {counter} {count} can be placed only "
                "with a positive one. Pass epoch_length= to the run that is saved."
            )
        iteration = count if counter == "iteration" else count * length
        epoch = iteration // length
    if saved[limit] is not None:
        _check_not_passed(limit, saved[limit], epoch if limit == "max_epochs" else iteration)

    state.max_epochs = state.max_iters = None
    for key in (*user_keys, "epoch_length", limit):
        setattr(state, key, saved[key])
    state.iteration, state.epoch = iteration, epoch


def _move_limit(plan: State, max_epochs: int | None, max_iters: int | None) -> None:
    """Apply a new limit to a state that has one already."""
    if max_epochs is not None and max_iters is not None:
        raise ValueError("max_epochs and max_iters are mutually exclusive. Give one of them.")
    if max_epochs is not None and plan.max_iters is None and plan.max_epochs is not None:
        _check_not_passed("max_epochs", max_epochs, plan.epoch)
        plan.max_epochs = max_epochs
    elif max_iters is not None and plan.max_iters is not None:
        _check_not_passed("max_iters", max_iters, plan.iteration)
        if max_iters != plan.max_iters:
            plan.max_epochs = None  # If it is set, it was worked out from the old max_iters.
        plan.max_iters = max_iters
    elif (None, None) not in ((max_epochs, max_iters), (plan.max_epochs, plan.max_iters)):
        old, new = ("max_iters", "max_epochs") if max_iters is None else ("max_epochs", "max_iters")
        raise ValueError(
            f"this engine last ran with {old}, and cannot go on with {new}. To start afresh, "
            f"set engine.state.{old} = None first."
        )


def _check_not_passed(name: str, limit: int, reached: int) -> None:
    if limit < max(reached, 1):
        raise ValueError(
            f"{name} is {limit}, but must be positive, and at least the {reached} that the run "
            f"has reached. To start afresh, set engine.state.{name} = None first."
        )


def _count(name: str, value: Any) -> Any:
    if value is None or (name != "epoch_length" and isinstance(value, float) and value == math.inf):
        return value
    if not isinstance(value, Real):
        raise TypeError(f"{name} is {describe(value)}, not a whole number.")
    if not float(value).is_integer() or value < 0:
        raise ValueError(f"{name} is {value}, but must be a whole number and not negative.")
    return int(float(value))


def _one_of(saved: Mapping[str, Any], *keys: str) -> str:
    present = [key for key in keys if key in saved]
    if len(present) != 1:
        wanted = " or ".join(map(repr, keys)) + (", and not both" if present else "")
        raise ValueError(f"the saved state must hold {wanted}. It holds {list(saved)}.")
    return present[0]
