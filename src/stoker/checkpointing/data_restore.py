"""Restores the position in the data, and warns if the batches may differ from then on."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from stoker import data as stoker_data
from stoker.checkpointing.data_position import DataPosition, is_sequence, list_checksums, shape_of
from stoker.checkpointing.progress import rescaled
from stoker.checkpointing.replay import Replay
from stoker.data.parts import is_read_once, length_of, workers_of
from stoker.data.workers import start_pass
from stoker.engine import Engine, set_epoch
from stoker.messages import warn
from stoker.torch_internals import has_live_workers


def restore_data_position(
    engine: Engine,
    position: DataPosition,
    saved: Mapping[str, Any],
    change: str | None,
    is_told: bool,
) -> None:
    """`change` is what `data_change` found. With `is_told`, the user knows that the data differs.

    The RNG state ends as it was saved.
    """
    data: Any = engine.state.dataloader
    record = saved["pass"]
    data_state = position.data_state(data)
    is_inside = saved["is_open"] and not saved["has_ended"]
    taken = saved["taken"]
    if change is not None and (length := length_of(data)):
        taken = rescaled(taken, saved["shape"]["length"], length)
    _check_seed(data, saved)

    batches: Iterator[Any] = iter(())
    starts_from_state = False
    if is_sequence(data):
        record = None
        data_state.restore_values(saved["now"])
        if is_inside:
            batches = itertools.repeat(None) if data is None else iter(data)
            next(itertools.islice(batches, taken, taken), None)
        checksums = saved.get("witnesses")
        if not is_told and data and checksums not in (None, list_checksums(data, taken)):
            _warn(
                "the list of batches is not as it was at the checkpoint",
                "Build it from a fixed seed, leave it unchanged, and let a DataLoader shuffle it.",
            )
    elif record is not None:
        set_epoch(data, record["epoch"] - 1)
        replay = Replay(data, data_state, saved, record["offset"] + taken)
        if is_inside or is_read_once(data):
            batches = replay.enter()
            starts_from_state = replay.starts_from_state
        elif not change:
            replay.check_ended_pass()
        if not is_told and (problem := _why_inexact(data, saved, replay)):
            _warn(*problem)
        if record["epoch"] != engine.state.epoch:
            set_epoch(data, engine.state.epoch - 1)
    elif is_inside:  # It was a list then.
        set_epoch(data, engine.state.epoch - 1)
        batches = start_pass(data)
        next(itertools.islice(batches, taken, taken), None)

    if saved["has_workers"] and workers_of(data) and not has_live_workers(data):
        start_pass(data)  # They draw their seed only once.
    if isinstance(data, stoker_data.DataLoader) and saved["loader"]:
        data.seeding.load_state_dict(saved["loader"])
    if starts_from_state or "loader" in saved["now"]:
        if not starts_from_state:  # Or its pass has yet to read the state that was loaded.
            data_state.restore_values(saved["now"])
        data_state.set_rng_state(saved["now"])
    else:
        data_state.restore(saved["now"], between_passes=not is_inside)
    if record is not None and change:
        record = {**record, "witnesses": {}}
    measured_length = None if change else saved["measured_length"]
    now = {**saved, "has_ended": not is_inside, "taken": taken, "measured_length": measured_length}
    followed = position.follow(data, record, batches)
    engine.loop.fetcher.restore(now, followed if is_inside else iter(()))


def has_other_samples(engine: Engine, position: DataPosition, saved: Mapping[str, Any]) -> bool:
    """For a finished run whose dataset the inventory cannot read: load one of its batches again."""
    data, record = engine.state.dataloader, saved["pass"]
    if record is None or not isinstance(data, DataLoader) or saved["is_replaced"]:
        return False
    data_state = position.data_state(data)
    if (
        isinstance(data.dataset, IterableDataset)
        or data.persistent_workers
        or data_state.is_readable()
    ):
        return False
    if any(
        saved["shape"].get(key) != value
        for key, value in shape_of(data).items()
        if key != "num_workers"
    ):
        return True
    set_epoch(data, record["epoch"] - 1)
    replay = Replay(data, data_state, saved, record["offset"] + saved["taken"])
    replay.check_ended_pass()
    if isinstance(data, stoker_data.DataLoader) and saved["loader"]:
        data.seeding.load_state_dict(saved["loader"])
    data_state.restore(saved["now"], between_passes=True)
    return replay.differs and saved["shape"]["num_workers"] == data.num_workers


def data_change(
    engine: Engine, given: object, saved: Mapping[str, Any], saved_length: int | None
) -> str | None:
    """How the script's data differs from the run's, if it does."""
    state = engine.state
    if saved["is_replaced"] and state.dataloader is given:
        return "the run had changed its data with set_data, which a checkpoint does not hold"
    then = {**saved["shape"], "epoch_length": saved_length}
    now = {**shape_of(state.dataloader), "epoch_length": state.epoch_length}
    changes = [
        f"the {key} was {then[key]} and is now {now[key]}"
        for key in ("batch size", "number of samples", "length", "epoch_length")
        if key in then and key in now and then[key] != now[key]
    ]
    return f"in the data, {', '.join(changes[:2])}" if changes else None


def _check_seed(data: object, saved: Mapping[str, Any]) -> None:
    if isinstance(data, stoker_data.DataLoader) and saved["loader"]:
        given, seed = data.seeding.given_seed, saved["loader"]["seed"]
        if given not in (None, seed):
            warn(f"the loader has seed={given}, but the run goes on with its own, {seed}.")


def _why_inexact(data: Any, saved: Mapping[str, Any], replay: Replay) -> tuple[str, str] | None:
    """Why the batches to come may differ from an unbroken run's, and what to change."""
    is_ours = isinstance(data, stoker_data.DataLoader)
    drop_in = "Use stoker.data.DataLoader, a drop-in that seeds each batch"
    if isinstance(data, DataLoader) and data.num_workers and not data.in_order:
        return "with in_order=False, batches come in the order in which they are ready", "Drop it."
    if replay.shares_rng:
        return (
            "the data draws from a generator that training also draws from, so it cannot be "
            "read again as it was. That is harmless if each draw only augments its own sample, but "
            "not for a shuffle buffer or a lazy sampler",
            f"{drop_in}."
            if isinstance(data, DataLoader) and not is_ours
            else "Give it a generator of its own, or pass a DataLoader itself, with epoch_length=.",
        )
    if not replay.differs:
        return None
    then, now = saved["shape"].get("num_workers", 0), workers_of(data)
    if then != now and not is_ours:
        return (
            f"the batches depend on num_workers, which was {then} and is now {now}",
            f"{drop_in}.",
        )
    if getattr(data, "persistent_workers", False) and not is_ours:
        return (
            "persistent workers keep RNG state that no checkpoint can reach",
            f"{drop_in}, or persistent_workers=False.",
        )
    return (
        "loading a batch again did not give the same batch. The data has changed, or has a state "
        "that is not saved",
        "Seed whatever builds or splits it. Give a dataset or sampler that keeps state the methods "
        "state_dict and load_state_dict, and name any other generator in Checkpoint({...}).",
    )


def _warn(problem: str, fix: str) -> None:
    warn(f"this resume may not be exact: {problem}. {fix}")
