"""Picks the media that fit on a page, and encodes them as the frames of its sliders."""

import base64
import functools
import io
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stoker.log.formatting import position_text
from stoker.log.media_log import Entry, MediaLog
from stoker.plotting.columns import Columns
from stoker.reporting.keys import Keys
from stoker.storage.retries import retry

_MAX_BYTES, _MAX_FRAMES = 4_000_000, 100
_MAX_TEXT = 20_000
_LONGEST_SIDE, _SHORTEST_SIDE = 1024, 32
_FRAMES_BEFORE_SHRINKING = 5


def slides(media_logs: Sequence[Sequence[MediaLog]], keys: Keys) -> Iterator[dict[str, Any]]:
    """For each key, evenly spaced frames that include its last. All share one size limit."""
    found: dict[tuple[str, str, int], tuple[MediaLog, list[Entry]]] = {}
    for run, of_run in enumerate(media_logs):
        for media_log in of_run:
            for entry in media_log.entries():
                key, kind = entry.metadata["key"], entry.metadata["kind"]
                has_frame = "file" not in entry.metadata or "copy" in entry.metadata
                if has_frame and key in keys:
                    first_log, entries = found.setdefault((key, kind, run), (media_log, []))
                    if first_log is media_log:  # Two sinks may have kept the same key.
                        entries.append(entry)

    # The smallest first, so that the bytes that they do not use go to the larger ones.
    budget, chosen = _MAX_BYTES, {}
    order = sorted(found, key=lambda name: (name[1] == "Image", found[name][1][-1].end))
    for index, name in enumerate(order):
        frames = _frames(*found[name], budget // (len(order) - index))
        budget -= sum(len(frame["content"]) for frame in frames)
        chosen[name] = frames
    key_order = list(dict.fromkeys(key for key, _, _ in found))
    for key, kind, run in sorted(found, key=lambda name: key_order.index(name[0])):
        if frames := chosen[key, kind, run]:
            total = len(found[key, kind, run][1])
            yield {"key": key, "run": run, "kind": kind, "total": total, "frames": frames}


def labelled(slide: dict[str, Any], logs: Sequence[Columns]) -> dict[str, Any]:
    """Apart from `slides`, since a picture is on the disk before the row that tells its moment."""
    key, log, frames = slide["key"], logs[slide["run"]], []
    for frame in slide["frames"]:
        row, metadata = frame["metadata"]["row"], frame["metadata"]
        is_logged = log.value("iteration", row) == metadata.get("iteration")
        at = position_text(log.position(key, row) if is_logged else metadata)
        frames.append({"row": row, "at": at or f"row {row + 1}", "content": frame["content"]})
    return slide | {"label": key if len(logs) == 1 else f"{log.name}: {key}", "frames": frames}


def _frames(media_log: MediaLog, entries: list[Entry], budget: int) -> list[dict[str, Any]]:
    max_bytes = budget // min(len(entries), _FRAMES_BEFORE_SHRINKING)
    spaced = np.linspace(len(entries) - 1, 0, min(len(entries), _MAX_FRAMES)).round().astype(int)
    frames: dict[int, dict[str, Any]] = {}
    for index in _coarse_to_fine(spaced.tolist()):
        metadata = entries[index].metadata
        try:
            payload = retry(functools.partial(_read, media_log, entries[index]), media_log.path)
            content = _content(metadata["kind"], payload, max_bytes)
        except (OSError, ValueError):  # Deleted, or still being written.
            continue
        if (budget := budget - len(content)) < 0 and frames:
            break
        frames[index] = {"metadata": metadata, "content": content}
    return [frames[index] for index in sorted(frames)]


def _coarse_to_fine(items: list[int]) -> list[int]:
    """Reorder the items so that every prefix is spread evenly over them."""
    strides = (2**power for power in range(len(items).bit_length(), -1, -1))
    return list(dict.fromkeys([items[0], items[-1], *(i for s in strides for i in items[::s])]))


def _read(media_log: MediaLog, entry: Entry) -> bytes:
    if "copy" not in entry.metadata:
        return media_log.payload(entry)
    folder = media_log.path.parent.resolve()
    path: Path = (folder / str(entry.metadata["copy"])).resolve()
    if not path.is_relative_to(folder):
        raise ValueError(f"{path} is outside {folder}")
    return path.read_bytes()


def _content(kind: str, payload: bytes, max_bytes: int) -> str:
    if kind == "Image":
        return _data_url(payload, max_bytes)
    text = payload.decode()
    if kind != "Text":
        json.loads(text)  # Raises if it is damaged.
        return text
    return text if len(text) <= _MAX_TEXT else f"{text[:_MAX_TEXT]}…"


def _data_url(png: bytes, max_bytes: int) -> str:
    """A picture that is too large becomes WebP, and then smaller."""
    import PIL.Image

    picture, content, format = PIL.Image.open(io.BytesIO(png), formats=["png"]), png, "png"
    side = min(max(picture.size), _LONGEST_SIDE)
    while 4 * len(content) > 3 * max_bytes and side >= _SHORTEST_SIDE:
        picture.thumbnail((side, side))
        file = io.BytesIO()
        picture.save(file, format="webp", quality=85, method=0)
        content, format, side = file.getvalue(), "webp", side * 2 // 3
    return f"data:image/{format};base64,{base64.b64encode(content).decode()}"
