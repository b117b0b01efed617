"""Mends a file that several checkpoints share, from the script's own tensors or from the log."""

import functools
from contextlib import suppress
from typing import Any

from stoker.checkpointing import tensors
from stoker.checkpointing.objects import SavedObjects
from stoker.distributed.fsdp import is_sharded
from stoker.engine import Engine
from stoker.messages import warn
from stoker.storage import blocks, disk, patches
from stoker.storage.blocks import Block
from stoker.storage.choosing import Found
from stoker.storage.tables import rows_of_log_file, to_lines


class Repairer:
    """Whatever has the recorded checksum will do. Frozen weights and earlier rows usually have."""

    def __init__(self, engine: Engine, objects: SavedObjects) -> None:
        self._engine, self._objects = engine, objects

    def __call__(self, found: Found, file: str) -> bool:
        entry = found.manifest["files"][file]
        if file.endswith(".bin"):
            spare = self._tensors
        elif file.endswith(".jsonl"):
            spare = self._rows(found)
        else:
            return False
        with suppress(OSError):
            if blocks.repair(found.store.locate(found.name, file), entry, found.path / file, spare):
                found.store.repaired(found.name, file)
                origin = "script's own tensors" if file.endswith(".bin") else "log"
                warn(f"{file} in {found.shown} was damaged, and is repaired from the {origin}.")
                return True
        return False

    @functools.cached_property
    def _tensors(self) -> dict[str, Block]:
        buffers = (each for module in self._objects.modules() for each in module.buffers())
        own: list[Any] = [*self._objects.parameters().values(), *buffers]
        local = [each.detach().to_local() if is_sharded(each) else each for each in own]
        return {block.checksum: block for block in tensors.blocks_of(local)}

    def _rows(self, found: Found) -> dict[str, Block]:
        spare = {}
        patches.apply_in_copy(self._engine.files.root)
        for name, log in found.manifest["logs"].items():
            with suppress(OSError, ValueError):
                rows = rows_of_log_file(disk.read(self._engine.files.path(name)))
                for start, end in zip([0, *log["ends"]], log["ends"], strict=False):
                    block = Block.of(to_lines(rows[start:end]).__bytes__)
                    spare[block.checksum] = block
        return spare
