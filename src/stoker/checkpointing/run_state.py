"""Gathers all that one checkpoint holds."""

from collections.abc import Callable, Container
from typing import NamedTuple

from stoker.checkpointing import ranks, run_files, sharded
from stoker.checkpointing.changes import Weights
from stoker.checkpointing.data_position import DataPosition
from stoker.checkpointing.discovery import plain_handlers
from stoker.checkpointing.inventory.records import Records
from stoker.checkpointing.inventory.run_inventory import RunInventory, Walks
from stoker.checkpointing.notices import machine
from stoker.checkpointing.objects import SavedObjects, TensorAddresses, is_saved_within
from stoker.checkpointing.optimizer_watcher import OptimizerWatcher
from stoker.checkpointing.progress import Progress, Status
from stoker.checkpointing.writer import Contents
from stoker.distributed import ddp
from stoker.distributed.fsdp import reshard
from stoker.engine import Engine
from stoker.rng import fork_rng
from stoker.storage.manifest import OBJECTS, SHARDS, rank_part


class Edits(NamedTuple):
    """What the user has changed between two calls of `run`."""

    actions: list[Callable[[], object]]  # They set the weights and the optimizers' options.
    has_new_groups: bool
    on_run: Records
    on_data: Records
    paths: set[str]


class Script:
    """What is known of the script's objects. It lasts through all its calls of `run`."""

    def __init__(self, objects: SavedObjects, inventory: RunInventory) -> None:
        self.objects, self.inventory = objects, inventory
        self.stage = 0  # The calls of `run` that have come to their end.
        self.unsaved_edits: list[Edits] = []
        """They are made again after a load, until a checkpoint has them."""
        self._left: Weights | None = None  # As the last call left them.

    def walk(self, engine: Engine) -> Walks:
        reshard(self.objects.modules())
        with fork_rng():  # Another library's `state_dict` may do anything.
            walks = self.inventory.walk(engine, self.objects.declared(engine))
        self.objects.set_unnamed(self.inventory.holders(walks))
        return walks

    def begin(self, engine: Engine) -> Walks:
        """At a call of `run`, before anything is loaded."""
        walks = self.walk(engine)
        self.inventory.check_named(walks)
        left, self._left = self._left, None
        if left is not None:
            on_run, on_data = self.inventory.edits(walks)
            paths = self.inventory.edited_paths(walks)
            edits = Edits(list(left.edits()), left.has_new_groups(), on_run, on_data, paths)
            self.unsaved_edits.append(edits)
        self.inventory.note_end(None)
        self.objects.note_starts(engine)
        # Once `vars` has been called, Python 3.11 reads attributes slowly until it is a new dict.
        for each in (engine, engine.state):
            each.__dict__ = dict(vars(each).items())
        return walks

    def note_started(self, engine: Engine) -> Walks:
        """After STARTED's handlers and any resume."""
        walks = self.walk(engine)
        self.inventory.note_start(walks)
        self.objects.note_shapes(engine)
        return walks

    def note_end(self, engine: Engine) -> None:
        """A call of `run` is over, and what changes from now until the next is the user's edit."""
        self.inventory.note_end(self.walk(engine))
        self._left = Weights(self.objects.holders(engine), self.objects.parameters().values())

    def end_stage(self) -> None:
        self.stage += 1
        self.objects.note_stage_end()


class RunState:
    """The parts of a run that are saved and restored. It lives from the run's start to its end."""

    def __init__(
        self, engine: Engine, script: Script, data: object, until_save: Callable[[Engine], float]
    ) -> None:
        """`until_save` gives the number of batches before the last one ahead of a save."""
        self.script, self.objects, self.given_data = script, script.objects, data
        self.coordinator = engine.ranks.coordinator
        self.progress = Progress(engine)
        self.data_position = DataPosition(engine, script.inventory, until_save)
        self.handlers: dict[int, str] = {}  # The user's, once STARTED has fired.
        self.has_begun = False  # STARTED has fired, and any resume is whole.
        is_shared = self.coordinator.size > 1
        self.ddp = ddp.wrappers_around(self.objects.parameters()) if is_shared else {}

    def collect(
        self, engine: Engine, status: Status, is_permanent: bool, watcher: OptimizerWatcher
    ) -> Contents:
        """Its tensors are the run's own, not copies."""
        state, here, parts = engine.state, engine.loop.state, []
        # The handlers of an epoch's or the run's end may read the batch and the gradients.
        may_end_epoch = here.in_epoch and (state.epoch_length is None or here.is_last_iteration())
        may_end = status == "running" and (may_end_epoch or engine.loop.is_ending())
        spent: Container[int] = () if may_end and here.in_epoch else watcher.spent()
        walks, inventory = self.script.walk(engine), self.script.inventory
        parameters = self.objects.parameters()
        buckets = {name: ddp.state_dict(wrapper) for name, wrapper in self.ddp.items()}

        def collect_own() -> None:
            data = self.data_position.save(state.dataloader is not self.given_data, walks.data)
            with fork_rng():
                for_all, own = self.objects.save(engine, parameters, spent)
                for extension in engine.extensions:
                    extension.before_save(engine, parameters)
            own["inventory"] = inventory.save(walks, TensorAddresses([for_all, own["handlers"]]))
            own |= {"loop": self.progress.save(engine, may_end), "data": data}
            parts.extend([for_all, own])
            # What the run has made is saved too, but a resume has nothing to load it into.
            unnamed = [each for key, each in for_all["unnamed"].items() if key[0] != "+"]
            states = [for_all["objects"], for_all["shared"], unnamed, own["handlers"]]
            states.append(data["now"]["states"])
            with fork_rng():
                inventory.warn_of_unsaved_states(
                    walks, lambda it: watcher.has_warned_of(it) or is_saved_within(it, states)
                )

        self.coordinator.run_on_all("a checkpoint's states", collect_own)
        (for_all, own), shards = sharded.take_out(parts, parameters)
        now = plain_handlers(engine)
        own |= {
            "files": engine.files.state_dict(),
            "machine": machine(),
            "handler_changes": {
                "removed": [name for key, name in self.handlers.items() if key not in now],
                "added": [name for key, name in now.items() if key not in self.handlers],
            },
            "own": ranks.differences(for_all["objects"], self.coordinator),
            "own_unnamed": ranks.differences(for_all["unnamed"], self.coordinator),
            "ddp": buckets,
            "stage": self.script.stage,
            "stopped_by": [e.name for e in engine.extensions if e.wants_to_stop],
        }
        rank, size = self.coordinator.rank, self.coordinator.size
        files = ({OBJECTS: for_all} if rank == 0 else {}) | {rank_part(rank): own}
        if shards:
            files[f"{SHARDS}-{rank}"] = {SHARDS: shards}
        counters = {"epoch": int(state.epoch), "iteration": int(state.iteration), "ranks": size}
        record = engine.run_record.state_dict()
        summary = {"status": status, **counters, "run": record, "permanent": is_permanent}
        return Contents(summary, files, run_files.owned_by_extensions(engine))
