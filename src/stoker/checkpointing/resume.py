"""Takes up a saved run: its objects before STARTED, and the rest after that event's handlers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from stoker.checkpointing import replicas, sharded
from stoker.checkpointing.contents import Run, machine
from stoker.checkpointing.files import read_part
from stoker.checkpointing.objects import Saved
from stoker.checkpointing.place import data_change, find_place
from stoker.checkpointing.plain import decode
from stoker.checkpointing.position import Status, room_left
from stoker.checkpointing.roster import is_built_in, plain_handlers
from stoker.engine.engine import Engine
from stoker.events import Events
from stoker.messages import say, warn
from stoker.reporting.reports import receiver
from stoker.rng import fork_rng, has_device, set_global_rng_state
from stoker.storage import checkpoints


class Resume:
    """`in_memory` names the checkpoint that this process made when it finished the run.

    If that is still the newest, the objects are left alone, with whatever the script has done to
    them between two calls of `run`.
    """

    def __init__(self, engine: Engine, run: Run, in_memory: str | None) -> None:
        self._run, group = run, run.group
        folder = engine.files.path(checkpoints.FOLDER)

        def choose() -> tuple[str, checkpoints.Found] | None:
            if group.rank or (found := checkpoints.newest_whole(folder)) is None:
                return None
            state, manifest = engine.state, found.manifest
            limit, reached = state.max_epochs or 0, manifest["epoch"]
            if state.max_iters is not None:
                limit, reached = state.max_iters, manifest["iteration"]
            extends = limit > reached and found.path.name != in_memory
            return found.path.name, checkpoints.before_ending(found) if extends else found

        chosen = group.attempt("the newest checkpoint", choose)[0]
        assert chosen is not None
        self.newest, found = chosen
        self.path, self._damaged = folder / found.path.name, found.damaged
        self.status: Status = found.manifest["status"]
        self.is_past_limit = self.has_new_data = False
        self._is_in_memory = self.path.name == in_memory
        self._ranks: int = found.manifest["ranks"]
        # With another number of ranks, all go by the first one's file.
        self._borrows = self._ranks != group.size and group.rank > 0
        self._saved = read_part(
            self.path / checkpoints.rank_file(0 if self._borrows else group.rank)
        )
        self._pairs: list[Saved] = []

    def load(self, engine: Engine) -> bool:
        """False if the run has no more to do. No file is changed unless all of it fits."""
        loop = self._saved["loop"]
        self._run.position.load_counters(engine, loop)
        room = room_left(engine.state, loop["in_epoch"])
        self.is_past_limit = room < 0
        if self.status == "completed":
            goes_on = room > 0 and (loop["in_epoch"] or not engine._is_done())
        else:
            goes_on = self.status == "running" and room >= 0
        if not self._is_in_memory:
            self._run.group.attempt("a resume", lambda: self._load_objects(engine, goes_on))
        if engine.files.is_writer:
            checkpoints.retire(self._damaged)
            if not (goes_on and self._is_in_memory):
                say(self._news(engine, goes_on))
        return goes_on

    @contextmanager
    def starting(self, engine: Engine) -> Iterator[None]:
        """What the run's first start reported, and had Stoker's extensions do, is in the save."""
        run, saved, loop = self._run, self._saved, self._saved["loop"]
        will_mend = _has_own_start(engine)
        with ExitStack() as afterwards:
            if self._is_in_memory or self._borrows:
                afterwards.enter_context(fork_rng())
            with _muted(engine):
                yield
            run.position.load_counters(engine, loop)
            change = data_change(engine, run.given_data, saved["data"], loop["epoch_length"])
            if self._ranks != run.group.size:
                change = (
                    f"the number of ranks was {self._ranks} and is now {run.group.size}. The "
                    "weights and optimizers are restored, but each rank's samples, random streams "
                    "and buffers, open gradients and the means of the open row will differ"
                )
            # A script's next phase, on data of its own, has no place to find.
            is_next_phase = self._is_in_memory and self.has_new_data and not loop["in_epoch"]
            if change or is_next_phase:  # Data without a length is measured again.
                run.position.load_counters(engine, loop, is_same_data=False)
            if not is_next_phase:
                with _muted(engine):
                    find_place(engine, run.journal, saved["data"], change)
            if engine.state.epoch_length is None and not loop["in_epoch"]:
                engine._feed.close()  # Or the ended pass would be measured.
            if not self._is_in_memory:
                with fork_rng():
                    run.objects.mend(self._pairs, with_weights=will_mend)
                run.position.load_values(engine, loop)
                for name, wrapper in run.wrappers.items():
                    if name in saved["ddp"] and self._ranks == run.group.size:
                        replicas.load_wrapper(wrapper, saved["ddp"][name], self._ranks)
            run.position.load_phase(engine, loop, self.status)
            engine._keeps_data = True

    def repeat_removals(self, engine: Engine) -> None:
        """The script attaches anew what the run had removed, but not what it had added."""
        changes = self._saved["handler_changes"]
        removed = {key for key, name in self._run.handlers.items() if name in changes["removed"]}
        engine._remove(lambda entry: entry.serial in removed)
        present = plain_handlers(engine).values()
        if missing := [name for name in changes["added"] if name not in present]:
            warn(
                f"this resume may not be exact: the run had attached {', '.join(missing)} as it "
                "went, and a checkpoint holds no code. Attach it before the run, with a filter."
            )

    def _load_objects(self, engine: Engine, goes_on: bool) -> None:
        objects, states = self._run.objects, read_part(self.path / checkpoints.OBJECTS)["objects"]
        replicas.put_own_pieces(states, self._saved["own"])
        states, self._saved = sharded.put_back(
            [states, self._saved], self.path, objects.parameters()
        )
        self._pairs = objects.match(engine, states, self._saved)
        objects.load(self._pairs, self.path, will_mend=goes_on and _has_own_start(engine))
        self._run.position.load_values(engine, self._saved["loop"])
        if not goes_on and not self._borrows:  # For whatever the script does next.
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


def _has_own_start(engine: Engine) -> bool:
    return any(not is_built_in(e.owner) for e in engine._channels[Events.STARTED].entries)


@contextmanager
def _muted(engine: Engine) -> Iterator[None]:
    with ExitStack() as undo:
        undo.callback(receiver.reset, receiver.set(None))
        for entry in engine._channels[Events.STARTED].entries:
            if is_built_in(entry.handler):
                undo.callback(setattr, entry, "filter", entry.filter)
                entry.filter = lambda engine, count: False
        yield
