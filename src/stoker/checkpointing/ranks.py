"""What rank 0 does for all ranks, and where another rank's objects differ from its own."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from stoker.checkpointing.checksum import full_checksum
from stoker.distributed.coordinator import Coordinator

Result = TypeVar("Result")


def run_on_rank_0(coordinator: Coordinator, topic: str, work: Callable[[], Result]) -> Result:
    """All ranks call this, and get rank 0's result or an error."""
    results = coordinator.run_on_all(topic, lambda: None if coordinator.rank else work())
    return cast(Result, results[0])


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
