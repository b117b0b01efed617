"""What a first walk found, and how a later walk differs from it."""

import time
from collections.abc import Collection, Container, Iterator, Mapping
from typing import Any

from stoker.checkpointing.checksum import is_dense
from stoker.checkpointing.inventory import records
from stoker.checkpointing.inventory.entry import Entry, Origins
from stoker.checkpointing.inventory.kinds import MUTABLE
from stoker.checkpointing.inventory.records import Recorder, Records, Restorer
from stoker.checkpointing.inventory.walker import Walker
from stoker.checkpointing.serialization import leaves, like, map_tensors

_LARGEST_COPY, _LARGEST_COPY_OF_DATA = 2**24, 2**16


class Baseline:
    """The values as the script has set them up, or as they were at some other moment."""

    def __init__(
        self, walker: Walker, origins: Origins | None = None, only_notes: bool = False
    ) -> None:
        """Given `origins`, it can save later changes, but not undo them.

        With `only_notes` it can only list them.
        """
        entries = walker.entries.values()
        self.origins = origins or Origins(entries)
        self.notes = {e.key: e.digest for e in entries if e.kind != "skipped"}
        self.settings = {e.key: [e.path, e.digest, e.kind] for e in entries if _is_setting(e)}
        self._identities = {e.key: e.identity for e in entries if e.identity is not None}
        self._digests: dict[str, str] = {}  # By the keys of records.
        self._first: Records = {}
        self._rewinds: set[str] = set()  # The keys of the first records that a restore applies.
        recorder = Recorder(walker, self.origins)
        for key, entry in () if only_notes else self._objects(walker):
            self._digests[key] = entry.digest
            if entry.kind in ("object", "container") or (origins is None and _is_small(entry)):
                self._keep(key, entry, recorder)

    def keep_first(self, walker: Walker, keys: Collection[str]) -> None:
        """Copy these objects whatever their size, since a restore is about to change them."""
        recorder = Recorder(walker, self.origins)
        for key, entry in self._objects(walker):
            if key in keys and key not in self._first and entry.digest == self._digests.get(key):
                self._keep(key, entry, recorder)

    def digest_of(self, entry: Entry) -> str:
        """With a star if it is of a sample, and the value has changed."""
        if entry.identity is None or entry.key not in self.notes:
            return entry.digest
        is_same = self._identities.get(entry.key) == entry.identity
        return entry.digest if is_same and self.origins.key_of(entry.value) else f"{entry.digest} *"

    def changed(self, walker: Walker) -> Iterator[Entry]:
        for key, entry in walker.entries.items():
            if entry.kind != "skipped" and self.notes.get(key) != self.digest_of(entry):
                yield entry

    def save(
        self, walker: Walker, in_states: Container[int] = (), is_edit: bool = False
    ) -> Records:
        """The changes. `in_states` has the addresses of tensors that a `state_dict` has given."""
        recorder, saved, objects = Recorder(walker, self.origins), Records(), self._objects(walker)
        for key, entry in objects:
            keeps_all = entry.rules.is_saved_unchanged and not is_edit
            if entry.kind in ("object", "container"):
                record, first = recorder.record(entry), self._first.get(key)
                if record and first and "slots" in first:
                    members = () if is_edit else entry.members.items()
                    always = [step for step, member in members if member.rules.is_saved_unchanged]
                    record = records.difference(record, first, always, keeps_all)
            else:
                # The script may not have seeded a generator that the run has yet to draw from.
                keeps_all |= entry.kind == "generator" and not is_edit
                has_adapter = entry.kind == "tensor" and entry.has_state and not key.startswith("+")
                is_changed = entry.digest != self._digests.get(key) and not has_adapter
                record = recorder.record(entry) if is_changed or keeps_all else None
                if record and entry.rules.in_state_dict and _is_among(record, in_states):
                    record = None
            if record:
                saved[key] = record
        # An object that the run has dropped is left alone: it may share its memory with another.
        present = dict(objects)
        return saved | {key: {} for key in self._first if key not in present and not is_edit}

    def save_settings(self, walker: Walker, keys: Collection[str]) -> Records:
        """Records that put the values with these keys back as they are now."""
        recorder, saved = Recorder(walker, self.origins), Records()
        for key, entry in self._objects(walker):
            steps = [step for step, member in entry.members.items() if _holds(member, keys)]
            if (entry.key in keys or steps) and (record := recorder.record(entry)):
                if entry.key not in keys:
                    record["slots"] = {s: v for s, v in record["slots"].items() if s in steps}
                saved[key] = on_cpu(record)
        return saved

    def restore(
        self, walker: Walker, saved: Mapping[str, Any], deletes: bool, only: str = ""
    ) -> None:
        """What `saved` does not mention goes back to the first walk's value, if that was small.

        With `deletes`, an attribute or a key that was added since is removed. `only` is a prefix
        of the keys to restore.
        """
        target = {key: self._first[key] for key in self._rewinds}
        target |= {key: records.merged(target.get(key), record) for key, record in saved.items()}
        Restorer(walker, self.origins, target).restore(self._rewinds if deletes else (), only)

    def apply(self, walker: Walker, changes: Mapping[str, Any]) -> None:
        Restorer(walker, self.origins, changes).restore(())

    def first_atoms(self, key: str) -> Records:
        """A record of the first values of those members of an object that are immutable."""
        first = self._first[key]
        slots = {step: value for step, value in first["slots"].items() if type(value) is not tuple}
        return {key: first | {"slots": slots}}

    def _objects(self, walker: Walker) -> list[tuple[str, Entry]]:
        """Those that can have a record, with its key."""
        entries = (entry for entry in walker.entries.values() if entry.kind in MUTABLE)
        return [(self.origins.record_key(entry), entry) for entry in entries]

    def _keep(self, key: str, entry: Entry, recorder: Recorder) -> None:
        if record := recorder.record(entry):
            self._first[key] = record if "slots" in record else on_cpu(record)
            # `load_state_dict` may put new objects in place of the script's.
            members = entry.members.values() if entry.has_state else ()
            if not any(each.rules.in_state_dict for each in (entry, *members)):
                self._rewinds.add(key)


def on_cpu(state: Any) -> Any:
    """A copy."""
    return map_tensors(state, lambda tensor: like(tensor, tensor.detach().to("cpu", copy=True)))


def _holds(entry: Entry, keys: Collection[str]) -> bool:
    inner = entry.members.values() if entry.kind == "tuple" else ()
    return entry.key in keys or any(_holds(member, keys) for member in inner)


def _is_small(entry: Entry) -> bool:
    most = _LARGEST_COPY_OF_DATA if entry.rules.is_limited else _LARGEST_COPY
    has_adapter = entry.kind == "tensor" and entry.has_state
    return entry.rules.is_saved and entry.size <= most and not has_adapter


def _is_among(record: records.Record, addresses: Container[int]) -> bool:
    tensors = list(filter(is_dense, leaves(record)))
    return bool(tensors) and all(tensor.data_ptr() in addresses for tensor in tensors)


def _is_setting(entry: Entry) -> bool:
    if not entry.rules.is_compared or entry.kind in ("skipped", "generator", "iterator"):
        return False
    if type(entry.value) is float and not entry.value.is_integer():  # A reading of the clock.
        clocks = (time.time(), time.perf_counter(), time.monotonic())
        return not any(0 <= clock - entry.value < min(3600, clock / 10) for clock in clocks)
    return True
