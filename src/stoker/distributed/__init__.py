"""Runs one script alone, under `torchrun` or under `srun`."""

from stoker.distributed.process import rank, setup, world_size

__all__ = ["rank", "setup", "world_size"]
