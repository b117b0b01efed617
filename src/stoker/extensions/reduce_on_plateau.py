"""Lowers the learning rate when a key has stopped improving."""

import copy
import gc
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from stoker.arguments import check_optimizer, non_negative, whole_number
from stoker.checkpointing.inventory.roots import owner_of
from stoker.checkpointing.optimizers import ONE_CYCLE_RATES, schedulers_in, set_option
from stoker.engine import Engine, Trigger
from stoker.extensions.monitor import Monitor, explains_arguments
from stoker.messages import describe, warn
from stoker.reporting.values import one_element
from stoker.torch_internals import scheduler_rates, schedulers_within


class ReduceOnPlateau(Monitor):
    """Lowers the learning rate when a key has stopped improving.

    The rates are those of torch's `ReduceLROnPlateau`, except that a relative threshold is
    relative to the best value's magnitude, so it also works below zero.

    A scheduler of torch's on the same optimizer, such as a warm-up, goes on from the lower rate.
    To find that scheduler, each reduction searches Python's objects. After `gc.freeze()` it finds
    only one that is attached to the engine, and warns if there is none.

    >>> optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    >>> trainer = Engine(lambda batch: {"loss": 3.0})
    >>> trainer.extend(ReduceOnPlateau(optimizer, minimize="loss", factor=0.5, patience=1))
    >>> _ = trainer.run([0], max_epochs=3)
    >>> optimizer.param_groups[0]["lr"]
    0.5

    Args:
        optimizer: The rates of all its parameter groups are lowered.
        minimize: The reported key that is better when lower. Give exactly one of the two.
        maximize: The reported key that is better when higher.
        factor: What a reduction multiplies the rate by. It must be below 1.
        patience: How many checks in a row may bring no improvement. One more lowers the rate.
        threshold: An improvement must beat the best value by more than this.
        threshold_mode: `"rel"` if `threshold` is a share of the best value, or `"abs"`.
        cooldown: How many checks after a reduction do not count against the patience.
        min_lr: The lowest rate, or a list with one for each group. A group that is added later
            gets the list's lowest, with a warning.
        eps: A reduction by no more than this is left out.
        after: How many checks to ignore at first.
        trigger: When to check the key's mean since the last check. By default it checks each
            evaluation, or once per epoch at a key of the step.

    Attributes:
        best (float | None): The best value so far.
    """

    modifies_objects = reports_any_key = False

    @explains_arguments
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        *,
        minimize: str | None = None,
        maximize: str | None = None,
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
        after: int = 0,
        trigger: Trigger | None = None,
    ) -> None:
        super().__init__(minimize, maximize, trigger, after)
        check_optimizer(optimizer)
        if non_negative("factor", factor) >= 1:
            raise ValueError(
                f"factor= is {factor}, but multiplies the rate, so it must be below 1. "
                "To halve the rate, write factor=0.5."
            )
        if threshold_mode not in ("rel", "abs"):
            raise ValueError(f'threshold_mode= is {describe(threshold_mode)}, not "rel" or "abs".')
        if not isinstance(min_lr, list | tuple):
            self._min_lr: float | list[float] = non_negative("min_lr", min_lr)
        elif len(min_lr) == len(optimizer.param_groups):
            self._min_lr = [non_negative("min_lr", floor) for floor in min_lr]
        else:
            raise ValueError(
                f"min_lr= has {len(min_lr)} entries, but the optimizer has "
                f"{len(optimizer.param_groups)} groups. Give one for each, or a number."
            )
        self._optimizer = optimizer
        self._factor = float(factor)
        self._patience = whole_number("patience", patience, 0)
        self._threshold = non_negative("threshold", threshold)
        self._is_relative = threshold_mode == "rel"
        self._cooldown = whole_number("cooldown", cooldown, 0)
        self._eps = non_negative("eps", eps)

    def step(self, value: Any) -> None:
        """Check one value, in a loop without an engine.

        >>> optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
        >>> plateau = ReduceOnPlateau(optimizer, minimize="loss", factor=0.5, patience=0)
        >>> for loss in (3.0, torch.tensor([3.0])):
        ...     plateau.step(loss)
        >>> optimizer.param_groups[0]["lr"]
        0.5

        Args:
            value: A number, or a tensor or array of one element. Its graph is not kept.
        """
        number = one_element(value)
        if isinstance(value, Engine):
            raise TypeError(
                "step() takes a number, and is no handler. Attach the whole extension, which reads "
                "the key that minimize= or maximize= names: trainer.extend(plateau)."
            )
        if number is None:
            problem = ValueError if hasattr(value, "shape") else TypeError
            raise problem(
                f"step() takes one number, not {describe(value)}. Reduce several with .mean()."
            )
        self._check(float(number), None)

    def _progress(self) -> dict[str, Any]:
        return {**super()._progress(), "cooling": self._cooling, "scales": dict(self._scales)}

    def _load_progress(self, state: Mapping[str, Any]) -> None:
        super()._load_progress(state)
        self._cooling: int = state.get("cooling", 0)
        self._scales: dict[int, float] = dict(state.get("scales", {}))  # All reductions, by group.

    def after_new_schedule(self, optimizer: Any, new_rates: Sequence[bool | None]) -> None:
        """A new schedule is lowered as the old one was. A new base rate is taken as it is."""
        for number, is_new in enumerate(new_rates if optimizer is self._optimizer else ()):
            if is_new:
                self._scales.pop(number, None)
            elif is_new is not None and number in self._scales:
                group = optimizer.param_groups[number]
                set_option(group, "lr", float(group["lr"]) * self._scales[number])
                self._scale_schedules({number: self._scales[number]})

    def _after_check(self, value: float, improved: bool, engine: Engine | None) -> None:
        if engine and self._before_end is not None:
            return  # No step follows, and a longer run has its own check.
        if self._cooling:
            self._cooling -= 1
            self._bad_checks = 0
        elif self._bad_checks > self._patience:
            self._reduce()
            self._cooling, self._bad_checks = self._cooldown, 0

    def _reduce(self) -> None:
        groups = self._optimizer.param_groups
        # All are read first, because groups may share one tensor.
        rates, factors = [float(group["lr"]) for group in groups], {}
        for number, (rate, floor) in enumerate(zip(rates, self._floors(len(groups)), strict=False)):
            lower = max(rate * self._factor, floor)
            if rate - lower > self._eps:
                set_option(groups[number], "lr", lower)
                self._scales[number] = self._scales.get(number, 1.0) * lower / rate
                factors[number] = lower / rate
        self._scale_schedules(factors)

    def _floors(self, count: int) -> list[float]:
        if not isinstance(self._min_lr, list):
            return [self._min_lr] * count
        if count > len(self._min_lr):
            lowest = min(self._min_lr)
            warn(
                f"{self.name}: min_lr= lists {len(self._min_lr)} groups, but the optimizer now has "
                f"{count}. The new ones get the lowest, {lowest}."
            )
            self._min_lr += [lowest] * (count - len(self._min_lr))
        return self._min_lr

    def _scale_schedules(self, factors: Mapping[int, float]) -> None:
        """Schedulers such as `LambdaLR` work from their base rates, and would undo a reduction."""
        groups = self._optimizer.param_groups
        if not any("initial_lr" in groups[number] for number in factors):
            return
        schedulers = self._find_schedulers()
        for number, factor in factors.items():
            for key in ONE_CYCLE_RATES if groups[number].keys() >= {*ONE_CYCLE_RATES} else ():
                groups[number][key] = groups[number][key] * factor
            for scheduler in schedulers:
                for name in ("base_lrs", "max_lrs"):
                    if number < len(rates := list(getattr(scheduler, name, ()))):
                        rates[number] = rates[number] * factor
                        setattr(scheduler, name, rates)
                with suppress(AttributeError, IndexError):  # It has yet to set this group's rate.
                    scheduler_rates(scheduler)[number] = copy.deepcopy(groups[number]["lr"])

    def _find_schedulers(self) -> set[Any]:
        """An optimizer does not know its schedulers, and the script may step one anywhere."""
        found = [each for each in gc.get_objects() if issubclass(type(each), LRScheduler)]
        with suppress(AttributeError, ReferenceError):  # Without an engine, in a loop by hand.
            for entry in self._engine.dispatcher.entries():  # `gc.freeze` hides objects.
                for scheduler in schedulers_in(owner_of(entry.handler)):
                    found += schedulers_within(scheduler)
        schedulers = {each for each in found if vars(each).get("optimizer") is self._optimizer}
        if not schedulers and gc.get_freeze_count():
            warn(
                f"{self.name} cannot find the optimizer's scheduler after gc.freeze(), so that may "
                'undo the reduction. Attach it: Schedule(scheduler, (1, "iteration")).'
            )
        return schedulers
