"""Resumes a saved run: loads its objects before STARTED, and the rest after that event."""

import torch

from stoker.checkpointing import rank_state, sharded
from stoker.checkpointing.data_restore import data_change, restore_data_position
from stoker.checkpointing.discovery import plain_handlers
from stoker.checkpointing.files import read_part
from stoker.checkpointing.objects import Match
from stoker.checkpointing.progress import Status, room_left
from stoker.checkpointing.run_state import RunState, machine
from stoker.checkpointing.serialization import decode
from stoker.distributed import ddp
from stoker.engine import Engine
from stoker.events import Events
from stoker.messages import say, warn
from stoker.rng import fork_rng, global_rng_state, has_device, set_global_rng_state
from stoker.storage import checkpoints


class Resume:
    """`in_memory` names the checkpoint that this process made when it finished the run.

    If that is still the newest, the objects are left alone, with whatever the script has done to
    them between two calls of `run`.
    """

    def __init__(self, engine: Engine, run: RunState, in_memory: str | None) -> None:
        self._run, coordinator = run, run.coordinator
        folder = engine.files.path(checkpoints.FOLDER)

        def choose() -> tuple[str, checkpoints.Found] | None:
            if coordinator.rank or (found := checkpoints.newest_whole(folder)) is None:
                return None
            state, manifest = engine.state, found.manifest
            limit, reached = state.max_epochs or 0, manifest["epoch"]
            if state.max_iters is not None:
                limit, reached = state.max_iters, manifest["iteration"]
            extends = limit > reached and found.path.name != in_memory
            return found.path.name, checkpoints.before_ending(found) if extends else found

        chosen = coordinator.run_on_all("the newest checkpoint", choose)[0]
        assert chosen is not None
        self.newest, found = chosen
        self.path, self._damaged = folder / found.path.name, found.damaged
        self.status: Status = found.manifest["status"]
        self.is_past_limit = self.has_new_data = False
        self._is_in_memory = self.path.name == in_memory
        self._ranks: int = found.manifest["ranks"]
        # With another number of ranks, all read rank 0's file.
        self._is_own_file = self._ranks == coordinator.size or coordinator.rank == 0
        name = checkpoints.rank_file(coordinator.rank if self._is_own_file else 0)
        self._saved = read_part(self.path / name)
        self._matches: list[Match] = []

    def load(self, engine: Engine) -> bool:
        """False if the run has no more to do. No file is changed unless all of it fits."""
        loop = self._saved["loop"]
        self._run.progress.load_position(engine, loop)
        room = room_left(engine.state, loop["in_epoch"])
        self.is_past_limit = room < 0
        if self.status == "completed":
            goes_on = room > 0 and (loop["in_epoch"] or not engine.loop.state.is_done())
        else:
            goes_on = self.status == "running" and room >= 0
        self._reloads_large = goes_on and _start_may_modify(engine)
        if not self._is_in_memory:
            self._run.coordinator.run_on_all(
                "a resume", lambda: self._load_objects(engine, goes_on)
            )
        if engine.files.is_writer:
            checkpoints.rename_damaged(self._damaged)
            if not (goes_on and self._is_in_memory):
                say(self._news(engine, goes_on))
        self._rng_state = global_rng_state()
        return goes_on

    def after_started(self, engine: Engine) -> None:
        """Find the position in the data, and load again what STARTED's handlers have changed."""
        run, saved, loop = self._run, self._saved, self._saved["loop"]
        run.progress.load_position(engine, loop)
        change = data_change(engine, run.given_data, saved["data"], loop["epoch_length"])
        if self._ranks != run.coordinator.size:
            change = (
                f"the number of ranks was {self._ranks} and is now {run.coordinator.size}. The "
                "weights and optimizers are restored, but each rank's samples, RNG state and "
                "buffers, open gradients and the means of the open row will differ"
            )
        # A script's next phase, on data of its own, has no position to find.
        is_next_phase = self._is_in_memory and self.has_new_data and not loop["in_epoch"]
        if change or is_next_phase:  # Data without a length is measured again.
            run.progress.load_position(engine, loop, is_same_data=False)
        if not is_next_phase:
            restore_data_position(engine, run.data_position, saved["data"], change)
        if engine.state.epoch_length is None and not loop["in_epoch"]:
            engine.loop.fetcher.close()  # Or the ended pass would be measured.
        if not self._is_in_memory:
            with fork_rng():
                run.objects.reload(self._matches, self._reloads_large)
            run.progress.load_values(engine, loop)
            for name, wrapper in run.ddp.items():
                if name in saved["ddp"] and self._ranks == run.coordinator.size:
                    ddp.load_state_dict(wrapper, saved["ddp"][name], self._ranks)
        if self.status == "running":
            engine.control.load_state_dict(loop)
        if self._is_in_memory or not self._is_own_file:  # The script's RNG state is the right one.
            set_global_rng_state(self._rng_state)

    def repeat_removals(self, engine: Engine) -> None:
        """The script attaches anew what the run had removed, but not what it had added."""
        changes = self._saved["handler_changes"]
        removed = {key for key, name in self._run.handlers.items() if name in changes["removed"]}
        engine.dispatcher.remove(lambda entry: entry.serial in removed)
        present = plain_handlers(engine).values()
        if missing := [name for name in changes["added"] if name not in present]:
            warn(
                f"this resume may not be exact: the run had attached {', '.join(missing)} as it "
                "went, and a checkpoint holds no code. Attach it before the run, with a filter."
            )

    def _load_objects(self, engine: Engine, goes_on: bool) -> None:
        objects, for_all = self._run.objects, read_part(self.path / checkpoints.OBJECTS)
        rank_state.apply_differences(for_all["objects"], self._saved["own"])
        parts = [for_all, self._saved]
        for_all, self._saved = sharded.put_back(parts, self.path, objects.parameters())
        self._matches = objects.match(engine, for_all, self._saved)
        objects.load(self._matches, self.path, self._reloads_large)
        self._run.progress.load_values(engine, self._saved["loop"])
        if not goes_on and self._is_own_file:  # For whatever the script does next.
            set_global_rng_state(decode(self._saved["data"]["now"]["streams"]))

    def _news(self, engine: Engine, goes_on: bool) -> str:
        state, shown = engine.state, f"{engine.out}/{checkpoints.FOLDER}"
        where = f"epoch {state.epoch}, iteration {state.iteration}"
        afresh = f"To start afresh, delete {shown} or choose another folder."
        if goes_on:
            return f"Continuing from {shown}/{self.path.name}: {where}." + self._machine()
        if self.status == "stopped":
            return f"This run has already finished: it stopped early, at {where}. {afresh}"
        limit = "max_epochs" if state.max_iters is None else "max_iters"
        if self.status == "completed":
            news = f"This run has already finished, at {where}."
        else:
            news = f"This run is at {where}, already past {limit}={getattr(state, limit)}."
        return f"{news} A higher {limit} extends it. {afresh}"

    def _machine(self) -> str:
        then, now = self._saved["machine"], machine()
        changes = [f"{key} was {then[key]}, is {now[key]}" for key in now if then[key] != now[key]]
        devices = [name for name in self._saved["data"]["now"]["streams"] if ":" in name]
        if devices and not has_device(torch.device(devices[0])):
            warn(
                f"this resume may not be exact: the run drew from {devices[0]}, which is not here."
            )
        return f" Rounding may differ: {'; '.join(changes)}." if changes else ""


def _start_may_modify(engine: Engine) -> bool:
    return any(
        entry.owner is None
        or (
            entry.owner.runs_on_resume
            if entry.handler is entry.owner
            else entry.owner.modifies_objects
        )
        for entry in engine.dispatcher.entries(Events.STARTED)
    )
