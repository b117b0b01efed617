"""Saves what the run did to each object, and does the same to the script's objects on a resume.

A record belongs to one mutable object. If the script made that object, the record has the key under
which the first walk found it, and is restored into it. So the script's other names for it still
hold. An object that the run made has `+` and its present key, and is made again.
"""

import random
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from stoker import torch_internals as internals
from stoker.checkpointing.inventory import digests, kinds, packing
from stoker.checkpointing.inventory.entry import Entry, Origins
from stoker.checkpointing.inventory.kinds import is_a
from stoker.checkpointing.inventory.packing import Classes, NotRestorable, Packer, Unpacker
from stoker.checkpointing.inventory.walker import BUFFER, Walker
from stoker.checkpointing.serialization import copied, decode, encode, is_same
from stoker.data.seeding import Seeding
from stoker.rng import set_generator_state

Record = dict[str, Any]
Records = dict[str, Record]

_ID = "stoker:id"
_FAILURES = (NotRestorable, RecursionError)


class Recorder:
    """Makes the records of one walk. Their tensors are the run's own, not copies."""

    def __init__(self, walker: Walker, origins: Origins) -> None:
        self._walker, self._origins, self._classes = walker, origins, Classes(walker)

    def record(self, entry: Entry) -> Record | None:
        """All of it. None unless it is a mutable object that a checkpoint can hold."""
        with suppress(Exception):  # The check on a resume names it.
            if entry.kind in ("object", "container"):
                return self._record_members(entry)
            if not entry.rules.is_saved or entry.identity is not None:
                return None
            value, record = entry.value, {"digest": entry.digest}
            if entry.kind == "tensor":
                return record | {"tensor": packing.pack_tensor(value)}
            if entry.kind == "generator":
                kind = str(value.device) if is_a(value, torch.Generator) else type(value).__name__
                return record | {"generator": kind, "state": encode(digests.rng_state_of(value))}
            if entry.kind == "bulk":
                members = self._packer().pack_members(value)
                return record | {"class": self._classes.name(value), "members": members}
        return None

    def _record_members(self, entry: Entry) -> Record | None:
        members = entry.members
        if not entry.rules.is_saved:
            members = {step: member for step, member in members.items() if member.rules.is_saved}
            if not members:
                return None
        slots, unsaved, code = {}, [], []
        for step, member in members.items():
            try:
                if member.kind == "skipped":
                    raise NotRestorable
                slots[step] = self._packer().pack(member.value)
                if entry.kind == "object" and self._is_code(member):
                    code.append(step)
            except _FAILURES:
                unsaved.append(step)
        name = self._classes.name(entry.value)
        record = {"class": name, "slots": slots, "unsaved": unsaved, "code": code}
        if entry.kind == "container":
            items = zip(members, kinds.items_of(entry.value), strict=True)
            record["keys"] = {step: self._pack_key(key, step) for step, (key, _) in items}
        return record

    def _is_code(self, entry: Entry) -> bool:
        entry = self._walker.entries.get(entry.target, entry)
        return entry.kind == "code" or kinds.defines(type(entry.value), "__call__")

    def _pack_key(self, key: Any, step: str) -> Any:
        if type(key) is int and step.startswith("[#"):
            return (_ID, self._origins.record_key(self._walker.entries[self._walker.seen[key]]))
        return self._packer().pack(key)

    def _packer(self) -> Packer:
        return Packer(self._classes, self._walker, self._origins)


def difference(
    record: Record, first: Record, always: Collection[str], keeps_empty: bool
) -> Record | None:
    """What has changed in an object's members since `first`, and those to keep `always`."""
    slots, before, unsaved = record["slots"], first["slots"], record["unsaved"]
    changed = [s for s in slots if s not in before or not is_same(slots[s], before[s])]
    swapped = [step for step in changed if step in record["code"]]  # A checkpoint holds no code.
    gone = [step for step in before if step not in slots and step not in unsaved]
    keys, first_keys = record.get("keys", {}), first.get("keys", {})
    has_moved = list(keys) != list(first_keys) or not is_same(keys, first_keys)
    if not (changed or gone or has_moved or always or keeps_empty or unsaved != first["unsaved"]):
        return None
    kept = {s: slots[s] for s in (*changed, *always) if s in slots and s not in swapped}
    result = {"class": record["class"], "slots": kept, "unsaved": unsaved + swapped, "gone": gone}
    return result | ({"keys": keys} if "keys" in record else {})


def merged(first: Record | None, change: Record) -> Record:
    if first is None or "slots" not in first or "slots" not in change:
        return change
    left_out = {*change["unsaved"], *change.get("gone", ())}
    slots = {step: value for step, value in first["slots"].items() if step not in left_out}
    return change | {"slots": slots | change["slots"]}


class Restorer:
    """Applies records to the objects of one walk. What it cannot restore, it leaves as it is."""

    def __init__(self, walker: Walker, origins: Origins, records: Mapping[str, Record]) -> None:
        self._walker, self._origins, self._classes = walker, origins, Classes(walker)
        self._records = {key: record for key, record in records.items() if record}
        self._objects: dict[str, Any] = {}
        self._deletes: Collection[str] = ()

    def restore(self, deletes: Collection[str], only: str = "") -> None:
        """The objects with the keys in `deletes` lose the members that their records lack."""
        self._deletes = deletes
        for key in self._records:
            if key.startswith(only) and not key.startswith("+"):
                with suppress(Exception):  # The check that follows names it.
                    self._resolve(key)

    def _resolve(self, key: str) -> Any:
        if key in self._objects:
            return self._objects[key]
        target, record = self._find(key), self._records.get(key)
        if record is None:
            if target is None:
                raise NotRestorable
            return target
        if target is not None and not self._fits(target, record, is_new=key.startswith("+")):
            target = None
        entry = self._walker.entries.get(self._walker.seen.get(id(target), ""))
        is_new = target is None
        self._objects[key] = target = self._create(record) if is_new else target
        try:
            if "slots" in record:
                deletes = key.startswith("+") or key in self._deletes
                self._fill_members(target, record, entry, is_new, deletes)
            elif is_new or entry is None or entry.digest != record["digest"]:
                self._fill(target, record, is_new)
        except Exception:
            if is_new:
                del self._objects[key]
                raise NotRestorable from None
        return target

    def _find(self, key: str) -> Any:
        """An object that the run made may have been made again, as by STARTED."""
        if not key.startswith("+"):
            return self._origins.get(key)
        entry = self._walker.entries.get(key[1:])
        if entry is None or not entry.has_identity or self._origins.key_of(entry.value):
            return None
        return entry.value

    def _fits(self, target: Any, record: Record, is_new: bool) -> bool:
        kind = kinds.kind_of(type(target))
        if "tensor" in record:
            form = digests.tensor_form(record["digest"])
            return kind == "tensor" and (not is_new or form == digests.tensor_form_of(target))
        if "generator" in record:
            return kind == "generator"
        name = record["class"]
        is_mutable = kinds.base_of(type(target)) not in (tuple, frozenset)
        return is_mutable and (name is None or name[1] == type(target).__qualname__)

    def _create(self, record: Record) -> Any:
        if "tensor" in record:
            return packing.unpack_tensor(record["tensor"])
        if "generator" in record:
            return _new_generator(record["generator"], record["state"])
        if record["class"] is None or record.get("unsaved"):
            raise NotRestorable
        unpack = self._unpacker().unpack
        is_immutable = kinds.base_of(self._classes.find(record["class"])) in (tuple, frozenset)
        items = map(unpack, record["members"]) if is_immutable else ()
        return self._classes.create(record["class"], items)

    def _fill(self, target: Any, record: Record, is_new: bool) -> None:
        if "tensor" in record:
            if not is_new:
                packing.fill_tensor(target, record["tensor"])
        elif "generator" in record:
            state = decode(copied(record["state"]))
            if is_a(target, Seeding):
                target.load_state_dict(state | {"seed": target.seed})
            else:
                set_generator_state(target, state)
        elif kinds.base_of(type(target)) not in (tuple, frozenset):
            self._unpacker().unpack_into(target, record["members"])

    def _fill_members(
        self, target: Any, record: Record, entry: Entry | None, is_new: bool, deletes: bool
    ) -> None:
        members = {} if entry is None else entry.members
        skipped = {step for step, member in members.items() if member.kind == "skipped"}
        extra = [s for s, member in members.items() if member.rules.is_saved] if deletes else []
        gone = {*record.get("gone", ()), *extra} - {*record["slots"], *record["unsaved"], *skipped}
        slots = {step: value for step, value in record["slots"].items() if step not in skipped}
        if "keys" in record:
            self._fill_container(target, record["keys"], slots, members, gone)
            return
        is_module = is_a(target, torch.nn.Module)
        for step, packed in slots.items():
            try:
                value = self._unpacker().unpack(packed)
            except _FAILURES:
                if is_new:
                    raise
                continue
            if step.startswith(BUFFER):
                internals.set_unsaved_buffer(target, step.removeprefix(BUFFER), value)
            elif is_module and internals.is_registered(target, step):
                continue  # The run had made it a plain attribute, as pruning does.
            elif step not in members or not _is_equal(members[step].value, value):
                packing.set_attribute(target, step, value)
        for step in gone:
            if step.startswith(BUFFER):
                internals.buffers_of(target).pop(step.removeprefix(BUFFER), None)
            elif step in members and members[step].kind not in ("opaque", "code"):
                object.__delattr__(target, step)

    def _fill_container(
        self,
        target: Any,
        packed_keys: Mapping[str, Any],
        slots: Mapping[str, Any],
        members: Mapping[str, Entry],
        gone: Collection[str],
    ) -> None:
        present, is_dict = kinds.items_of(target), is_a(target, dict)
        by_step = dict(zip(members, present, strict=False))
        items = {}
        for step, key in packed_keys.items():
            value = self._unpacker().unpack(slots[step]) if step in slots else by_step[step][1]
            is_id = type(key) is tuple and key[0] == _ID
            key = id(self._resolve(key[1])) if is_id else self._unpacker().unpack(key)
            items[step] = key, value
        if is_dict:  # A key that the script has gained stays.
            items |= {s: item for s, item in by_step.items() if s not in items and s not in gone}
        wanted = list(items.values())
        if len(wanted) != len(present) or not all(map(_is_equal, wanted, present)):
            packing.replace_items(target, wanted if is_dict else [value for _, value in wanted])

    def _unpacker(self) -> Unpacker:
        return Unpacker(self._classes, self._resolve, self._origins)


def as_plain_data(key: str, records: Mapping[str, Record]) -> Any:
    """An object as lists and dicts, with no script. What has no record is None."""
    made: dict[str, Any] = {}

    def resolve(key: str) -> Any:
        if key in made or key not in records:
            return made.get(key)
        record, unpacker = records[key], Unpacker(None, resolve)
        if "tensor" in record or "generator" in record:
            packed = record.get("tensor", record.get("state"))
            return made.setdefault(key, packing.unpack_tensor(packed, devices=False))
        name = record["class"]
        value: Any = made.setdefault(key, [] if name and name[3] == "items" else {})
        if "members" in record:
            unpacker.unpack_into(value, record["members"])
            return value
        for step, packed_key in record.get("keys", {s: s for s in record["slots"]}).items():
            item = Unpacker(None, resolve).unpack(record["slots"].get(step))
            if is_a(value, list):
                value.append(item)
            else:
                value[step if step.startswith("[#") else unpacker.unpack(packed_key)] = item
        return value

    return resolve(key)


def _is_equal(one: Any, other: Any) -> bool:
    if one is other or type(one) is not type(other):
        return one is other
    kind = kinds.kind_of(type(one))
    if kind == "tuple":
        return len(one) == len(other) and all(map(_is_equal, one, other))
    return kind == "atom" and digests.atom_digest(one) == digests.atom_digest(other)


def _new_generator(kind: str, state: Any) -> Any:
    if kind == "Generator":
        return np.random.Generator(getattr(np.random, state["bit_generator"])(0))
    if kind in ("Random", "RandomState"):
        return random.Random(0) if kind == "Random" else np.random.RandomState(0)
    try:
        return torch.Generator(kind)
    except RuntimeError:
        raise NotRestorable from None
