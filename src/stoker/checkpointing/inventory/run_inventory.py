"""The inventory of one engine, through all its calls of `run`."""

import json
import sys
import weakref
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, NamedTuple

from torch.nn import Module

from stoker.checkpointing.inventory import findings
from stoker.checkpointing.inventory.baseline import Baseline, on_cpu
from stoker.checkpointing.inventory.digests import shown, stamp_of
from stoker.checkpointing.inventory.entry import Entry, Origins, path_matcher
from stoker.checkpointing.inventory.findings import Finding
from stoker.checkpointing.inventory.records import Records
from stoker.checkpointing.inventory.roots import STATE, RunWalk, ownership_of, walk_data
from stoker.checkpointing.inventory.walker import DEEPEST, MOST_ENTRIES, Walker
from stoker.engine import Engine
from stoker.messages import describe, warn

_PYTHON, _NO_DATA = list(sys.version_info[:2]), object()
_TRAINED: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()
"""By id, the models that a run here has had. What it changed on them is not the script's."""


class Walks(NamedTuple):
    """The data has a walk of its own, since it is also restored to the start of its pass."""

    run: Walker
    data: Walker


class RunInventory:
    """It keeps no engine, and of a walk only digests, small copies and weak references."""

    def __init__(
        self, named: Mapping[str, Any], ignore: Iterable[str], unwalked_events: Iterable[Any]
    ) -> None:
        self._named, self._unwalked_events = named, list(unwalked_events)
        self._is_ignored = path_matcher(ignore)
        self.run: Baseline
        self.data: Baseline
        """As their first walks found them."""
        self._origins: Origins | None = None  # Those of `run`, once there is one.
        self._walked_data: object = _NO_DATA
        self._started: tuple[Baseline, ...] = ()
        self._left: tuple[Baseline, ...] = ()  # As the last call left them.
        self._warned: set[str] = set()
        # As when a notebook's cell runs again.
        self._are_used = any(id(holder) in _TRAINED for holder in named.values())

    def walk_data(
        self, engine: Engine, earlier: Walker | None = None, checks: bool = False
    ) -> Walker:
        """With an `earlier` walk it is quick, which a save never is.

        Long containers and tensors are then taken to be unchanged. With `checks`, only the lists
        whose stamp shows that.
        """
        data: object = engine.state.dataloader
        is_new = data is not self._walked_data
        origins = None if is_new else self.data.origins
        walker = Walker(ownership_of(engine), origins, self._is_ignored)
        if earlier is not None and not is_new:
            walker.unchanged = {k: e for k, e in earlier.entries.items() if _repeats(e, checks)}
        walk_data(walker, data, self._named)
        if is_new:
            self.data, self._walked_data, self._left = Baseline(walker), data, self._left[:1]
        return walker

    def walk(self, engine: Engine, saved_elsewhere: Iterable[object]) -> Walks:
        """`saved_elsewhere` are the objects whose `state_dict` the checkpoint has."""
        data = self.walk_data(engine)
        walker = Walker(data.ownership, self._origins, self._is_ignored)
        walker.saved_elsewhere = set(map(id, saved_elsewhere))
        RunWalk(walker, engine, self._unwalked_events).run(self._named, data)
        if self._origins is None:
            self.run = Baseline(walker)
            self._origins = self.run.origins
        if (cut_at := walker.cut_at or data.cut_at) and "" not in self._warned:
            self._warned.add("")
            warn(
                f"Checkpoint looks at no more than {MOST_ENTRIES:,} values, {DEEPEST} deep, and "
                f"reached that at {cut_at}. It will not notice changes beyond. Leave out what is "
                "large and does not change: Checkpoint(..., ignore=[...])."
            )
        return Walks(walker, data)

    def holders(self, walks: Walks) -> dict[str, Entry]:
        """What has a `state_dict` or a gradient, and is saved without having a name. By key."""
        entries, named = walks.run.entries, set(map(id, self._named.values()))
        return {
            self.run.origins.record_key(entry): entry
            for entry in entries.values()
            if entry.has_state and entry.rules.is_saved and entry.kind != "generator"
            if id(entry.value) not in named and id(entry.value) not in walks.run.saved_elsewhere
            if entry.rules.loading is None or entry.kind == "opaque"
        }

    def check_named(self, walks: Walks) -> None:
        """Refuse a library's object in which there is nothing to save."""
        holds_some = {entry.parent for entry in walks.run.entries.values()}
        for name, holder in self._named.items():
            entry = walks.run.entries[f"named|{name}"]
            is_empty = entry.kind in ("opaque", "iterator") and entry.key not in holds_some
            if is_empty and not hasattr(holder, "state_dict"):
                raise TypeError(
                    f"{name!r} is {describe(holder)}, which has no state_dict and load_state_dict, "
                    "and is no list, dict or object of your own. Keep what matters of it in one "
                    "of those, or on engine.state."
                )

    def undo_on_state(self, walks: Walks) -> None:
        """Put the state's numbers and strings back as the script had them."""
        self.run.apply(walks.run, self.run.first_atoms(STATE))

    def note_start(self, walks: Walks) -> None:
        """STARTED's handlers have run. They will run again on a resume."""
        _TRAINED.update({id(it): it for it in self._named.values() if isinstance(it, Module)})
        self._started = Baseline(walks.run, only_notes=True), Baseline(walks.data, only_notes=True)

    def save(self, walks: Walks, in_states: Container[int]) -> dict[str, Any]:
        pairs = list(zip((self.run, self.data), walks, strict=True))
        digests = {
            "python": _PYTHON,
            "settings": [baseline.settings for baseline, _ in pairs],
            "changes": [findings.changes_by_run(*pair) for pair in pairs],
        }
        return {"records": self.run.save(walks.run, in_states), "digests": json.dumps(digests)}

    def warn_of_unsaved_states(self, walks: Walks, is_excused: Callable[[Any], bool]) -> None:
        """Once for each, unless the object `is_excused`."""
        found: dict[str, Finding] = {}
        for started, walker in zip(self._started, walks, strict=False):
            for entry in findings.unsaved_states(started, walker):
                if entry.key not in self._warned and not is_excused(entry.value):
                    fix = findings.fix_for(entry, walker, started)
                    found[entry.key] = Finding(entry.path, f"is {shown(entry.digest)}", fix)
                self._warned.add(entry.key)
        if found:
            warn(
                "the run changes state that no checkpoint holds, so a resume would not be exact:"
                + findings.listed(found.values())
                + findings.how_to_ignore(found.values())
            )

    def lost(self, walks: Walks, saved: Mapping[str, Any], with_data: bool) -> list[Finding]:
        parts = json.loads(saved["digests"])["changes"]
        changes = [{key: findings.Change(*each) for key, each in part.items()} for part in parts]
        each = list(zip(changes, (self.run, self.data), walks, strict=True))[: 1 + with_data]
        return [finding for part in each for finding in findings.lost(*part)]

    def changes_by_script(self, saved: Mapping[str, Any]) -> list[dict[str, Finding]]:
        """Those to the run and those to the data, by key."""
        digests = json.loads(saved["digests"])
        has_same_python = digests["python"] == _PYTHON  # Or the same code has other bytes.
        parts = zip(digests["settings"], (self.run, self.data), digests["changes"], strict=True)
        found = []
        for then, now, changes in parts:
            then = {k: v for k, v in then.items() if not (self._are_used and k in changes)}
            restored = {*changes, *saved["records"]}
            found.append(findings.changes_by_script(then, now, restored, has_same_python))
        return found

    def note_end(self, walks: Walks | None) -> None:
        """What changes from now until the next call of `run` is the user's edit."""
        pairs = zip((self.run, self.data), walks or (), strict=False)
        self._left = tuple(Baseline(walker, first.origins) for first, walker in pairs)

    def edited_paths(self, walks: Walks) -> set[str]:
        pairs = zip(self._left, walks, strict=False)
        return {entry.path for left, walker in pairs for entry in left.changed(walker)}

    def edits(self, walks: Walks) -> list[Records]:
        """Those to the run and those to the data, since `note_end`."""
        pairs = zip(self._left, walks, strict=False)
        return [*(on_cpu(left.save(walker, is_edit=True)) for left, walker in pairs), {}, {}][:2]


def _repeats(entry: Entry, checks: bool) -> bool:
    if checks:
        return entry.stamp is not None and entry.stamp == stamp_of(entry.value, entry.inner)
    return entry.kind in ("bulk", "tensor", "opaque")
