"""What a resume takes from the script or its user, in place of what the checkpoint has."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from stoker.checkpointing import notices
from stoker.checkpointing.changes import Changes, set_trainable
from stoker.checkpointing.inventory.baseline import Baseline
from stoker.checkpointing.inventory.findings import Finding, summary
from stoker.checkpointing.inventory.records import Records
from stoker.checkpointing.inventory.walker import Walker
from stoker.checkpointing.objects import Matches
from stoker.checkpointing.run_state import Script
from stoker.engine import Engine


class Overrides:
    """They are found before anything is loaded, and applied after each load."""

    def __init__(self, script: Script, allows_changes: bool) -> None:
        self._script, self._allows_changes = script, allows_changes
        self.changes: list[str] = []  # What the script has changed, and may.
        self.differences: list[str] = []  # What it has changed without `allow_changes`.
        self.other_data: list[str] = []  # How its data differs, allowed or not.
        self.has_other_size = False  # A part of the data has, so saved values may not fit it.
        self.may_regroup = allows_changes
        self.paths: set[str] = set()  # Of the values that are not to be the checkpoint's.
        self.on_data: list[Records] = []
        self._on_run: list[Records] = []
        self._actions: list[Callable[[], object]] = []

    def find_changes(self, engine: Engine, matches: Matches) -> None:
        """Those that the script has made to what has a `state_dict`."""
        changes = Changes(self._script.objects, matches)
        self.may_regroup |= bool(changes.trainable)
        self.changes += changes.descriptions(with_settings=self._allows_changes)
        self._actions += (partial(set_trainable, *each) for each in changes.trainable.values())
        if self._allows_changes:
            self._actions.append(partial(changes.apply_settings, engine))
        else:
            changes.keep_saved_settings()
        self.changes += notices.gained_and_lost(matches, warns=not self._allows_changes)

    def find_other_values(self, saved: Mapping[str, Any], walker: Walker) -> None:
        """Those that the script starts with, against a `saved` inventory."""
        found, _ = self._script.inventory.changes_by_script(saved)
        if self._allows_changes:
            self._on_run.append(self._keep(found, self._script.inventory.run, walker))
        else:
            self.differences += summary(found.values())

    def find_other_data(self, saved: Mapping[str, Any], walker: Walker) -> None:
        _, found = self._script.inventory.changes_by_script(saved)
        self.other_data = summary(found.values())
        self.has_other_size = any(each.is_resized for each in found.values())
        if self._allows_changes:
            self.on_data.append(self._keep(found, self._script.inventory.data, walker))

    def add_edits(self) -> None:
        """Those that the user has made between calls of `run`, since the last save."""
        for edits in self._script.unsaved_edits:
            self.may_regroup |= edits.has_new_groups
            self._actions += edits.actions
            self._on_run.append(edits.on_run)
            self.on_data.append(edits.on_data)
            self.paths |= edits.paths

    def apply(self, engine: Engine) -> None:
        script = self._script
        if not (self._allows_changes or self.changes or script.unsaved_edits):
            return
        before = Baseline(script.walk(engine).run, only_notes=True)
        for records in filter(None, self._on_run):
            script.inventory.run.apply(script.walk(engine).run, records)
        for action in self._actions:
            action()
        self.paths.update(entry.path for entry in before.changed(script.walk(engine).run))

    def apply_to_data(self, engine: Engine) -> None:
        inventory = self._script.inventory
        for records in filter(None, self.on_data):
            inventory.data.apply(inventory.walk_data(engine), records)

    def _keep(self, found: Mapping[str, Finding], baseline: Baseline, walker: Walker) -> Records:
        """Records of the script's values, to apply after each load."""
        self.changes += summary(found.values())
        self.paths.update(each.path for each in found.values())
        return baseline.save_settings(walker, found)
