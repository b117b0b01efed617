"""Resumes a saved run: loads its objects before STARTED, and the rest after that event."""

from contextlib import suppress
from typing import Any

from stoker.checkpointing import legacy, notices, objects, ranks, run_files
from stoker.checkpointing.adapters import Loading
from stoker.checkpointing.data_restore import data_change, has_other_samples, restore_data_position
from stoker.checkpointing.data_state import snapshots_in
from stoker.checkpointing.discovery import plain_handlers, start_may_modify
from stoker.checkpointing.inventory.findings import Finding
from stoker.checkpointing.inventory.run_inventory import Walks
from stoker.checkpointing.overrides import Overrides
from stoker.checkpointing.progress import Status, limit_of, room_left
from stoker.checkpointing.reading import read_part, with_shards
from stoker.checkpointing.run_state import RunState
from stoker.checkpointing.serialization import copied, decode
from stoker.checkpointing.settings import AllowChanges, config_changes
from stoker.checkpointing.source import Source
from stoker.distributed import ddp
from stoker.engine import Engine
from stoker.messages import say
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
        self._coordinator, self._is_branch = run.coordinator, source.parent is not None
        self._allowed = allowed or self._is_branch
        self._is_in_memory = source.newest.name == in_memory and not self._is_branch
        self._overrides = Overrides(run.script, bool(self._allowed))
        self.is_past_limit = self.has_new_data = False
        self._compares_data_later = False  # After STARTED, whose handlers may call `set_data`.
        self._status: Status = "running"

    def load(self, engine: Engine, walks: Walks) -> bool:
        """False if the run has no more to do. No file is changed unless all of it fits."""
        source, overrides, manifest = self._source, self._overrides, self._source.newest.manifest
        overrides.changes += self._adopt_record(engine)
        limit, counter = limit_of(engine.state)
        is_higher = (getattr(engine.state, limit) or 0) > manifest[counter]
        extends = is_higher and manifest["status"] != "stopped" and not self._is_in_memory
        self._open(source.before_ending if extends or self._is_branch else source.newest)
        self.is_past_limit = self._room(engine) < 0
        # A script of several stages passes through the earlier ones again.
        is_later_stage = self._saved.get("stage", 0) > self._run.script.stage
        self._is_earlier = self.is_past_limit and is_later_stage
        if self._is_branch and self.is_past_limit and not self._is_earlier:
            raise ValueError(notices.past_limit(engine, self.found.shown))
        self._was_stopped = manifest["status"] == "stopped" or (
            manifest["status"] == "running" and bool(self._saved["loop"]["terminate"])
        )
        if not self._is_in_memory:
            self._coordinator.run_on_all("a resume", lambda: self._load_all(engine, walks))
        if self._may_go_on_after_stop(engine):
            self._was_stopped, self._status = False, "completed"
            overrides.changes.append("the run had stopped early, and its settings now let it go on")
            if source.before_ending.name != self.found.name and not self._is_in_memory:
                self._open(source.before_ending)
                self._coordinator.run_on_all("a resume", lambda: self._load_all(engine, None))
        goes_on = self._goes_on(engine)
        if not goes_on and not self._is_in_memory and not self._is_earlier:
            self._end_as_saved(engine)
        self._tell(engine, goes_on)
        if engine.files.is_writer and not self._is_in_memory and (goes_on or not self._is_branch):
            self._restore_files(engine, goes_on)
        engine.run_record.changes = overrides.changes
        self._rng_state = global_rng_state()
        return goes_on

    def after_started(self, engine: Engine) -> None:
        """Find the position in the data, and load again what STARTED's handlers have changed."""
        run, saved, loop = self._run, self._saved, self._saved["loop"]
        run.progress.load_position(engine, loop)
        self._find_data_position(engine)
        if engine.state.epoch_length is None and not loop["in_epoch"]:
            engine.loop.fetcher.close()  # Or the ended pass would be measured.
        if not self._is_in_memory:
            with fork_rng():
                self._load_objects(engine, is_again=True)
            for name, wrapper in run.ddp.items():
                if name in saved["ddp"] and self._has_same_ranks:
                    ddp.load_state_dict(wrapper, saved["ddp"][name], self._coordinator.size)
        if self._status == "running" or self._was_stopped:
            stop = (loop["terminate"] or True) if self._was_stopped else False
            engine.control.load_state_dict({**loop, "terminate": stop})
        if self._is_in_memory or not self._is_own_file:  # The script's RNG state is the right one.
            set_global_rng_state(self._rng_state)
        self._repeat_removals(engine)

    def check(self, walks: Walks) -> list[Finding]:
        """Warns of what the run had changed and this resume has not restored, and returns it."""
        saved = self._saved.get("inventory")
        if not saved or self._is_in_memory or not self._has_same_ranks:
            return []
        with_data = self._has_same_data and not self._overrides.other_data
        lost = self._inventory.lost(walks, saved, with_data)
        lost = [finding for finding in lost if finding.path not in self._overrides.paths]
        notices.warn_of_lost(lost)
        return lost

    def _find_data_position(self, engine: Engine) -> None:
        run, overrides = self._run, self._overrides
        saved, loop, told = self._saved["data"], self._saved["loop"], len(overrides.changes)
        if self._is_in_memory:  # The data is as the run left it, with the script's edits since.
            overrides.on_data = [run.data_position.data_state.snapshot()["values"]]
        elif self._compares_data_later:
            overrides.find_other_data(self._saved["inventory"], self._inventory.walk_data(engine))
            self._drop_values_of_other_data()
        if self._is_in_memory or engine.state.dataloader is not run.given_data:
            run.data_position.data_state.prepare(snapshots_in(saved))
        change = data_change(engine, run.given_data, saved, loop["epoch_length"])
        is_between_calls = self._is_in_memory and not loop["in_epoch"]
        if is_between_calls and not self.has_new_data:
            change = None
        # A script's next phase, on data of its own, has no position to find.
        is_next_phase = is_between_calls and self.has_new_data
        is_other = bool(change) or not self._has_same_ranks
        self._has_same_data = not is_other and not is_next_phase
        if not self._has_same_data:  # Data without a length is measured again.
            run.progress.load_position(engine, loop, is_same_data=False)
        if is_next_phase:
            return
        is_told = is_other or bool(overrides.other_data)
        if not self._has_same_ranks:
            then, now = self.found.manifest["ranks"], self._coordinator.size
            notices.warn_of_other_ranks(then, now, overrides.other_data)
        elif is_told and not self._allowed:
            notices.warn_of_other_data(change, overrides.other_data)
        elif change:
            overrides.changes.append(change)
        if overrides.changes[told:] and engine.files.is_writer:
            notices.say_changes(overrides.changes[told:], goes_on=True)
        restore_data_position(engine, run.data_position, saved, is_other, is_told)
        overrides.apply_to_data(engine)

    def _repeat_removals(self, engine: Engine) -> None:
        """The script attaches anew what the run had removed, but not what it had added."""
        changes = self._saved["handler_changes"]
        removed = {key for key, name in self._run.handlers.items() if name in changes["removed"]}
        engine.dispatcher.remove(lambda entry: entry.serial in removed)
        present = plain_handlers(engine).values()
        if missing := [name for name in changes["added"] if name not in present]:
            notices.warn_inexact(
                f"the run had attached {', '.join(missing)} as it went, and a checkpoint holds no "
                "code. Attach it before the run, with a filter."
            )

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
        self.found, self._status = found, found.manifest["status"]
        self._has_same_ranks: bool = found.manifest["ranks"] == self._coordinator.size
        rank = self._coordinator.rank if self._has_same_ranks else 0  # Or all read rank 0's file.
        self._is_own_file = rank == self._coordinator.rank
        self._saved: dict[str, Any] = read_part(found, rank_part(rank), is_mapped=True)
        self._saved["data"] = copied(self._saved["data"])  # It outlives the file.

    def _room(self, engine: Engine) -> int:
        self._run.progress.load_position(engine, self._saved["loop"])
        return room_left(engine.state, self._saved["loop"]["in_epoch"])

    def _goes_on(self, engine: Engine) -> bool:
        room = self._room(engine)
        if self._status == "running" or self._is_branch:  # A branch writes its own log and end.
            return room >= 0
        is_open = self._saved["loop"]["in_epoch"] or not engine.loop.state.is_done()
        return self._status == "completed" and room > 0 and is_open

    def _may_go_on_after_stop(self, engine: Engine) -> bool:
        if not (self._was_stopped and self._allowed and self._room(engine) > 0):
            return False
        had_reason = self._saved.get("stopped_by")
        if had_reason is None:
            had_reason = legacy.was_stopped_early(self._saved)
        return bool(had_reason) and not any(e.wants_to_stop for e in engine.extensions)

    def _load_all(self, engine: Engine, walks: Walks | None) -> None:
        run, for_all = self._run, read_part(self.found, OBJECTS, is_mapped=True)
        ranks.apply_differences(for_all["objects"], self._saved["own"])
        ranks.apply_differences(for_all.get("unnamed", {}), self._saved.get("own_unnamed", {}))
        parts, rank = [for_all, self._saved], self._coordinator.rank
        self._for_all, self._saved = with_shards(parts, self.found, run.objects.parameters(), rank)
        self._matches = run.objects.match(engine, self._for_all, self._saved)
        if walks is not None:
            self._find_overrides(engine, walks)
        self._drop_values_of_other_data()
        self._load_objects(engine, is_again=False)

    def _find_overrides(self, engine: Engine, walks: Walks) -> None:
        saved, overrides = self._saved, self._overrides
        is_replaced, data = saved["data"]["is_replaced"], engine.state.dataloader
        if not self._is_earlier:
            overrides.find_changes(engine, self._matches)
            if "inventory" in saved and self._is_own_file:
                overrides.find_other_values(saved["inventory"], walks.run)
                self._compares_data_later = is_replaced and data is self._run.given_data
                if not self._compares_data_later:
                    overrides.find_other_data(saved["inventory"], walks.data)
        overrides.add_edits()
        if not is_replaced and not self._is_earlier:
            self._run.data_position.data_state.prepare(snapshots_in(saved["data"]))

    def _drop_values_of_other_data(self) -> None:
        for snapshot in snapshots_in(self._saved["data"]) if self._overrides.has_other_size else ():
            snapshot["values"] = {}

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
            run.data_position.data_state.restore_values(saved["data"]["now"])
        self._overrides.apply(engine)

    def _end_as_saved(self, engine: Engine) -> None:
        """For whatever the script does after a run that had finished."""
        saved, overrides = self._saved["data"], self._overrides
        is_checked = "inventory" in self._saved and self._has_same_ranks
        is_checked = is_checked and not overrides.other_data and not self.is_past_limit
        if is_checked and has_other_samples(engine, self._run.data_position, saved):
            overrides.differences.append("the data gives other samples than it did in the run")
        overrides.apply_to_data(engine)
        if self._is_own_file:
            self._run.data_position.data_state.set_rng_state(saved["now"])

    def _tell(self, engine: Engine, goes_on: bool) -> None:
        # A run that goes on tells of its data after STARTED.
        on_data = [] if goes_on or self._allowed else self._overrides.other_data
        notices.warn_of_differences(self._overrides.differences + on_data, engine, goes_on)
        if goes_on and not self._is_in_memory:
            notices.warn_of_hardware(self._saved, self._run.objects.holders(engine))
        if engine.files.is_writer and not (goes_on and self._is_in_memory):
            machine = self._saved["machine"]
            say(notices.news(engine, self.found.name, self._status, goes_on, machine))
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
            engine.files.restore(decode(self._saved["files"]), self._matches.kept_files)
        entries, names = self.found.manifest.get("run_files"), self._matches.file_names(engine)
        if entries is None and self._is_branch:
            entries = legacy.files_of_parent(engine, self._source.newest, names)
        run_files.restore(engine, self.found, entries or {}, names, keeps=not goes_on)
