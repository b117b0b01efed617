"""What a resume takes from the script or its user, in place of what the checkpoint has."""

from collections.abc import Callable, Mapping
from typing import Any

from stoker.checkpointing import notices
from stoker.checkpointing.changes import Changes
from stoker.checkpointing.inventory.baseline import Baseline
from stoker.checkpointing.inventory.findings import summary
from stoker.checkpointing.inventory.records import Records
from stoker.checkpointing.inventory.run_inventory import Walks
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
        changes = Changes(self._script.objects, self._script.settings, matches)
        self.may_regroup |= bool(changes.trainable)
        self.changes += changes.descriptions(with_settings=self._allows_changes)
        self._actions.append(changes.apply_trainable)
        if self._allows_changes:
            self._actions.append(lambda: changes.apply_settings(engine))
        else:
            changes.keep_saved_settings()
        self.changes += notices.gained_and_lost(matches, warns=not self._allows_changes)

    def find_other_values(self, saved: Mapping[str, Any], walks: Walks) -> None:
        """Those that the script starts with, against a `saved` inventory."""
        inventory = self._script.inventory
        on_run, on_data = inventory.changes_by_script(saved)
        self.other_data = summary(on_data.values())
        self.has_other_size = any(each.is_resized for each in on_data.values())
        if not self._allows_changes:
            self.differences += summary(on_run.values())
            return
        self.changes += summary(on_run.values()) + self.other_data
        self._on_run.append(inventory.run.save_settings(walks.run, on_run))
        self.on_data.append(inventory.data.save_settings(walks.data, on_data))
        self.paths.update(each.path for each in (*on_run.values(), *on_data.values()))

    def add_edits(self) -> None:
        """Those that the user has made between calls of `run`, since the last save."""
        for edits in self._script.unsaved_edits:
            self.may_regroup |= edits.has_new_groups
            self._actions.append(edits.apply)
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
