"""Gives the rows of other libraries' logs Stoker's counters, which count from 1."""

import math
from itertools import pairwise
from typing import Any

from stoker.log.rows import Row


def from_table(filename: str, names: list[str], rows: list[Row]) -> list[Row]:
    """Lightning and Keras count from 0.

    The file of a resumed run does not begin there, so they are also told by their sorted columns,
    with Lightning's name for the file, or with Keras's row for each epoch.
    """
    if "iteration" in names:
        return rows
    step = next((name for name in ("step", "global_step") if name in names), None)
    epochs = [row["epoch"] for row in rows if "epoch" in row]
    if step is None:
        is_each_epoch = all(later == epoch + 1 for epoch, later in pairwise(epochs))
        is_sorted = "loss" in names and names[1:] == sorted(names[1:])
        is_theirs = is_sorted and is_each_epoch and epochs[:1] != [1]
    else:
        is_theirs = step == "step" and "metrics" in filename and names == sorted(names)
    offset = 1 if epochs[:1] == [0] or is_theirs else 0
    for row in rows:
        if "epoch" in row:
            row["epoch"] += offset
        if step in row:
            row["iteration"] = row.pop(step) + offset
    return rows


def from_trainer_state(rows: list[Row]) -> list[Row]:
    """Hugging Face counts epochs in fractions, so its 0.5 lies in Stoker's epoch 1."""
    for row in rows:
        epoch: Any = row.get("epoch")
        if isinstance(epoch, float) and math.isfinite(epoch):
            row["epoch"] = math.ceil(epoch)
        if "step" in row:
            row["iteration"] = row.pop("step")
    return rows
