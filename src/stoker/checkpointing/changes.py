"""Finds and applies the script's changes to its optimizers, schedulers and frozen layers."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from stoker.checkpointing import optimizers
from stoker.checkpointing.adapters import Adapter
from stoker.checkpointing.checksum import sampled_checksum
from stoker.checkpointing.discovery import steps_due
from stoker.checkpointing.mapped import copy_into
from stoker.checkpointing.objects import Matches, SavedObjects
from stoker.checkpointing.optimizers import copy_of, options_of, schedulers_in, set_option
from stoker.checkpointing.serialization import is_same
from stoker.distributed.fsdp import is_sharded
from stoker.engine import Engine
from stoker.messages import warn
from stoker.torch_internals import scheduler_rates, schedulers_within, tensor_version

Changed = dict[str, tuple[Any, Any]]
"""The old and the new value of each setting that differs."""


class Changes:
    """Those between the start that saved a checkpoint and this one."""

    def __init__(self, objects: SavedObjects, matches: Matches) -> None:
        self._objects, self._matches = objects, matches
        self.settings: dict[Adapter, Changed] = {}
        self.trainable: dict[str, tuple[Tensor, bool]] = {}
        for adapter, _, extras in matches.found:
            if (start := objects.starts.get(id(adapter.holder))) is None:
                continue
            if changed := _changed(extras.get("settings", {}), start.settings):
                self.settings[adapter] = changed
            frozen = set(extras.get("frozen_at_start", ()))
            for name, parameter in adapter.parameters().items():
                if "frozen_at_start" in extras and start.trainable.get(name) == (name in frozen):
                    label = adapter.label.strip("'")
                    self.trainable[f"{label}.{name}".rstrip(".")] = parameter, name in frozen

    def descriptions(self, with_settings: bool) -> list[str]:
        lines = [
            f"{adapter.label} had {_listed(changed, 0)}, and now has {_listed(changed, 1)}"
            for adapter, changed in (self.settings.items() if with_settings else ())
        ]
        for is_on, verb in ((True, "trained"), (False, "frozen")):
            if names := [name for name, (_, now) in self.trainable.items() if now == is_on]:
                more = f" and {len(names) - 2} more" if len(names) > 2 else ""
                lines.append(f"now {verb}: {', '.join(names[:2])}{more}")
        return lines

    def keep_saved_settings(self) -> None:
        """Without `allow_changes`, optimizers and schedulers are restored whole."""
        for adapter, _, extras in self._matches.found:
            self._objects.settings[id(adapter.holder)] = extras.get("settings", {})
        for adapter, changed in self.settings.items():
            warn(
                f"the script starts {adapter.label} with {_listed(changed, 1)}, but this run "
                f"began with {_listed(changed, 0)}. It goes on as it was saved. To apply the "
                "script's from here on, write Checkpoint(..., allow_changes=True)."
            )

    def apply_settings(self, engine: Engine) -> None:
        """After a load. What the script has not changed stays as it was loaded."""
        loaded, gained = [match.adapter for match in self._matches.found], self._matches.gained
        steps: dict[Any, int] = {}
        is_new: set[Any] = set()
        for adapter in (*loaded, *gained):
            keys = self.settings.get(adapter, {})
            for scheduler in schedulers_in(adapter.holder):
                if (first := self._objects.first_states.get(id(scheduler))) is None:
                    continue
                is_plateau = isinstance(scheduler, ReduceLROnPlateau)
                if is_plateau or not isinstance(scheduler, LRScheduler):
                    _update(scheduler, {key: first[key] for key in keys if key in first})
                elif adapter in gained:
                    steps[scheduler] = steps_due(engine, adapter.holder)
                    is_new.add(scheduler)
                else:
                    steps[scheduler] = _steps_taken(scheduler.state_dict()) - _steps_taken(first)
                    is_new |= {scheduler} if keys or _has_new_function(scheduler) else set()
        for adapter in loaded:
            holder, keys = adapter.holder, self.settings.get(adapter, {})
            own = {each: count for each, count in steps.items() if each.optimizer is holder}
            if isinstance(holder, Optimizer) and (keys or is_new.intersection(own)):
                self._set_rates(engine, holder, keys, own, bool(is_new.intersection(own)))
            if start := self._objects.starts.get(id(holder)):
                self._objects.settings[id(holder)] = start.settings

    def _set_rates(
        self,
        engine: Engine,
        optimizer: Optimizer,
        changed: Changed,
        steps: Mapping[Any, int],
        is_new_schedule: bool,
    ) -> None:
        firsts, new_rates = self._objects.starts[id(optimizer)].options, []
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
        reset = [is_new if is_new or is_new_schedule else None for is_new in new_rates]
        for group, first, is_new in zip(optimizer.param_groups, firsts, reset, strict=False):
            if is_new is not None:
                for key in first.keys() & {"lr", *optimizers.ONE_CYCLE_RATES}:
                    set_option(group, key, first[key])
        _step_again(steps, self._objects.first_states)
        for extension in engine.extensions:
            extension.after_new_schedule(optimizer, reset)


class Weights:
    """The optimizers and parameters as a run has left them, to tell what the user edits."""

    def __init__(self, holders: Sequence[Any], parameters: Iterable[Tensor]) -> None:
        found = (holder for holder in holders if isinstance(holder, Optimizer))
        self._optimizers = [(each, options_of(each), bool(each.state)) for each in found]
        schedulers = (each for holder in holders for each in schedulers_in(holder))
        self._schedulers = [(each, copy_of(each.state_dict())) for each in schedulers]
        buffers = (b for holder in holders if isinstance(holder, Module) for b in holder.buffers())
        self._tensors = [(t, t.requires_grad, _fingerprint(t)) for t in (*parameters, *buffers)]

    def has_new_groups(self) -> bool:
        return any(len(each.param_groups) != len(then) for each, then, _ in self._optimizers)

    def edits(self) -> Iterator[Callable[[], object]]:
        """Functions that make the edits again, after a load."""
        for scheduler, state in self._schedulers:
            if edited := _edited(state, scheduler.state_dict()):
                yield partial(_update, scheduler, edited)
        for optimizer, then, had_moments in self._optimizers:
            options = list(map(_edited, then, options_of(optimizer)))
            yield partial(_edit, optimizer, options, had_moments and not optimizer.state)
        for tensor, was_on, fingerprint in self._tensors:
            if tensor.requires_grad != was_on:
                yield partial(set_trainable, tensor, tensor.requires_grad)
            if _fingerprint(tensor) != fingerprint:
                yield partial(copy_into, tensor, tensor.detach().clone())


def set_trainable(parameter: Tensor, is_on: bool) -> None:
    parameter.requires_grad = is_on
    parameter.grad = parameter.grad if is_on else None


def _changed(then: dict[str, Any], now: dict[str, Any]) -> Changed:
    """A key that only one of them has counts if it shows that a scheduler has come or gone."""
    keys = [key for key in then | now if (key in then and key in now) or "initial_lr" in key]
    pairs = {key: (then.get(key), now.get(key)) for key in keys if then and now}
    return {key: pair for key, pair in pairs.items() if not is_same(*pair)}


def _edited(then: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    return {key: copy_of(value) for key, value in now.items() if not is_same(value, then.get(key))}


def _edit(optimizer: Optimizer, options: list[dict[str, Any]], clears_moments: bool) -> None:
    if clears_moments:
        optimizer.state.clear()
    for group, edited in zip(optimizer.param_groups, options, strict=False):
        for key, value in edited.items():
            set_option(group, key, value)


def _update(scheduler: Any, settings: dict[str, Any]) -> None:
    scheduler.load_state_dict(scheduler.state_dict() | copy_of(settings))


def _fingerprint(parameter: Tensor) -> tuple[int, int]:
    if is_lazy(parameter) or is_sharded(parameter):
        return 0, 0
    return tensor_version(parameter), sampled_checksum(parameter)


def _step_again(steps: Mapping[Any, int], firsts: Mapping[int, dict[str, Any]]) -> None:
    """From the script's start, since many schedulers work out each rate from the one before."""
    for scheduler in steps:
        scheduler.load_state_dict(copy_of(firsts[id(scheduler)]))
    # Evenly mixed, as one that counts epochs and one that counts iterations were in the run.
    turns = [((done + 1) / count, each) for each, count in steps.items() for done in range(count)]
    with warnings.catch_warnings(action="ignore"):  # That the optimizer should step first.
        for _, scheduler in sorted(turns, key=lambda turn: turn[0]):
            scheduler.step()


def _steps_taken(state: Mapping[str, Any]) -> int:
    if "last_epoch" in state:
        return int(state["last_epoch"])
    members = next(v for v in state.values() if isinstance(v, list) and isinstance(v[0], dict))
    return _steps_taken(members[0])  # Of a chain, whose members all step.


def _has_new_function(scheduler: Any) -> bool:
    """A `LambdaLR`'s function is not in its state, so ask it for the rate that it last gave."""
    with warnings.catch_warnings(action="ignore"):
        return any(
            not math.isclose(now, then, rel_tol=1e-12)  # A plateau has scaled both, and rounded.
            for each in schedulers_within(scheduler)
            if type(each).get_lr is LambdaLR.get_lr and each.last_epoch > 0
            for now, then in zip(each.get_lr(), scheduler_rates(each), strict=False)
        )


def _listed(changed: Changed, which: int) -> str:
    return ", ".join(f"{key}={values[which]!r}" for key, values in changed.items())
