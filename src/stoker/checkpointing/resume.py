"""Resumes a saved run: loads its objects before STARTED, and the rest after that event."""

from contextlib import suppress
from typing import Any

from stoker.checkpointing import legacy, notices, objects, rank_state, run_files
from stoker.checkpointing.adapters import Loading
from stoker.checkpointing.data_restore import data_change, has_other_samples, restore_data_position
from stoker.checkpointing.data_state import snapshots_in
from stoker.checkpointing.discovery import plain_handlers, start_may_modify
from stoker.checkpointing.inventory.findings import Finding
from stoker.checkpointing.inventory.run_inventory import Walks
from stoker.checkpointing.overrides import Overrides
from stoker.checkpointing.progress import Status, room_left
from stoker.checkpointing.reading import read_part, with_shards
from stoker.checkpointing.run_state import RunState
from stoker.checkpointing.serialization import copied, decode
from stoker.checkpointing.settings import AllowChanges, config_changes
from stoker.checkpointing.source import Source
from stoker.distributed import ddp
from stoker.engine import Engine
from stoker.messages import say, warn
from stoker.rng import fork_rng, global_rng_state, set_global_rng_state
from stoker.storage.choosing import Found
from stoker.storage.manifest import OBJECTS, rank_part


class Resume:
    """`in_memory` names the checkpoint that this process made when it finished the run.

    If that is still the newest, the objects are left alone, with whatever the script has done to
    them between two calls of `run`.
    """

    def __init__(
        self, run: RunState, source: Source, allowed: AllowChanges, in_memory: str | None
    ) -> None:
        self._run, self._source, self._inventory = run, source, run.script.inventory
        self._is_branch = source.parent is not None
        self._allowed = allowed or self._is_branch
        self._is_in_memory = source.newest.name == in_memory and not self._is_branch
        self.is_past_limit = self.has_new_data = False
        self.lost: list[Finding] = []
        """What the run had changed and this resume has not restored."""
        self._overrides = Overrides(run.script, bool(self._allowed))
        self._saved: dict[str, Any] = {}  # This rank's file.
        self._is_own_file = True
        self.status: Status = "running"

    def load(self, engine: Engine, walks: Walks) -> bool:
        """False if the run has no more to do. No file is changed unless all of it fits."""
        source, coordinator = self._source, self._run.coordinator
        self._overrides.changes += self._adopt_record(engine)
        state, manifest = engine.state, source.newest.manifest
        limit, reached = state.max_epochs or 0, manifest["epoch"]
        if state.max_iters is not None:
            limit, reached = state.max_iters, manifest["iteration"]
        extends = limit > reached and manifest["status"] != "stopped" and not self._is_in_memory
        self._open(source.before_ending if extends or self._is_branch else source.newest)
        self.is_past_limit = self._room(engine) < 0
        # A script of several stages passes through the earlier ones again.
        self._is_earlier = (
            self.is_past_limit and self._saved.get("stage", 0) > self._run.script.stage
        )
        if self._is_branch and self.is_past_limit and not self._is_earlier:
            raise ValueError(notices.past_limit(engine, self.found.shown))
        self._was_stopped = manifest["status"] == "stopped" or (
            manifest["status"] == "running" and bool(self._saved["loop"]["terminate"])
        )
        self._matches = objects.Matches([], [], [], {}, [])
        if not self._is_in_memory:
            coordinator.run_on_all("a resume", lambda: self._load_all(engine, walks))
        if self._may_go_on_after_stop(engine):
            self._was_stopped, self.status = False, "completed"
            self._overrides.changes.append(
                "the run had stopped early, which its settings no longer ask for"
            )
            if source.before_ending.name != self.found.name and not self._is_in_memory:
                self._open(source.before_ending)
                coordinator.run_on_all("a resume", lambda: self._load_all(engine, None))
        goes_on = self._goes_on(engine)
        if not goes_on and not self._is_in_memory and not self._is_earlier:
            self._end_as_saved(engine)
        self._tell(engine, goes_on)
        if engine.files.is_writer and not self._is_in_memory and (goes_on or not self._is_branch):
            self._restore_files(engine, goes_on)
        engine.run_record.changes = self._overrides.changes
        self._rng_state = global_rng_state()
        return goes_on

    def after_started(self, engine: Engine) -> None:
        """Find the position in the data, and load again what STARTED's handlers have changed."""
        run, saved, loop = self._run, self._saved, self._saved["loop"]
        run.progress.load_position(engine, loop)
        data_state = run.data_position.data_state(engine.state.dataloader)
        if self._is_in_memory:  # The data is as the run left it, with the script's edits since.
            self._overrides.on_data = [data_state.snapshot()["values"]]
        if self._is_in_memory or engine.state.dataloader is not run.given_data:
            data_state.prepare(snapshots_in(saved["data"]))
        change = data_change(engine, run.given_data, saved["data"], loop["epoch_length"])
        if self._is_in_memory and not loop["in_epoch"] and not self.has_new_data:
            change = None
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
        self._has_same_data = not change and not is_next_phase
        if not is_next_phase:
            is_told = bool(change or self._overrides.other_data)
            if is_told and not (self._allowed and self._ranks == run.coordinator.size):
                notices.warn_of_other_data(change, self._overrides.other_data)
            elif change and engine.files.is_writer:
                self._overrides.changes.append(change)
                notices.say_changes([change], goes_on=True)
            restore_data_position(engine, run.data_position, saved["data"], change, is_told)
            self._overrides.apply_to_data(engine)
        if engine.state.epoch_length is None and not loop["in_epoch"]:
            engine.loop.fetcher.close()  # Or the ended pass would be measured.
        if not self._is_in_memory:
            with fork_rng():
                self._load_objects(engine, is_again=True)
            for name, wrapper in run.ddp.items():
                if name in saved["ddp"] and self._ranks == run.coordinator.size:
                    ddp.load_state_dict(wrapper, saved["ddp"][name], self._ranks)
        if self.status == "running" or self._was_stopped:
            stop = (loop["terminate"] or True) if self._was_stopped else False
            engine.control.load_state_dict({**loop, "terminate": stop})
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

    def check(self, walks: Walks) -> None:
        """Compare all that the run had changed with what there is now."""
        saved = self._saved.get("inventory")
        if saved and not self._is_in_memory and self._ranks == self._run.coordinator.size:
            with_data = self._has_same_data and not self._overrides.other_data
            lost = self._inventory.lost(walks, saved, with_data)
            self.lost = [finding for finding in lost if finding.path not in self._overrides.paths]
            notices.warn_of_lost(self.lost)

    def _adopt_record(self, engine: Engine) -> list[str]:
        """Returns the allowed changes to the config."""
        record, saved = engine.run_record, self._source.record
        changes = [] if saved is None else config_changes(engine, saved, self._allowed)
        if self._is_branch:
            record.start, record.parent = "branched", self._source.parent
            record.load_schedules(saved or {})
        elif saved is not None:
            record.load_state_dict(saved)
        return changes

    def _open(self, found: Found) -> None:
        coordinator = self._run.coordinator
        self.found, self.status = found, found.manifest["status"]
        self._ranks: int = found.manifest["ranks"]
        # With another number of ranks, all read rank 0's file.
        self._is_own_file = self._ranks == coordinator.size or coordinator.rank == 0
        part = rank_part(coordinator.rank if self._is_own_file else 0)
        self._saved = read_part(found, part, is_mapped=True)
        self._saved["data"] = copied(self._saved["data"])  # It outlives the file.

    def _room(self, engine: Engine) -> int:
        self._run.progress.load_position(engine, self._saved["loop"])
        return room_left(engine.state, self._saved["loop"]["in_epoch"])

    def _goes_on(self, engine: Engine) -> bool:
        room = self._room(engine)
        if self.status == "running" or self._is_branch:  # A branch writes its own log and end.
            return room >= 0
        is_open = self._saved["loop"]["in_epoch"] or not engine.loop.state.is_done()
        return self.status == "completed" and room > 0 and is_open

    def _may_go_on_after_stop(self, engine: Engine) -> bool:
        if not (self._was_stopped and self._allowed and self._room(engine) > 0):
            return False
        saved = self._saved
        had_reason = (
            saved["stopped_by"] if "stopped_by" in saved else legacy.was_stopped_early(saved)
        )
        return bool(had_reason) and not any(e.wants_to_stop for e in engine.extensions)

    def _load_all(self, engine: Engine, walks: Walks | None) -> None:
        run, for_all = self._run, read_part(self.found, OBJECTS, is_mapped=True)
        rank_state.apply_differences(for_all["objects"], self._saved["own"])
        rank_state.apply_differences(for_all.get("unnamed", {}), self._saved.get("own_unnamed", {}))
        parts = [for_all, self._saved]
        self._for_all, self._saved = with_shards(
            parts, self.found, run.objects.parameters(), run.coordinator.rank
        )
        self._matches = run.objects.match(engine, self._for_all, self._saved)
        if walks is not None:
            self._find_overrides(engine, walks)
        snapshots = snapshots_in(self._saved["data"])
        for snapshot in snapshots if self._overrides.has_other_size else ():
            snapshot["values"] = {}  # They were made for other data.
        self._load_objects(engine, is_again=False)

    def _find_overrides(self, engine: Engine, walks: Walks) -> None:
        saved, overrides = self._saved, self._overrides
        if not self._is_earlier:
            overrides.find_changes(engine, self._matches)
            if "inventory" in saved and self._is_own_file:
                overrides.find_other_values(saved["inventory"], walks)
        overrides.add_edits()
        if not saved["data"]["is_replaced"] and not self._is_earlier:
            data_state = self._run.data_position.data_state(engine.state.dataloader)
            data_state.prepare(snapshots_in(saved["data"]))

    def _load_objects(self, engine: Engine, is_again: bool) -> None:
        """`is_again`: undo what STARTED's handlers, or skipping through the data, have done."""
        run, saved, inventory = self._run, self._saved, self._inventory
        stage = run.script.stage if self._is_earlier else None
        loading = Loading(run.objects.parameters, self._overrides.may_regroup, stage)
        walks = run.script.walk(engine)
        if is_again:
            self._matches = run.objects.match(engine, self._for_all, saved)
        # STARTED's handlers may change the layers as the run had, so the objects may fit then.
        may_wait = any(match.extras.get("other_layers") for match in self._matches.found)
        may_wait = may_wait and not is_again and self._goes_on(engine) and start_may_modify(engine)
        with_large = not is_again or start_may_modify(engine)
        for match in self._matches.found:
            if with_large if match.adapter.is_large else not is_again or objects.has_changed(match):
                with suppress(*([ValueError] if may_wait or self._is_earlier else [])):
                    objects.load(match, loading, self.found.shown)
        run.progress.load_values(engine, saved["loop"])
        if "inventory" in saved:
            walks = run.script.walk(engine)
            inventory.run.restore(walks.run, saved["inventory"]["records"], deletes=not is_again)
        else:
            inventory.undo_on_state(walks)
            legacy.load_attributes(engine, saved["loop"], self._matches.found)
        if not is_again and not saved["data"]["is_replaced"] and not self._is_earlier:
            data_state = run.data_position.data_state(engine.state.dataloader)
            data_state.restore_values(saved["data"]["now"])
        self._overrides.apply(engine)

    def _end_as_saved(self, engine: Engine) -> None:
        """For whatever the script does after a run that had finished."""
        saved = self._saved["data"]
        is_checked = "inventory" in self._saved and self._ranks == self._run.coordinator.size
        is_checked = is_checked and not self._overrides.other_data and not self.is_past_limit
        if is_checked and has_other_samples(engine, self._run.data_position, saved):
            self._overrides.differences.append(
                "the data gives other samples than it did in the run"
            )
        self._overrides.apply_to_data(engine)
        if self._is_own_file:
            self._run.data_position.data_state(engine.state.dataloader).set_rng_state(saved["now"])

    def _tell(self, engine: Engine, goes_on: bool) -> None:
        on_data = (
            [] if goes_on or self._allowed else self._overrides.other_data
        )  # Or else after STARTED.
        notices.warn_of_differences(self._overrides.differences + on_data, engine, goes_on)
        if goes_on and not self._is_in_memory:
            notices.warn_of_hardware(self._saved, self._run.objects.holders(engine))
        if engine.files.is_writer and not (goes_on and self._is_in_memory):
            say(notices.news(engine, self.found.name, self.status, goes_on, self._saved["machine"]))
        if engine.files.is_writer and self._overrides.changes:
            notices.say_changes(self._overrides.changes, goes_on)

    def _restore_files(self, engine: Engine, goes_on: bool) -> None:
        if goes_on and engine.files.mirror is not None:
            engine.files.mirror.claim()  # It brings the last files that an earlier run has sent.
        if self._is_branch:
            engine.files.start(is_fresh=True)
        else:
            for name in self._source.newest.damaged:
                self.found.store.pass_over(name)
            engine.files.restore(decode(self._saved["files"]), self._run.objects.kept_files)
        entries, names = self.found.manifest.get("run_files"), self._matches.file_names(engine)
        if entries is None and self._is_branch:
            entries = legacy.files_of_parent(engine, self._source, names)
        run_files.restore(engine, self.found, entries or {}, names, keeps=not goes_on)
