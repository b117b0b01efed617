"""The walk. It reads attributes and items directly, so no code of the user's runs."""

import io
import math
from collections import deque
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.nn import Module
from torch.utils.data import DataLoader

from stoker import torch_internals as internals
from stoker.checkpointing.inventory import code, digests, kinds, members
from stoker.checkpointing.inventory.entry import WATCHED, Entry, Origins, Rules
from stoker.checkpointing.inventory.kinds import is_a
from stoker.data.seeding import Seeding
from stoker.distributed import world_size
from stoker.engine import Engine, State

MOST_ENTRIES, DEEPEST = 200_000, 100
BUFFER = "buffer:"
"""Marks the members of a module that are buffers, and not plain attributes."""

_LONG = 64  # A longer container has one digest.
_MOST_INNER = 50_000  # Up to this many objects in one are restored in place.
_MOST_BYTES_IN_ALL = 4 * kinds.MOST_BYTES
_SEARCH_DEPTH = 6
_OF_ENGINE = {*vars(State()), "event_to_attr"} - {"seed"}


class Walker:
    """Makes an entry for each value that can be reached from the roots, breadth first.

    Functions, classes and engines that it meets wait in `code` and `engines`, for the caller.
    """

    def __init__(
        self, ownership: code.Ownership, origins: Origins | None, is_ignored: Callable[[str], Any]
    ) -> None:
        self.ownership, self._origins, self.is_ignored = ownership, origins, is_ignored
        self.unchanged: dict[str, Entry] = {}  # Of an earlier walk. They are not read again.
        self.entries: dict[str, Entry] = {}
        self.seen: dict[int, str] = {}  # The key of each object that has an entry, by its id.
        self.code: deque[Entry] = deque()
        self.classes: dict[type, Rules] = {}  # The user's, with the rules of the first instance.
        self.engines: deque[Entry] = deque()
        self.entered: set[int] = set()  # The ids of library objects to enter all the same.
        self.saved_elsewhere: Collection[int] = ()  # The ids of those whose state_dict is saved.
        self.cut_at: str | None = None  # Where it reached its bound, if it did.
        self._queue: deque[Entry] = deque()
        self._long: deque[Entry] = deque()
        self._in_bulk: dict[int, Any] = {}
        self._bytes_left = _MOST_BYTES_IN_ALL
        self._global_generators = set(map(id, internals.global_generators()))

    def add(
        self, key: str, path: str, value: object, rules: Rules, parent: str | None = None
    ) -> Entry:
        if key in self.entries:
            return self.entries[key]
        depth = self.entries[parent].depth + 1 if parent in self.entries else 0
        entry = Entry(key, path, value, rules, parent, depth)
        if len(self.entries) >= MOST_ENTRIES or depth > DEEPEST:
            self.cut_at = self.cut_at or path[:200]
        else:
            self.entries[key] = entry
            self._queue.append(entry)
        return entry

    def add_member(self, of: Entry, step: str, value: object, rules: Rules | None = None) -> Entry:
        return self.add(of.key + step, of.path + step, value, rules or of.rules, of.key)

    def skip(self, parent: Entry, name: str, value: object) -> Entry:
        if not kinds.is_immutable(value):
            self.seen.setdefault(id(value), "")
        entry = Entry(f"{parent.key}.{name}", name, value, parent.rules, parent.key)
        return self.entries.setdefault(entry.key, entry)

    def run(self) -> None:
        # Long containers come last, so that what they share with short ones has its own entry.
        while self._queue or self._long:
            is_long = not self._queue
            entry = (self._long if is_long else self._queue).popleft()
            try:
                self._visit_long(entry) if is_long else self._visit(entry)
            except Exception:  # What cannot be read is passed over.
                entry.kind, entry.digest = "skipped", ""

    def _mark_of(self, entry: Entry) -> str:
        """Tells an object that the run has put here from one of the script's."""
        return entry.key if self._origins is None else self._origins.key_of(entry.value) or "new"

    def _visit(self, entry: Entry) -> None:
        value, cls = entry.value, type(entry.value)
        kind = kinds.kind_of(cls)
        is_shared = kind not in ("atom", "tuple")
        if self.is_ignored(entry.path) or kind == "skipped" or id(value) in self._global_generators:
            if is_shared:
                self.seen.setdefault(id(value), "")
            return
        if is_shared and (target := self.seen.setdefault(id(value), entry.key)) != entry.key:
            if target and kind == "code":  # It is the same whichever name the walk meets first.
                entry.kind, entry.digest = kind, code.code_digest(value, self.ownership)
            elif target:
                _make_alias(entry, target)
            return
        entry.kind = kind
        if kind == "atom":
            entry.digest = digests.atom_digest(value)
        elif kind == "tensor":
            self._visit_tensor(entry)
        elif kind == "generator":
            entry.digest, entry.has_state = digests.generator_digest(value), True
            if cls is Seeding:  # Nobody would think of naming it.
                entry.rules = entry.rules._replace(is_saved=True)
        elif kind == "code":
            self.code.append(entry)
            entry.digest = code.code_digest(value, self.ownership)
        elif kind == "object":
            self._visit_object(entry)
        elif kind == "bulk" or kinds.length_of(value) > _LONG:
            self._long.append(entry)
        else:
            self._visit_items(entry)
        if is_shared and id(value) in self._in_bulk and not entry.rules.is_saved:
            entry.digest += " shared"  # It may have been restored as another object.

    def _visit_tensor(self, entry: Entry, most_bytes: float = math.inf) -> None:
        value, rules = entry.value, entry.rules
        size = entry.size = digests.bytes_in(value)
        if size > digests.SAMPLE_VALUES and self._repeat(entry):
            return
        is_sampled = rules.is_limited and size > min(most_bytes, kinds.MOST_BYTES, self._bytes_left)
        entry.digest = digests.tensor_digest(value, is_sampled)
        if is_sampled:
            entry.identity = digests.identity_of(value)
        elif rules.is_limited:
            self._bytes_left -= size
        # Its gradient is saved with it, as for a tensor that is named.
        is_trained = is_a(value, torch.Tensor) and value.requires_grad and value.is_leaf
        entry.has_state = is_trained and rules.is_saved and rules.loading is None

    def _visit_items(self, entry: Entry) -> None:
        container, items = entry.value, kinds.items_of(entry.value)
        is_dict = is_a(container, dict)
        if fields := getattr(type(container), "_fields", None):
            steps = [f".{name}" for name in fields]
        else:
            steps = [self._step_for(key, number) for number, (key, _) in enumerate(items)]
        for step, (_, item) in zip(steps, items, strict=True):
            entry.members[step] = self.add_member(entry, step, item)
        entry.digest = digests.container_name(container)
        if is_dict:
            entry.digest += f"#{digests.state_checksum(steps):x}"
        if self.ownership.owns(cls := type(container)):
            self.classes.setdefault(cls, entry.rules)
            for name, value in kinds.attributes_of(container).items():
                if not (is_dict and dict.__contains__(container, name)):
                    self.add_member(entry, f".{name}", value, WATCHED)

    def _step_for(self, key: object, number: int) -> str:
        """An object, or its id, is another in each process. Such a key goes by its position."""
        parts = key if type(key) is tuple else (key,)
        is_stable = all(kinds.kind_of(type(part)) == "atom" for part in parts)
        is_id = type(key) is int and key in self.seen
        return f"[{key!r}]" if is_stable and not is_id else f"[#{number}]"

    def _visit_long(self, entry: Entry) -> None:
        container, rules = entry.value, entry.rules
        if self._repeat(entry):
            return
        most_bytes = min(kinds.MOST_BYTES, self._bytes_left) if rules.is_limited else math.inf
        contents = None
        try:
            if kinds.length_of(container) <= kinds.MOST_ITEMS or not rules.is_limited:
                contents = digests.contents_of(container, self._names, self._is_plain, most_bytes)
        except digests.NotBulk:
            if entry.kind != "bulk":
                self._visit_items(entry)
                return
        entry.kind = "bulk"
        if contents is None:
            checksum = digests.sampled_contents(container, self._names, self.ownership.owns)
            entry.digest = f"{digests.container_name(container)}#{checksum}"
            entry.identity = digests.identity_of(container)
            return
        entry.digest, entry.size = contents.digest, contents.size
        self._bytes_left -= contents.size if rules.is_limited else 0
        inner = list(contents.inner.values())[1:]
        if rules.is_saved and len(inner) <= _MOST_INNER:
            entry.inner, entry.stamp = inner, digests.stamp_of(container, inner)
            # What two long containers share needs an entry of its own, to stay one object.
            shared = [(n, item) for n, item in enumerate(inner) if id(item) in self._in_bulk]
            for number, item in shared[:_LONG]:
                self.add_member(entry, f"[#{number}]", item)
        self._in_bulk |= contents.inner

    def _names(self, items: dict[int, Any]) -> dict[int, str]:
        """Of those objects, by their ids, that have entries."""
        origins, known = self._origins, items.keys() & self.seen.keys()
        return {i: (origins.key_of(items[i]) if origins else None) or self.seen[i] for i in known}

    def _repeat(self, entry: Entry) -> bool:
        earlier = self.unchanged.get(entry.key)
        if earlier is None or earlier.value is not entry.value:
            return False
        entry.kind, entry.digest, entry.identity = earlier.kind, earlier.digest, earlier.identity
        entry.inner, entry.stamp = earlier.inner, earlier.stamp
        return True

    def _is_plain(self, cls: type) -> bool:
        is_users = self.ownership.owns(cls)
        is_special = issubclass(cls, kinds.DATA_TYPES) or kinds.defines(cls, "__call__")
        if is_special or (kinds.has_state(cls) and not is_users):
            raise digests.NotBulk
        if is_users:
            self.classes.setdefault(cls, WATCHED)
        return is_users or issubclass(cls, kinds.PLAIN_TYPES)

    def _visit_object(self, entry: Entry) -> None:
        value, cls = entry.value, type(entry.value)
        if issubclass(cls, Engine):
            entry.kind = "skipped"
            self.engines.append(entry)
            return
        entry.has_state = kinds.has_state(cls) and not issubclass(cls, DataLoader)
        is_users = self.ownership.owns(cls, trusts_state=entry.has_state)
        is_data = issubclass(cls, kinds.DATA_TYPES) or id(value) in self.entered
        if is_users:
            self.classes.setdefault(cls, entry.rules)
        if is_data and entry.rules.loading is None:
            is_limited = entry.parent is not None or entry.rules.is_limited  # Unless it is named.
            entry.rules = entry.rules._replace(
                loading=code.LOADING_METHODS, is_limited=is_limited, is_saved_unchanged=False
            )
        entry.digest = f"a {internals.layer_class(cls).__name__}"
        if issubclass(cls, Module):
            self._visit_module(entry, is_users)
        elif issubclass(cls, State):
            # The run's own metrics are saved with its loop. An evaluator's may be read later.
            theirs = _OF_ENGINE if entry.key == "|engine.state" else _OF_ENGINE - {"metrics"}
            attributes = {k: v for k, v in vars(value).items() if k not in theirs}
            self._add_attributes(entry, attributes, is_users=True)
        elif is_users or is_data or issubclass(cls, kinds.PLAIN_TYPES):
            attributes = members.own_attributes(self.ownership, value, is_users)
            if not is_users and kinds.defines(cls, "close"):  # A progress bar around the loader.
                attributes = {k: v for k, v in attributes.items() if is_a(v, kinds.DATA_TYPES)}
            self._add_attributes(entry, attributes, is_users)
        elif entry.rules.loading is not None and kinds.defines(cls, "__call__"):  # A transform.
            public = {k: v for k, v in kinds.attributes_of(value).items() if k[0] != "_"}
            self._add_attributes(entry, public, is_users=False)
            self._search(entry, public)
        else:
            self._visit_library_object(entry)

    def _add_attributes(self, entry: Entry, attributes: dict[str, Any], is_users: bool) -> None:
        rules, caches = entry.rules, set[str]()
        if entry.has_state and rules.loading is None and not is_a(entry.value, Module):
            rules = rules._replace(in_state_dict=True, is_saved_unchanged=False)
        if rules.loading is not None:
            names, writes = code.loading_code(type(entry.value), rules.loading)
            rules = rules._replace(loading=names)
            if not is_a(entry.value, torch.utils.data.Sampler):
                caches = members.caches_among(self.ownership, attributes, writes)
            if entry.has_state and not is_users:  # Its position, which its state_dict gives.
                caches |= {name for name in writes.assigned | writes.updated if name[0] == "_"}
        private = rules if is_users else rules._replace(is_compared=False, is_private=True)
        for name, value in attributes.items():
            if name in caches:
                entry.members[name] = self.skip(entry, name, value)
            else:
                own = private if name[0] == "_" else rules
                entry.members[name] = self.add_member(entry, f".{name}", value, own)

    def _visit_module(self, entry: Entry, is_users: bool) -> None:
        module, outer = entry.value, entry.rules
        is_data = outer.loading is not None
        entry.has_state = not outer.in_module
        rules = outer._replace(in_module=True, in_state_dict=False, is_saved_unchanged=False)
        entry.rules = rules
        while (inner := internals.wrapped_module(module)) is not None:
            if (target := self.seen.setdefault(id(inner), entry.key)) != entry.key:
                entry.kind, entry.target, entry.has_state = "alias", target, False
                return
            module = inner
        if module is not entry.value:
            is_users = self.ownership.owns(type(module))
            self.classes.update({type(module): rules} if is_users else {})
        parts = internals.module_parts(module)
        entry.digest = f"a {internals.layer_class(type(module)).__name__}#{' '.join(parts.layers)}"
        for name, weight in parts.weights.items():
            self._add_weight(entry, name, weight, is_saved=rules.is_saved and not is_data)
        for name, layer in parts.layers.items():
            index = f"[{name}]" if name.isdigit() else f"[{name!r}]"
            self.add_member(entry, f".{name}" if name.isidentifier() else index, layer)
        # A saved module's attributes may hold further modules, which its state_dict leaves out.
        # A model's library may also complete its config as it goes, which is no loss.
        entry.rules = rules._replace(in_module=False, is_private=True)
        attributes = {
            name: value
            for name, value in parts.attributes.items()
            if is_users or name[0] != "_" or not members.is_machinery(self.ownership, type(value))
        }
        self._add_attributes(entry, attributes, is_users)
        for name, buffer in parts.other_buffers.items():
            entry.members[BUFFER + name] = self.add_member(entry, f".{name}", buffer)
        if not rules.is_saved or is_data:  # Any module's mode is restored.
            mode = Rules(is_saved=True)
            entry.members["training"] = self.add_member(entry, ".training", module.training, mode)
        for name, hooks in parts.hooks.items():
            self.add_member(entry, f".{name}", tuple(hooks), WATCHED)

    def _add_weight(self, parent: Entry, name: str, weight: torch.Tensor, is_saved: bool) -> None:
        key, path = f"{parent.key}.{name}", f"{parent.path}.{name}"
        entry = self.entries[key] = Entry(key, path, weight, Rules(in_module=True), parent.key)
        # A buffer is often assigned anew. A parameter that is, has left its optimizer.
        is_parameter = is_a(weight, torch.nn.Parameter)
        if (target := self.seen.setdefault(id(weight), key)) != key:
            if is_parameter and target:
                _make_alias(entry, target)
            return
        entry.kind, entry.digest = "opaque", f"weights#{self._mark_of(entry) * is_parameter}"
        if self.is_ignored(path):
            entry.kind = "skipped"
        elif not is_saved and not torch.nn.parameter.is_lazy(weight):
            entry.kind = "tensor"
            self._visit_tensor(entry, most_bytes=digests.SAMPLE_VALUES * weight.element_size())
        for attribute, value in vars(weight).items():  # Such as a hand-written optimizer's.
            if not attribute.startswith("_"):
                self.add_member(entry, f".{attribute}", value, WATCHED)
        if hooks := internals.gradient_hooks(weight):
            self.add_member(entry, ".hooks", tuple(hooks), WATCHED)

    def _visit_library_object(self, entry: Entry) -> None:
        value, cls = entry.value, type(entry.value)
        entry.kind = "opaque"
        entry.digest += f"#{self._mark_of(entry)}"
        is_on_data = entry.rules.loading is not None
        entry.has_state &= not (is_on_data and entry.rules.is_private)
        is_output = issubclass(cls, io.IOBase) and (value.closed or value.writable())
        is_iterator = kinds.defines(cls, "__next__") and not callable(value) and not is_output
        if is_iterator and not entry.has_state:
            entry.kind = "skipped" if is_on_data else "iterator"
            position = digests.position_of(value)
            entry.digest = f"a {cls.__name__}#{digests.state_checksum(position):x}"
        elif entry.has_state:
            if not entry.rules.is_saved and id(value) not in self.saved_elsewhere:
                # On several ranks, `state_dict` may wait for the others, as that of Ignite's does.
                state = value.state_dict() if world_size() == 1 else kinds.attributes_of(value)
                entry.digest = f"a {cls.__name__}#{digests.state_checksum(state):x}"
        else:
            if kinds.defines(cls, "close"):  # A file, a progress bar or a writer is no value.
                entry.kind = "skipped"
            elif not entry.rules.is_private and not self._repeat(entry):
                entry.digest += digests.library_checksum(value, entry.rules.is_saved)
            self._search(entry)

    def _search(self, entry: Entry, without: Collection[str] = ()) -> None:
        """Of a library's object, only the modules, generators and engines that it holds."""
        rules = entry.rules._replace(is_compared=False)
        for step, found in members.held_by(entry.value, _SEARCH_DEPTH, without):
            if id(found) not in self.seen:  # How a library links to the rest is its own affair.
                self.add_member(entry, step, found, rules)


def _make_alias(entry: Entry, target: str) -> None:
    entry.kind, entry.target = "alias", target
    entry.digest = f"{target.rpartition('|')[2]}#{target}"
