"""What a resume loses, with the fix for each value, and what a script has changed."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from torch.nn import Module, Parameter

from stoker.checkpointing.inventory import digests
from stoker.checkpointing.inventory.baseline import Baseline
from stoker.checkpointing.inventory.entry import Entry
from stoker.checkpointing.inventory.kinds import MOST_BYTES, MOST_ITEMS, MUTABLE, is_a
from stoker.checkpointing.inventory.packing import Classes
from stoker.checkpointing.inventory.walker import Walker
from stoker.messages import printable

REDO = "Make the change again in a STARTED handler, when engine.state says that it is due."

_KEEP_PLAIN = f"Keep what changes as plain values or tensors on engine.state. Or: {REDO}"
_MOST_LINES = 12


class Finding(NamedTuple):
    path: str
    problem: str
    fix: str = ""
    is_resized: bool = False  # Of a script's change: a container or tensor has another size.

    def __str__(self) -> str:
        return printable(f"{self.path} {self.problem}. {self.fix}".strip())


def listed(findings: Collection[Finding]) -> str:
    """One to a line. Past a dozen, only the paths, and only the first with each fix."""
    lines, rest = list(map(str, findings))[:_MOST_LINES], list(findings)[_MOST_LINES:]
    if rest:
        paths = list({finding.fix or finding.path: finding.path for finding in rest[::-1]}.values())
        lines.append(printable(f"and {len(rest):,} more, such as {', '.join(paths[::-1][:50])}"))
    return "".join(f"\n  {line}" for line in lines)


def how_to_ignore(findings: Collection[Finding]) -> str:
    path = next(iter(findings)).path
    return f"\nIf one does not matter, leave it out: Checkpoint(..., ignore=[{path!r}])."


class Change(NamedTuple):
    """What a checkpoint notes of a value that the run has changed, for the check on a resume."""

    path: str
    digest: str
    parent: str | None
    fix: str
    was_there: bool  # When the script started.


def changes_by_run(baseline: Baseline, walker: Walker) -> dict[str, Change]:
    changes = {}
    for entry in baseline.changed(walker):
        was_there = entry.key in baseline.notes
        # A function that only a new handler or a new object leads to is no change of its own.
        if entry.kind != "code" or was_there or entry.parent is not None:
            digest, fix = baseline.digest_of(entry), fix_for(entry, walker, baseline)
            changes[entry.key] = Change(entry.path, digest, entry.parent, fix, was_there)
    return changes


def lost(changes: Mapping[str, Change], baseline: Baseline, walker: Walker) -> list[Finding]:
    """After a resume: the values that are not as the run had them, without their members."""
    found: dict[str, Finding | None] = {}
    for key, change in changes.items():  # Parents come first.
        entry = walker.entries.get(key)
        if change.parent in found:
            found[key] = None
        elif entry is None:
            # The script may have dropped it, or what held it, or may now ignore it.
            holder = walker.entries.get(change.parent or "")
            has_holder = change.parent is None or (holder is not None and holder.kind != "skipped")
            is_dropped = not has_holder or (change.was_there and key not in baseline.notes)
            is_quiet = is_dropped or walker.is_ignored(change.path) or key.startswith("class ")
            problem = _contrast(change.digest, None)
            found[key] = None if is_quiet else Finding(change.path, problem, change.fix)
        elif entry.kind != "skipped" and baseline.digest_of(entry) != change.digest:
            found[key] = Finding(change.path, _contrast(change.digest, entry.digest), change.fix)
    return [finding for finding in found.values() if finding]


def changes_by_script(
    then: Mapping[str, list[str]], baseline: Baseline, restored: Collection[str], with_code: bool
) -> dict[str, Finding]:
    """Of a value that is `restored` anyway, only the size counts: it may begin as noise."""
    found = {}
    for key, (path, now, kind) in baseline.settings.items():
        before = then[key][1] if key in then else now
        sizes = [digests.shown(re.sub(r"^\w+\(.*\)#", "#", digest)) for digest in (before, now)]
        is_resized = kind not in ("atom", "code") and sizes[0] != sizes[1]
        counts = with_code if kind == "code" else kind == "atom" or key not in restored
        if is_resized or (counts and before != now):
            found[key] = Finding(path, _contrast(before, now), "", is_resized)
    return found


def summary(found: Collection[Finding]) -> list[str]:
    """A line for each, and one for all the items of a list."""
    groups: dict[str, list[Finding]] = {}
    for finding in found:
        groups.setdefault(re.sub(r"\[\d+\]", "[]", finding.path), []).append(finding)
    return [
        printable(f"{first.path} {first.problem}") + (f" ({len(rest)} more like it)" * bool(rest))
        for first, *rest in groups.values()
    ]


def unsaved_states(started: Baseline, walker: Walker) -> Iterator[Entry]:
    """What has a `state_dict` or a random state, has changed since STARTED, and has no record."""
    for entry in started.changed(walker):
        line = _line_of(entry, walker)
        if entry.rules.is_saved:
            is_new = entry.has_state and started.origins.key_of(entry.value) is None
            is_new = is_new and entry.parent is not None  # Or it came with an extension.
            is_new = is_new and entry.kind in ("object", "opaque")
            holders = [entry] if is_new and not Classes(walker).name(entry.value) else []
        elif entry.kind == "tensor" and entry.rules.in_module and line[0].rules.is_saved:
            holders = [each for each in line if each.has_state and is_a(each.value, Module)]
        else:
            holders = [each for each in line if each.has_state and not each.rules.is_saved]
        for holder in holders:
            is_layer = is_a(holder.value, Module) and not [*holder.value.parameters()]
            is_swap = is_layer and started.origins.key_of(holder.value) is None
            if not is_swap and id(holder.value) not in walker.saved_elsewhere:
                yield holder
                break


def fix_for(entry: Entry, walker: Walker, baseline: Baseline) -> str:
    line = _line_of(entry, walker)

    def is_scripts(each: Entry) -> bool:
        return baseline.origins.key_of(each.value) is not None

    def is_swapped_code(each: Entry) -> bool:
        value = walker.entries.get(each.target, each)
        is_code = value.kind == "code" or callable(value.value) or each.path.endswith("hooks")
        return is_code and (not is_scripts(each) or (each is entry and not each.has_state))

    if any(each.kind == "iterator" for each in line):
        return (
            "Make what it gives part of the data that run() gets, or work that out from "
            "engine.state.iteration."
        )
    is_layer = len(line) > 1 and is_a(line[-2].value, Module)
    if entry.has_state and entry.rules.is_saved and not is_layer and entry.rules.loading is None:
        return "Make it before the run, and have the run load into that one."
    if any(map(is_swapped_code, line)) or (is_a(entry.value, Parameter) and entry.kind != "tensor"):
        return REDO
    if line[0].rules.is_saved and entry.rules.is_saved:
        if entry.identity is not None:
            size = f"over {MOST_ITEMS:,} items or {MOST_BYTES // 10**6} MB"
            return f"It has {size}, so name it: {_naming(entry if is_scripts(entry) else line[-2])}"
        return _KEEP_PLAIN
    # The outermost that can be named, since that saves all within it.
    unsaved = [each for each in line if not each.rules.is_saved]
    if line[0].rules.is_saved and entry.kind == "tensor" and entry.rules.in_module:
        unsaved = [each for each in line if is_a(each.value, Module)]
    named = next((each for each in unsaved if each.has_state or each.kind in MUTABLE), entry)
    if is_scripts(named) and (named.has_state or named.kind in MUTABLE):
        return f"Name it: {_naming(named)}"
    if named.has_state:
        return f"Make it before the run, and name it: {_naming(named)} Or: {REDO}"
    if named.kind == "opaque":
        return _KEEP_PLAIN
    variable = next((e for e in unsaved if e.kind in ("atom", "tuple", *MUTABLE)), entry)
    return f"Keep it on the state: engine.state.{_last_name(variable.path)}."


def _naming(entry: Entry) -> str:
    if re.search(r"\.(defaults\[|args\[|keywords|__self__)", entry.path):  # No expression.
        return "keep it in a variable, and add that to Checkpoint({...})."
    return f'Checkpoint({{..., "{_last_name(entry.path)}": {entry.path}}}).'


def _last_name(path: str) -> str:
    return str((re.findall(r"[^\W\d]\w*", path) or ["value"])[-1].lstrip("_"))


def _line_of(entry: Entry, walker: Walker) -> list[Entry]:
    """From its root down to it."""
    line = [entry]
    while (parent := walker.entries.get(line[-1].parent or "")) is not None:
        line.append(parent)
    return line[::-1]


def _described(digest: str) -> str:
    """An alias's digest has the key of its target, whose name may well be the alias's own."""
    text = digests.shown(digest)
    owner = "Checkpoint's " if digest.endswith(f"#named|{text}") else ""
    return f"the same object as {owner}{text}" if digest.endswith(f"|{text}") else text


def _contrast(then: str, now: str | None) -> str:
    before, after = _described(then), "missing" if now is None else _described(now)
    if before != after:
        return f"was {before}, and is now {after}"
    is_function = before.startswith("the function")
    return "has other code" if is_function else f"is {before}, but not as it was"
