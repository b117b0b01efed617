"""`find_lr`: the learning-rate range test."""

import io
import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from torch.nn import Module
from torch.optim import Optimizer

from stoker.arguments import check_model, check_optimizer, whole_number
from stoker.checkpointing.optimizers import set_option
from stoker.checkpointing.undo import undoing
from stoker.engine import Engine, State, check_data
from stoker.events import Events
from stoker.extensions.ema import averages_paused
from stoker.messages import describe, say
from stoker.reporting.window import Window

_ORDER = "The order is find_lr(trainer, model, optimizer, data)."


@dataclass(frozen=True)
class RangeTest:
    """The loss at each rate, up to the last that was finite."""

    rates: list[float] = field(repr=False)
    losses: list[float] = field(repr=False)
    suggestion: float | None
    """The rate at which the loss had made half of its fall. None if it never fell."""

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the losses against the rates, in the format that the name ends in."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        self._figure().savefig(path)

    def _repr_png_(self) -> bytes:
        """What a notebook shows."""
        self._figure().savefig(png := io.BytesIO(), format="png")
        return png.getvalue()

    def _figure(self) -> Any:
        from matplotlib.figure import Figure  # It is slow to import.

        figure = Figure(layout="constrained")
        axes = figure.add_subplot(xscale="log", xlabel="learning rate", ylabel="loss")
        axes.plot(self.rates, self.losses)
        if self.losses:  # The losses that have blown up would flatten the rest.
            lowest = min(self.losses)
            span = max(self.losses[: self.losses.index(lowest) + 1]) - lowest
            if span and max(self.losses) > lowest + 2 * span:
                axes.set_ylim(lowest - 0.1 * span, lowest + 2 * span)
        if self.suggestion is not None:
            axes.axvline(self.suggestion, color="gray", ls="--", label=f"{self.suggestion:.2g}")
            axes.legend(title="suggestion")
        return figure


def find_lr(
    trainer: Engine,
    model: Module,
    optimizer: Optimizer,
    data: Iterable[Any],
    *,
    start: float = 1e-7,
    end: float = 10,
    steps: int = 100,
) -> RangeTest:
    """The learning-rate range test: trains at rates that rise by a constant factor, and undoes it.

    It runs the trainer's step without its handlers, and ends early at a loss that is not finite.
    The suggested rate is not applied: put it in your script.

    The run that follows is bit for bit as without it. It restores the model, the optimizer, the
    data, the RNG state and whatever else with a `state_dict` the step can reach, from a copy in
    the CPU's memory. It names any other value that the step has changed::

        result = find_lr(trainer, model, optimizer, loader)
        result.plot("rates.png")
        print(result.suggestion)

    Args:
        trainer: Any engine whose step reports `loss`.
        model: The model that the step trains.
        optimizer: Its optimizer. Parameter groups keep the ratio of their rates.
        data: The batches. It is read as often as the steps need, so an iterator is refused.
        start: The first rate.
        end: The last rate.
        steps: The number of iterations, each at a rate of its own.

    Returns:
        An object with the lists `rates` and `losses`, which have an entry for each step. Its
            `suggestion` is the rate at which the smoothed loss had made half of its fall, or
            None if the loss never fell by more than its noise. Its `plot(path)` draws them, in
            the format that the name ends in. A notebook shows that plot.
    """
    if not isinstance(trainer, Engine):
        raise TypeError(f"the trainer is {describe(trainer)}, not a stoker.Engine. {_ORDER}")
    check_model(model, _ORDER)
    check_optimizer(optimizer, _ORDER)
    check_data(data)
    if data is None or isinstance(data, Iterator):
        raise TypeError(
            f"the data is {describe(data)}, which find_lr would use up. Pass a DataLoader, a list "
            "of batches, or an object whose __iter__ starts again."
        )
    are_numbers = isinstance(start, Real) and isinstance(end, Real)
    if not (are_numbers and 0 < start < end < math.inf):
        raise ValueError(
            f"start= is {describe(start)} and end= is {describe(end)}, but they must be rising "
            "rates above 0, such as start=1e-7, end=10."
        )
    count = whole_number("steps", steps, 2, bools=False)
    planned = np.geomspace(start, end, count).tolist()
    bases = [float(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups]
    shares = [base / bases[0] if bases[0] else 1.0 for base in bases]
    trial, window = _with_step_alone(trainer, data), Window()
    rates: list[float] = []
    losses: list[float] = []

    def set_rate() -> None:
        for group, share in zip(optimizer.param_groups, shares, strict=False):
            set_option(group, "lr", planned[trial.state.iteration - 1] * share)

    def take_loss() -> None:
        loss = window.means().get("loss")
        window.clear()
        if loss is not None and math.isfinite(loss):
            rates.append(planned[trial.state.iteration - 1])
            losses.append(loss)
        elif loss is not None:
            trial.terminate()

    trial.listen(window.add, "loss", source="step")
    trial.add_event_handler(Events.ITERATION_STARTED, set_rate)
    trial.add_event_handler(Events.ITERATION_COMPLETED, take_loss)
    named = {"model": model, "optimizer": optimizer}
    with undoing(trial, named, trainer.extensions) as changed, averages_paused():
        trial.run(data, max_iters=count)
    if changed:
        say(
            f"find_lr could not put back {', '.join(changed[:6])}, which the step has changed. "
            "Keep such values on the model or on trainer.state, which it restores."
        )
    if "loss" not in trial.reported_keys:
        raise ValueError(
            "the step has reported no 'loss', so there is nothing to compare the rates by. Return "
            'the loss from it, or {"loss": loss}.'
        )
    return RangeTest(rates, losses, _suggest(rates, losses))


def _with_step_alone(trainer: Engine, data: Iterable[Any]) -> Engine:
    trial = Engine(trainer.loop.step)
    trial.loop.inner_step, trial.loop.may_be_shortened = trainer.loop.inner_step, False
    trial.loop.fetcher.group_size = trainer.loop.fetcher.group_size
    trial.register_events(*trainer.dispatcher.events)  # The step may fire them.
    for name in vars(trainer.state).keys() - vars(State()).keys() - {"event_to_attr"}:
        setattr(trial.state, name, getattr(trainer.state, name))
    trial.state.dataloader = data
    return trial


def _suggest(rates: list[float], losses: list[float]) -> float | None:
    """Half way down is near the steepest point, and far less noisy."""
    reach = len(losses) // 20
    smooth = [np.median(losses[max(0, at - reach) : at + reach + 1]) for at in range(len(losses))]
    if not smooth or not (lowest := int(np.argmin(smooth))):
        return None
    first = np.median(losses[: max(lowest // 4, reach) + 1])
    # The bends of the curve's first half, where the rates are low, are the batches' noise.
    bends = np.abs(np.diff(losses[: len(losses) // 2], n=2))
    noise = np.median(bends) if len(bends) > 2 else 0.0
    if first - smooth[lowest] <= 3 * noise / math.sqrt(2 * reach + 1):
        return None
    above = [at for at in range(lowest) if smooth[at] > (first + smooth[lowest]) / 2]
    return rates[max(above, default=0)]
