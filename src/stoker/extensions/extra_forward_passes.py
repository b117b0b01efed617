"""Lets ranks with different numbers of batches evaluate a model in FSDP2."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

from torch.nn import Module

from stoker.data.parts import length_of
from stoker.distributed.fsdp import reshard
from stoker.engine import Engine, Extension
from stoker.reporting.reports import reporting_to
from stoker.rng import fork_rng


class ExtraForwardPasses(Extension):
    """FSDP2 gathers weights in each forward pass, so all ranks must make the same number.

    Before its own batches, a rank that has fewer calls `forward` on its first batch for each one
    that it lacks. By default that is the engine's step. What it reports does not count.
    """

    priority = math.inf
    runs_on_resume = reports_any_key = False

    def __init__(
        self, models: list[Module], forward: Callable[[Any], object] | None = None
    ) -> None:
        self._models, self._forward = models, forward

    def __call__(self, engine: Engine) -> None:
        coordinator, loop = engine.ranks.coordinator, engine.loop
        data: Any = engine.state.dataloader
        length = 0 if length_of(data) == 0 else engine.state.epoch_length
        lengths = coordinator.gather("the lengths of an evaluation", length)
        engine.control.vote_after()  # A rank that is in these passes would not come to a vote.
        if None in lengths or max(lengths) == min(lengths):
            return
        if not min(lengths):
            raise ValueError(
                f"rank {lengths.index(0)} has no batch to evaluate, but a model in FSDP2 needs "
                "every rank in each forward pass. Give the evaluation at least one sample for each "
                "rank."
            )
        forward = self._forward or functools.partial(loop.step, *[engine] * loop.step_takes_engine)
        with reporting_to(None), fork_rng():
            for _ in range(max(lengths) - lengths[coordinator.rank]):
                batch = next(iter(data))  # Anew each time, since a step may change its batch.
                if isinstance(data, Iterator):
                    engine.set_data(data := itertools.chain([batch], data))
                forward(batch)

    def close(self) -> None:
        reshard(self._models)
