"""Lets ranks with different numbers of batches evaluate a model in FSDP2."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

from torch.nn import Module

from stoker.data.parts import length_of
from stoker.distributed.fsdp import reshard
from stoker.engine import Engine, Extension
from stoker.events import Events
from stoker.reporting.reports import reporting_to


class ExtraForwardPasses(Extension):
    """FSDP2 gathers weights in each forward pass, so a rank with fewer batches must make up for it.

    That rank calls `forward` on its last batch. Without `forward` it calls the step on its first
    batch, on the trigger, so that handlers then reset what the step collects. Reports are dropped.
    """

    priority = math.inf

    def __init__(self, models: list[Module], forward: Callable[[Any], Any] | None = None) -> None:
        self._models, self._forward, self._missing = models, forward, 0

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._after_iteration)

    def __call__(self, engine: Engine) -> None:
        data: Any = engine.state.dataloader
        coordinator, loop = engine.ranks.coordinator, engine.loop
        length = 0 if length_of(data) == 0 else engine.state.epoch_length
        lengths = coordinator.gather("the lengths of an evaluation", length)
        self._missing = 0 if None in lengths else max(lengths) - lengths[coordinator.rank]
        if 0 in lengths and None not in lengths and max(lengths):
            raise ValueError(
                f"rank {lengths.index(0)} has no batch to evaluate, but a model in FSDP2 needs "
                "every rank in each forward pass. Give each rank at least one sample."
            )
        engine.control.vote_after(sys.maxsize)  # A rank in these passes would miss a vote.
        if self._forward is None:
            step = functools.partial(loop.step, *[engine] * loop.step_takes_engine)
            self._make_up(lambda: step(next(iter(data))))

    def close(self) -> None:
        reshard(self._models)

    def _after_iteration(self, engine: Engine) -> None:
        if self._forward and engine.loop.state.ends_epoch:
            self._make_up(functools.partial(self._forward, engine.state.batch))

    def _make_up(self, forward: Callable[[], object]) -> None:
        with reporting_to(None):
            for _ in range(self._missing):
                forward()
