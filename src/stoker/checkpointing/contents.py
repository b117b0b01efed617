"""Gathers all that one checkpoint holds."""

from collections.abc import Callable, Container, Mapping
from typing import Any

import torch

from stoker.checkpointing import replicas, sharded, store
from stoker.checkpointing.attributes import StateAttributes
from stoker.checkpointing.journal import Journal
from stoker.checkpointing.objects import Objects
from stoker.checkpointing.position import Position, Status
from stoker.checkpointing.roster import plain_handlers
from stoker.distributed.group import Group, Solo
from stoker.engine.engine import Engine
from stoker.rng import fork_rng
from stoker.storage import checkpoints

Vet = Callable[[Engine, Mapping[str, torch.Tensor]], None]
"""Is shown the parameters, and may raise to keep them from being saved."""


class Run:
    """What is noted from the start of a run to its end, to be saved and to be restored."""

    def __init__(
        self, engine: Engine, objects: Objects, attributes: StateAttributes, data: object
    ) -> None:
        self.objects, self.given_data = objects, data
        self.group = group_of(engine)
        self.position = Position(engine, attributes)
        self.journal = Journal(engine, objects.generators())
        self.handlers: dict[int, str] = {}  # The user's, once STARTED has fired.
        self.wrappers = replicas.wrappers_of(objects.parameters()) if engine._team else {}

    def collect(
        self, engine: Engine, status: Status, spent: Container[int], vet: Vet
    ) -> store.Contents:
        """Its tensors are the run's own, not copies."""
        state, parts, parameters = engine.state, [], self.objects.parameters()
        # The handlers of an epoch's or the run's end may read the batch and the gradients.
        may_end_epoch = engine._in_epoch and state.epoch_length in (None, engine._position)
        may_end = status == "running" and (may_end_epoch or is_ending(engine))
        spent = () if may_end and engine._in_epoch else spent
        wrappers = {name: replicas.save_wrapper(each) for name, each in self.wrappers.items()}

        def gather_own() -> None:
            data = self.journal.save(is_replaced=state.dataloader is not self.given_data)
            with fork_rng():
                objects, rest = self.objects.save(engine, spent)
            vet(engine, parameters)
            loop = self.position.save(engine, may_end)
            parts.extend([objects, {"loop": loop, "data": data, **rest}])

        self.group.attempt("a checkpoint's states", gather_own)
        (objects, rank), tensors = sharded.take_out(parts, parameters)
        now = plain_handlers(engine)
        rank |= {
            "files": engine.files._progress(),
            "machine": machine(),
            "handler_changes": {
                "removed": [name for key, name in self.handlers.items() if key not in now],
                "added": [name for key, name in now.items() if key not in self.handlers],
            },
            "own": replicas.own_pieces(objects, self.group),
            "ddp": wrappers,
        }
        files = {checkpoints.OBJECTS: {"objects": objects}} if self.group.rank == 0 else {}
        files[checkpoints.rank_file(self.group.rank)] = rank
        summary = {"status": status, "epoch": int(state.epoch), "iteration": int(state.iteration)}
        return store.Contents({**summary, "ranks": self.group.size}, files, tensors)


def group_of(engine: Engine) -> Group | Solo:
    return engine._team.group if engine._team else Solo()


def is_ending(engine: Engine) -> bool:
    """Whether the loop, now at rest, will take no further step."""
    state = engine.state
    at_limit = state.iteration == state.max_iters if engine._in_epoch else engine._is_done()
    return at_limit or bool(engine.should_terminate)


def machine() -> dict[str, Any]:
    return {"torch": str(torch.__version__), "the number of threads": torch.get_num_threads()}
