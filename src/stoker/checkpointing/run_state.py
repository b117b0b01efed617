"""Gathers all that one checkpoint holds."""

from collections.abc import Container
from typing import Any

import torch

from stoker.checkpointing import rank_state, sharded
from stoker.checkpointing.attributes import StateAttributes
from stoker.checkpointing.data_position import DataPosition
from stoker.checkpointing.discovery import plain_handlers
from stoker.checkpointing.files import Contents
from stoker.checkpointing.objects import SavedObjects
from stoker.checkpointing.progress import Progress, Status
from stoker.distributed import ddp
from stoker.engine import Engine
from stoker.rng import Generator, fork_rng
from stoker.storage.checkpoints import OBJECTS, rank_file


class RunState:
    """The parts of a run that are saved and restored. It lives from the run's start to its end."""

    def __init__(
        self, engine: Engine, objects: SavedObjects, attributes: StateAttributes, data: object
    ) -> None:
        self.objects, self.given_data = objects, data
        self.coordinator = engine.ranks.coordinator
        self.progress = Progress(engine, attributes)
        self.data_position = DataPosition(engine, objects.of_type(Generator))
        self.handlers: dict[int, str] = {}  # The user's, once STARTED has fired.
        self.ddp = ddp.wrappers_around(objects.parameters()) if self.coordinator.size > 1 else {}

    def collect(self, engine: Engine, status: Status, spent: Container[int]) -> Contents:
        """Its tensors are the run's own, not copies."""
        state, here, parts = engine.state, engine.loop.state, []
        # The handlers of an epoch's or the run's end may read the batch and the gradients.
        may_end_epoch = here.in_epoch and (state.epoch_length is None or here.is_last_iteration())
        may_end = status == "running" and (may_end_epoch or engine.loop.is_ending())
        parameters, spent = self.objects.parameters(), () if may_end and here.in_epoch else spent
        buckets = {name: ddp.state_dict(wrapper) for name, wrapper in self.ddp.items()}

        def collect_own() -> None:
            data = self.data_position.save(is_replaced=state.dataloader is not self.given_data)
            with fork_rng():
                for_all, own = self.objects.save(engine, parameters, spent)
                for extension in engine.extensions:
                    extension.before_save(engine, parameters)
            parts.extend(
                [for_all, {"loop": self.progress.save(engine, may_end), "data": data, **own}]
            )

        self.coordinator.run_on_all("a checkpoint's states", collect_own)
        (for_all, own), tensors = sharded.take_out(parts, parameters)
        now = plain_handlers(engine)
        own |= {
            "files": engine.files.state_dict(),
            "machine": machine(),
            "handler_changes": {
                "removed": [name for key, name in self.handlers.items() if key not in now],
                "added": [name for key, name in now.items() if key not in self.handlers],
            },
            "own": rank_state.differences(for_all["objects"], self.coordinator),
            "ddp": buckets,
        }
        rank, size = self.coordinator.rank, self.coordinator.size
        files = ({OBJECTS: for_all} if rank == 0 else {}) | {rank_file(rank): own}
        summary = {"status": status, "epoch": int(state.epoch), "iteration": int(state.iteration)}
        return Contents({**summary, "ranks": size}, files, tensors)


def machine() -> dict[str, Any]:
    return {"torch": str(torch.__version__), "the number of threads": torch.get_num_threads()}
