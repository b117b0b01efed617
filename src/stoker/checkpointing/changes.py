"""Finds and applies the script's changes to its optimizers, schedulers and frozen layers."""

import copy
import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from stoker.checkpointing.checksum import sampled_checksum
from stoker.checkpointing.discovery import steps_due
from stoker.checkpointing.mapped import copy_into
from stoker.checkpointing.objects import Match, Matches, SavedObjects
from stoker.checkpointing.optimizers import ONE_CYCLE_RATES, options_of, schedulers_in, set_option
from stoker.checkpointing.serialization import is_same
from stoker.distributed.fsdp import is_sharded
from stoker.engine import Engine
from stoker.messages import warn
from stoker.torch_internals import scheduler_rates, schedulers_within, tensor_version


class ScriptSettings:
    """Copies of the optimizers' options and the schedulers' states, from before any load."""

    def __init__(self) -> None:
        self.options: dict[int, list[dict[str, Any]]] = {}  # Both by the object's id.
        self.states: dict[int, dict[str, Any]] = {}

    def note(self, holders: Iterable[Any]) -> None:
        for holder in holders:
            if isinstance(holder, Optimizer) and id(holder) not in self.options:
                self.options[id(holder)] = options_of(holder)
            for scheduler in schedulers_in(holder):
                if id(scheduler) not in self.states:
                    self.states[id(scheduler)] = _copy_of(scheduler.state_dict())


class Changes:
    """Those between the start that saved a checkpoint and this one."""

    def __init__(self, objects: SavedObjects, script: ScriptSettings, matches: Matches) -> None:
        self._objects, self._script, self._matches = objects, script, matches
        self.settings: list[tuple[Match, dict[str, tuple[Any, Any]]]] = []
        """For each object with other settings, the old and the new value by key."""
        self.trainable: dict[str, tuple[Tensor, bool]] = {}
        for match in matches.found:
            start = objects.starts.get(id(match.adapter.holder))
            if start is None:
                continue
            then, now = match.extras.get("settings", {}), start.settings
            keys = then | now if then and now else {}
            changed = {
                k: (then.get(k), now.get(k)) for k in keys if not is_same(then.get(k), now.get(k))
            }
            if changed := {
                k: v for k, v in changed.items() if (k in then and k in now) or "initial_lr" in k
            }:
                self.settings.append((match, changed))
            frozen = match.extras.get("frozen_at_start")
            frozen = None if frozen is None else set(frozen)
            for name, parameter in match.adapter.parameters().items():
                is_on = start.trainable.get(name)
                if frozen is not None and is_on == (name in frozen):
                    label = match.adapter.label.strip("'")
                    self.trainable[f"{label}.{name}".rstrip(".")] = parameter, bool(is_on)

    def descriptions(self, with_settings: bool) -> list[str]:
        lines = [
            f"{match.adapter.label} had {_listed(changed, 0)}, and now has {_listed(changed, 1)}"
            for match, changed in (self.settings if with_settings else ())
        ]
        for is_on, verb in ((True, "trained"), (False, "frozen")):
            if names := [name for name, (_, now) in self.trainable.items() if now == is_on]:
                more = f" and {len(names) - 2} more" if len(names) > 2 else ""
                lines.append(f"now {verb}: {', '.join(names[:2])}{more}")
        return lines

    def keep_saved_settings(self) -> None:
        """Without `allow_changes`, optimizers and schedulers are restored whole."""
        for match in self._matches.found:
            self._objects.settings[id(match.adapter.holder)] = match.extras.get("settings", {})
        for match, changed in self.settings:
            warn(
                f"the script starts {match.adapter.label} with {_listed(changed, 1)}, but this run "
                f"began with {_listed(changed, 0)}. It goes on as it was saved. To apply the "
                "script's from here on, write Checkpoint(..., allow_changes=True)."
            )

    def apply_trainable(self) -> None:
        for parameter, is_on in self.trainable.values():
            parameter.requires_grad = is_on
            parameter.grad = parameter.grad if is_on else None

    def apply_settings(self, engine: Engine) -> None:
        """After a load. What the script has not changed stays as it was loaded."""
        changed = {id(match.adapter.holder): keys for match, keys in self.settings}
        loaded = [match.adapter.holder for match in self._matches.found]
        gained = [adapter.holder for adapter in self._matches.gained]
        steps: dict[Any, int] = {}
        is_new: set[Any] = set()
        for holder in (*loaded, *gained):
            for scheduler in schedulers_in(holder):
                if id(scheduler) not in self._script.states:
                    continue
                first, keys = self._script.states[id(scheduler)], changed.get(id(holder), {})
                if not isinstance(scheduler, LRScheduler) or isinstance(
                    scheduler, ReduceLROnPlateau
                ):
                    given = {key: first[key] for key in keys if key in first}
                    scheduler.load_state_dict(scheduler.state_dict() | _copy_of(given))
                elif any(holder is each for each in gained):
                    steps[scheduler] = steps_due(engine, holder)
                    is_new.add(scheduler)
                else:
                    steps[scheduler] = _steps_taken(scheduler) - _steps_taken(scheduler, first)
                    is_new |= {scheduler} if keys or _has_new_function(scheduler) else set()
        for optimizer in (holder for holder in loaded if isinstance(holder, Optimizer)):
            own = {s: count for s, count in steps.items() if s.optimizer is optimizer}
            keys = changed.get(id(optimizer), {})
            if keys or is_new.intersection(own):
                self._set_rates(engine, optimizer, keys, own, bool(is_new.intersection(own)))
        for holder in loaded:
            if start := self._objects.starts.get(id(holder)):
                self._objects.settings[id(holder)] = start.settings

    def _set_rates(
        self,
        engine: Engine,
        optimizer: Optimizer,
        changed: Mapping[str, tuple[Any, Any]],
        steps: Mapping[Any, int],
        is_new_schedule: bool,
    ) -> None:
        firsts, new_rates = self._script.options[id(optimizer)], []
        for number, (group, first) in enumerate(zip(optimizer.param_groups, firsts, strict=False)):
            suffix = f" of group {number}" if len(firsts) > 1 else ""
            own = {k.removesuffix(suffix): v for k, v in changed.items() if k.endswith(suffix)}
            for key in own.keys() - {"lr"}:
                set_option(group, key, first[key]) if key in first else group.pop(key, None)
            # A scheduler keeps the base rate as `initial_lr`, and has changed `lr` already.
            old, new = own.get("initial_lr", (None, None))
            rates = own.get("lr", (first.get("lr"),) * 2)
            is_scheduled = "initial_lr" in first and "initial_lr" not in own
            new_rates.append(not is_scheduled and (old or rates[0]) != (new or rates[1]))
            is_new_schedule |= "initial_lr" in own
        if not is_new_schedule and not any(new_rates):
            return
        for group, first, is_new in zip(optimizer.param_groups, firsts, new_rates, strict=False):
            if is_new or is_new_schedule:
                for key in first.keys() & {"lr", *ONE_CYCLE_RATES}:
                    set_option(group, key, first[key])
        _step_again(steps, self._script.states)
        for extension in engine.extensions:
            is_reset = [is_new or is_new_schedule for is_new in new_rates]
            extension.after_new_schedule(
                optimizer, [n if r else None for n, r in zip(new_rates, is_reset, strict=True)]
            )


class Weights:
    """The optimizers and parameters as a run has left them, to tell what the user edits."""

    def __init__(self, holders: Sequence[Any], parameters: Iterable[Tensor]) -> None:
        self._options = [(o, options_of(o)) for o in holders if isinstance(o, Optimizer)]
        self._have_moments = [optimizer for optimizer, _ in self._options if optimizer.state]
        schedulers = (each for holder in holders for each in schedulers_in(holder))
        self._schedulers = [(each, _copy_of(each.state_dict())) for each in schedulers]
        buffers = (b for holder in holders if isinstance(holder, Module) for b in holder.buffers())
        tensors = (*parameters, *buffers)
        self._parameters = [(p, p.requires_grad, _fingerprint(p)) for p in tensors]

    def has_new_groups(self) -> bool:
        return any(len(optimizer.param_groups) != len(then) for optimizer, then in self._options)

    def edits(self) -> Callable[[], None]:
        """A function that makes the edits again, after a load."""
        options = [
            (optimizer, number, key, value)
            for optimizer, then in self._options
            for number, (old, new) in enumerate(zip(then, options_of(optimizer), strict=False))
            for key, value in new.items()
            if not is_same(value, old.get(key))
        ]
        flags = [
            (p, p.requires_grad) for p, was_on, _ in self._parameters if p.requires_grad != was_on
        ]
        weights = [
            (p, p.detach().clone()) for p, _, then in self._parameters if _fingerprint(p) != then
        ]

        cleared = [optimizer for optimizer in self._have_moments if not optimizer.state]
        settings = [
            (
                each,
                {
                    k: _copy_of(v)
                    for k, v in each.state_dict().items()
                    if not is_same(v, then.get(k))
                },
            )
            for each, then in self._schedulers
        ]

        def apply() -> None:
            for optimizer in cleared:
                optimizer.state.clear()
            for scheduler, edited in settings:
                if edited:
                    scheduler.load_state_dict(scheduler.state_dict() | _copy_of(edited))
            for optimizer, number, key, value in options:
                set_option(optimizer.param_groups[number], key, value)
            for parameter, is_on in flags:
                parameter.requires_grad = is_on
                parameter.grad = parameter.grad if is_on else None
            for parameter, values in weights:
                copy_into(parameter, values)

        return apply


def _fingerprint(parameter: Tensor) -> tuple[int, int]:
    if is_lazy(parameter) or is_sharded(parameter):
        return 0, 0
    return tensor_version(parameter), sampled_checksum(parameter)


def _step_again(steps: Mapping[Any, int], firsts: Mapping[int, dict[str, Any]]) -> None:
    """From the script's start, since many schedulers work out each rate from the one before."""
    for scheduler in steps:
        scheduler.load_state_dict(_copy_of(firsts[id(scheduler)]))
    # Evenly mixed, as one that counts epochs and one that counts iterations were in the run.
    order = sorted(
        (
            (done / count, index)
            for index, count in enumerate(steps.values())
            for done in range(1, count + 1)
        )
    )
    schedulers = list(steps)
    with warnings.catch_warnings(action="ignore"):  # That the optimizer should step first.
        for _, index in order:
            schedulers[index].step()


def _steps_taken(scheduler: Any, state: Mapping[str, Any] | None = None) -> int:
    state = scheduler.state_dict() if state is None else state
    if "last_epoch" not in state:  # A chain, whose members all step.
        return _steps_taken(
            scheduler,
            next(v for v in state.values() if isinstance(v, list) and isinstance(v[0], dict))[0],
        )
    return int(state["last_epoch"])


def _has_new_function(scheduler: Any) -> bool:
    """A `LambdaLR`'s function is not in its state, so ask it for the rate that it last gave."""
    with warnings.catch_warnings(action="ignore"):
        return any(
            not math.isclose(now, then, rel_tol=1e-12)  # A plateau has scaled both, and rounded.
            for each in schedulers_within(scheduler)
            if type(each).get_lr is LambdaLR.get_lr and each.last_epoch > 0
            for now, then in zip(each.get_lr(), scheduler_rates(each), strict=False)
        )


def _copy_of(state: Any) -> Any:
    """Of containers and tensors. A function in a scheduler's state stays the same one."""
    if isinstance(state, dict):
        return type(state)({key: _copy_of(value) for key, value in state.items()})
    if isinstance(state, list):
        return list(map(_copy_of, state))
    return copy.deepcopy(state) if isinstance(state, Tensor) else state


def _listed(changed: Mapping[str, tuple[Any, Any]], which: int) -> str:
    return ", ".join(f"{key}={values[which]!r}" for key, values in changed.items())
