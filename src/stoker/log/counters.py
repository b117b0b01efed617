"""Gives the rows of other libraries' logs Stoker's counters, which count from 1."""

import math
from typing import Any

from stoker.log.rows import Row


def from_table(names: list[str], rows: list[Row]) -> list[Row]:
    """Lightning and Keras count from 0.

    The file of a resumed run does not begin there, so they are also told by their sorted columns.
    """
    if "iteration" in names:
        return rows
    step = next((name for name in ("step", "global_step") if name in names), None)
    first = next((row["epoch"] for row in rows if "epoch" in row), None)
    is_lightning = step == "step" and names == sorted(names)
    is_keras = step is None and first != 1 and "loss" in names and names[1:] == sorted(names[1:])
    offset = 1 if first == 0 or is_lightning or is_keras else 0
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
