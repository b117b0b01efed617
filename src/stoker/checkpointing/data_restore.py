"""Restores the position in the data, and warns if the batches may differ from then on."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from stoker import data as stoker_data
from stoker.checkpointing.data_position import DataPosition, is_sequence, list_checksums, shape_of
from stoker.checkpointing.notices import warn_inexact
from stoker.checkpointing.progress import rescaled
from stoker.checkpointing.replay import Replay, load_seeding
from stoker.data.parts import is_read_once, length_of, workers_of
from stoker.data.workers import start_pass
from stoker.engine import Engine, set_epoch
from stoker.messages import warn
from stoker.torch_internals import has_live_workers


def restore_data_position(
    engine: Engine, position: DataPosition, saved: dict[str, Any], is_other: bool, is_told: bool
) -> None:
    """`is_other`: the data's size or the ranks differ. `is_told`: the user knows of a difference.

    The RNG state ends as it was saved.
    """
    data: Any = engine.state.dataloader
    record = saved["pass"]
    data_state = position.data_state
    is_inside = saved["is_open"] and not saved["has_ended"]
    taken = saved["taken"]
    if is_other and (length := length_of(data)):
        taken = rescaled(taken, saved["shape"]["length"], length)
    if isinstance(data, stoker_data.DataLoader) and saved["loader"]:
        given, seed = data.seeding.given_seed, saved["loader"]["seed"]
        if given not in (None, seed):
            warn(
                f"the loader has seed={given}, but the run goes on with its own, {seed}. For a run "
                "with the new seed, choose another out=."
            )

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
            warn_inexact(
                "the list of batches is not as it was at the checkpoint. Build it from a fixed "
                "seed, leave it unchanged, and let a DataLoader shuffle it."
            )
    elif record is not None:
        replay = Replay(data_state, saved, taken)
        if is_inside or is_read_once(data):
            batches = replay.enter()
            starts_from_state = replay.starts_from_state
        elif not is_other:
            replay.check_ended_pass()
        if not is_told and (problem := replay.why_inexact()):
            warn_inexact(problem)
        if record["epoch"] != engine.state.epoch:
            set_epoch(data, engine.state.epoch - 1)
    elif is_inside:  # It was a list then.
        set_epoch(data, engine.state.epoch - 1)
        batches = start_pass(data)
        next(itertools.islice(batches, taken, taken), None)

    if saved["has_workers"] and workers_of(data) and not has_live_workers(data):
        start_pass(data)  # They draw their seed only once.
    load_seeding(data, saved["loader"])
    if starts_from_state or "loader" in saved["now"]:
        if not starts_from_state:  # Or its pass has yet to read the state that was loaded.
            data_state.restore_values(saved["now"])
        data_state.set_rng_state(saved["now"])
    else:
        data_state.restore(saved["now"], between_passes=not is_inside)
    if record is not None and is_other:
        record = {**record, "witnesses": {}}
    measured_length = None if is_other else saved["measured_length"]
    now = {**saved, "has_ended": not is_inside, "taken": taken, "measured_length": measured_length}
    followed = position.follow(data, record, batches)
    engine.loop.fetcher.restore(now, followed if is_inside else iter(()))


def has_other_samples(engine: Engine, position: DataPosition, saved: dict[str, Any]) -> bool:
    """For a finished run whose dataset the inventory cannot read: load one of its batches again."""
    data, record = engine.state.dataloader, saved["pass"]
    if record is None or not isinstance(data, DataLoader) or saved["is_replaced"]:
        return False
    is_stream, data_state = isinstance(data.dataset, IterableDataset), position.data_state
    if is_stream or data.persistent_workers or data_state.is_readable():
        return False
    then, now = saved["shape"], shape_of(data)
    if any(then.get(key) != now[key] for key in now if key != "num_workers"):
        return True
    replay = Replay(data_state, saved, saved["taken"])
    replay.check_ended_pass()
    load_seeding(data, saved["loader"])
    data_state.restore(saved["now"], between_passes=True)
    return replay.differs and then["num_workers"] == now["num_workers"]


def data_change(
    engine: Engine, given: object, saved: dict[str, Any], saved_length: int | None
) -> str | None:
    """How the script's data differs from the run's, if it does."""
    state = engine.state
    if saved["is_replaced"] and state.dataloader is given:
        return "the run had called set_data, which a STARTED handler must repeat on a resume"
    then = {**saved["shape"], "epoch_length": saved_length}
    now = {**shape_of(state.dataloader), "epoch_length": state.epoch_length}
    changes = [
        f"the {key} was {then[key]} and is now {now[key]}"
        for key in ("batch size", "number of samples", "length", "epoch_length")
        if key in then and key in now and then[key] != now[key]
    ]
    return f"in the data, {', '.join(changes[:2])}" if changes else None
