"""What a resume tells its user."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.nn import Module, RNNBase

from stoker.checkpointing.inventory.findings import Finding, how_to_ignore, listed
from stoker.checkpointing.objects import Matches
from stoker.checkpointing.progress import Status, limit_of
from stoker.engine import Engine
from stoker.messages import say, warn
from stoker.rng import has_device
from stoker.storage.checkpoints import FOLDER

_MOST_CHANGES = 12


def machine() -> dict[str, Any]:
    return {"torch": str(torch.__version__), "the number of threads": torch.get_num_threads()}


def warn_inexact(problem: str) -> None:
    warn(f"this resume may not be exact: {problem}")


def news(engine: Engine, name: str, status: Status, goes_on: bool, then: Mapping[str, Any]) -> str:
    """`then` is the machine that the run had."""
    state, parent = engine.state, engine.run_record.parent
    shown = f"{engine.files.location}/{FOLDER}"
    where = f"epoch {state.epoch}, iteration {state.iteration}"
    afresh = f"To start afresh, delete {shown} or choose another folder."
    if goes_on:
        now = machine()
        changes = [f"{key} was {then[key]}, is {now[key]}" for key in now if then[key] != now[key]]
        rounding = f" Rounding may differ: {'; '.join(changes)}." if changes else ""
        if parent and engine.run_record.start == "branched":
            which = "" if parent["path"].endswith(name) else f", at {name}"
            return f"Branching from {parent['path']}{which}: {where}.{rounding}"
        return f"Continuing from {shown}/{name}: {where}.{rounding}"
    if status == "stopped":
        return f"This run has already finished: it stopped early, at {where}. {afresh}"
    limit, _ = limit_of(state)
    if status == "completed":
        text = f"This run has already finished, at {where}."
    else:
        text = f"This run is at {where}, already past {limit}={getattr(state, limit)}."
    return f"{text} A higher {limit} extends it. {afresh}"


def past_limit(engine: Engine, path: str) -> str:
    state, limit = engine.state, limit_of(engine.state)[0]
    return (
        f"start_from= is {path}, at epoch {state.epoch} and iteration {state.iteration}, which is "
        f"past {limit}={getattr(state, limit)}. A branch goes on with its parent's counters, so "
        f"raise {limit}. To take only the weights, use load_checkpoint."
    )


def say_changes(changes: Sequence[str], goes_on: bool) -> None:
    effect = "" if goes_on else ", to no effect, since nothing is left to train"
    say(f"Changed since the last start{effect}:{_lines(changes)}")


def warn_of_differences(differences: Sequence[str], engine: Engine, goes_on: bool) -> None:
    if differences:
        effect = (
            "The run goes on, but may not end as it would have"
            if goes_on
            else "The run has finished, so its results are those of the earlier script"
        )
        warn(
            f"the script is not as it was when it saved {engine.files.location}:"
            f"{_lines(differences)}\n{effect}. For another experiment, choose another out=. If the "
            "change is meant, write Checkpoint(..., allow_changes=True)."
        )


def warn_of_other_data(change: str | None, differences: Sequence[str]) -> None:
    """`change` is one to its size, and the `differences` are what the inventory has found."""
    warn_inexact(
        f"{change or 'the data is not as it was'}.{_lines(differences)}"
        f"{chr(10) if differences else ' '}Seed whatever builds or splits it, undo the change, or "
        "choose another out= to start afresh. If the change is meant, write "
        "Checkpoint(..., allow_changes=True)."
    )


def warn_of_other_ranks(then: int, now: int, differences: Sequence[str]) -> None:
    warn_inexact(
        f"the number of ranks was {then} and is now {now}. The weights and optimizers are "
        "restored, but each rank's samples, RNG state and buffers, accumulated gradients and the "
        f"means of the log's next row will differ. For an exact resume, start {then} again."
        + _lines(differences)
    )


def warn_of_lost(lost: Sequence[Finding]) -> None:
    if lost:
        problem = "the run had changed values that no checkpoint holds:"
        warn_inexact(problem + listed(lost) + how_to_ignore(lost))


def gained_and_lost(matches: Matches, warns: bool) -> list[str]:
    """Warns of them, or else describes them."""
    gained, lost = ", ".join(each.label for each in matches.gained), ", ".join(matches.lost)
    if not warns:
        both = {"gained": gained, "lost": lost}
        return [f"the script has {verb} {what}" for verb, what in both.items() if what]
    if gained:
        warn(
            f"the script has gained {gained}, which the checkpoint lacks. The run goes on, and "
            "what is new starts as the script has set it up."
        )
    if lost:
        warn(f"the script has lost {lost}, whose saved state is dropped. The run goes on.")
    return []


def warn_of_hardware(saved: Mapping[str, Any], holders: Iterable[Any]) -> None:
    devices = [name for name in saved["data"]["now"]["streams"] if ":" in name]
    if devices and not has_device(torch.device(devices[0])):
        warn_inexact(f"the checkpoint has the RNG state of {devices[0]}, which this machine lacks.")
    models = (holder for holder in holders if isinstance(holder, Module))
    for layer in (layer for model in models for layer in model.modules()):
        has_dropout = isinstance(layer, RNNBase) and layer.dropout and layer.num_layers > 1
        if has_dropout and torch.backends.cudnn.is_acceptable(next(layer.parameters())):  # type: ignore[no-untyped-call]
            warn_inexact(
                f"cuDNN keeps the RNG state for the dropout of {type(layer).__name__} where no "
                "checkpoint can reach it. Stack single layers with nn.Dropout in between, or set "
                "torch.backends.cudnn.enabled = False."
            )
            return


def _lines(changes: Sequence[str]) -> str:
    more = [f"and {len(changes) - _MOST_CHANGES} more"] if len(changes) > _MOST_CHANGES else []
    return "".join(f"\n  {line}" for line in [*changes[:_MOST_CHANGES], *more])
