"""Finds where a rank's named objects differ from rank 0's, so that only that is saved twice."""

from collections.abc import Mapping
from typing import Any

from stoker.checkpointing.checksum import full_checksum
from stoker.distributed.coordinator import Coordinator


def differences(states: Mapping[str, Any], coordinator: Coordinator) -> dict[str, Any]:
    """The entries of the named states that are not as rank 0 has them, such as running means."""
    if coordinator.size == 1:
        return {}
    pieces = {name: s if isinstance(s, dict) else {None: s} for name, s in states.items()}
    sums = {name: {k: full_checksum(v) for k, v in each.items()} for name, each in pieces.items()}
    first = coordinator.gather("a checkpoint's objects", sums if coordinator.rank == 0 else None)[0]
    own: dict[str, Any] = {}
    for name, mine in sums.items():
        if mine.keys() != first.get(name, {}).keys() or not isinstance(states[name], dict):
            if mine != first.get(name):
                own[name] = {"whole": states[name]}
        elif entries := {k: pieces[name][k] for k in mine if mine[k] != first[name][k]}:
            own[name] = {"entries": entries}
    return own


def apply_differences(states: dict[str, Any], own: Mapping[str, Any]) -> None:
    for name, piece in own.items():
        if "whole" in piece:
            states[name] = piece["whole"]
        else:
            states[name].update(piece["entries"])
